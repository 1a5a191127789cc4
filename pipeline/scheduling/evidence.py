"""A prompt is blamed only on evidence that the server answers other prompts of the job.

This module holds the two waits for such evidence. While no prompt of the job has ever worked, a failure says nothing
about its prompt, and the failed turn waits while other prompts are tried. Later, a turn waits before and after its last
try for a good reply to a request that was sent after its failure.
"""

from collections.abc import Callable

from pipeline.scheduling.blame import meaning_of
from pipeline.scheduling.pool import Pool, Stopped
from pipeline.scheduling.reject_limit import Failed, too_many_failures
from pipeline.scheduling.server import InFlight, Period, Server

FAILURES_BEFORE_ANY_SUCCESS = 24  # prompts, after which the run sends no new work


async def is_answered_after(pool: Pool, failed: InFlight, server: Server, period: Period) -> bool:
    """Wait until the server answers a request that was sent after `failed` ended, and return True.

    Return False if the period ends first, or if the server falls silent and others take its work. If no later request
    is on its way, the server's monitor sends control requests.
    """

    def has_lost_its_work() -> bool:
        return period.has_ended or server not in pool.working()

    period.awaiting_evidence[failed] = None
    try:
        await pool.park_until(lambda: period.good_sent_at >= failed.ended_at or has_lost_its_work())
    except Stopped:
        if period.good_sent_at < failed.ended_at:
            raise
    finally:
        del period.awaiting_evidence[failed]
        pool.notify()
    return not has_lost_its_work()


async def wait_for_any_answer_after(pool: Pool, failed: InFlight) -> None:
    """Wait until some server answers a request that was sent after `failed` ended, in whichever period that is."""
    while True:
        await pool.park_until(pool.working)
        server = pool.elsewhere(())
        if server.period and await is_answered_after(pool, failed, server, server.period):
            return


class FirstSuccess:
    """The start of a job in which no prompt has worked yet."""

    def __init__(self, pool: Pool, max_reject_rate: float, has_untried_prompts: Callable[[], object]) -> None:
        self._pool = pool
        self._most_failures = FAILURES_BEFORE_ANY_SUCCESS if max_reject_rate < 1 else float("inf")
        self._has_untried_prompts = has_untried_prompts
        self._waiting: dict[Failed, None] = {}  # the new prompts that wait here, if their failure cost a generation

    @property
    def holds_back_work(self) -> bool:
        """Whether so many prompts have failed that only the requests in flight may still show that the job can work."""
        return len(self._waiting) >= self._most_failures and not self._pool.known_good

    async def wait(self, failed: Failed, is_new_prompt: bool) -> None:
        """Wait until some prompt has worked, or the failure is excused, or there is nothing else left to try."""
        pool = self._pool
        if is_new_prompt and not meaning_of(failed.failure).is_free:
            self._waiting[failed] = None
        try:
            await pool.park_until(lambda: pool.known_good or failed.is_excused or self._is_nothing_else_left())
        finally:
            self._waiting.pop(failed, None)

    async def stop_if_none_comes(self) -> None:
        """Raise once new work is held back and the requests in flight have failed too."""
        pool = self._pool
        await pool.until(lambda: pool.known_good or (self.holds_back_work and pool.is_at_rest))
        if not pool.known_good:
            seen = "The server passes the probe, but not one prompt of the job has worked"
            raise too_many_failures(seen, list(self._waiting))

    def _is_nothing_else_left(self) -> bool:
        pool = self._pool
        return pool.is_all_parked and pool.is_at_rest and not self.holds_back_work and not self._has_untried_prompts()
