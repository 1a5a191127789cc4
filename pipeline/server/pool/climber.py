"""Finds a window's size from replies alone, for a server that does not tell its load.

By Little's law, throughput is the requests in flight times the tokens per second that one request sees. The climber
notes it for each size it has tried, and takes the smallest that does as well as any. A size that overfills the KV pool
looks good while its requests are young, so the size in use is measured again and again.
"""

import time
from statistics import fmean, linear_regression

SIZES = sorted({round(2 ** (step / 6)) for step in range(72)})  # what a trial moves along
GAIN = 1.015  # what a larger size must earn
COLLAPSE = 0.7  # a round ends early below this share of a smaller size's throughput
CHECK_EVERY = 16  # replies
LONGEST_REST = 32  # rounds between two trials


class Climber:
    def __init__(self) -> None:
        self._throughputs: dict[int, float] = {}  # by size
        self._is_doubling = True
        self._is_settling = False  # after a step down, the requests that remain are the large ones
        self._is_trying, self._tries_up = False, True
        self._rest, self._rested = 1, 0
        self._since = time.monotonic()
        self._replies: list[tuple[int, float]] = []  # tokens and seconds, of those that started in this round

    def step(self, size: int, started: float, tokens: int, mean_tokens: float) -> int:
        """Take note of one reply, and give the size to go on with."""
        if started < self._since:
            return size
        self._replies.append((tokens, time.monotonic() - started))
        if len(self._replies) % CHECK_EVERY:
            return size
        throughput = size * mean_tokens / _seconds_for(mean_tokens, self._replies)
        below = max((value for other, value in self._throughputs.items() if other < size), default=0)
        has_collapsed = throughput < COLLAPSE * below and not self._is_settling
        if len(self._replies) < size * (0.5 if self._is_doubling else 1.5) and not has_collapsed:
            return size
        self._since, self._replies = time.monotonic(), []
        if self._is_settling:
            self._is_settling = False
            return size
        self._throughputs = {other: value for other, value in self._throughputs.items() if other <= _above(size)}
        self._throughputs[size] = throughput
        self._is_doubling &= throughput > 1.1 * below
        return 2 * size if self._is_doubling else self._choose(size)

    def _choose(self, size: int) -> int:
        most = max(self._throughputs.values())
        best = min(other for other, value in self._throughputs.items() if value * GAIN >= most)
        if self._is_trying and best == size:
            self._rest = 1
        elif self._is_trying:
            self._tries_up, self._rest = not self._tries_up, min(2 * self._rest, LONGEST_REST)
        self._is_settling = best < size
        self._rested = self._rested + 1 if best == size else 0
        self._is_trying = self._rested > self._rest
        if not self._is_trying:
            return best
        self._rested = 0
        self._tries_up |= size == 1
        return _above(size) if self._tries_up else max(other for other in SIZES if other < size)


def _above(size: int) -> int:
    return next((other for other in SIZES if other > size), size)


def _seconds_for(tokens: float, replies: list[tuple[int, float]]) -> float:
    """The first replies to end are the short ones, to which a wait in the queue adds the most."""
    lengths, seconds = zip(*replies, strict=True)
    mean = fmean(seconds)
    if min(lengths) == max(lengths):
        return mean
    wait = min(max(linear_regression(lengths, seconds).intercept, 0), mean)
    return wait + (mean - wait) * tokens / fmean(lengths)
