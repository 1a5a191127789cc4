"""How many requests to keep at one server.

`--concurrency auto` steers by the best signal that the server gives:

- With a load endpoint: grow until a short queue stands at the server, and stay within its KV pool.
- Without one, as behind a router: search for the best throughput. See throughput.py.

A server that refuses requests because its queue is full also gets a cap for a while, even at a fixed concurrency.
"""

import time
from collections import deque
from collections.abc import Callable

from pipeline.scheduling.throughput import ReplyRounds, StreamRounds
from pipeline.server.load import Load

MOST = 2048
FIRST = 16
KV_TARGET = 0.9
EARLY_REPLIES = 500  # until then the replies that have ended are shorter than those to come
LARGEST_GUESS = 8192  # tokens that a request is assumed to hold, at most, before its like has been seen
SHORTEST_QUEUE = 4
QUEUE_SECONDS = 1  # the least work that the queue holds, so that a fast server outlasts a stall of the client
LONGEST_QUEUE = 256  # each waiting request costs the client a connection and its memory
LENGTH_MEMORY = 0.999  # the mean length follows the last thousand replies or so
FULL_AFTER = 3  # this many refusals in a row mean that the server is full
LONGEST_CAP = 30  # seconds


class Concurrency:
    """The pool reports what it sees of one server, and keeps at most `limit` requests there."""

    def __init__(self, fixed: int | None, most: int = MOST, clock: Callable[[], float] = time.monotonic) -> None:
        self.is_fixed = fixed is not None
        self.is_growing = True  # the pool asks for the load more often meanwhile
        self.has_load = False
        self._most = most
        self._clock = clock
        self._size: float = min(fixed or FIRST, most)
        self._lengths = _Lengths()
        self._cap = _RefusalCap()
        self._by_load = _LoadControl()
        self._by_replies = ReplyRounds(clock())
        self._by_streams: StreamRounds | None = None  # made when the first streamed token arrives

    @property
    def limit(self) -> int:
        return self._cap.applied_to(int(self._size), self._clock())

    def excess(self, in_flight: int) -> int:
        """How many streams to take back and continue later, because the search has backed off far below them."""
        is_far_over = self._by_streams and not self.has_load and in_flight > 1.25 * self._size + SHORTEST_QUEUE
        return in_flight - int(self._size) if is_far_over else 0

    def on_refusal(self, in_flight: int) -> None:
        """The server answered 429 or 503. `in_flight` does not count that request."""
        self._cap.on_refusal(min(in_flight, self.limit), self._clock())
        if self._cap.is_confirmed and not self.is_fixed:
            self._resize(min(self._size, 1.3 * self._cap.level + 1))

    def on_recovery(self) -> None:
        """The server is back after an outage, so its refusals say nothing of its capacity."""
        self._cap = _RefusalCap()

    def on_reply(self, started: float, tokens: int, in_flight: int) -> None:
        self._cap.on_reply()
        if self.is_fixed:
            return
        now = self._clock()
        self._lengths.add(tokens)
        self._by_load.on_reply(now)
        if self.has_load:
            return
        if self._by_streams:
            self._by_streams.on_reply()
        elif in_flight + 1 >= 0.9 * self._size:
            self._resize(self._by_replies.on_reply(int(self._size), started, now, tokens, self._lengths.mean))

    def on_progress(self, tokens: int, in_flight: int, decoding: int) -> None:
        """The tokens streamed since the last call. `decoding` of the requests in flight have had their first."""
        if self.is_fixed or self.has_load:
            return
        if self._by_streams:
            self._resize(self._by_streams.on_progress(int(self._size), self._clock(), tokens, in_flight, decoding))
        elif tokens:
            self._by_streams = StreamRounds(self._clock())

    def on_load(self, load: Load, in_flight: int) -> None:
        if self.is_fixed:
            return
        size = self._by_load.next_size(self._size, load, in_flight, self._lengths)
        self.has_load = True
        self.is_growing = size > 1.2 * self._size or not load.running
        self._resize(size)

    def on_no_load(self) -> None:
        self.has_load = False
        self.is_growing = False

    def _resize(self, size: float) -> None:
        self._size = min(max(size, 1), self._most)


