"""Measure how closely a run keeps to a token budget, and how much time `exclude` adds to planning."""

import json
from collections.abc import Iterator
from pathlib import Path
from random import Random

from lab.benchmarks.running import prompts, run, totals
from lab.standin.engine import Hardware
from lab.standin.process import stand_in, stats

BUDGET, IN_FLIGHT = 10_000_000, 512
PLANNED, EVALUATED, PLANTED = 88_000, 20_000, 1000
WORDS = [f"w{number}" for number in range(50_000)]


def token_budget(folder: Path) -> Iterator[str]:
    flags = ("--input", prompts(folder, 10_000), "--concurrency", IN_FLIGHT, "--token-budget", BUDGET)
    for stream in ("auto", "off"):
        with stand_in(Hardware(speed=100), mean_tokens=2000, spread=0.8) as url:
            run(folder, url, *flags, "--stream", stream)
            generated, peak = stats(url)["generated"], stats(url)["peak"]
        yield f"--token-budget {BUDGET:,}, --stream {stream}, {peak} in flight: {generated / BUDGET - 1:+.2%}"


def exclusion(folder: Path) -> Iterator[str]:
    """Measure planning with and without --exclude.

    The source's prompts have 200 words and the evaluation prompts have 60. Some evaluation prompts are appended to
    source prompts, which --exclude should then remove.
    """
    random = Random(0)
    evaluated = [" ".join(random.choices(WORDS, k=60)) for _ in range(EVALUATED)]
    planned = [" ".join(random.choices(WORDS, k=200)) for _ in range(PLANNED)]
    planned[:PLANTED] = map(" ".join, zip(planned, evaluated[:PLANTED], strict=False))
    for name, texts in (("evaluated", evaluated), ("planned", planned)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    flags = ("http://127.0.0.1:1", "--input", folder / "planned.jsonl", "--plan-only")  # no server is asked
    plain = run(folder, *flags)
    excluding = run(folder, *flags, "--exclude", folder / "evaluated.jsonl")
    removed = PLANNED - totals(folder, "planned")[0]
    yield (
        f"planning {PLANNED:,} prompts: {plain.seconds:.0f} s; against {EVALUATED:,}: {excluding.seconds:.0f} s, "
        f"{excluding.peak_mb:.0f} MB, {removed:,} of {PLANTED:,} planted ones removed"
    )


PARTS = (token_budget, exclusion)
