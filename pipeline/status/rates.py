"""Each dataset's speed and time left, derived from the forecast so that the two cannot disagree.

A run measures one speed for all its datasets. It keeps them equally far along, so they finish together, and each gets a
share of that speed in proportion to the work that it has left.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from pipeline.planning.counts import Counts
from pipeline.status.forecast import Forecast


@dataclass(frozen=True)
class Rates:
    """One dataset's rates. A value is None where it is not known."""

    prompts_per_second: float | None = None
    tokens_per_second: float | None = None
    seconds_left: float | None = None  # until the pending conversations are generated


def rates_of(counts: Mapping[str, Counts], forecast: Forecast) -> dict[str, Rates]:
    """Return the rates of every dataset in `counts`."""
    unknown = {name: Rates(seconds_left=None if own.pending or not own.done else 0.0) for name, own in counts.items()}
    if not (speed := forecast.tokens_per_second):
        return unknown
    pending = {name: own for name, own in counts.items() if own.pending}
    if not pending:
        return unknown | _rates_when_finished(counts, speed)
    # If a run is going, the datasets that it does not write get none of its speed.
    running = {name: own for name, own in pending.items() if own.running}
    return unknown | _rates_with_work_left(running or pending, forecast, speed)


def _rates_with_work_left(counts: Mapping[str, Counts], forecast: Forecast, speed: float) -> dict[str, Rates]:
    seconds_alone = {}  # how long each dataset's pending conversations would take with the servers to themselves
    for name, own in counts.items():
        needs = forecast.datasets.get(name)
        if needs and needs.hours_left and needs.hours_left.expected > 0:
            # The forecast also covers the conversations beyond --limit, which are not pending.
            pending_share = own.pending / (needs.conversations - own.done - own.rejected)
            seconds_alone[name] = 3600 * needs.hours_left.expected * pending_share
    seconds = sum(seconds_alone.values())
    return {
        name: Rates(counts[name].pending / seconds, speed * alone / seconds, seconds)
        for name, alone in seconds_alone.items()
    }


def _rates_when_finished(counts: Mapping[str, Counts], speed: float) -> dict[str, Rates]:
    """Share the speed in proportion to the stored tokens. A dataset that was only ingested gets no share."""
    generated = {
        name: own for name, own in counts.items() if own.completion_tokens and own.retokenized + own.logged < own.rows
    }
    seconds = sum(own.completion_tokens for own in generated.values()) / speed
    return {name: Rates(own.done / seconds, own.completion_tokens / seconds, 0.0) for name, own in generated.items()}
