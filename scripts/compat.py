"""Run a job on each real SGLang and router, on the CPU, and check that every way to the ids stores the same ones."""

import argparse
import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lab import environments, real
from lab.commands import pipeline, stored_rows

PROMPTS = 60
REFERENCE = "0.5.23"
Ids = dict[str, list[int]]


def ways() -> Iterator[tuple[str, str, str]]:
    """A name, a URL and --ids-from. The first for each version is the one that the others must match."""
    for version in environments.SGLANG:
        with real.sglang(*real.PARSERS, version=version) as url:
            yield f"SGLang {version}", url, "auto"
            if version != "0.5.9":
                yield f"SGLang {version}", url, "generate"
            for package, (release, _) in real.ROUTERS.items() if version == REFERENCE else ():
                with real.router(package, url) as front:
                    yield f"SGLang {version} behind {package} {release}", front, "auto"
    with (
        real.sglang(*real.PARSERS, "--return-input-ids", "--return-output-ids") as url,
        real.router("sglang-router", url) as front,
    ):
        yield f"SGLang {REFERENCE} with the id flags, behind sglang-router", front, "auto"


def generate(config: Path, out: Path, url: str, ids_from: str) -> tuple[str, Ids, int]:
    """The route that the probe chose, the ids by row, and how many rows call a tool."""
    server = ("--config", config, "--base-url", url, "--ids-from", ids_from)
    route = re.findall(r"token ids +from (\S+)", pipeline("doctor", *server))[0]
    pipeline("run", *server, "--out", out, "--concurrency", 1)  # a batch changes the rounding, and so the tokens
    pipeline("validate", "--out", out)
    rows = stored_rows(out)
    return (
        route,
        {key: row["input_ids"].tolist() for key, row in rows.items()},
        sum(bool(r["tool_calls"]) for r in rows.values()),
    )


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    environments.enter_product("tokenizer")
    source = {"source": str(environments.ROOT / "data/glaive_demo.jsonl"), "count": PROMPTS}
    references: dict[str, Ids] = {}
    failed = False
    with tempfile.TemporaryDirectory() as temporary:
        config = Path(temporary, "config.yaml")
        generation = {"temperature": 0, "max_tokens": 96, "attempts": 1}
        config.write_text(json.dumps({"generation": generation, "datasets": {"B1_glaive": source}}))
        for number, (name, url, ids_from) in enumerate(ways()):
            route, ids, calls = generate(config, Path(temporary, str(number)), url, ids_from)
            reference = references.setdefault(name.split()[1], ids)
            same = sum(ids.get(key) == wanted for key, wanted in reference.items())
            failed |= ids != reference
            match = "" if reference is ids else f"; {same} of {len(reference)} have the ids of chat"
            print(f"{name}, ids from {route}: {len(ids)} rows, {calls} with tool calls{match}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
