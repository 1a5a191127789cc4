"""A simulated GPU with a scheduler that follows the source code of SGLang 0.5.23.

- Requests wait in one first-come, first-served queue. A request is admitted when a slot is free and the KV pool has
  room for the request, after a reserve has been set aside for each running reply.
- No request decodes during a prefill.
- When the KV pool overflows, the reply with the fewest tokens is retracted: it goes to the back of the queue.

All running requests gain tokens at the same rate, so one counter, `_step`, tracks the progress of all of them. A heap
of alarms holds the steps at which a request ends or reaches a length that a caller waits for. The engine jumps from
event to event, so it also works on a virtual clock.
"""

import asyncio
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

SHORTEST_TICK = 0.002  # seconds
PROBE_TOKENS = 64  # a reply of this length or less is assumed to answer a probe
RESERVE = 4096  # the most tokens that are reserved for a running reply, before scaling by `Engine._ratio`
FIRST_RATIO, LEAST_RATIO, RATIO_STEPS = 0.7, 0.098, 600
RETRACT_STEPS = 20
OTHERS_PROMPT, OTHERS_REPLY = 500, 2500  # mean lengths, in tokens, of another client's requests


@dataclass(frozen=True)
class Hardware:
    slots: int = 4096
    speed: float = 0  # tokens per second for a request that runs alone; 0 answers at once
    kv_tokens: int = 100_000_000
    max_queue: int | None = None
    head_start: int = 0  # tokens that each reply gets at once, so that a benchmark need not wait for them
    batch_cost: float = 0  # in a batch of n, each request is n ** batch_cost times slower
    prefill_speed: float = math.inf  # tokens per second
    compile_seconds: float = 0  # a single pause to compile kernels, at the first request that is not a probe
    others: int = 0  # requests that another client keeps open


# Kimi-K2.6 on eight RTX PRO 6000, as published by local-inference-lab/rtx6kpro: 963 tokens/s in a batch of 32 and 1,518
# in one of 64. The pool's size is an estimate for --mem-fraction-static 0.85.
KIMI = Hardware(speed=107, batch_cost=0.365, kv_tokens=125_000, prefill_speed=7000)


@dataclass(eq=False)
class Job:
    """One request in the engine."""

    prompt_tokens: int
    tokens: int
    max_tokens: int
    is_first_turn: bool = False
    is_others: bool = False
    # The value of `Engine._step` at which the job had no tokens; None unless it is running.
    first_step: float | None = None
    held: int = 0  # the tokens generated so far; only valid while the job is not running
    has_ended: bool = False
    awaited: int = 0  # `reached` is set when the job has generated this many tokens
    reached: asyncio.Event | None = None


