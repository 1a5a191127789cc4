"""How many requests to keep at one server.

With a load endpoint: enough for a short queue, and no more than its KV pool holds. Without one, the climber decides.
"""

import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from pipeline.server.pool.climber import Climber

MOST = 2048
FIRST = 16
KV_TARGET = 0.9
QUEUE_SECONDS = 1  # the least work that the queue holds, so that a fast server outlasts a stall of the client
LONGEST_QUEUE = 256  # each waiting request costs the client a connection and its memory
REFUSAL_MEMORY = 30  # seconds for which a 503 caps the window


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_usage: float
    kv_tokens: int  # the pool's size; 0 where the server does not say

    @classmethod
    def parse(cls, reply: Any) -> "Load":
        """/v1/loads or /get_load: an entry for each data-parallel rank."""
        ranks = reply["loads"] if isinstance(reply, dict) else reply
        waiting = sum(rank["num_waiting_reqs"] for rank in ranks)
        running = sum(
            rank.get("num_running_reqs", rank.get("num_reqs", 0) - rank["num_waiting_reqs"]) for rank in ranks
        )
        pool = sum(rank.get("max_total_num_tokens", 0) for rank in ranks)
        return cls(running, waiting, max(rank.get("token_usage", 0) for rank in ranks), pool)


class Concurrency:
    def __init__(self, fixed: int | None, most: int = MOST) -> None:
        self.is_fixed = fixed is not None
        self.has_load = False
        self.is_growing = True
        self._most = most
        self._size: float = min(fixed or FIRST, most)
        self._refused_above, self._refused_until = 0, 0.0
        self._climber = Climber()
        self._token_steps = self._steps = self._replies = 0.0
        self._recent: deque[float] = deque()  # when each reply of the last QUEUE_SECONDS came

    @property
    def limit(self) -> int:
        if self._refused_until and time.monotonic() < self._refused_until:
            return min(int(self._size), self._refused_above)
        return int(self._size)

    def on_refusal(self, in_flight: int) -> None:
        self._refused_above = max(min(in_flight, self.limit), 1)
        self._refused_until = time.monotonic() + min(REFUSAL_MEMORY, 1 + self._refused_above)
        if not self.is_fixed:
            self._resize(min(self._size, self._refused_above * 1.3 + 1))

    def on_recovery(self) -> None:
        self._refused_until = 0

    def on_no_load(self) -> None:
        self.has_load = self.is_growing = False

    def on_progress(self, tokens: int, in_flight: int, decoding: int) -> None:
        """Streamed tokens. So far the limit follows whole replies only."""

    def on_reply(self, started: float, tokens: int, in_flight: int) -> None:
        if self.is_fixed:
            return
        self._recent.append(now := time.monotonic())
        while self._recent[0] < now - QUEUE_SECONDS:
            self._recent.popleft()
        # A reply of n tokens holds n / 2 of them in the pool, on average, for n steps.
        self._token_steps = 0.999 * self._token_steps + tokens * tokens / 2
        self._steps = 0.999 * self._steps + tokens
        self._replies = 0.999 * self._replies + 1
        if not self.has_load and in_flight + 1 >= 0.9 * self._size:
            self._resize(self._climber.step(int(self._size), started, tokens, self._steps / self._replies))

    def on_load(self, load: Load, in_flight: int) -> None:
        self.has_load = True
        size, queue = self._size, max(4, load.running / 8, min(len(self._recent), LONGEST_QUEUE))
        if load.waiting > queue:
            size = min(size, max(load.running + queue, size - (load.waiting - queue) / 2))
        elif in_flight >= 0.9 * size and load.running + load.waiting >= 0.7 * in_flight:
            size += (queue - load.waiting) / 2 if load.waiting else size
        if load.kv_usage and load.running:
            size = min(size, in_flight * KV_TARGET / load.kv_usage + 1 if in_flight else size)
        if load.kv_tokens and self._token_steps:  # young requests look small, and will grow
            size = min(size, load.kv_tokens * self._steps / self._token_steps + 1)
        self.is_growing = size > 1.2 * self._size or not load.running
        self._resize(size)

    def _resize(self, size: float) -> None:
        self._size = min(max(size, 1), self._most)


Window = Concurrency
