"""Time and memory at the size of the whole job. Replies are not streamed here, so that a week's tokens take minutes."""

import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from lab.benchmarks.running import prompts, run, totals
from lab.measuring import measure
from lab.sources import write_job
from lab.standin.engine import Hardware
from lab.standin.process import stand_in


def start_up(_: Path) -> Iterator[str]:
    seconds = median(measure(sys.executable, "-m", "pipeline.run", "--help").seconds for _ in range(9))
    yield f"--help: {seconds:.2f} s"


def whole_job(folder: Path) -> Iterator[str]:
    config = write_job(folder)
    with stand_in(Hardware(slots=512, speed=2500), mean_tokens=2000) as url:
        cost = run(folder, url, "--config", config, "--stream", "off")
    planned, done, rejected, rows = totals(folder, "planned", "done", "rejected", "rows")
    yield f"whole job: {planned:,} planned, {done:,} done, {rejected:,} rejected, {rows:,} rows, {cost.seconds:.0f} s"
    yield f"peak memory, 2,000-token replies: {cost.peak_mb:.0f} MB"
    shards = list(folder.glob("out/*/shards/*.arrow"))
    hashing = min(measure("sha256sum", *shards).seconds for _ in range(2))
    yield f"sha256sum over {sum(path.stat().st_size for path in shards) / 1e9:.1f} GB: {hashing:.1f} s"
    commands = {
        "run": ("--config", config),
        "validate": (),
        "status": (),
        "report": ("--to", folder / "report.html"),
        "export": ("--to", folder / "export"),
    }
    for name, flags in commands.items():
        cost = measure(sys.executable, "-m", f"pipeline.{name}", "--out", folder / "out", *flags)
        yield f"{name} on it: {cost.seconds:.1f} s, {cost.seconds / hashing:.1f}x sha256sum, {cost.peak_mb:.0f} MB"
    yield f"the report: {(folder / 'report.html').stat().st_size / 1e6:.2f} MB"


def scale(folder: Path) -> Iterator[str]:
    for count in (88_000, 880_000):
        with stand_in(Hardware(slots=256, speed=2000), mean_tokens=20) as url:
            cost = run(folder, url, "--input", prompts(folder, count), "--stream", "off")
        yield f"{count:,} short replies: {cost.seconds / count * 1000:.2f} ms each, {cost.peak_mb:.0f} MB"


PARTS = (start_up, whole_job, scale)