class _LoadControl:
    """The size that a load report calls for."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque()  # when each reply of the last QUEUE_SECONDS came

    def on_reply(self, now: float) -> None:
        self._recent.append(now)
        while self._recent[0] < now - QUEUE_SECONDS:
            self._recent.popleft()

    def next_size(self, size: float, load: Load, in_flight: int, lengths: "_Lengths") -> float:
        bounds = [self._for_a_short_queue(size, load, in_flight)]
        if load.kv_usage and load.running and in_flight:  # what the pool has room for now
            bounds.append(in_flight * KV_TARGET / load.kv_usage + 1)
        if load.kv_tokens and lengths.mean_held:  # what it has room for once young requests have grown
            bounds.append(load.kv_tokens / lengths.mean_held + 1)
        if load.kv_tokens and lengths.count < EARLY_REPLIES:
            bounds.append(load.kv_tokens / lengths.early_guess(load.kv_usage * load.kv_tokens) + 1)
        return min(bounds)

    def _for_a_short_queue(self, size: float, load: Load, in_flight: int) -> float:
        """Double while nothing waits. After that, go half of the way to the wanted queue with each report."""
        wanted = max(SHORTEST_QUEUE, load.running / 8, min(len(self._recent), LONGEST_QUEUE))
        half_way = size + (wanted - load.waiting) / 2
        if load.waiting > wanted:
            enough = load.running + wanted
            return min(size, max(half_way, enough))
        is_used_up = in_flight >= 0.9 * size
        has_arrived = load.running + load.waiting >= 0.7 * in_flight  # the report is not older than our requests
        if not (is_used_up and has_arrived):
            return size
        return half_way if load.waiting else 2 * size


class _Lengths:
    """Moving averages of the replies' lengths."""

    def __init__(self) -> None:
        self.count = 0
        self._replies = 0.0
        self._tokens = 0.0
        self._squares = 0.0

    def add(self, tokens: int) -> None:
        self.count += 1
        self._replies = LENGTH_MEMORY * self._replies + 1
        self._tokens = LENGTH_MEMORY * self._tokens + tokens
        self._squares = LENGTH_MEMORY * self._squares + tokens**2

    @property
    def mean(self) -> float:
        return self._tokens / self._replies

    @property
    def mean_held(self) -> float:
        """Output tokens in the KV pool for each running request. A reply of n tokens holds about n / 2 for n steps."""
        return self._squares / 2 / self._tokens if self._tokens else 0

    def early_guess(self, unfinished_tokens: float) -> float:
        """Like `mean_held`, from the tokens that it took for each reply to end. Long requests count while they run."""
        mean = (self._tokens + unfinished_tokens) / (self._replies + 1)
        return min(max(mean / 2, 1), LARGEST_GUESS)


class _RefusalCap:
    """Holds the limit at the level where the server refused, first for a second, then for twice as long each time.

    A lone refusal sets no cap: it may be the prompt's doing, and a full server refuses the next request too.
    """

    def __init__(self) -> None:
        self.level = 0
        self._refusals = 0  # in a row
        self._refused_at = 0  # the requests in flight at the last one
        self._seconds = 0
        self._until = 0.0

    @property
    def is_confirmed(self) -> bool:
        """Whether the server refused at this level again after a cap had ended."""
        return self._seconds > 1

    def applied_to(self, size: int, now: float) -> int:
        return min(size, self.level) if now < self._until else size

    def on_reply(self) -> None:
        self._refusals = 0

    def on_refusal(self, in_flight: int, now: float) -> None:
        has_accepted_more = in_flight > self._refused_at
        self._refusals = 1 if has_accepted_more else self._refusals + 1
        self._refused_at = in_flight
        if self._refusals < FULL_AFTER:
            return
        if now >= self._until:
            is_repeat = now < self._until + LONGEST_CAP and in_flight <= 1.3 * self.level + 1
            self._seconds = min(2 * self._seconds, LONGEST_CAP) if is_repeat and self._seconds else 1
            self._until = now + self._seconds
        self.level = max(in_flight, 1)
