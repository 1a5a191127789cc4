"""Measure what docs/performance.md reports. All of it takes about 90 minutes and 5 GB of disk."""

import argparse
import json
import os
import platform
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from random import Random
from statistics import median

from lab import environments

if __name__ == "__main__":
    environments.enter_product("dev")

import psutil

from lab import real, toy_language
from lab.commands import pipeline
from lab.measuring import Cost, measure
from lab.processes import get_json
from lab.sources import write_job
from lab.standin.engine import Hardware
from lab.standin.process import stand_in, stats

WARM_UP, WINDOW = 45, 30  # seconds of each throughput run, from the end of its probe
# Each stand-in, and the fixed concurrencies that `auto` is compared with. Replies are log-normal, with mean 500.
SERVERS = {
    "small": (Hardware(slots=16, speed=1000), (32,)),
    "large": (Hardware(slots=1024, speed=100), (1280,)),
    "KV-bound": (Hardware(slots=1024, speed=1000, kv_tokens=100_000), (112, 128, 144)),
}
PYTHON = sys.executable


def prompts(folder: Path, count: int) -> Path:
    random, path = Random(0), folder / "prompts.jsonl"
    with path.open("w") as file:
        for number in range(count):
            print(json.dumps({"prompt": f"{number} {toy_language.noise(random)}"}), file=file)
    return path


def run(folder: Path, url: str, *flags: object, stop: Callable[[], bool] = lambda: False) -> Cost:
    shutil.rmtree(folder / "out", ignore_errors=True)
    return measure(PYTHON, "-m", "pipeline.run", "--out", folder / "out", "--base-url", url, *flags, stop=stop)


def totals(folder: Path, *keys: str) -> list[int]:
    datasets = json.loads(pipeline("status", "--out", folder / "out", "--json"))["datasets"].values()
    return [sum(dataset[key] for dataset in datasets) for key in keys]


def rate(folder: Path, url: str, concurrency: object, tokens: Callable[[], float], *flags: object) -> float:
    """Tokens per second after the warm-up. `tokens` counts them so far."""
    settings, marks = folder / "out/settings.json", list[tuple[float, float]]()

    def is_over() -> bool:
        if settings.exists() and time.time() - settings.stat().st_mtime > WARM_UP + WINDOW * len(marks):
            marks.append((time.time(), tokens()))
        return len(marks) == 2

    run(folder, url, "--input", folder / "prompts.jsonl", "--concurrency", concurrency, *flags, stop=is_over)
    return (marks[1][1] - marks[0][1]) / (marks[1][0] - marks[0][0])


def rate_on_stand_in(folder: Path, hardware: Hardware, concurrency: object, has_loads: bool = True) -> float:
    with stand_in(hardware, mean_tokens=500, has_loads=has_loads) as url:
        return rate(folder, url, concurrency, lambda: stats(url)["generated"])


def against_fixed(auto: float, fixed: dict[int, float]) -> str:
    each = ", ".join(f"{size}: {value:,.0f}" for size, value in fixed.items())
    return f"{auto / max(fixed.values()):.1%} ({auto:,.0f} tokens/s; fixed {each})"


def busy(folder: Path) -> Iterator[str]:
    for name, count in (("small", 1000), ("large", 14_000)):
        for has_loads in (True, False):
            with stand_in(SERVERS[name][0], mean_tokens=500, has_loads=has_loads) as url:
                run(folder, url, "--input", prompts(folder, count), stop=partial(has_started, url, count))
                yield f"busy, {name}, {'with' if has_loads else 'no'} load endpoint: {stats(url)['busy']:.2%}"
    with stand_in(Hardware(slots=64, speed=1000), mean_tokens=500) as url:
        run(folder, url, "--config", write_job(folder, 0.04))
        yield f"busy, eight datasets with conversations: {stats(url)['busy']:.2%}"


def has_started(url: str, count: int) -> bool:
    return stats(url)["started"] >= count


def auto(folder: Path) -> Iterator[str]:
    prompts(folder, 30_000)
    for name, (hardware, sizes) in SERVERS.items():
        fixed = {size: rate_on_stand_in(folder, hardware, size) for size in sizes}
        for has_loads in (True, False):
            found = against_fixed(rate_on_stand_in(folder, hardware, "auto", has_loads), fixed)
            yield f"auto, {name}, {'with' if has_loads else 'no'} load endpoint: {found}"


def auto_real(folder: Path) -> Iterator[str]:
    """Counts stored tokens. A server on the CPU is as unsteady as its machine, so the sizes take turns."""
    prompts(folder, 20_000)
    sizes = (64, 256, 1024)
    with real.sglang(*real.PARSERS) as url:
        rounds = [[rate_on_sglang(folder, url, size) for size in ("auto", *sizes)] for _ in range(3)]
    found, *fixed = map(median, zip(*rounds, strict=True))
    each = ", ".join(f"{first / max(others):.1%}" for first, *others in rounds)
    yield f"auto, real SGLang: {against_fixed(found, dict(zip(sizes, fixed, strict=True)))} (rounds: {each})"


