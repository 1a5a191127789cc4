"""Measure what it costs to erase one prompt from an OUT of the whole job's size, and from an OUT a tenth as large."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from lab.benchmarks.running import prompts, run, totals
from lab.measuring import measure
from lab.standin.engine import Hardware
from lab.standin.process import stand_in


def removal(folder: Path) -> Iterator[str]:
    for count in (8_800, 88_000):
        with stand_in(Hardware(slots=512, speed=2500), mean_tokens=2000) as url:
            run(folder, url, "--input", prompts(folder, count), "--stream", "off", "--shard-rows", 1000)
        size = sum(path.stat().st_size for path in folder.glob("out/*/shards/*.arrow"))
        with (folder / "out/prompts/plan.jsonl").open() as plan:
            first, second = json.loads(next(plan)), json.loads(next(plan))
        choices = {"by id": [first["id"]], "by text": ["--matching", second["exchanges"][0]["messages"][0]["content"]]}
        for way, choice in choices.items():
            (before,) = totals(folder, "done")
            cost = measure(sys.executable, "-m", "pipeline.remove", "--out", folder / "out", *choice, "--yes")
            yield (
                f"remove {before - totals(folder, 'done')[0]} of {count:,} ({size / 1e9:.1f} GB) {way}: "
                f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU, {cost.peak_mb:.0f} MB"
            )


PARTS = (removal,)
