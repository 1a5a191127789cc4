"""Acceptance length, with its 95% confidence interval: 1 + accepted drafts / verify passes, summed over all prompts.

The interval is a jackknife with Student's t: it follows from how far the figure moves when one prompt is left out.
The unit is the prompt, since the passes of one conversation are far from independent.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from statistics import pvariance

_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571)  # at 97.5%, for 1 to 5 degrees of freedom


@dataclass(frozen=True, slots=True)
class Tally:
    """The counters of one reply, or of a part of one."""

    prompt: Hashable
    verify_passes: float
    accepted_drafts: float


@dataclass(frozen=True)
class Acceptance:
    accept_length: float
    interval: tuple[float, float] | None  # None for a single prompt
    replies: int
    verify_passes: int


def acceptance(tallies: Sequence[Tally], most: int | None = None) -> Acceptance:
    """The interval stays between 1 and `most`, the tokens that one pass verifies."""
    length = 1 + _rate(tallies)
    margin = _margin(list(_shifts(tallies).values()))
    interval = None if margin is None else (max(length - margin, 1.0), min(length + margin, most or inf))
    return Acceptance(length, interval, len(tallies), round(sum(tally.verify_passes for tally in tallies)))


def difference(first: Sequence[Tally], second: Sequence[Tally]) -> tuple[float, float | None]:
    """How much longer the first drafter's acceptance is on the same prompts, and the margin of that at 95%."""
    of_first, of_second = _shifts(first), _shifts(second)
    shifts = [of_first.get(prompt, 0) - of_second.get(prompt, 0) for prompt in of_first | of_second]
    return _rate(first) - _rate(second), _margin(shifts)


def _rate(tallies: Sequence[Tally]) -> float:
    return sum(tally.accepted_drafts for tally in tallies) / sum(tally.verify_passes for tally in tallies)


def _shifts(tallies: Sequence[Tally]) -> dict[Hashable, float]:
    """How far the rate moves when each prompt is left out."""
    passes: dict[Hashable, float] = defaultdict(float)
    accepted: dict[Hashable, float] = defaultdict(float)
    for tally in tallies:
        passes[tally.prompt] += tally.verify_passes
        accepted[tally.prompt] += tally.accepted_drafts
    all_passes, all_accepted = sum(passes.values()), sum(accepted.values())
    return {
        prompt: (all_accepted - accepted[prompt]) / (all_passes - passes[prompt]) - all_accepted / all_passes
        for prompt in passes
        if passes[prompt] < all_passes
    }


def _margin(shifts: Sequence[float]) -> float | None:
    freedom = len(shifts) - 1
    if freedom < 1:
        return None
    return _t_quantile(freedom) * sqrt(freedom * pvariance(shifts))


def _t_quantile(freedom: int) -> float:
    if freedom <= len(_T_QUANTILES):
        return _T_QUANTILES[freedom - 1]
    return 1.96 + 2.372 / freedom + 2.823 / freedom**2  # Fisher's expansion, within 0.02 from here on
