"""Watches one server: it admits the server, checks it when it is in doubt, and keeps its timers.

`_serve` is the server's whole life: probe it until it is fit, use it until its period ends, and start again. Beside
that, `_keep_time` acts once a tick. Whatever needs the network there is a task of its own, so that a server which does
not answer holds up nothing.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from pipeline.client.load import LoadReader
from pipeline.client.native import STREAM_INTERVAL
from pipeline.client.probe import advice
from pipeline.client.probe.advice import Problem
from pipeline.client.probe.diagnosis import Diagnosis, examine
from pipeline.core.clock import now
from pipeline.core.records import Reason
from pipeline.scheduling import identity_checks
from pipeline.scheduling.concurrency import bottleneck
from pipeline.scheduling.control import Controls, FailedControl
from pipeline.scheduling.pool import Pool
from pipeline.scheduling.server import Period, Preempted, Server
from pipeline.scheduling.silence import SilenceWatch

# The ticks between two probes of a paused server are twice as many as the last probe took, within these bounds. A
# control request costs a reply, so those to an ejected server begin the longest time apart.
PROBE_PAUSE = (5, 30)
COUNT_EVERY = 10  # ticks between two counts of the queue, where a count costs a request
log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, server: Server, pool: Pool) -> None:
        self._server = server
        self._pool = pool
        self._silence = SilenceWatch(server, pool.serving)
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._failed_control: FailedControl | None = None  # the server must pass this request before it is admitted
        self._cpu_share = 0.0  # of this process, during the last tick
        self._told: object = None  # the trouble that the user was last told of

    def start(self) -> None:
        self._server.spawn(self._serve())
        self._server.spawn(self._keep_time())

    async def _serve(self) -> None:
        while True:
            period = await self._wait_until_fit()
            while await self._wait_for_doubt(period):
                await self._check_while_needed(period)

    # Admitting the server

    async def _wait_until_fit(self) -> Period:
        shortest, longest = (ticks * self._server.tick for ticks in PROBE_PAUSE)
        while True:
            started = now()
            if period := await self._admit():
                return period
            took = now() - started
            await asyncio.sleep(min(max(longest - took if self._failed_control else 2 * took, shortest), longest))

    async def _admit(self) -> Period | None:
        """Probe the server, and begin a period if it is fit. Otherwise tell the user what is wrong."""
        server, requirements = self._server, self._pool.requirements
        server.is_being_probed = True
        diagnosis = await self._probe()
        period = Period(diagnosis.capabilities) if diagnosis.capabilities else None
        if (
            period
            and self._failed_control
            and (failed := await self._controls(period).send(self._failed_control.request))
        ):
            describe = advice.of_failure if failed.failure.reason == Reason.BUSY else advice.of_failed_replay
            diagnosis, period = diagnosis.with_finding(describe(failed.failure)), None
        if requirements is not self._pool.requirements or (period and period.has_ended):
            return await self._admit()  # the job has come to need tools, or the server has changed meanwhile
        server.diagnosis, server.is_being_probed = diagnosis, False
        if period:
            self._failed_control, self._silence.loads = None, LoadReader(server.connection)
            server.begin(period)
            _say_it_is_well(diagnosis, period)
        self._tell_trouble()
        self._pool.dispatch()
        return period

    async def _probe(self) -> Diagnosis:
        server = self._server
        diagnosis = await examine(server.connection, self._pool.requirements, is_quiet=server.diagnosis is not None)
        if diagnosis.capabilities and (finding := await self._pool.hooks.admit(diagnosis)):
            return diagnosis.with_finding(finding)
        return diagnosis

    def _tell_trouble(self) -> None:
        """Log the server's trouble once, and again only if it changes."""
        server = self._server
        trouble = server.is_silent if server.period else server.diagnosis and server.diagnosis.problems
        if trouble != self._told:
            self._told = trouble
            self._pool.tell_trouble(server)

    # Checking a server that fails prompts

    async def _wait_for_doubt(self, period: Period) -> bool:
        """Wait until the server needs a check, and return True. Return False once the period has ended."""
        server = self._server

        def needs_evidence() -> bool:
            """A failed request waits for a later good reply, and no request that is on its way can bring that."""
            oldest = next(iter(period.awaiting_evidence), None)
            return oldest is not None and max(period.good_sent_at, server.newest_sent_at) < oldest.ended_at

        await self._pool.until(
            lambda: period.has_ended or server.is_in_doubt or (server.is_serving and needs_evidence())
        )
        return not period.has_ended

    async def _check_while_needed(self, period: Period) -> None:
        """Check the server, and stop early if the job's own replies make the check needless."""
        check = self._server.spawn(self._check(period))
        check.add_done_callback(lambda _: self._pool.dispatch())
        await self._pool.until(
            lambda: check.done() or period.has_ended or not (period.health.is_in_doubt or period.awaiting_evidence)
        )
        check.cancel()
        await self._pool.until(lambda: period.has_ended, self._server.tick)  # a full server refuses each check at once

    async def _check(self, period: Period) -> None:
        """Find out whether the server or the prompts are to blame, and end the period if it is the server."""
        requests, is_in_doubt = self._pool.known_good.take(), period.health.is_in_doubt
        if is_in_doubt:
            self._move_queue(period)
            if not await self._passes_probe():
                self._server.end(period)
                return
        else:  # the evidence need only be as long as the failed requests, of which an isolation run asks for little
            tokens = max([STREAM_INTERVAL, *(sent.request.max_tokens for sent in period.awaiting_evidence)])
            requests = [replace(request, max_tokens=min(request.max_tokens, tokens)) for request in requests]
        if (failed := await self._controls(period).find_fault(requests)) and not period.has_ended:
            self._failed_control = failed
            self._server.end(period)
        elif is_in_doubt:
            period.health.on_passed_check()
            if not requests:
                self._start_unless_running("recheck", lambda: self._check_again_once_possible(period))

    async def _check_again_once_possible(self, period: Period) -> None:
        """No prompt had worked yet, so the server was only probed. Check it fully if another server succeeds first."""
        await self._pool.until(lambda: self._pool.known_good or period.has_ended)
        if period.good_sent_at == -math.inf:
            period.health.demand_check()

    async def _passes_probe(self) -> bool:
        """A full queue or a lost connection does not count against a server that is seen to work meanwhile."""
        server, started = self._server, now()
        diagnosis = await self._probe()
        is_alive = server.begun_sent_at > started or server.has_request_from_before(started)
        return not diagnosis.findings or (
            is_alive and (diagnosis.has(Problem.NO_SERVER) or diagnosis.has(Problem.BUSY))
        )

    def _move_queue(self, period: Period) -> None:
        """Move the requests that a server with only bad replies has not begun to a better server, if there is one."""
        if period.health.makes_only_bad_replies and not all(other.is_in_doubt for other in self._pool.serving()):
            for sent in self._server.requests:
                if sent.streams and not sent.has_begun:
                    sent.interrupt(Preempted(Reason.ABORTED))

    def _controls(self, period: Period) -> Controls:
        return Controls(self._server, period, self._pool.hooks.on_discard)

    # Once a tick

    async def _keep_time(self) -> None:
        while True:
            before, cpu_before = now(), time.process_time()
            await asyncio.sleep(self._server.tick)
            if (
                now() - before < self._silence.margin
            ):  # otherwise this process was suspended, and has data to read first
                self._cpu_share = (time.process_time() - cpu_before) / (now() - before)
                self._on_tick()
            self._pool.dispatch()  # caps and budgets change with time

    def _on_tick(self) -> None:
        server = self._server
        identity_checks.check_growing_replies(server)
        self._silence.on_tick()
        self._tell_trouble()
        if server.template.is_due:
            self._start_unless_running("template", server.template.check)
        if self._silence.quiet_for < self._silence.margin:
            server.concurrency.relax()
        if server.capabilities and server.requests:
            self._start_unless_running("load", self._silence.read_load)
            self._count_running(server.capabilities.client.route.streams)

    def _start_unless_running(self, name: str, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = self._server.spawn(job())

    def _count_running(self, streams: bool) -> None:
        """Count how many of our requests the server is running: by their streams, or its load, or else a canary."""
        server, load = self._server, self._silence.loads.last
        if streams:
            self._on_count(sum(sent.has_begun for sent in server.requests))
        elif load:
            self._on_count(min(load.running, len(server.requests)))
        elif not server.concurrency.is_fixed and len(server.requests) >= 0.9 * server.limit:
            self._start_unless_running("count", self._count_by_canary)

    async def _count_by_canary(self) -> None:
        server, limit = self._server, self._server.limit
        await self._silence.send_canary()
        self._on_count(sum(sent.sent_at <= server.begun_sent_at for sent in server.requests))
        if server.limit < 1.1 * limit:
            await asyncio.sleep(COUNT_EVERY * server.tick)

    def _on_count(self, running: int) -> None:
        server, in_flight, load = self._server, len(self._server.requests), self._silence.loads.last
        is_at_limit = in_flight >= server.limit and not server.concurrency.can_grow
        self._pool.hooks.on_bottleneck(bottleneck(load, running < in_flight, is_at_limit, self._cpu_share))
        server.concurrency.on_count(in_flight, running, now())


def _say_it_is_well(diagnosis: Diagnosis, period: Period) -> None:
    client = period.capabilities.client
    how = f"token ids from {client.route.name}, {'streamed' if client.route.streams else 'in whole replies'}"
    log.info("%s is well: %s, %s.", diagnosis.url, client.model, how)
    for warning in diagnosis.warnings:
        log.warning("%s %s", diagnosis.url, warning)