class Engine:
    """The scheduler and its GPU. Create the engine on the event loop that will run it.

    Nothing is generated while `is_frozen()` is true. While it has requests, the engine checks that at least every
    `poll` seconds.
    """

    def __init__(self, hardware: Hardware, is_frozen: Callable[[], bool], poll: float) -> None:
        self.hardware = hardware
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}
        self.peak = self.started = self.retractions = 0
        # The mean share of slots in use, from when all slots were first taken until the latest first turn started.
        self.busy: float | None = None
        self._loop = asyncio.get_running_loop()
        self._is_frozen, self._poll = is_frozen, poll
        self._ended_tokens = 0
        self._step = 0.0  # the tokens that a request would have if it had run from the start
        self._base = 0.0  # the KV pool's usage is `_base`, plus `_step` for each running request
        self._ratio = FIRST_RATIO
        self._is_batch_full = False  # as in SGLang, admission is tried again only when the batch has shrunk
        self._stall = 0.0  # seconds until decoding goes on
        self._has_compiled = False
        self._alarms: list[tuple[float, int, Job, float, int]] = []  # step, tie-breaker, job, its first_step, tokens
        self._order = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._ticked = self._loop.time()
        self._was_full = False
        self._seconds = self._slot_seconds = 0.0  # since the slots were first full
        self._random = Random(0)
        for _ in range(hardware.others):
            self._queue_anothers_request()

    @property
    def used_tokens(self) -> int:
        return round(self._base + self._step * len(self.running))

    @property
    def jobs(self) -> list[Job]:
        """Return the running and the waiting jobs. This is safe to call from another thread."""
        return [*self.running.copy(), *self.waiting.copy()]

    @property
    def generated(self) -> int:
        """Return the tokens generated for finished and unfinished requests, not counting the other client's."""
        return self._ended_tokens + sum(self.made(job) for job in self.jobs if not job.is_others)

    def is_full(self) -> bool:
        room = self.hardware.max_queue
        return room is not None and len(self.running) + len(self.waiting) >= self.hardware.slots + room

    def made(self, job: Job) -> int:
        """Return the number of tokens that `job` has generated so far."""
        first_step = job.first_step
        return job.held if first_step is None else min(int(self._step - first_step + 1e-6), job.tokens)

    def submit(self, job: Job) -> None:
        self.advance()
        self.waiting.append(job)
        self.peak = max(self.peak, len(self.running) + len(self.waiting))
        self.advance()

    async def reach(self, job: Job, tokens: int) -> None:
        """Wait until `job` has generated this many tokens."""
        if job.has_ended or (job.first_step is not None and self.made(job) >= tokens):
            return
        job.awaited, job.reached = tokens, asyncio.Event()
        self._set_alarm(job, tokens)
        self._set_timer()
        await job.reached.wait()

    def abort(self, job: Job) -> None:
        if not job.has_ended:
            self.advance()
        if not job.has_ended:
            if job.first_step is None:
                self.waiting.remove(job)
            self._end(job)
            self.advance()

    def advance(self) -> None:
        """Simulate the time that has passed since the last call, one event at a time."""
        seconds, self._ticked = self._loop.time() - self._ticked, self._loop.time()
        while not self._is_frozen():
            self._admit()
            stalled = min(self._stall, seconds)
            self._stall -= stalled
            seconds -= self._pass(stalled)
            if self._stall or not self.running:
                break
            needed = self._steps_to_next_event() / self._speed
            self._decode(self._pass(min(needed, seconds)) * self._speed)
            if needed > seconds:
                break
            seconds -= needed
            self._handle_event()
        self._set_timer()

    @property
    def _speed(self) -> float:
        return self.hardware.speed / len(self.running) ** self.hardware.batch_cost

    def _set_timer(self) -> None:
        if not self.running and not self.waiting:
            return
        wait = self._poll
        if self.running and not self._is_frozen():
            wait = min(self._stall + self._steps_to_next_event() / self._speed, wait)
        when = self._ticked + max(wait, SHORTEST_TICK)
        if self._timer is None or when < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = None
        self.advance()

    def _pass(self, seconds: float) -> float:
        if self._was_full:
            self._seconds += seconds
            self._slot_seconds += seconds * len(self.running)
        return seconds

    def _steps_to_next_event(self) -> float:
        return max(min(self._alarms[0][0] - self._step, self._steps_to_overflow()), 0)

    def _steps_to_overflow(self) -> float:
        count = len(self.running)
        return (self.hardware.kv_tokens - self._base) / count - self._step if count > 1 else math.inf

    def _decode(self, steps: float) -> None:
        self._step += steps
        self._ratio = max(self._ratio - steps * (FIRST_RATIO - LEAST_RATIO) / RATIO_STEPS, LEAST_RATIO)

    def _handle_event(self) -> None:
        if self._steps_to_overflow() < self._alarms[0][0] - self._step:
            self._retract()
            return
        _, _, job, first_step, tokens = heapq.heappop(self._alarms)
        if job.first_step == first_step:
            self._ring(job, tokens)

    def _admit(self) -> None:
        if self._is_batch_full or not self.waiting:
            return
        room: float = self.hardware.kv_tokens - self.used_tokens - RESERVE * len(self.running)
        if room < 100 * RESERVE:  # with more room than that, the exact reserve changes nothing
            room += sum(RESERVE - self._ratio * self._to_come(job) for job in self.running)
        while self.waiting:
            job = self.waiting[0]
            room -= job.prompt_tokens + job.held + self._to_come(job)
            if len(self.running) >= self.hardware.slots or (room <= 0 and self.running):
                self._is_batch_full = True
                return
            self._start(self.waiting.popleft())

    def _to_come(self, job: Job) -> int:
        return min(job.max_tokens - self.made(job), RESERVE)

    def _start(self, job: Job) -> None:
        hardware, is_probe = self.hardware, job.tokens <= PROBE_TOKENS
        self._stall += (job.prompt_tokens + job.held) / hardware.prefill_speed
        if not is_probe and not self._has_compiled:
            self._stall += hardware.compile_seconds
            self._has_compiled = True
        at_once = min(hardware.head_start, job.tokens) if hardware.speed else job.tokens
        job.first_step = self._step - max(job.held, at_once)
        self._base += job.prompt_tokens - job.first_step
        self.running[job] = None
        self.started += 1
        self._was_full |= len(self.running) == hardware.slots
        if job.is_first_turn and not is_probe and self._seconds:
            self.busy = self._slot_seconds / self._seconds / hardware.slots
        if not hardware.speed:
            self._ring(job, job.tokens)
            return
        self._set_alarm(job, job.tokens)
        if job.reached and not job.reached.is_set():
            self._set_alarm(job, job.awaited)

    def _retract(self) -> None:
        job = min(self.running, key=self.made)
        self._leave_batch(job)
        self.waiting.append(job)
        self.retractions += 1
        decoded = sum(self.made(other) + RETRACT_STEPS for other in self.running)
        self._ratio = min(decoded / sum(other.max_tokens for other in self.running), 1)

    def _set_alarm(self, job: Job, tokens: int) -> None:
        if job.first_step is not None:
            heapq.heappush(self._alarms, (job.first_step + tokens, next(self._order), job, job.first_step, tokens))

    def _ring(self, job: Job, tokens: int) -> None:
        if job.reached and tokens >= job.awaited:
            job.reached.set()
        if tokens >= job.tokens:
            self._end(job)

    def _leave_batch(self, job: Job) -> None:
        self._is_batch_full = False
        if job.first_step is not None:
            del self.running[job]
            self._base -= job.prompt_tokens - job.first_step
            job.held, job.first_step = self.made(job), None

    def _end(self, job: Job) -> None:
        self._leave_batch(job)
        job.has_ended = True
        if job.is_others:
            self._queue_anothers_request()
        else:
            self._ended_tokens += job.held
        if not self.running and not self.waiting:
            self._ratio = FIRST_RATIO

    def _queue_anothers_request(self) -> None:
        tokens = round(self._random.uniform(0.1, 1.9) * OTHERS_REPLY)
        self.waiting.append(Job(OTHERS_PROMPT, tokens, 4 * RESERVE, is_others=True))
