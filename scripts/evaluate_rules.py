"""Judge labelled reasoning traces by the rules, whole and as they grow. Exit 1 if the rules fall short.

    python scripts/evaluate_rules.py traces.jsonl.gz

Run it where the package is installed. Each line has `reasoning`, `content`, `finish_reason` and `label`, which is
"healthy" or names a fault. A faulty trace may have `loop_start`, a character offset in `reasoning`.
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np

from pipeline.core.records import Reason
from pipeline.rules import checks, loops

LEAST_CAUGHT = 0.95
NO_IDS = np.empty(0, np.int32)


@dataclass(frozen=True)
class Outcome:
    line: int
    healthy: bool
    length: int  # this and the next two are in characters of the raw reply
    loop_start: int | None
    cut_at: int | None
    whole: Reason | None


def judge(line: int, trace: dict[str, Any], step: int) -> Outcome:
    reasoning, content = trace["reasoning"], trace["content"]
    text = f"{reasoning}</think>{content}" if content else reasoning
    whole = checks.check_text(reasoning, content, called=False, cut=trace["finish_reason"] == "length")
    return Outcome(line, trace["label"] == "healthy", len(text), trace.get("loop_start"), cut_point(text, step), whole)


def cut_point(text: str, step: int) -> int | None:
    """How much of `text` is generated before a rule ends it. Every checkpoint is judged, whatever the step."""
    for checked in range(0, len(text), step):
        if checks.check_growing(text[: checked + step], NO_IDS, checked):
            return min(checked + step, len(text))
    return None


def truncations_rejected(trace: dict[str, Any], step: int) -> int:
    """At how many places a trace would count as a loop, if its tokens had run out there."""
    parts = ((trace["reasoning"], loops.Part.REASONING), (trace["content"], loops.Part.ANSWER))
    return sum(loops.ends_in_loop(text[:end], part) for text, part in parts for end in range(step, len(text), step))


def report_tails(faulty: list[Outcome]) -> None:
    tails, delays = 0, []
    for outcome in faulty:
        if outcome.loop_start is not None:
            tails += outcome.length - outcome.loop_start
            delays.append(max((outcome.cut_at or outcome.length) - outcome.loop_start, 0))
    if delays:
        print(f"The cut saves {1 - sum(delays) / tails:.1%} of {tails:,} characters in {len(delays)} labelled tails.")
        print(
            f"Characters from a tail's start to the cut: median {statistics.median(delays):,.0f}, most {max(delays):,};"
        )
        print(f"  {sum(delay <= 8000 for delay in delays)} are within 8,000, which is about 2,000 tokens.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", help="JSONL, plain or compressed")
    parser.add_argument("--step", type=int, default=1000, help="characters between two checks of a growing reply")
    flags = parser.parse_args()
    with fsspec.open(flags.traces, "rt", compression="infer", encoding="utf-8") as file:
        traces = [json.loads(line) for line in file]

    started = time.process_time()
    outcomes = [judge(line, trace, flags.step) for line, trace in enumerate(traces, 1)]
    seconds = time.process_time() - started

    healthy = [outcome for outcome in outcomes if outcome.healthy]
    faulty = [outcome for outcome in outcomes if not outcome.healthy]
    wronged = [outcome.line for outcome in healthy if outcome.whole or outcome.cut_at]
    missed = [outcome.line for outcome in faulty if not outcome.whole]
    truncated = sum(truncations_rejected(trace, flags.step) for trace in traces if trace["label"] == "healthy")
    print(f"Healthy: {len(wronged)} of {len(healthy)} rejected, whole or while growing. Lines: {wronged}")
    print(f"  {truncated} rejected if truncated, trying every {flags.step:,} characters.")
    print(f"Faulty: {len(faulty) - len(missed)} of {len(faulty)} caught whole. Lines missed: {missed}")
    print(f"  Reasons: {dict(Counter(str(outcome.whole) for outcome in faulty if outcome.whole))}")
    print(f"  {sum(outcome.cut_at is not None for outcome in faulty)} are cut while growing.")
    report_tails(faulty)
    characters = sum(outcome.length for outcome in outcomes)
    print(f"CPU, growing and whole together: {seconds / characters * 1e6:.2f} µs a character.")
    return int(bool(wronged) or truncated > 0 or len(missed) > (1 - LEAST_CAUGHT) * len(faulty))


if __name__ == "__main__":
    sys.exit(main())
