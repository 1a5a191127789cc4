"""A simulated GPU: limited slots, a fixed speed per request, and a KV pool that slows everything when overfull.

All running requests gain tokens at the same rate. So one counter, `_step`, stands for all of them, and a heap says
at which step each request needs attention. A tick costs the same with one request as with a thousand.
"""

import asyncio
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

SHORTEST_TICK, LONGEST_TICK = 0.002, 0.02
THRASH = 10  # 10% over the pool halves the speed
PROBE_TOKENS = 64  # a reply of this length or less is taken for a probe


@dataclass(frozen=True)
class Hardware:
    slots: int = 4096
    speed: float = 0  # tokens per second for one request; 0 answers at once
    kv_tokens: int = 100_000_000
    max_queue: int | None = None
    head_start: int = 0  # tokens that a request has at once, so that a benchmark need not wait for them


@dataclass(eq=False)
class Job:
    """One request in the engine."""

    prompt_tokens: int
    tokens: int
    is_first_turn: bool
    on_done: Callable[[], object]
    first_step: float | None = None  # None while it is queued
    final_count: int | None = None  # the tokens it had made when it finished or was aborted
    awaited: int = 0  # `reached` is set when it has made this many tokens
    reached: asyncio.Event | None = None


class Engine:
    def __init__(
        self,
        hardware: Hardware,
        clock: Callable[[], float] = time.monotonic,
        is_frozen: Callable[[], bool] = lambda: False,
    ) -> None:
        self.hardware = hardware
        self.waiting: deque[Job] = deque()
        self.running: set[Job] = set()
        self.peak = self.started = 0
        self.generated = 0.0  # tokens, of finished and running requests
        self._step = 0.0  # the tokens that a request would have if it had run from the start
        self._base = 0.0  # the KV pool holds this, plus `_step` for each running request
        self._alarms: list[tuple[float, int, Job, int]] = []  # a heap of (step, tie-breaker, job, its tokens by then)
        self._order = itertools.count()
        self._ticking: asyncio.Task[None] | None = None
        self._clock = clock
        self._is_frozen = is_frozen
        self._ticked = clock()
        self._was_full = False
        self._seconds = self._slot_seconds = 0.0  # since the slots were first full
        self._busy: float | None = None

    @property
    def used_tokens(self) -> int:
        return round(self._base + self._step * len(self.running))

    @property
    def busy(self) -> float | None:
        """The share of slots in use, from when they were first full until the last prompt's first turn started."""
        return self._busy

    def is_full(self) -> bool:
        room = self.hardware.max_queue
        return room is not None and len(self.running) + len(self.waiting) >= self.hardware.slots + room

    def made(self, job: Job) -> int:
        """The tokens that `job` has so far."""
        if job.final_count is not None:
            return job.final_count
        return 0 if job.first_step is None else min(int(self._step - job.first_step), job.tokens)

    def submit(self, prompt_tokens: int, tokens: int, is_first_turn: bool, done: Callable[[], object] = int) -> Job:
        job = Job(prompt_tokens, tokens, is_first_turn, done)
        self.waiting.append(job)
        self.peak = max(self.peak, len(self.running) + len(self.waiting))
        self._admit()
        return job

    async def reach(self, job: Job, tokens: int) -> None:
        """Wait until `job` has made this many tokens."""
        if job.final_count is not None or (job.first_step is not None and self.made(job) >= tokens):
            return
        job.awaited, job.reached = tokens, asyncio.Event()
        self._set_alarm(job, tokens)
        if not self._ticking or self._ticking.done():
            self._ticking = asyncio.create_task(self._tick())
        await job.reached.wait()

    def abort(self, job: Job) -> None:
        if job in self.running:
            self._release(job, self.made(job))
            self._admit()
        elif job.final_count is None:
            self.waiting.remove(job)
            job.final_count = 0

    def advance(self) -> None:
        """Catch up with the clock."""
        now = self._clock()
        seconds, self._ticked = now - self._ticked, now
        if self._is_frozen():
            return
        if self._was_full:
            self._seconds += seconds
            self._slot_seconds += seconds * len(self.running)
        overfull = max(self.used_tokens / self.hardware.kv_tokens - 1, 0)
        steps = seconds * self.hardware.speed / (1 + THRASH * overfull)
        self._step += steps
        self.generated += steps * len(self.running)
        while self._alarms and self._alarms[0][0] <= self._step:
            _, _, job, tokens = heapq.heappop(self._alarms)
            if job in self.running:
                self._ring(job, tokens)
        self._admit()

    async def _tick(self) -> None:
        one_token = 1 / self.hardware.speed if self.hardware.speed else LONGEST_TICK
        while self.running or self.waiting:
            await asyncio.sleep(min(max(one_token, SHORTEST_TICK), LONGEST_TICK))
            self.advance()

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.hardware.slots and not self._is_frozen():
            job = self.waiting.popleft()
            head_start = min(self.hardware.head_start, job.tokens)
            job.first_step = self._step - head_start
            self._base += job.prompt_tokens - job.first_step
            self.generated += head_start
            self.running.add(job)
            self.started += 1
            self._was_full |= len(self.running) == self.hardware.slots
            if job.is_first_turn and job.tokens > PROBE_TOKENS and self._seconds:
                self._busy = self._slot_seconds / self._seconds / self.hardware.slots
            if not self.hardware.speed:
                self._ring(job, job.tokens)
                continue
            self._set_alarm(job, job.tokens)
            if job.reached:
                self._set_alarm(job, job.awaited)

    def _set_alarm(self, job: Job, tokens: int) -> None:
        if job.first_step is not None:
            heapq.heappush(self._alarms, (job.first_step + tokens, next(self._order), job, tokens))

    def _ring(self, job: Job, tokens: int) -> None:
        if job.reached and tokens >= job.awaited:
            job.reached.set()
        if tokens >= job.tokens:
            self._release(job, job.tokens)
            job.on_done()

    def _release(self, job: Job, tokens: int) -> None:
        """Free its slot. `generated` counted fractions of tokens for it, and now counts exactly `tokens`."""
        assert job.first_step is not None
        self.running.remove(job)
        self._base -= job.prompt_tokens - job.first_step
        self.generated += tokens - (self._step - job.first_step)
        job.final_count = tokens
