"""--max-hours and --token-budget: end in time, and throw away nothing that was paid for.

A reply that can be continued is stopped at the limit and kept. Any other is started only if it is likely to fit.
"""

import asyncio
import math
import time

from pipeline.generate.job import Job, Work
from pipeline.scheduling.dispatch import Pool
from pipeline.scheduling.server import Server

CLOSING_SECONDS = 20  # kept back for sealing, or a fifth of the time if that is less
ENOUGH_REPLIES = 32  # before these, a reply is taken to be as long as it may be
STILL_TO_COME = 0.75  # of a typical reply in flight. On average it is a half, but the last replies are the long ones.


class BudgetSpent(Exception):
    """Ends the run with exit 0."""


class Budget:
    def __init__(self, job: Job, work: Work) -> None:
        self._work = work
        self._tokens = job.token_budget or math.inf
        self._max_tokens = max(each.max_tokens for dataset in job.datasets for each in dataset.generations)
        self.ends_at = math.inf  # Unix time
        if job.deadline:
            self.ends_at = job.deadline - min(CLOSING_SECONDS, max(job.deadline - time.time(), 0) / 5)
        self._replies = self._length_sum = self._square_sum = 0
        self._seconds_sum = self.longest_seconds = 0.0

    @property
    def is_set(self) -> bool:
        return min(self._tokens, self.ends_at) < math.inf

    def on_reply(self, tokens: int, seconds: float) -> None:
        self._replies += 1
        self._length_sum += tokens
        self._square_sum += tokens * tokens
        self._seconds_sum += seconds
        self.longest_seconds = max(self.longest_seconds, seconds)

    def owed_tokens(self, count: int, seconds_out: float) -> float:
        """What `count` whole replies are likely to bring, which together have been out for `seconds_out`."""
        if self._replies < ENOUGH_REPLIES or not self._length_sum:
            return count * self._max_tokens
        typical = self._square_sum / self._length_sum  # above the mean, since long replies stay in flight longer
        so_far = seconds_out * self._length_sum / self._seconds_sum
        return min(so_far + count * STILL_TO_COME * typical, count * self._max_tokens)

    def may_start(self, pool: Pool, server: Server) -> bool:
        if not self.is_set:
            return True
        tokens_left, seconds_left = self._tokens - self._work.received, self.ends_at - time.time()
        if min(tokens_left, seconds_left) <= 0:
            return False
        if server.fit and server.fit.client.route.streams and server.fit.client.route.continues:
            return True
        now = time.monotonic()
        seconds_out = sum(now - flight.sent_at for flight in pool.flights)
        owed = self.owed_tokens(pool.in_flight + 1, seconds_out) if pool.in_flight else 0
        return owed <= tokens_left and self.longest_seconds <= seconds_left

    async def watch_time(self) -> None:
        """Raises at the time limit, also while the run is still planning or waiting for a server."""
        while time.time() < self.ends_at:
            await asyncio.sleep(min(self.ends_at - time.time(), 1))
        raise BudgetSpent("--max-hours has passed.")

    async def watch(self, pool: Pool) -> None:
        """Raises when the tokens are spent, or when no further reply fits."""
        while self._work.received < self._tokens:
            if pool.is_held_back and not pool.in_flight:
                raise BudgetSpent("No further reply would end within --max-hours.")
            await asyncio.sleep(0.01)
        raise BudgetSpent("--token-budget is spent.")
