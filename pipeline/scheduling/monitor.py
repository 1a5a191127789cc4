"""Watches one server, and pauses it when it is at fault. Each concern is one loop.

- Health: when replies turn bad, stop feeding the server, probe it, and replay a prompt that is known to work.
- Identity: every second, and after any sign of a restart, check that it still has the job's model.
- Silence: send a lost request again, and pause a server that sends nothing.
- Load: tell the concurrency control what the server reports and delivers.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from pipeline.core.records import Failure, Reason
from pipeline.scheduling.server import Flight, Server, TakenBack, until
from pipeline.server.load import LoadReader
from pipeline.server.probe import advice, identity
from pipeline.server.probe.advice import Finding
from pipeline.server.probe.diagnosis import Diagnosis, Fit, examine
from pipeline.server.probe.questions import Asker
from pipeline.server.probe.requirements import Requirements
from pipeline.server.request import Request

PROBE_PAUSE = 5  # seconds between two probes of a paused server, at most. The first ejection is as long.
IDENTITY_EVERY = 1  # second, or a tenth of --silence if that is less
TEMPLATE_EVERY = 60  # seconds
TICK = 0.25  # second
REPLAYS = 2  # a prompt that has worked can fail by chance, but seldom twice
BLIND_SILENCE = 5  # times --silence, for a server that shows no progress before a reply is whole

Admit = Callable[[Diagnosis], Awaitable[Finding | None]]
log = logging.getLogger(__name__)


class Peers(Protocol):
    """What a monitor needs of the pool."""

    servers: list[Server]
    requirements: Requirements

    @property
    def in_flight(self) -> int: ...

    @property
    def has_known_good(self) -> bool: ...

    def known_good(self) -> Request | None: ...

    def discard(self, reason: str, tokens: int) -> None: ...


class Monitor:
    def __init__(self, server: Server, pool: Peers, admit: Admit) -> None:
        self._server = server
        self._pool = pool
        self._admit = admit
        self._silence = pool.requirements.silence
        self._pause = min(PROBE_PAUSE, self._silence / 20)
        self._loads = LoadReader(server.connection)
        self._probed_for: Requirements | None = None
        self._must_replay = False  # before it comes back
        self._hangs = 0
        self._verified_at = time.monotonic()

    def loops(self) -> list[Coroutine[Any, Any, None]]:
        return [self._health(), self._identity(), self._template(), self._silences(), self._load(), self._canary()]

    async def _health(self) -> None:
        server = self._server
        await self._bring_back(is_first=True)
        while True:
            tokens_at_return = server.tokens
            while server.fit:
                await until(lambda: not server.fit or self._is_suspect() or server.wants_witness)
                if server.fit:
                    await self._investigate()
            if server.tokens == tokens_at_return and server.health.last_failure and not self._must_replay:
                server.health.on_ejection()  # it went down again before it gave a single token
                self._must_replay = True
            await self._bring_back(is_first=False)

    def _is_suspect(self) -> bool:
        has_new_requirements = self._probed_for is not self._pool.requirements
        return has_new_requirements or self._server.health.is_failing or self._is_outlier()

    def _is_outlier(self) -> bool:
        others = (other for other in self._pool.servers if other is not self._server and other.takes_work)
        return any(self._server.health.is_outlier_beside(other.health) for other in others)

    async def _probe(self, is_quiet: bool) -> Diagnosis:
        self._probed_for = self._pool.requirements
        diagnosis = await examine(self._server.connection, self._probed_for, is_quiet)
        if diagnosis.fit and (finding := await self._admit(diagnosis)):
            return diagnosis.with_finding(finding)
        return diagnosis

    async def _bring_back(self, is_first: bool) -> None:
        server, pause = self._server, self._pause / 16
        while True:
            if self._must_replay or server.health.is_on_probation:
                await asyncio.sleep(self._pause * server.health.ejection_factor if server.diagnosis else 0)
            diagnosis = await self._probe(is_quiet=server.diagnosis is not None or not is_first)
            if diagnosis.fit and self._must_replay and (failure := await self._replay(diagnosis.fit)):
                server.health.on_ejection()
                diagnosis = diagnosis.with_finding(advice.of_real_replies(failure, "fails a prompt that has worked"))
            server.diagnosis = diagnosis
            if diagnosis.fit:
                break
            is_first = False
            await asyncio.sleep(pause)
            pause = min(2 * pause, self._pause)
        if not is_first:
            server.health.start_slowly()
            server.concurrency.on_recovery()
        self._must_replay, self._verified_at = False, time.monotonic()
        server.is_held = self._probed_for is not self._pool.requirements
        server.wants_witness = False
        route = diagnosis.fit.client.route
        how = f"token ids from {route.name}, {'streamed' if route.streams else 'in whole replies'}"
        log.info("%s is well: %s, %s.", server.url, diagnosis.fit.client.model, how)
        for warning in diagnosis.warnings:
            log.warning("%s %s", server.url, warning)
        server.on_change()

    async def _investigate(self) -> None:
        """Find who owns the recent failures: the server, or the prompts."""
        server, outages = self._server, self._server.outages
        server.is_held = self._is_suspect()
        finding = asyncio.create_task(self._find_fault())
        try:
            await until(lambda: finding.done() or server.outages != outages)
            if server.outages == outages and (diagnosis := finding.result()):
                server.pause(diagnosis)
        finally:
            finding.cancel()
        server.is_held = self._probed_for is not self._pool.requirements
        server.wants_witness = False
        server.on_change()

    async def _find_fault(self) -> Diagnosis | None:
        server, health, started = self._server, self._server.health, time.monotonic()
        if server.is_held or not self._pool.has_known_good:
            diagnosis = await self._probe(is_quiet=True)
            if not diagnosis.fit:
                return diagnosis
            server.diagnosis = diagnosis
        if health.last_failure and self._is_outlier():
            return self._eject(health.last_failure, "fails far more often than the other servers")
        if not health.is_failing and not server.wants_witness:
            return None
        await until(lambda: self._pool.has_known_good or not self._pool.in_flight)
        if not self._pool.has_known_good:  # Nothing has worked yet, so the probe is all the evidence there is.
            if health.is_failing:
                health.start_slowly(is_distrusted=True)
            health.on_cleared(started)
            return None
        if server.fit and (failure := await self._replay(server.fit)):
            return self._eject(failure, "fails a prompt that has worked")
        return None

    def _eject(self, failure: Failure, evidence: str) -> Diagnosis:
        """It comes back only after a replay has worked, so each check of a server that stays bad costs one reply."""
        assert self._server.diagnosis
        self._must_replay = True
        self._server.health.on_ejection()
        return self._server.diagnosis.with_finding(advice.of_real_replies(failure, evidence))

    async def _replay(self, fit: Fit) -> Failure | None:
        """Send a prompt of this job that has worked before. None if it works again, or if there is no such prompt."""
        server, failure = self._server, None
        for _ in range(1 if self._must_replay else REPLAYS):
            if (request := self._pool.known_good()) is None:
                break
            flight = server.board(request, fit)
            try:
                await server.run(flight)
            except Failure as error:
                failure = error
            else:
                server.health.on_cleared(flight.sent_at)
                return None
            finally:
                server.unconfirmed.discard(flight)
                self._pool.discard("replay", flight.progress.tokens)
            if failure.reason == Reason.BUSY and server.is_accepting:  # our own requests fill its queue
                server.health.failures_in_a_row = 0
                return None
        return failure

    async def _identity(self) -> None:
        server = self._server
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(IDENTITY_EVERY, self._silence / 10)):
                    await server.identity_check_wanted.wait()
            is_wanted = server.identity_check_wanted.is_set()
            server.identity_check_wanted.clear()
            started = time.monotonic()
            if server.fit and (is_wanted or server.in_flight or server.unconfirmed):
                await self._verify(server.fit)
            else:
                self._verified_at = time.monotonic()
            server.identity_checked_at = started

    async def _verify(self, fit: Fit) -> None:
        """A reply comes from one process. If that has the job's model after the reply began, it made all of it."""
        server, outages = self._server, self._server.outages
        begun = [flight for flight in server.unconfirmed if flight.progress.begun_at]
        try:
            seen = await identity.read_fingerprint(server.connection, fit.client.model, fit.has_info)
        except Failure as failure:
            is_down = failure.reason == Reason.UNREACHABLE or failure.status == 502
            if not is_down and time.monotonic() - self._verified_at < self._silence:
                await asyncio.sleep(TICK)
            elif server.outages == outages:
                server.crashes += is_down
                server.pause(None)
            return
        self._verified_at = time.monotonic()
        for flight in begun:
            flight.is_confirmed = flight.fit.fingerprint == seen
            server.unconfirmed.discard(flight)
        if seen != fit.fingerprint and server.outages == outages:
            for flight in server.flights:  # Weights can also be replaced under a running reply.
                if flight.fit.fingerprint != seen:
                    flight.interrupt(Failure(Reason.OTHER_MODEL, "the server's model or parsers have changed"))
            server.pause(None)

    async def _template(self) -> None:
        """The info endpoints do not show the chat template, so it is rendered now and then."""
        server = self._server
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(TEMPLATE_EVERY):
                    await until(lambda: server.may_have_restarted)
            server.may_have_restarted = False
            if not (fit := server.fit):
                continue
            with suppress(Failure):  # the other loops deal with a server that does not answer
                asker = Asker(server.connection, self._pool.requirements)
                template = await asker.wait_for(identity.render_template(fit.client.route))
                seen = replace(fit.identity, template=template)
                if await identity.differences_at(fit.client.route, fit.identity, seen) and server.fit is fit:
                    server.pause(None)

    def _quiet_for(self) -> float:
        """Seconds since the last sign that the server works. It counts only while the server has requests."""
        server = self._server
        return time.monotonic() - max(server.heard_at, self._loads.changed_at) if server.flights else 0

    def _allowed_silence(self) -> float:
        oldest = next(iter(self._server.flights), None)
        if oldest is None or oldest.fit.client.route.streams or self._loads.is_available:
            return self._silence
        # A full server and a hung one look alike here. The limit doubles, so a wrong guess cannot repeat for ever.
        return self._silence * BLIND_SILENCE * 2**self._hangs

    async def _silences(self) -> None:
        server = self._server
        while True:
            before = time.monotonic()
            await asyncio.sleep(min(1, self._silence / 10))
            if time.monotonic() - before > self._silence / 2:  # we were stopped ourselves, and have data to read
                continue
            if self._quiet_for() >= (allowed := self._allowed_silence()):
                self._hangs += 1
                failure = Failure(Reason.SILENT, f"it has sent nothing for {allowed:g} s")
                for flight in server.flights:
                    flight.interrupt(failure)
                if server.diagnosis and server.fit:
                    server.pause(server.diagnosis.with_finding(advice.of_failure(failure)))
            elif self._quiet_for() < self._silence / 2:  # otherwise it is the server that is silent
                self._resend_lost_requests()

    def _resend_lost_requests(self) -> None:
        now, has_later_begun = time.monotonic(), False
        for flight in reversed(self._server.flights):
            if not flight.progress.begun_at and has_later_begun:
                flight.overtaken_at = flight.overtaken_at or now
            has_later_begun |= flight.progress.begun_at is not None
            if self._is_lost(flight, now):
                flight.interrupt(Failure(Reason.SILENT, f"the request got nothing for {self._silence:g} s"))

    def _is_lost(self, flight: Flight, now: float) -> bool:
        """A request in the server's queue is silent too. It is lost only if the server has passed it by."""
        if not flight.fit.client.route.streams or now - flight.progress.heard_at < self._silence:
            return False
        if flight.progress.begun_at:
            return True
        return flight.overtaken_at is not None and now - flight.overtaken_at >= self._silence / 4

    async def _canary(self) -> None:
        """When all is quiet, a one-token request tells a hung server from a lost request."""
        server = self._server
        while True:
            await until(lambda: server.fit and self._has_unexplained_silence())
            assert server.fit
            earlier = [flight for flight in server.flights if not flight.progress.begun_at]
            with suppress(Failure):
                asker = Asker(server.connection, self._pool.requirements)
                await asker.one_token(server.fit.client, identity.template_request())
                server.heard_at = time.monotonic()
                for flight in earlier:
                    flight.overtaken_at = flight.overtaken_at or server.heard_at
            await asyncio.sleep(self._silence / 4)

    def _has_unexplained_silence(self) -> bool:
        oldest = next((flight for flight in self._server.flights if not flight.progress.begun_at), None)
        if oldest and oldest.fit.client.route.streams and oldest.overtaken_at is None:
            return time.monotonic() - oldest.sent_at >= self._silence / 3
        return self._quiet_for() >= self._silence / 3

    async def _load(self) -> None:
        server, concurrency = self._server, self._server.concurrency
        counted = server.tokens
        while True:
            is_ramping = concurrency.is_growing and self._loads.is_available and not concurrency.is_fixed
            await asyncio.sleep(TICK / 5 if is_ramping and server.in_flight else TICK)
            tokens, counted = server.tokens - counted, server.tokens
            if not server.fit or not server.in_flight:
                continue
            if server.fit.client.route.streams:
                decoding = sum(flight.progress.begun_at is not None for flight in server.flights)
                concurrency.on_progress(tokens, server.in_flight, decoding)
                self._take_back_excess(server.fit)
            if not concurrency.is_fixed or time.monotonic() - server.answered_at > self._silence / 8:
                if load := await self._loads.read():
                    concurrency.on_load(load, server.in_flight)
                else:
                    concurrency.on_no_load()
            server.on_change()

    def _take_back_excess(self, fit: Fit) -> None:
        """Relieve an overfull server of its newest replies. They are continued when there is room."""
        running = [flight for flight in self._server.flights if flight.interruption is None]
        if fit.client.route.continues and (excess := self._server.concurrency.excess(len(running))):
            for flight in running[-excess:]:
                flight.interrupt(TakenBack("its server was overfull"))
