"""The acceptance length and its 95% confidence interval.

The acceptance length is 1 + accepted drafts / verify passes, with both counts summed over all prompts. The interval is
a jackknife with Student's t: it follows from how far the figure moves when one prompt is left out. Whole prompts are
left out, and not single passes, because the passes of one conversation are far from independent.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import exp, inf, sqrt
from statistics import pvariance

from pydantic import BaseModel, ConfigDict, Field

from pipeline.core.errors import PipelineError

_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571)  # at 97.5%, for 1 to 5 degrees of freedom


@dataclass(frozen=True, slots=True)
class AcceptedDrafts:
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
    """The difference between two drafters' acceptance lengths on the same prompts."""

    difference: float
    interval: tuple[float, float] | None
    relative: float  # the difference as a share of the second drafter's acceptance length
    prompts: int

    def __str__(self) -> str:
        interval = ", 95% interval {:+.3f} to {:+.3f}".format(*self.interval) if self.interval else ""
        return f"{self.difference:+.3f} ({self.relative:+.1%}{interval})"


def acceptance(tallies: Sequence[AcceptedDrafts], most: int | None = None) -> Acceptance:
    """Return the acceptance length of these replies. `most` is the most tokens that one verify pass can yield.

    The interval is kept between 1 and `most`. The figure itself is never adjusted: one outside that range is an error.
    """
    length, ceiling = 1 + _rate(tallies), most or inf
    if not 1 <= length <= ceiling:
        raise PipelineError(
            f"The server's counters give an acceptance length of {length:.2f}, but a verify pass yields at least 1 "
            f"token{f' and, by the settings that the server reports, at most {most}' if most else ''}. The figure "
            "cannot be trusted. Point --base-url at one SGLang server of version 0.5.23 or later, with no router."
        )
    return _within(length, tallies, ceiling)


def estimated_acceptance(tallies: Sequence[AcceptedDrafts], most: int | None) -> Acceptance:
    """Like `acceptance`, for counts that are estimates. An estimate that is impossible becomes the nearest bound."""
    ceiling = most or inf
    return _within(min(max(1 + _rate(tallies), 1), ceiling), tallies, ceiling)


def _within(length: float, tallies: Sequence[AcceptedDrafts], ceiling: float) -> Acceptance:
    margin = _margin(list(_shifts(tallies).values()))
    interval = None if margin is None else (max(length - margin, 1), min(length + margin, ceiling))
    passes = round(sum(tally.verify_passes for tally in tallies))
    return Acceptance(accept_length=length, interval=interval, replies=len(tallies), verify_passes=passes)


def difference(pairs: Sequence[tuple[AcceptedDrafts, AcceptedDrafts]]) -> Difference:
    """Return the first drafter's acceptance length minus the second's. Each pair holds their counts for one prompt."""
    first, second = zip(*pairs, strict=True)
    of_first, of_second = _shifts(first), _shifts(second)
    shifts = [of_first[prompt] - of_second[prompt] for prompt in of_first]
    gap, margin = _rate(first) - _rate(second), _margin(shifts)
    interval = None if margin is None else (gap - margin, gap + margin)
    return Difference(difference=gap, interval=interval, relative=gap / (1 + _rate(second)), prompts=len(pairs))


def ratio_interval(ratio: float, pairs: Sequence[tuple[AcceptedDrafts, AcceptedDrafts]]) -> tuple[float, float] | None:
    """Return the 95% interval around the ratio of two speeds, or None if there are too few prompts.

    A speed is a ratio of sums as well. So each pair holds one prompt's seconds in the place of the verify passes, and
    its tokens in the place of the accepted drafts.
    """
    first, second = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if len(pairs) < 2 or not (speed := _rate(first)) or not (other_speed := _rate(second)):
        return None
    of_first, of_second = _shifts(first), _shifts(second)
    margin = _margin([of_first[key] / speed - of_second[key] / other_speed for key in of_first.keys() & of_second])
    return None if margin is None else (ratio * exp(-margin), ratio * exp(margin))


def _rate(tallies: Sequence[AcceptedDrafts]) -> float:
    return sum(tally.accepted_drafts for tally in tallies) / sum(tally.verify_passes for tally in tallies)


def _shifts(tallies: Sequence[AcceptedDrafts]) -> dict[Hashable, float]:
    """Return, for each prompt, how far the acceptance length moves when that prompt is left out."""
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
