"""Acceptance length, with its 95% confidence interval: 1 + accepted drafts / verify passes, summed over all prompts.

The interval is a jackknife with Student's t: it follows from how far the figure moves when one prompt is left out.
The unit is the prompt, since the passes of one conversation are far from independent.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import inf, sqrt
from statistics import pvariance

from pydantic import BaseModel, ConfigDict, Field

_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571)  # at 97.5%, for 1 to 5 degrees of freedom


@dataclass(frozen=True, slots=True)
class Tally:
    """The counters of one reply, or of a part of one."""

    prompt: Hashable
    verify_passes: float
    accepted_drafts: float


class Acceptance(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    accept_length: float = Field(gt=0)
    interval: tuple[float, float] | None = None  # None for a single prompt
    replies: int | None = None
    verify_passes: int | None = None


class Difference(BaseModel):
    """Between two drafters' acceptance lengths on the same prompts."""

    difference: float
    interval: tuple[float, float] | None
    relative: float  # as a share of the second's
    prompts: int

    def __str__(self) -> str:
        interval = ", 95% interval {:+.3f} to {:+.3f}".format(*self.interval) if self.interval else ""
        return f"{self.difference:+.3f} ({self.relative:+.1%}{interval})"


def acceptance(tallies: Sequence[Tally], most: int | None = None) -> Acceptance:
    """`most` is the tokens that one pass verifies."""
    length, interval = _estimate(1 + _rate(tallies), list(_shifts(tallies).values()), 1, most or inf)
    passes = round(sum(tally.verify_passes for tally in tallies))
    return Acceptance(accept_length=length, interval=interval, replies=len(tallies), verify_passes=passes)


def difference(pairs: Sequence[tuple[Tally, Tally]], most: int | None = None) -> Difference:
    """The first drafter's less the second's. Each pair is of one prompt."""
    first, second = zip(*pairs, strict=True)
    of_first, of_second = _shifts(first), _shifts(second)
    shifts = [of_first[prompt] - of_second[prompt] for prompt in of_first]
    widest = (most or inf) - 1
    gap, interval = _estimate(_rate(first) - _rate(second), shifts, -widest, widest)
    return Difference(difference=gap, interval=interval, relative=gap / (1 + _rate(second)), prompts=len(pairs))


def _estimate(
    value: float, shifts: Sequence[float], least: float, most: float
) -> tuple[float, tuple[float, float] | None]:
    """A figure and its interval, both within what is possible. The counts of a reply's part are estimates too."""
    value, margin = min(max(value, least), most), _margin(shifts)
    return value, None if margin is None else (max(value - margin, least), min(value + margin, most))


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
