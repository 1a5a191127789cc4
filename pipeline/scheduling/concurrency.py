"""How many requests to keep at one server, and which limit holds its speed. This is pure.

SGLang admits only as many requests as its slots and its KV pool allow, and queues the rest at no cost. So
`--concurrency auto` has one aim: that a short queue of our requests stands at the server.

A server that refuses requests because its queue is full also gets a cap, even at a fixed concurrency.
"""

import math
from enum import StrEnum

from pipeline.client.load import RESERVE, Load

FIRST, MOST = 16, 2048  # requests
SHORTEST_QUEUE = 4
QUEUE_SHARE = 1 / 8  # of the running requests
LONGEST_QUEUE = 256  # for a fast server. Each waiting request costs the client a connection and its memory.
FIRST_STEP = 1 / 16  # requests, by which a cap rises in its first tick. The step doubles with each further one.
BUSY_CPU = 0.9  # of a core


class Concurrency:
    def __init__(self, fixed: int | None, most: int = MOST) -> None:
        self.is_fixed = fixed is not None
        self._most = most
        self._size = min(fixed or FIRST, most)
        self._queue: float = SHORTEST_QUEUE  # the length that is aimed at
        self._replies = 0  # since the last count
        self._counted_at = 0.0
        self._cap, self._step = math.inf, FIRST_STEP
        self._refusal: tuple[int, int] | None = None  # the last refusal, unless a reply has come since

    @property
    def can_grow(self) -> bool:
        return not self.is_fixed and self._size < self._most

    @property
    def limit(self) -> int:
        return int(min(self._size, self._cap))

    def on_count(self, in_flight: int, running: int, now: float) -> None:
        """The server has begun `running` of our requests, and the others wait."""
        per_second = self._replies / max(now - self._counted_at, 1)
        self._replies, self._counted_at = 0, now
        if self.is_fixed or in_flight + per_second < 0.9 * self._size:  # with too little work, the count shows nothing
            return
        # A second of work, so that a fast server outlasts a stall of the client.
        least = max(SHORTEST_QUEUE, QUEUE_SHARE * running, min(per_second, LONGEST_QUEUE))
        has_run_dry = in_flight - running < self._queue / 4
        self._queue = max(min(2 * self._queue, running) if has_run_dry else self._queue / 2, least)
        self._size = min(max(round(running + self._queue), FIRST), self._most)

    def on_reply(self) -> None:
        self._replies += 1
        self._refusal = None

    def on_refusal(self, accepted: int, prompt: int) -> None:
        """Note a 429 or 503, with `accepted` earlier requests at the server. Two such prompts show a full server."""
        if self._refusal and self._refusal[0] == accepted and self._refusal[1] != prompt:
            self._cap, self._step = max(accepted, 1), FIRST_STEP
        self._refusal = (accepted, prompt)

    def relax(self) -> None:
        """Raise the cap a little. Call this once a tick while the server makes progress."""
        self._cap += self._step
        self._step = min(2 * self._step, MOST)

    def on_return(self) -> None:
        """The server is back after a pause, so its refusals say nothing of its capacity."""
        self._cap = math.inf


class Bottleneck(StrEnum):
    """What held a server's speed. Each value continues the words "held by"."""

    KV_POOL = "the server's KV pool"
    SLOTS = "the server's slots"
    SERVER = "the server, where requests waited"
    CLIENT = "this client's CPU"
    CONCURRENCY = "--concurrency"
    WORK = "too few prompts to fill the server"


def bottleneck(load: Load | None, has_queue: bool, is_at_limit: bool, cpu_share: float) -> Bottleneck:
    """Return what holds the speed now. `has_queue`: some of our requests wait. `is_at_limit`: no more are allowed."""
    if load and load.waiting:
        if 0 < load.slots <= load.running:
            return Bottleneck.SLOTS
        is_pool_full = 0 < load.kv_tokens <= load.used_tokens + RESERVE * (load.running + 1)
        return Bottleneck.KV_POOL if is_pool_full else Bottleneck.SERVER
    if cpu_share >= BUSY_CPU:
        return Bottleneck.CLIENT
    if has_queue and not load:
        return Bottleneck.SERVER
    return Bottleneck.CONCURRENCY if is_at_limit else Bottleneck.WORK
