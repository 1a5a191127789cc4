"""Find the best number of requests for a server that does not tell its load, by measuring its throughput.

The search keeps one size for a round, measures it, and then takes one of these steps:

1. Slow start: grow for as long as twice the requests give more throughput.
2. Settle: take the smallest size that is expected to do as well as any.
3. Probe: after a rest, try the next size up or down. A probe that fails doubles the rest and turns the direction.
4. Back off: if a round is far slower than a smaller size would be, end it early and shrink by 30% or more.

A size that overfills the KV pool looks good while its requests are young. So the size in use is measured again in every
round, and after slow start a round lasts until its requests have been replaced.
"""

from bisect import bisect_left, bisect_right
from statistics import fmean, linear_regression

SIZES = sorted({round(2 ** (step / 6)) for step in range(72)})  # about 12% apart
PROBE_GAIN = 1.015  # what a larger size must earn
SLOW = 0.9  # below this share of a smaller size's throughput, a size is too large
COLLAPSE = 0.7  # and below this share, the search backs off
BACK_OFF = 0.7  # to this share of the size, or less
LONGEST_REST = 8  # rounds between two probes
ROUND_REPLIES = 1.5  # after slow start, a round lasts this many replies for each request in flight
LEAST_REPLIES = 16

SAFE_SIZE = 128  # up to here, growth need not wait for requests to age
DOUBLING_SECONDS = 90
GROWTH_PER_REPLY = 2.5


def paced(size: float, seconds: float, replies: int) -> float:
    """How far `size` may grow after this many seconds and replies.

    Young requests hold little of the KV pool, and a request that has been sent cannot be taken back. At this pace the
    pool fills, and shows it, while the requests in flight are still few enough to end without much harm.
    """
    by_time = size * 2 ** min(seconds / DOUBLING_SECONDS, 1)
    by_replies = size + GROWTH_PER_REPLY * replies
    return max(by_time, by_replies)


def size_above(size: int) -> int:
    return SIZES[min(bisect_right(SIZES, size), len(SIZES) - 1)]


def size_below(size: int) -> int:
    return SIZES[max(bisect_left(SIZES, size) - 1, 0)]


def _backed_off(size: int) -> int:
    return size_below(round(BACK_OFF * size) + 1)


