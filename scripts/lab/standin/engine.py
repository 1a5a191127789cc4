"""A simulated GPU: limited slots, a fixed speed per request, and a KV pool that slows everything when overfull."""

import asyncio
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

TICK = 0.002
THRASH = 10  # 10% over the pool halves the speed


@dataclass(frozen=True)
class Hardware:
    slots: int = 4096
    speed: float = 0  # tokens per second for one request; 0 answers at once
    kv_tokens: int = 100_000_000
    max_queue: int | None = None


class Engine:
    def __init__(self, hardware: Hardware, clock: Callable[[], float] = time.monotonic) -> None:
        self.hardware = hardware
        self.waiting: deque[tuple[int, int, bool, Callable[[], object]]] = deque()
        self.running: list[tuple[float, int, float, Callable[[], object]]] = []  # a heap, by the step that ends each
        self.peak = self.started = 0
        self.generated = 0.0  # tokens, of finished and running requests
        self._step = 0.0  # tokens that a request has gained since the start
        self._base = 0.0  # the pool holds this, plus `_step` for each running request
        self._order = itertools.count()
        self._ticking: asyncio.Task[None] | None = None
        self._clock = clock
        self._ticked = clock()
        self._ramped = False
        self._since_ramp = [0.0, 0.0]  # seconds, and slot-seconds in use
        self._until_last_start = (0.0, 0.0)

    @property
    def used_tokens(self) -> int:
        return round(self._base + self._step * len(self.running))

    @property
    def busy(self) -> float | None:
        """The share of slots in use, from when they were first full until the last prompt's first turn started."""
        seconds, used = self._until_last_start
        return used / seconds / self.hardware.slots if seconds else None

    def is_full(self) -> bool:
        room = self.hardware.max_queue
        return room is not None and len(self.running) + len(self.waiting) >= self.hardware.slots + room

    async def generate(self, prompt_tokens: int, tokens: int, is_first_turn: bool) -> None:
        if not self.hardware.speed:
            return
        done = asyncio.Event()
        self.advance()
        self.submit(prompt_tokens, tokens, is_first_turn, done.set)
        if not self._ticking or self._ticking.done():
            self._ticking = asyncio.create_task(self._tick())
        await done.wait()

    def submit(self, prompt_tokens: int, tokens: int, is_first_turn: bool, done: Callable[[], object]) -> None:
        self.waiting.append((prompt_tokens, tokens, is_first_turn, done))
        self.peak = max(self.peak, len(self.running) + len(self.waiting))
        self._admit()

    async def _tick(self) -> None:
        while self.running:
            await asyncio.sleep(TICK)
            self.advance()

    def advance(self) -> None:
        seconds, self._ticked = self._clock() - self._ticked, self._clock()
        if self._ramped:
            self._since_ramp[0] += seconds
            self._since_ramp[1] += seconds * len(self.running)
        overfull = max(self.used_tokens / self.hardware.kv_tokens - 1, 0)
        steps = seconds * self.hardware.speed / (1 + THRASH * overfull)
        self._step += steps
        self.generated += steps * len(self.running)
        while self.running and self.running[0][0] <= self._step:
            _, _, base, done = heapq.heappop(self.running)
            self._base -= base
            done()
        self._admit()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.hardware.slots:
            prompt_tokens, tokens, is_first_turn, done = self.waiting.popleft()
            self._base += prompt_tokens - self._step
            heapq.heappush(self.running, (self._step + tokens, next(self._order), prompt_tokens - self._step, done))
            self.started += 1
            self._ramped |= len(self.running) == self.hardware.slots
            if is_first_turn and tokens > 64:  # not a probe
                self._until_last_start = (self._since_ramp[0], self._since_ramp[1])
