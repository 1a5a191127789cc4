"""Detect when the samples of a prompt are identical. Warn, and stop the run before it pays for many more copies.

A copy is still the model's own reply, so it is stored. Generating it again would only give the same copy.
"""

import logging

from pipeline.core.errors import NoServerError
from pipeline.core.records import Row
from pipeline.rules.copies import IdenticalSamples
from pipeline.run.job import RunStats

# Both limits count consecutive copies. A few prompts may have only one likely reply, but not hundreds in a row.
WARN_AFTER, STOP_AFTER = 8, 200
_CAUSE = (
    "The likely cause is a server that decodes greedily whatever the temperature, as some kinds of speculative "
    "decoding do. Otherwise look for `top_k: 1`, a fixed `seed`, or a cache of replies. "
    "`export` leaves the copies out."
)
log = logging.getLogger(__name__)


class SampleWatch:
    """Compares the samples that one run generates at a temperature above 0."""

    def __init__(self) -> None:
        self._samples = IdenticalSamples()
        self._copies_in_a_row = 0

    def add(self, first_turn: Row, stats: RunStats) -> None:
        """Count a conversation's first reply in `stats`, if there is another sample to compare it with."""
        row = first_turn
        is_copy = self._samples.is_identical(row.dataset, row.prompt_id, row.sample, row.completion)
        if is_copy is None:
            return
        stats.compared_samples += 1
        stats.identical_samples += is_copy
        self._copies_in_a_row = self._copies_in_a_row + 1 if is_copy else 0
        if self._copies_in_a_row == WARN_AFTER:
            log.warning(
                "%s The run stops after %s such samples in a row. %s",
                _seen(f"The last {WARN_AFTER}"),
                STOP_AFTER,
                _CAUSE,
            )

    def stop_if_all_are_copies(self) -> None:
        """Raise NoServerError after so many consecutive copies that further samples would probably be copies too."""
        if self._copies_in_a_row >= STOP_AFTER:
            seen = _seen(f"The last {self._copies_in_a_row:,}")
            raise NoServerError(
                f"{seen} The run has stopped, and the other samples stay pending.\n{_CAUSE}\n"
                "Fix the cause and run the same command again, or pass --samples 1."
            )


def warning(stats: RunStats) -> list[str]:
    """Return the lines for a run's summary, if most of the samples that were compared are copies."""
    if 2 * stats.identical_samples <= stats.compared_samples:
        return []
    share = f"{stats.identical_samples:,} of {stats.compared_samples:,} further"
    return [f"Warning: {_seen(share)} {_CAUSE}", ""]


def _seen(which: str) -> str:
    return f"{which} samples are identical to another sample of their prompt, although the temperature is above 0."
