"""Watches one server: it turns what it sees into events for health.py, and runs what each phase calls for.

One task ticks. Whatever needs the network is a side job, so that a server which does not answer holds up nothing. A
phase's job is cancelled when the phase ends, so no stale result is acted on.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pipeline.client.load import Load, LoadReader
from pipeline.client.probe import advice, model_identity
from pipeline.client.probe.advice import Problem
from pipeline.client.probe.diagnosis import Capabilities, Diagnosis, examine
from pipeline.client.probe.questions import Asker
from pipeline.client.request import Request
from pipeline.core.clock import now
from pipeline.core.records import Failure, Phase, Reason
from pipeline.scheduling.blame import meaning_of
from pipeline.scheduling.concurrency import bottleneck
from pipeline.scheduling.confirmation import Confirmer
from pipeline.scheduling.health import DOUBT_LIMIT, Event
from pipeline.scheduling.replay import FailedReplay, Replayer
from pipeline.scheduling.server import InFlight, Preempted, Server
from pipeline.scheduling.template import TemplateWatch

if TYPE_CHECKING:
    from pipeline.scheduling.pool import Pool

TICKS = 120  # in --silence, which makes one a second. The times below are in ticks, and so shrink with --silence.
TICK_SECONDS = (0.02, 1)
# Between two probes of a paused server: twice as long as the last one took, within these. A replay costs a reply, so
# those of an ejected server begin the longest time apart.
PROBE_PAUSE = (5, 30)
IDENTITY_EVERY = 10
COUNT_EVERY = 10  # of the queue, where that costs a request
OVERTAKES = 2  # a retracted request can be passed over once more before it has filled a chunk
BLIND_SILENCE = 5  # times --silence, for a server that shows no progress before a reply is whole
log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, server: Server, pool: "Pool") -> None:
        self._server = server
        self._pool = pool
        self._silence = pool.requirements.silence
        self._margin = self._silence / (OVERTAKES + 1)
        self._tick = min(max(self._silence / TICKS, TICK_SECONDS[0]), TICK_SECONDS[1])
        self._loads = LoadReader(server.connection)
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._culprit: Request | None = None  # the replay that an ejected server failed. It must pass for its return.
        self._canary_sent_at = self._witness_wanted_since = -math.inf
        self._cpu_share = 0.0  # of this process, in the last tick
        self._told: object = None  # the trouble that was last logged
        self._last_capabilities: Capabilities | None = None
        self.confirmer = Confirmer(server, self.report, pool.notify)
        self.template = TemplateWatch(self._asker(), self._tick, self._on_template_change)

    def report(self, event: Event | None) -> None:
        if event and self._server.health.on(event):
            self._enter_phase()
            self._pool.dispatch()

    async def recheck_identity(self) -> None:
        """Returns once it is known whether the server has changed or gone down."""
        is_answered = self.confirmer.ask()
        self._check_identity()
        await self._pool.until(is_answered)

    def _check_identity(self) -> None:
        if capabilities := self._last_capabilities:
            self._start_unless_running("identity", lambda: self.confirmer.check(capabilities))

    def on_lost_connection(self, sent: InFlight) -> None:
        """The server may have been restarted, with another template."""
        self.confirmer.on_lost_connection(sent)
        self.template.on_lost_connection()

    def on_result(self, sent: InFlight, failure: Failure | None) -> None:
        is_reply = failure is None or (sent.has_begun and not meaning_of(failure).interrupts)
        event = self._server.health.weigh(failure is None, is_reply, sent.sent_at)
        if event != Event.GOOD_REPLY or sent.sent_at >= self._witness_wanted_since:  # else a turn still needs the check
            self.report(event)

    def seek_witness(self, since: float = -math.inf) -> None:
        """See that a prompt of the job is answered after `since`. If none is on its way, a check replays one."""
        server = self._server
        self._witness_wanted_since = since = max(since, self._witness_wanted_since)
        if max(server.good_sent_at, server.newest_sent_at) < since and self._pool.known_good:
            self.report(Event.DOUBTED)

    async def run(self) -> None:
        self._enter_phase()
        while True:
            before, cpu_before = now(), time.process_time()
            await asyncio.sleep(self._tick)
            if now() - before < self._margin:  # otherwise this process was suspended, and has data to read first
                self._cpu_share = (time.process_time() - cpu_before) / (now() - before)
                self._on_tick()
            self._pool.dispatch()  # caps and budgets change with time

    def _on_tick(self) -> None:
        server = self._server
        is_identity_due = server.requests and now() - self.confirmer.checked_at >= IDENTITY_EVERY * self._tick
        if is_identity_due or server.unconfirmed or self.confirmer.is_wanted:
            self._check_identity()
        self._watch_silence()
        self.seek_witness()
        if server.quiet_for < self._margin:
            server.concurrency.relax()
        if server.capabilities and server.requests:
            self._start_unless_running("load", self._read_load)
            self._count_queue(server.capabilities)
        if self.template.is_due:
            self._start_unless_running("template", self.template.check)

    def _start_unless_running(self, name: str, job: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if name not in self._jobs or self._jobs[name].done():
            self._jobs[name] = self._pool.hooks.spawn(job())

    # Phases

    def _enter_phase(self) -> None:
        if (job := self._jobs.pop("phase", None)) and job is not asyncio.current_task():
            job.cancel()
        phase = self._server.health.phase
        if phase == Phase.PROBING:
            self._server.diagnosis = None
            self._start_unless_running("phase", self._bring_back)
        elif phase in (Phase.PAUSED, Phase.EJECTED):
            self._start_unless_running("phase", self._keep_trying)
        elif phase == Phase.CHECKING:
            self._start_unless_running("phase", self._check)
        self._tell_trouble()

    def _tell_trouble(self) -> None:
        server = self._server
        trouble = server.diagnosis.problems if server.diagnosis and server.diagnosis.findings else server.health.phase
        if trouble != self._told:
            self._told = trouble
            self._pool.tell_trouble(server)

    async def _keep_trying(self) -> None:
        took = 0.0
        while not self._server.health.is_working:
            shortest, longest = (ticks * self._tick for ticks in PROBE_PAUSE)
            await asyncio.sleep(min(max(longest - took if self._culprit else 2 * took, shortest), longest))
            started = now()
            await self._bring_back()
            took = now() - started

    async def _bring_back(self) -> None:
        diagnosis = await self._probe()
        if self._culprit and diagnosis.capabilities:
            diagnosis = _after_replay(diagnosis, await self._replayer(diagnosis.capabilities).replay(self._culprit))
        if diagnosis.capabilities:
            self._culprit = None
            self.template.on_admitted(diagnosis.capabilities)
            self._server.concurrency.on_return()
            self._loads = LoadReader(self._server.connection)
            self._say_it_is_well(diagnosis, diagnosis.capabilities)
        self._conclude(diagnosis)

    async def _check(self) -> None:
        """Find who owns the recent failures: the server, or the prompts."""
        server, failed = self._server, None
        if server.health.makes_only_bad_replies:
            self._move_queue()
        started, diagnosis = now(), await self._probe()
        if diagnosis.capabilities:
            replayer = self._replayer(diagnosis.capabilities)
            find = replayer.find_fault if server.health.doubt >= DOUBT_LIMIT else replayer.find_witness
            diagnosis = _after_replay(diagnosis, failed := await find(self._pool.known_good))
        if failed:
            await self.recheck_identity()  # if the server has only gone down, that ends this check
        is_alive = server.begun_sent_at > started or server.has_request_from_before(started)
        if is_alive and (diagnosis.has(Problem.NO_SERVER) or diagnosis.has(Problem.BUSY)):
            self.report(Event.PASSED)  # a full queue or a lost connection says nothing against a server that works
            return
        self._culprit = failed.request if failed and diagnosis.has(Problem.FAILS_THE_JOB) else None
        self._conclude(diagnosis)

    def _move_queue(self) -> None:
        """What the server has not begun goes to a better one, if there is one."""
        if any(other.health.phase == Phase.SERVING for other in self._pool.servers):
            for sent in self._server.requests:
                if sent.streams and not sent.has_begun:
                    sent.interrupt(Preempted(Reason.ABORTED))

    def _replayer(self, capabilities: Capabilities) -> Replayer:
        return Replayer(self._server, capabilities, self._pool.hooks.on_discard)

    def _conclude(self, diagnosis: Diagnosis) -> None:
        self._server.diagnosis = diagnosis
        self._last_capabilities = diagnosis.capabilities or self._last_capabilities
        failed = Event.FAILED_REPLAY if self._culprit else Event.FAILED_PROBE
        self.report(Event.PASSED if diagnosis.capabilities else failed)
        self._tell_trouble()
        self._pool.notify()

    async def _probe(self) -> Diagnosis:
        server, requirements = self._server, self._pool.requirements
        diagnosis = await examine(server.connection, requirements, is_quiet=self._last_capabilities is not None)
        if diagnosis.capabilities and (finding := await self._pool.hooks.admit(diagnosis)):
            return diagnosis.with_finding(finding)
        return diagnosis if requirements is self._pool.requirements else await self._probe()

    def _say_it_is_well(self, diagnosis: Diagnosis, capabilities: Capabilities) -> None:
        client = capabilities.client
        how = f"token ids from {client.route.name}, {'streamed' if client.route.streams else 'in whole replies'}"
        log.info("%s is well: %s, %s.", diagnosis.url, client.model, how)
        for warning in diagnosis.warnings:
            log.warning("%s %s", diagnosis.url, warning)

    def _on_template_change(self, since_ms: int) -> None:
        self._pool.template_changes.setdefault(self._server.url, since_ms)
        for sent in self._server.requests:
            sent.interrupt(Failure(Reason.OTHER_MODEL, "the server's chat template has changed"))
        self.report(Event.CHANGED)
        self._pool.notify()

    def _asker(self) -> Asker:
        return Asker(self._server.connection, self._pool.requirements)

    # Silence

    def _watch_silence(self) -> None:
        server = self._server
        oldest = next(iter(server.requests), None)
        is_blind = oldest and not oldest.streams and not self._loads.last
        if now() - server.heard_at < self._margin:
            self.report(Event.HEARD)
        elif server.quiet_for >= self._silence * (BLIND_SILENCE if is_blind else 1):
            self.report(Event.FELL_SILENT)
            self._move_work()
        silent = [sent for sent in server.requests if sent.streams and now() - sent.heard_at >= self._margin]
        for sent in silent:
            self._resend_if_lost(sent)
        # A canary is needed where no request on its way can show anything.
        last_sent_at = max(server.newest_sent_at, server.begun_sent_at, self._canary_sent_at)
        may_be_overtaken_from = min((sent.silent_since + self._margin for sent in silent), default=math.inf)
        is_in_doubt = silent or server.quiet_for >= self._margin or server.health.phase == Phase.SILENT
        if last_sent_at < may_be_overtaken_from <= now() or (is_in_doubt and now() - last_sent_at >= self._margin):
            self._canary_sent_at = now()
            self._pool.hooks.spawn(self._send_canary())

    def _move_work(self) -> None:
        """A cancelled request loses its place in the queue, so it is cancelled only for a place at another server."""
        requests, others = list(self._server.requests), self._pool.serving()
        # A server that falls silent in mid-reply hangs. One that has begun nothing may only have a long queue.
        if not others or not any(sent.has_begun for sent in requests):
            requests = requests[::-1][: sum(max(other.limit - len(other.requests), 0) for other in others)]
        for sent in requests:
            sent.interrupt(Preempted(Reason.SILENT))

    def _resend_if_lost(self, sent: InFlight) -> None:
        """A queued or retracted request is silent too. It is lost once the server begins requests sent well after."""
        if sent.overtakes < OVERTAKES:
            if self._server.begun_sent_at >= sent.silent_since + self._margin:
                sent.overtakes, sent.overtaken_at = sent.overtakes + 1, now()
        elif now() - sent.silent_since >= self._margin:
            sent.interrupt(Failure(Reason.SILENT, "the server passed the request over for later ones"))

    async def _send_canary(self) -> None:
        """A request for one token. Its reply shows that the server works, and has begun all that was sent before."""
        sent_at = now()
        if capabilities := self._last_capabilities:
            with suppress(Failure):
                await self._asker().one_token(capabilities.client, model_identity.template_request())
                self._server.on_begun(sent_at)

    # Concurrency

    async def _read_load(self) -> None:
        server, before = self._server, self._loads.last
        after, oldest = await self._loads.read(), next(iter(server.requests), None)
        is_silent = server.health.phase == Phase.SILENT  # which only a token ends
        if before and after and oldest and not is_silent and _shows_progress(before, after, oldest.streams):
            server.heard_at = now()

    def _count_queue(self, capabilities: Capabilities) -> None:
        """How many of our requests run: the streams show it, or else the load does, or else a canary."""
        server, load = self._server, self._loads.last
        if capabilities.client.route.streams:
            self._on_count(sum(sent.has_begun for sent in server.requests))
        elif load:
            self._on_count(min(load.running, len(server.requests)))
        elif not server.concurrency.is_fixed and len(server.requests) >= 0.9 * server.limit:
            self._start_unless_running("count", self._count_by_canary)

    def _on_count(self, running: int) -> None:
        server, in_flight = self._server, len(self._server.requests)
        is_at_limit = in_flight >= server.limit and not server.concurrency.can_grow
        self._pool.hooks.on_bottleneck(bottleneck(self._loads.last, running < in_flight, is_at_limit, self._cpu_share))
        server.concurrency.on_count(in_flight, running, now())

    async def _count_by_canary(self) -> None:
        server, limit = self._server, self._server.limit
        await self._send_canary()
        self._on_count(server.sent_until(server.begun_sent_at))
        if server.limit < 1.1 * limit:
            await asyncio.sleep(COUNT_EVERY * self._tick)


def _shows_progress(before: Load, after: Load, streams: bool) -> bool:
    """Return whether two readings of the load explain why a server sends us nothing although it works.

    A rise in the running requests shows nothing, because a hung server may still admit ours. A streamed request is
    silent for a good reason only while it waits, so the server must then report a queue.
    """
    has_moved = after.running < before.running or (
        after.running == before.running and after.used_tokens != before.used_tokens
    )
    return has_moved and (after.waiting > 0 or not streams)


def _after_replay(diagnosis: Diagnosis, failed: FailedReplay | None) -> Diagnosis:
    if not failed:
        return diagnosis
    describe = advice.of_failure if failed.failure.reason == Reason.BUSY else advice.of_failed_replay
    return diagnosis.with_finding(describe(failed.failure))
