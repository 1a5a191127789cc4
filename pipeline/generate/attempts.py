"""One turn, asked until it is good or its failures have an owner. This is the only layer that retries.

A prompt is blamed only when its tries are used up and each server that failed it has since answered another prompt of
the job. Failures on a server that was then paused are forgotten. An interrupted reply is continued, not asked again.
"""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from pipeline.core.records import Completion, Failure, Reason, Unfinished
from pipeline.scheduling.dispatch import Complaints, Pool
from pipeline.scheduling.server import Flight, Server, TakenBack, until
from pipeline.server.native import STREAM_INTERVAL
from pipeline.server.request import Request

SERVER_TRIES = 8  # one worker behind a router may be the broken one
BAD_REQUEST_TRIES = 3  # servers send a stray 400 now and then
GREEDY_TRIES = 2  # at temperature 0, the second try only shows that the first was no accident
BUSY_TRIES = 100  # while other requests are being served
TRIAL_GROWTH = 128  # a suspect's first trial is one token long, and each further one this many times longer
_BACK_OFF = wait_exponential(multiplier=0.05, max=2)


class Owner(Enum):
    """Whose fault a kind of failure usually is."""

    PROMPT = auto()  # no retry can help
    SAMPLE = auto()  # another sample may be good
    EITHER = auto()  # the server's, unless only this prompt gets it
    SERVER = auto()  # never the prompt's, so the turn stays pending


_OWNERS = {
    **dict.fromkeys((Reason.PROMPT_TOO_LONG, Reason.TRUNCATED), Owner.PROMPT),
    **dict.fromkeys((Reason.SERVER_ERROR, Reason.ABORTED), Owner.EITHER),
    **dict.fromkeys((Reason.UNREACHABLE, Reason.BUSY, Reason.SILENT, Reason.OTHER_MODEL), Owner.SERVER),
    **dict.fromkeys((Reason.NO_TOKEN_IDS, Reason.UNSPLIT_REASONING), Owner.SERVER),
}
# After these, the tokens so far are as good as any others.
_INTERRUPTIONS = (Reason.UNREACHABLE, Reason.SILENT, Reason.SERVER_ERROR, Reason.ABORTED, Reason.BUSY)


def owner_of(failure: Failure) -> Owner:
    if failure.reason == Reason.SERVER_ERROR and failure.status not in (0, 500):  # a gateway's, or a wrong key
        return Owner.SERVER
    return _OWNERS.get(failure.reason, Owner.SAMPLE)


def _pause(state: RetryCallState) -> float:
    failure = state.outcome and state.outcome.exception()
    if not isinstance(failure, Failure) or isinstance(failure, TakenBack) or owner_of(failure) == Owner.SAMPLE:
        return 0
    return max(_BACK_OFF(state), failure.retry_after)


class TurnFailed(Exception):
    """The turn has no tries left. If `is_final`, the prompt is to blame. Otherwise it stays pending."""

    def __init__(self, failure: Failure, flight: Flight, is_final: bool) -> None:
        self.failure = failure
        self.flight = flight
        self.is_final = is_final


@dataclass(frozen=True)
class Reporter:
    """Where a turn reports what happens to it."""

    on_failure: Callable[[Failure, Flight, bool], None]  # the last says whether it is the turn's first
    on_discard: Callable[[str, int], None]
    on_start_changed: Callable[["Attempts"], Awaitable[None]]


