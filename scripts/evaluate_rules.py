"""Measure the rules on labelled replies. Exit 1 if a healthy reply is lost, or too few faulty replies are caught.

    python scripts/evaluate_rules.py traces.jsonl.gz

Each reply is judged when complete, and as if it were streamed. Run this script where the package is installed.

Each line has `reasoning`, `content`, `finish_reason` and `label`, which is "healthy" or names a fault. A line may also
have `prompt`. A faulty line may have `loop_start`, the offset in `reasoning` at which its loop begins.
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
from pipeline.rules.copies import CopiedReplies

LEAST_CAUGHT = 0.95
NO_IDS = np.empty(0, np.int32)


@dataclass(frozen=True)
class Outcome:
    line: int
    healthy: bool
    length: int  # This and the next three fields are in characters of the raw reply.
    loop_start: int | None
    cut_at: int | None  # where the stream would be stopped on any try but the last
    last_try_cut_at: int | None
    whole: Reason | None  # the rule that the complete reply breaks


def judge(line: int, trace: dict[str, Any], step: int, earlier: CopiedReplies) -> Outcome:
    reasoning, content, prompt = trace["reasoning"], trace["content"], trace.get("prompt", "")
    text = f"{reasoning}</think>{content}" if content else reasoning
    whole = checks.check_text(reasoning, content, called=False, cut=trace["finish_reason"] == "length", prompt=prompt)
    # A trace with no prompt counts as the reply to a question of its own, which is the stricter test.
    whole = whole or (Reason.COPIED_REPLY if earlier.is_copy(prompt or str(line), reasoning, content) else None)
    early, last = (cut_point(text, step, prompt, suspect) for suspect in (True, False))
    return Outcome(line, trace["label"] == "healthy", len(text), trace.get("loop_start"), early, last, whole)


def cut_point(text: str, step: int, prompt: str, suspect: bool) -> int | None:
    """Return how many characters of `text` are streamed before a rule stops the reply, or None if no rule does."""
    for checked in range(0, len(text), step):
        if checks.check_growing(text[: checked + step], NO_IDS, checked, suspect=suspect, prompt=prompt):
            return min(checked + step, len(text))
    return None


def truncations_rejected(trace: dict[str, Any], step: int) -> int:
    """Count the places at which a trace would be judged a loop if its tokens had run out there."""
    parts = ((trace["reasoning"], loops.Part.REASONING), (trace["content"], loops.Part.ANSWER))
    return sum(loops.ends_in_loop(text[:end], part) for text, part in parts for end in range(step, len(text), step))


def report_tails(faulty: list[Outcome]) -> None:
    """Print how much of the labelled loops is saved by stopping their streams. A tail is a reply from `loop_start`."""
    tails = [(outcome, outcome.loop_start) for outcome in faulty if outcome.loop_start is not None]
    if not tails:
        return
    characters = sum(outcome.length - start for outcome, start in tails)
    print(f"Of {characters:,} characters in {len(tails)} labelled tails:")
    early = [max((outcome.cut_at or outcome.length) - start, 0) for outcome, start in tails]
    last = [max((outcome.last_try_cut_at or outcome.length) - start, 0) for outcome, start in tails]
    for name, delays in (("an early try", early), ("the last try", last)):
        saved, median = 1 - sum(delays) / characters, statistics.median(delays)
        print(f"  on {name} the cut saves {saved:.1%}, and comes a median of {median:,.0f} into the tail.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", help="JSONL, plain or compressed")
    parser.add_argument("--step", type=int, default=1000, help="characters between two checks of a growing reply")
    flags = parser.parse_args()
    with fsspec.open(flags.traces, "rt", compression="infer", encoding="utf-8") as file:
        traces = [json.loads(line) for line in file]

    started = time.process_time()
    earlier = CopiedReplies()
    outcomes = [judge(line, trace, flags.step, earlier) for line, trace in enumerate(traces, 1)]
    seconds = time.process_time() - started

    healthy = [outcome for outcome in outcomes if outcome.healthy]
    faulty = [outcome for outcome in outcomes if not outcome.healthy]
    lost = [outcome.line for outcome in healthy if outcome.whole or outcome.last_try_cut_at]
    suspected = [outcome.line for outcome in healthy if outcome.cut_at]
    missed = [outcome.line for outcome in faulty if not outcome.whole]
    truncated = sum(truncations_rejected(trace, flags.step) for trace in traces if trace["label"] == "healthy")
    print(f"Healthy: {len(lost)} of {len(healthy)} lost, whole or on the last try. Lines: {lost}")
    print(f"  {len(suspected)} cut on an early try. Lines: {suspected}")
    print(f"  {truncated} truncations end in a loop, trying every {flags.step:,} characters.")
    print(f"Faulty: {len(faulty) - len(missed)} of {len(faulty)} caught whole. Lines missed: {missed}")
    print(f"  Reasons: {dict(Counter(str(outcome.whole) for outcome in faulty if outcome.whole))}")
    print(f"  {sum(outcome.cut_at is not None for outcome in faulty)} are cut while growing.")
    report_tails(faulty)
    characters = sum(outcome.length for outcome in outcomes)
    print(f"CPU, both tries and whole together: {seconds / characters * 1e6:.2f} µs a character.")
    return int(bool(lost) or len(missed) > (1 - LEAST_CAUGHT) * len(faulty))


if __name__ == "__main__":
    sys.exit(main())
