"""The mean length of a dataset's conversations, from a sample in which the longest may not have ended yet.

Lengths are taken to be roughly log-normal. That assumption only completes the unfinished conversations: the ones that
have ended count as they are.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

USUAL_SPREAD = 1.0  # the standard deviation of log lengths, where a sample is too small to show its own
USUAL_SPREAD_WEIGHT = 3  # conversations
ERRORS_IN_RANGE = 2  # standard errors to each side. Skewed lengths make that about nine times in ten.
GUESS_ERROR = 0.3  # of the tokens that unfinished conversations are expected to add
FIT_STEPS = 50
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Estimate:
    """A value with a range that holds the truth about nine times in ten."""

    expected: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, standard_error: float) -> "Estimate":
        """The range reaches further up than down, since a sample more often misses the rare long replies."""
        factor = math.exp(ERRORS_IN_RANGE * standard_error / value) if value else 1
        return cls(value, value / factor, value * factor)

    @classmethod
    def total(cls, parts: Iterable["Estimate"]) -> "Estimate":
        """The parts' errors are independent, so they partly cancel."""
        parts = list(parts)
        expected = sum(part.expected for part in parts)
        below = math.hypot(*(part.expected - part.low for part in parts))
        above = math.hypot(*(part.high - part.expected for part in parts))
        return cls(expected, expected - below, expected + above)

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.expected * factor, self.low * factor, self.high * factor)

    def plus(self, known: float) -> "Estimate":
        return Estimate(self.expected + known, self.low + known, self.high + known)


def mean_length(ended: Sequence[int], unfinished: Sequence[int], longest: float) -> Estimate:
    """`unfinished` holds the tokens that conversations have so far. None is expected to grow past `longest`."""
    mu, sigma = _fit_log_normal(ended, unfinished)
    completed = [_expected_length(so_far, max(longest, so_far), mu, sigma) for so_far in unfinished]
    lengths = np.array([*ended, *completed], float)
    mean = float(lengths.mean())
    squares = float(((lengths - mean) ** 2).sum()) + USUAL_SPREAD_WEIGHT * _usual_variance(mean)
    sampling_error = math.sqrt(squares / (len(lengths) - 1 + USUAL_SPREAD_WEIGHT) / len(lengths))
    guess_error = GUESS_ERROR * (sum(completed) - sum(unfinished)) / len(lengths)
    return Estimate.around(mean, math.hypot(sampling_error, guess_error))


def mean_of_unknown_spread(mean: float, count: int) -> Estimate:
    return Estimate.around(mean, math.sqrt(_usual_variance(mean) / count))


def _usual_variance(mean: float) -> float:
    return mean**2 * math.expm1(USUAL_SPREAD**2)


def _fit_log_normal(ended: Sequence[int], unfinished: Sequence[int]) -> tuple[float, float]:
    """The mean and the deviation of log lengths, by expectation-maximisation for censored data."""
    exact = np.log(np.maximum(ended, 1))
    bounds = [math.log(max(so_far, 1)) for so_far in unfinished]
    count = len(exact) + len(bounds)
    exact_sum, exact_squares = float(exact.sum()), float((exact**2).sum())
    mu, sigma = (exact_sum + sum(bounds)) / count, USUAL_SPREAD
    for _ in range(FIT_STEPS):
        total, squares = exact_sum, exact_squares
        for bound in bounds:  # add the first two moments of a normal variable that is known to exceed `bound`
            hazard = _hazard((bound - mu) / sigma)
            total += mu + sigma * hazard
            squares += mu**2 + sigma**2 + sigma * (bound + mu) * hazard
        mu = total / count
        deviations = max(squares - count * mu**2, 0) + USUAL_SPREAD_WEIGHT * USUAL_SPREAD**2
        sigma = math.sqrt(deviations / (count + USUAL_SPREAD_WEIGHT))
    return mu, sigma


def _expected_length(so_far: int, longest: float, mu: float, sigma: float) -> float:
    """The mean of a log-normal length that is known to exceed `so_far`, and is cut at `longest`."""
    start = (math.log(max(so_far, 1)) - mu) / sigma
    end = (math.log(max(longest, 1)) - mu) / sigma
    if _tail(start) < 1e-9:
        return so_far
    uncut = math.exp(mu + sigma**2 / 2) * (_tail(start - sigma) - _tail(end - sigma))
    return (uncut + longest * _tail(end)) / _tail(start)


def _tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _hazard(z: float) -> float:
    return _NORMAL.pdf(z) / _tail(z) if z < 30 else z