class Search:
    """What each size is expected to give, and which to try next."""

    def __init__(self, clear_gain: float) -> None:
        """A throughput `clear_gain` times another is taken to be higher, and not just measured so."""
        self.is_slow_start = True
        self._clear_gain = clear_gain
        self._speeds: dict[int, float] = {}  # by size, the tokens per second of one request
        self._last_round = (0, 0.0)  # its size and throughput
        self._is_probing = False
        self._probes_up = True
        self._rest = 1  # rounds to wait before the next probe
        self._rested = 0

    def best_below(self, size: int) -> float:
        return max((other * speed for other, speed in self._speeds.items() if other < size), default=0)

    def expects_more_above(self, size: int) -> bool:
        return self._smallest_of_the_best() > size

    def next_size(self, size: int, throughput: float, larger: int) -> int:
        """End a round. Slow start goes on to `larger`, and ends if that is no larger than `size`."""
        self._forget_outdated(size, throughput)
        self._record(size, throughput / size)
        if self.is_slow_start and larger > size and self._doubling_paid(size, throughput):
            return larger
        self.is_slow_start = False
        best = self._smallest_of_the_best()
        if self._is_probing:
            self._end_probe(has_won=best == size)
        if best == size:
            return self._rest_or_probe(size)
        self._rested = 0
        if best > size:
            return size_above(size)  # what is known of larger sizes may be old, so go up step by step
        has_collapsed = throughput < COLLAPSE * self.best_below(size)
        return min(best, _backed_off(size)) if has_collapsed else best

    def _forget_outdated(self, size: int, throughput: float) -> None:
        """If a step up has paid, no smaller size is better. Any that seems so was measured on a faster server."""
        last_size, last_throughput = self._last_round
        if size > last_size and throughput > self._clear_gain * last_throughput:
            for smaller, speed in self._speeds.items():
                if smaller < last_size:
                    self._speeds[smaller] = min(speed, last_throughput / smaller)
        self._last_round = (size, throughput)

    def _record(self, size: int, speed: float) -> None:
        """A request is never faster in a larger batch, so one measurement also bounds the other sizes."""
        for smaller in {*SIZES, *self._speeds}:
            if smaller < size:
                self._speeds[smaller] = max(self._speeds.get(smaller, 0), speed)
        for larger, known in self._speeds.items():
            if larger > size:
                self._speeds[larger] = min(known, speed)
        self._speeds[size] = speed

    def _doubling_paid(self, size: int, throughput: float) -> bool:
        at_half = self.best_below(size // 2 + 2)  # SIZES are rounded, so half of one may be just under another
        has_fallen = throughput < SLOW * self.best_below(size)
        return throughput > self._clear_gain * at_half and not has_fallen

    def _smallest_of_the_best(self) -> int:
        most = max(size * speed for size, speed in self._speeds.items())
        return min(size for size, speed in self._speeds.items() if size * speed * PROBE_GAIN >= most)

    def _rest_or_probe(self, size: int) -> int:
        self._rested += 1
        if self._rested <= self._rest:
            return size
        self._is_probing = True
        self._rested = 0
        return size_above(size) if self._probes_up or size == 1 else size_below(size)

    def _end_probe(self, has_won: bool) -> None:
        self._is_probing = False
        if has_won:
            self._rest = 0
        else:
            self._rest = min(2 * self._rest + 1, LONGEST_REST)
            self._probes_up = not self._probes_up


class ReplyRounds:
    """Measures from whole replies. By Little's law, throughput is the size times the speed that one request sees."""

    def __init__(self, now: float) -> None:
        self._search = Search(clear_gain=1.1)
        self._start_round(now, is_settling=False)

    def _start_round(self, now: float, is_settling: bool) -> None:
        self._started = now
        self._is_settling = is_settling  # after a step down the largest requests remain, so one round is not counted
        self._replies: list[tuple[int, float]] = []  # tokens and seconds, of the requests that began in this round

    def on_reply(self, size: int, started: float, now: float, tokens: int, mean_tokens: float) -> int:
        """The size to go on with."""
        if started < self._started or now <= started or not tokens:
            return size
        self._replies.append((tokens, now - started))
        if len(self._replies) % LEAST_REPLIES:
            return size
        throughput = size * mean_tokens / self._seconds_for(mean_tokens)
        has_collapsed = throughput < COLLAPSE * self._search.best_below(size) and not self._is_settling
        wanted = size * (0.5 if self._search.is_slow_start else ROUND_REPLIES)
        if len(self._replies) < wanted and not has_collapsed:
            return size
        chosen = size if self._is_settling else self._search.next_size(size, throughput, 2 * size)
        self._start_round(now, is_settling=chosen < size)
        return chosen

    def _seconds_for(self, tokens: float) -> float:
        """How long a reply of this length takes: a wait in the queue, and then a time for each token.

        The two are fitted apart, because the first replies to end are short, and the wait weighs most on those.
        """
        lengths, seconds = zip(*self._replies, strict=True)
        mean_seconds = fmean(seconds)
        if min(lengths) == max(lengths):
            return mean_seconds
        wait = min(max(linear_regression(lengths, seconds).intercept, 0), mean_seconds)
        return wait + (mean_seconds - wait) * tokens / fmean(lengths)


class StreamRounds:
    """Measures from tokens as they arrive, so neither slow start nor backing off waits for a reply to end."""

    CHECK_TOKENS = 192  # for each request: three chunks of a stream
    CHECK_SECONDS = 1

    def __init__(self, now: float) -> None:
        self._search = Search(clear_gain=1.05)
        self._last_call = now
        self._start_round(now)

    def _start_round(self, now: float) -> None:
        self._started = now
        self._replies = 0
        self._decoding = 0
        self._restart_measuring()

    def _restart_measuring(self) -> None:
        self._totals = [(0.0, 0)]  # seconds and tokens so far, at each call
        self._checked = 0  # the index in `_totals` of the last check
        self._was_slow = False

    def on_reply(self) -> None:
        self._replies += 1

    def on_progress(self, size: int, now: float, tokens: int, in_flight: int, decoding: int) -> int:
        """The size to go on with."""
        seconds = now - self._last_call
        self._last_call = now
        if not 0.9 * size <= in_flight <= size:  # too little work, or the requests of a larger size are still there
            return size
        if self._search.is_slow_start and size < SAFE_SIZE and decoding >= 0.9 * size:
            self._start_round(now)
            return min(2 * size, SAFE_SIZE)
        if decoding > 1.05 * self._decoding:  # new requests are still being prefilled, which holds up the others
            self._decoding = decoding
            self._restart_measuring()
            return size
        self._totals.append((self._totals[-1][0] + seconds, self._totals[-1][1] + tokens))
        has_long_queue = in_flight - decoding > max(decoding / 2, 4)
        larger = size if has_long_queue else size_above(size_above(size))  # slow start's next step: a quarter more
        throughput = self._result(size, larger, now, decoding)
        if throughput is None:
            return size
        self._start_round(now)
        return self._search.next_size(size, throughput, larger)

    def _result(self, size: int, larger: int, now: float, decoding: int) -> float | None:
        """The round's throughput once it is over. Two slow checks in a row end it early."""
        if self._is_check_due(decoding):
            recent = self._throughput_since(self._checked)
            self._checked = len(self._totals) - 1
            is_slow = recent < SLOW * self._search.best_below(size)
            if is_slow and self._was_slow:
                return recent
            if self._was_slow:  # one slow check is a hiccup, and must not count against this size
                self._restart_measuring()
            self._was_slow = is_slow
        if self._was_slow or not self._checked:
            return None
        if self._search.is_slow_start or self._search.expects_more_above(size):
            is_over = paced(size, now - self._started, self._replies) >= larger
        else:
            is_over = self._replies >= max(ROUND_REPLIES * size, LEAST_REPLIES)
        return self._throughput_since(0) if is_over else None

    def _is_check_due(self, decoding: int) -> bool:
        seconds_then, tokens_then = self._totals[self._checked]
        seconds, tokens = self._totals[-1]
        has_lasted = seconds - seconds_then >= self.CHECK_SECONDS
        return has_lasted and tokens - tokens_then >= self.CHECK_TOKENS * max(decoding, 1)

    def _throughput_since(self, index: int) -> float:
        """Requests that began together send their chunks together. A fitted slope evens that out."""
        seconds, tokens = zip(*self._totals[index:], strict=True)
        return linear_regression(seconds, tokens).slope