def rate_on_sglang(folder: Path, url: str, concurrency: object) -> float:
    found = rate(folder, url, concurrency, lambda: totals(folder, "completion_tokens")[0], "--max-tokens", 96)
    while get_json(f"{url}/v1/loads")["loads"][0]["num_running_reqs"]:  # until the killed run's requests are dropped
        time.sleep(0.5)
    return found


def cpu(folder: Path) -> Iterator[str]:
    """The difference between a long run and a short one, so that neither tool's start-up counts."""
    few, many = 1000, 9000
    rival = [environments.trainers(), "-m", "speculators", "regenerate-responses", "--model", word_tokenizer(folder)]
    with stand_in(Hardware(speed=2000), mean_tokens=2000, spread=0.5, faults=["vllm"]) as url:

        def ours(count: int) -> float:
            return run(folder, url, "--input", prompts(folder, count), "--concurrency", 512).cpu_seconds

        def theirs(count: int) -> float:
            result = folder / "theirs.jsonl"
            where = (
                "--endpoint",
                f"{url}/v1/chat/completions",
                "--dataset",
                prompts(folder, count),
                "--outfile",
                result,
            )
            cost = measure(*rival, *where, "--concurrency", 512, "--max-tokens", 16384)
            with result.open("rb") as file:
                assert sum(1 for _ in file) == count
            result.unlink()
            return cost.cpu_seconds

        rounds = [[(tool(many) - tool(few)) / (many - few) * 1000 for tool in (ours, theirs)] for _ in range(3)]
    mine, other = (median(column) for column in zip(*rounds, strict=True))
    each = ", ".join(f"{a / b:.2f}" for a, b in rounds)
    yield f"CPU per sample: {mine:.2f} ms, speculators {other:.2f} ms: {mine / other:.2f}x (rounds: {each})"


def word_tokenizer(folder: Path) -> Path:
    """The stand-in's vocabulary as a tokenizer, since speculators decodes every reply."""
    from lab.standin.language import FIRST_WORD, WORDS

    words = [*map(str, range(FIRST_WORD)), *(f"{word.strip()}{number}" for number, word in enumerate(WORDS))]
    model = {"type": "WordLevel", "unk_token": "0", "vocab": {word: number for number, word in enumerate(words)}}
    (folder / "tokenizer").mkdir(exist_ok=True)
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    (folder / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder / "tokenizer"


def in_flight(folder: Path) -> Iterator[str]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with stand_in(Hardware(speed=100), mean_tokens=500, spread=0.1) as url:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        run(folder, url, "--input", prompts(folder, 5000), "--concurrency", 2048)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        yield f"in flight when asked for 2,048, from a limit of 1,024 open files: {stats(url)['peak']:,}"


def whole_job(folder: Path) -> Iterator[str]:
    config, out = write_job(folder), ("--out", folder / "out")
    with stand_in(Hardware(slots=512, speed=2500), mean_tokens=2000) as url:
        cost = run(folder, url, "--config", config)
    planned, done, rejected, rows = totals(folder, "planned", "done", "rejected", "rows")
    yield f"whole job: {planned:,} planned, {done:,} done, {rejected:,} rejected, {rows:,} rows, {cost.seconds:.0f} s"
    yield f"peak memory, 2,000-token replies: {cost.peak_mb:.0f} MB"
    shards = list(folder.glob("out/*/shards/*.arrow"))
    hashing = min(measure("sha256sum", *shards).seconds for _ in range(2))
    yield f"sha256sum over {sum(path.stat().st_size for path in shards) / 1e9:.1f} GB: {hashing:.1f} s"
    commands = {"run": ("--config", config), "validate": (), "status": (), "report": ("--to", folder / "report.html")}
    for name, flags in {**commands, "export": ("--to", folder / "export")}.items():
        cost = measure(PYTHON, "-m", f"pipeline.{name}", *out, *flags)
        yield f"{name} on it: {cost.seconds:.1f} s, {cost.seconds / hashing:.1f}x sha256sum, {cost.peak_mb:.0f} MB"
    yield f"the report: {(folder / 'report.html').stat().st_size / 1e6:.2f} MB"


def scale(folder: Path) -> Iterator[str]:
    for count in (88_000, 880_000):
        with stand_in(Hardware(slots=256, speed=2000), mean_tokens=20) as url:
            cost = run(folder, url, "--input", prompts(folder, count))
        yield f"{count:,} short replies: {cost.seconds / count * 1000:.2f} ms each, {cost.peak_mb:.0f} MB"


def start_up(_: Path) -> Iterator[str]:
    yield f"--help: {median(measure(PYTHON, '-m', 'pipeline.run', '--help').seconds for _ in range(9)):.2f} s"


PARTS = {part.__name__: part for part in (start_up, busy, auto, auto_real, cpu, in_flight, whole_job, scale)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    names = parser.parse_args().only
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            psutil.cpu_times_percent()
            for line in PARTS[name](Path(folder)):
                stolen = getattr(psutil.cpu_times_percent(), "steal", 0)
                print(line + (f" (the host took {stolen:.0f}% of the CPU)" if stolen >= 2 else ""), flush=True)


if __name__ == "__main__":
    main()
