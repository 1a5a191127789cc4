"""A model of a server, and a client that obeys a `Concurrency`, on a simulated clock: the same on every machine."""

import heapq
import math
from collections import deque
from dataclasses import dataclass
from random import Random

import numpy as np

from pipeline.scheduling.concurrency import Concurrency, Load

PROMPT_TOKENS = 100
CHUNK = 64  # tokens in each piece of a stream
THRASH = 10  # 10% over the KV pool halves the speed


@dataclass(frozen=True)
class Server:
    slots: int
    speed: float  # tokens per second for a request that runs alone
    mean_tokens: int = 500
    spread: float = 1  # of the replies' log-normal lengths
    kv_tokens: int = 100_000_000
    max_queue: float = math.inf
    half_speed_batch: float = math.inf  # a batch of this size halves each request's speed
    prefill_seconds: float = 0  # for each request; nothing decodes meanwhile

    @property
    def lifetime(self):
        return self.mean_tokens / self.speed


class Simulation:
    """`signal` is what the client sees besides whole replies: "load", "streams" or "replies" for nothing more."""

    def __init__(self, server, signal="replies", fixed=None, seed=0, stall=0, refused_share=0, takes_back=False):
        self.server, self.signal, self.stall, self.refused_share = server, signal, stall, refused_share
        self.takes_back = takes_back
        self.now = 0.0
        self.concurrency = Concurrency(fixed, clock=lambda: self.now)
        self.refusals = self.most_in_flight = self.most_kv_usage = 0
        self._random = Random(seed)
        self._tick = min(server.lifetime / 25, 0.25)
        self._report_every = min(server.lifetime / 5, 0.25) if signal == "load" else 0.25
        self._reported = 0.0
        self._waiting = deque()  # when each was sent, its tokens, and how many of them it has already
        self._taken_back = deque()
        self._running = []  # a heap of (the step that ends it, the step that began it, when it was sent, its tokens)
        self._ended = []  # replies that the client has not read yet
        self._step = 0.0  # the tokens that a request would have if it had run from the start
        self._first_steps = 0.0  # summed over the running requests
        self._prefill_time = 0.0
        self._finished_tokens = self._streamed = 0

    @property
    def in_flight(self):
        return len(self._running) + len(self._waiting)

    @property
    def kv_usage(self):
        return (len(self._running) * (PROMPT_TOKENS + self._step) - self._first_steps) / self.server.kv_tokens

    def run(self, seconds, slowdown=1):
        """Go on for this long, and give the tokens per second meanwhile."""
        generated = 0
        for _ in range(round(seconds / self._tick)):
            self.now += self._tick
            generated += self._decode(self._prefill() / slowdown)
            if self.now % 5 >= self.stall:
                self._send()
                self._prefill(0)
                self._report()
        return generated / seconds

    def _prefill(self, seconds=None):
        """Start the requests that there is room and time for, and give the time that is left for decoding."""
        self._prefill_time += self._tick if seconds is None else seconds
        while self._waiting and len(self._running) < self.server.slots:
            if self._prefill_time < self.server.prefill_seconds:
                return 0
            self._prefill_time -= self.server.prefill_seconds
            sent, tokens, kept = self._waiting.popleft()
            first_step = self._step - kept
            heapq.heappush(self._running, (first_step + tokens, first_step, sent, tokens))
            self._first_steps += first_step
            self._finished_tokens -= kept
        left, self._prefill_time = self._prefill_time, 0
        return left

    def _decode(self, seconds):
        batch = len(self._running)
        self.most_kv_usage = max(self.most_kv_usage, self.kv_usage)
        slowdown = (1 + batch / self.server.half_speed_batch) * (1 + THRASH * max(self.kv_usage - 1, 0))
        steps = seconds * self.server.speed / slowdown
        self._step += steps
        while self._running and self._running[0][0] <= self._step:
            _, first_step, sent, tokens = heapq.heappop(self._running)
            self._first_steps -= first_step
            self._finished_tokens += tokens
            self._ended.append((sent, tokens))
        return steps * batch

    def _send(self):
        for sent, tokens in self._ended:
            self.concurrency.on_reply(sent, tokens, self.in_flight + len(self._ended))
        self._ended = []
        if self.takes_back:
            self._take_back(self.concurrency.excess(self.in_flight))
        server = self.server
        for _ in range(self.concurrency.limit - self.in_flight + 3):
            if self.in_flight >= self.concurrency.limit:
                break
            if self.in_flight >= server.slots + server.max_queue or self._random.random() < self.refused_share:
                self.refusals += 1
                self.concurrency.on_refusal(self.in_flight)
                continue
            self._waiting.append(self._taken_back.popleft() if self._taken_back else (self.now, self._length(), 0))
        self.most_in_flight = max(self.most_in_flight, self.in_flight)

    def _length(self):
        mean, spread = self.server.mean_tokens, self.server.spread
        return min(max(round(self._random.lognormvariate(math.log(mean) - spread**2 / 2, spread)), 8), 32 * mean)

    def _take_back(self, count):
        """The newest requests first. What they have streamed is kept."""
        for _ in range(count):
            if self._waiting:
                self._taken_back.append(self._waiting.pop())
                continue
            _, first_step, sent, tokens = newest = max(self._running, key=lambda request: request[1])
            self._running.remove(newest)
            heapq.heapify(self._running)
            kept = int(self._step - first_step) // CHUNK * CHUNK
            self._first_steps -= first_step
            self._finished_tokens += kept
            self._taken_back.append((sent, tokens, kept))

    def _report(self):
        if self.now - self._reported < self._report_every - 1e-9 or self.concurrency.is_fixed:
            return
        self._reported = self.now
        if self.signal == "load":
            load = Load(len(self._running), len(self._waiting), min(self.kv_usage, 1), self.server.kv_tokens)
            self.concurrency.on_load(load, self.in_flight)
        elif self.signal == "streams":
            ages = self._step - np.array([request[1] for request in self._running])
            streamed = self._finished_tokens + int((ages // CHUNK * CHUNK).sum())
            self.concurrency.on_progress(streamed - self._streamed, self.in_flight, len(self._running))
            self._streamed = streamed