class Attempts:
    def __init__(
        self, pool: Pool, request: Request, conversation_id: str, turn: int, reporter: Reporter, is_last_chance: bool
    ) -> None:
        """Unless `is_last_chance`, a turn that fails while many others do is set aside, and not blamed."""
        self.conversation_id = conversation_id
        self._turn = turn
        self._pool = pool
        self._request = replace(request, retry_key=secrets.token_hex(8)) if is_last_chance else request
        self._reporter = reporter
        self._is_last_chance = is_last_chance
        self._home: Server | None = None
        self._flight: Flight | None = None  # the request that is out
        self._strikes: list[tuple[Failure, Flight]] = []
        self._tried: set[Server] = set()
        self._complaints = Complaints()
        self._refusals = 0
        self._crashes = 0  # of servers that had this turn and made no headway with it
        self._is_suspect = False
        self._trials = 0  # that it has passed

    def unfinished(self) -> Unfinished | None:
        """The reply so far, as far as it is known to be sound and from the job's model."""
        flight = self._flight
        if not flight or not flight.is_confirmed or not flight.fit.client.route.continues:
            return self._request.start
        progress, client = flight.progress, flight.fit.client
        if len(progress.output_ids) <= flight.request.tokens_done or progress.check():
            return self._request.start
        if flight.has_other_weights(progress.weight_version):
            return self._request.start
        made_by = client.signature(self._request.generation)
        ids = (progress.prompt_ids, progress.output_ids)
        return Unfinished(self.conversation_id, self._turn, *ids, made_by, flight.server.url)

    async def until_good(self, home: Server | None) -> tuple[Completion, Flight]:
        """`home` is the server that has the conversation's prefix in its cache."""
        self._home = home
        # AsyncRetrying is a reference cycle. Given a bound method, it would keep each finished reply in memory.
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Failure),
            stop=lambda state: state.args[0]._has_no_tries_left(),
            wait=_pause,
            reraise=True,
        )
        while True:
            try:
                return await retrying(Attempts._attempt, self)
            except Failure:
                await self._blame()

    async def _attempt(self) -> tuple[Completion, Flight]:
        if self._strikes:
            # Until some prompt has worked, a new prompt says more about the server than the same one again.
            await until(lambda: self._pool.has_known_good or self._pool.is_idle or self._pool.is_stopped)
        if self._tried:
            await self._try_alone_if_suspect()
            self._home = self._pool.elsewhere(self._tried)
        self._flight = flight = await self._pool.board(self._request, self._home)
        try:
            completion = await self._pool.complete(flight, self._complaints)
            if completion.finish_reason == "length" and self._request.generation.on_truncation == "drop":
                raise Failure(Reason.TRUNCATED, "the reply ran out of tokens, and on_truncation is drop", completion)
        except Failure as failure:
            await self._after_failure(failure, flight)
            raise
        self._reporter.on_discard("not_continued", self._request.tokens_done - flight.request.tokens_done)
        bad_replies = (earlier for failure, earlier in self._strikes if owner_of(failure) == Owner.SAMPLE)
        flight.server.health.on_good_turn(any(earlier.server is flight.server for earlier in bad_replies))
        return completion, flight

    async def _after_failure(self, failure: Failure, flight: Flight) -> None:
        before = self._request
        is_interrupted = failure.reason in _INTERRUPTIONS or not flight.progress.tokens
        self._request = replace(before, start=self.unfinished() if is_interrupted else None)
        self._flight = None
        gained = self._request.tokens_done - before.tokens_done
        is_taken_back = isinstance(failure, TakenBack)
        self._reporter.on_discard("stopped" if is_taken_back else failure.reason, flight.progress.tokens - gained)
        if self._request.start is not before.start or flight.progress.tokens:
            await self._reporter.on_start_changed(self)
        if is_taken_back:
            return
        self._reporter.on_failure(failure, flight, not self._tried)
        self._tried.add(flight.server)
        if failure.reason != Reason.BUSY and gained < STREAM_INTERVAL:
            self._request = replace(self._request, retry_key=secrets.token_hex(8))
        if failure.reason == Reason.BUSY and self._pool.in_flight and self._refusals < BUSY_TRIES:
            self._refusals += 1
        elif gained < STREAM_INTERVAL:
            self._strikes.append((failure, flight))
        if flight.server_crashed and gained < STREAM_INTERVAL:
            self._crashes += 1
            # Whole replies show no headway, so one crash would make suspects of all of them.
            self._is_suspect = flight.fit.client.route.streams or self._crashes > 1

    def _has_no_tries_left(self) -> bool:
        self._strikes = [
            (failure, flight)
            for failure, flight in self._strikes
            if owner_of(failure) == Owner.PROMPT or not flight.server_was_at_fault
        ]
        if not self._strikes:
            return False
        last, flight = self._strikes[-1]
        tries = sum(owner_of(failure) == owner_of(last) for failure, _ in self._strikes)
        return tries >= self._tries_for(last, flight.server)

    def _tries_for(self, failure: Failure, server: Server) -> int:
        generation, owner = self._request.generation, owner_of(failure)
        if owner == Owner.PROMPT:
            return 1
        if owner != Owner.SAMPLE or server.health.is_flaky:
            return max(SERVER_TRIES, generation.attempts)
        if failure.reason == Reason.BAD_REQUEST:
            return BAD_REQUEST_TRIES
        return generation.attempts if generation.temperature else min(generation.attempts, GREEDY_TRIES)

    async def _blame(self) -> None:
        """The tries are used up. Raises, unless a server turns out to have been at fault."""
        failure, last = self._strikes[-1]
        if owner_of(failure) in (Owner.PROMPT, Owner.SERVER):
            raise TurnFailed(failure, last, is_final=owner_of(failure) == Owner.PROMPT)
        latest = {flight.server: flight for _, flight in self._strikes}
        for server, flight in latest.items():
            if not await self._pool.has_witness(flight, flight.outages):
                self._strikes = [strike for strike in self._strikes if strike[1].server is not server]
                return
        raise TurnFailed(failure, last, is_final=self._is_last_chance or self._is_conclusive())

    def _is_conclusive(self) -> bool:
        """The servers that failed this turn did so for the same reason, and seldom fail other prompts."""
        reasons: dict[Server, set[Reason]] = {}
        for failure, flight in self._strikes:
            reasons.setdefault(flight.server, set()).add(failure.reason)
        is_any_unsure = any(server.health.is_unsteady or server.health.is_flaky for server in reasons)
        return bool(set.intersection(*reasons.values())) and not is_any_unsure

    async def _try_alone_if_suspect(self) -> None:
        """After a crash, ask for the start of the reply on an empty server. If that crashes too, this prompt did it."""
        while self._is_suspect:
            tokens = self._request.tokens_done + TRIAL_GROWTH**self._trials
            flight = await self._pool.try_alone(
                replace(self._request, max_tokens=min(tokens, self._request.max_tokens))
            )
            if not flight.server_crashed:
                self._is_suspect = False
                self._trials += 1
                return
            failure = Failure(Reason.CRASHES_SERVER, "the server went down each time it had this prompt, also alone")
            await until(lambda: self._pool.has_known_good or self._pool.is_idle or self._pool.is_stopped)
            if not self._pool.has_known_good:
                raise TurnFailed(failure, flight, is_final=False)
            if await self._pool.has_witness(flight, flight.outages + 1):
                raise TurnFailed(failure, flight, is_final=True)
