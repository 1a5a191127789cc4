"""One turn, asked until it is good or its prompt is to blame. This is the only retry layer.

A failure is charged to the prompt only if its server passes a probe afterwards.
"""

import asyncio
from collections import Counter
from dataclasses import replace

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from pipeline.generate.job import Work
from pipeline.records import Completion, Failure, Reason
from pipeline.server.member import Member
from pipeline.server.pool.dispatch import Pool, Reply
from pipeline.server.request import Request

STRIKES = 8  # for faults that are more often a server's: one worker behind a router may be the broken one
CRASHES = 8  # outages during one turn, after which the prompt is suspected of causing them
_OF_THE_PROMPT = (Reason.PROMPT_TOO_LONG, Reason.TRUNCATED)
_MOSTLY_OF_A_SERVER = (
    *(Reason.UNREACHABLE, Reason.SERVER_ERROR, Reason.ABORTED, Reason.NO_TOKEN_IDS, Reason.UNSPLIT_REASONING),
)


class TurnFailed(Exception):
    def __init__(self, failure: Failure, server: str) -> None:
        self.failure = failure
        self.server = server


class SetAside(Exception):
    """The server went down each time that it had this prompt. The prompt stays pending."""


class _Again(Exception):
    def __init__(self, pause: float = 0) -> None:
        self.pause = pause


def _pause(state: RetryCallState) -> float:
    return getattr(state.outcome and state.outcome.exception(), "pause", 0)


class Attempts:
    def __init__(self, pool: Pool, request: Request, home: Member | None, work: Work) -> None:
        self._pool = pool
        self._request = request
        self._home = home
        self._work = work
        self._charged: Counter[str] = Counter()

    async def until_good(self) -> tuple[Completion, Reply]:
        try:  # nearly every turn is good at once, and need not pay for setting up the retries
            return await self._attempt()
        except _Again as again:
            await asyncio.sleep(again.pause)
        return await AsyncRetrying(retry=retry_if_exception_type(_Again), wait=_pause)(self._attempt)

    async def _attempt(self) -> tuple[Completion, Reply]:
        reply = await self._pool.complete(self._request, self._home)
        failure = reply.outcome
        if isinstance(failure, Completion):
            if failure.finish_reason != "length" or self._request.generation.on_truncation == "keep":
                return failure, reply
            failure = Failure(Reason.TRUNCATED, "the reply ran out of tokens, and on_truncation is drop", failure)
        pause = await self._charge(failure, reply.member)
        self._work.retried[failure.reason] += 1
        self._home = None
        if failure.completion:
            self._request = replace(self._request, attempt=self._request.attempt + 1)
        raise _Again(pause)

    async def _charge(self, failure: Failure, member: Member) -> float:
        """Raises if the turn is over. Otherwise, how long to pause."""
        if failure.reason in _OF_THE_PROMPT:
            raise TurnFailed(failure, member.url)
        if failure.reason == Reason.BUSY:
            if not member.in_flight:  # it is not we who fill it
                await member.was_well(failure.reason)
            return 0.1
        if not await member.was_well(failure.reason):
            self._charged["crashes"] += failure.reason in (Reason.UNREACHABLE, Reason.SERVER_ERROR)
            if self._charged["crashes"] >= CRASHES:
                raise SetAside
            return 0
        kind, allowed = "attempts", self._request.generation.attempts
        if failure.reason in _MOSTLY_OF_A_SERVER:
            kind, allowed = "strikes", max(STRIKES, allowed)
        self._charged[kind] += 1
        if self._charged[kind] >= allowed or failure.reason == Reason.BAD_REQUEST:
            raise TurnFailed(failure, member.url)
        return min(0.05 * 2 ** self._charged[kind], 2) if kind == "strikes" else 0
