"""Run one job on each real SGLang and router, on the CPU, and check that every route stores the same token ids."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments, real
from lab.commands import pipeline, stored_rows

ROUTED = "0.5.23"  # the version that is also tried behind the routers
WHOLE, STREAMED = ("--stream", "off"), ("--stream", "on")
Ids = dict[str, list[int]]


def ways(version: str) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yield a name, a URL and the flags for each way to get the token ids. The first way is the reference."""
    with real.sglang(*real.PARSERS, version=version) as url:
        yield "", url, WHOLE
        yield "", url, STREAMED
        if version != "0.5.9":  # its chat endpoint gives no ids
            yield "", url, (*STREAMED, "--ids-from", "chat")
            yield "", url, (*WHOLE, "--ids-from", "generate")
        for package, (release, _) in real.ROUTERS.items() if version == ROUTED else ():
            with real.router(package, url) as front:
                yield f" behind {package} {release}", front, WHOLE
                yield f" behind {package} {release}", front, STREAMED
    if version == ROUTED:
        with (
            real.sglang(*real.PARSERS, "--return-input-ids", "--return-output-ids") as url,
            real.router("sglang-router", url) as front,
        ):
            yield " with the id flags, behind sglang-router", front, STREAMED


def generate(config: Path, out: Path, url: str, flags: tuple[str, ...]) -> tuple[str, Ids, int]:
    """Run the job, and return the route that the probe chose, the ids by row, and how many rows call a tool."""
    server = ("--config", config, "--base-url", url, *flags)
    route = re.findall(r"token ids +from ([/\w]+)", pipeline("doctor", *server))[0]
    pipeline("run", *server, "--out", out, "--concurrency", 1)  # a batch changes the rounding, and so the tokens
    pipeline("validate", "--out", out)
    rows = stored_rows(out)
    ids = {key: row["input_ids"].tolist() for key, row in rows.items()}
    return route, ids, sum(bool(row["tool_calls"]) for row in rows.values())


def all_ways_agree(version: str, config: Path) -> bool:
    reference: Ids | None = None
    agree = True
    for number, (name, url, flags) in enumerate(ways(version)):
        route, ids, calls = generate(config, config.parent / f"{version}-{number}", url, flags)
        line = f"SGLang {version}{name}, {' '.join(flags)}, ids from {route}: {len(ids)} rows, {calls} with tool calls"
        if reference is None:
            reference = ids
        else:
            same = sum(ids.get(key) == wanted for key, wanted in reference.items())
            line += f"; {same} of {len(reference)} have the same ids"
            agree &= ids == reference
        print(line, flush=True)
    return agree


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", nargs="+", choices=environments.SGLANG, default=list(environments.SGLANG))
    parser.add_argument("--prompts", type=int, default=20, help="conversations with tools, up to 300 (default: 20)")
    flags = parser.parse_args()
    environments.enter_product("tokenizer")
    source = {"source": str(environments.ROOT / "data/glaive_demo.jsonl"), "count": flags.prompts}
    generation = {"temperature": 0, "max_tokens": 96, "attempts": 1}
    with tempfile.TemporaryDirectory() as temporary:
        config = Path(temporary, "config.yaml")
        config.write_text(json.dumps({"generation": generation, "datasets": {"B1_glaive": source}}))
        agreements = [all_ways_agree(version, config) for version in flags.versions]
    return int(not all(agreements))


if __name__ == "__main__":
    sys.exit(main())
