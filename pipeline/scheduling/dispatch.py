"""Several servers behind one queue. Work goes where there is room, and a conversation stays where its prefix is."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace

from pipeline.core.errors import NoServerError
from pipeline.core.records import Completion, Failure, Reason
from pipeline.scheduling.concurrency import MOST, Concurrency
from pipeline.scheduling.monitor import Admit, Monitor
from pipeline.scheduling.server import Flight, Server, TakenBack, until
from pipeline.server.connection import allow_connections
from pipeline.server.probe.diagnosis import Diagnosis
from pipeline.server.probe.requirements import Requirements
from pipeline.server.request import Request

LONG_WAIT = 1800  # seconds. A cold start of Kimi takes about ten minutes.
STRAGGLERS = 5  # seconds for which the first fit server waits for the others' probes
KNOWN_GOOD = 8  # requests kept for replay
log = logging.getLogger(__name__)


class Stopped(Exception):
    """The pool takes no new work."""


@dataclass(frozen=True)
class Hooks:
    """How the run takes part in the pool's work."""

    admit: Admit  # may refuse a server that has passed the probe
    on_tokens: Callable[[int], None]  # output tokens as they arrive
    on_discard: Callable[[str, int], None]  # tokens that a check of a server has cost
    may_start: Callable[[Server], bool]  # may hold back a server's next request


@dataclass(frozen=True)
class Complaints:
    """Where one turn's failures have counted. It counts only once, so that one bad prompt cannot stop a server."""

    against_concurrency: set[Server] = field(default_factory=set)
    against_health: set[Server] = field(default_factory=set)


class Pool:
    def __init__(self, urls: Sequence[str], concurrency: int | None, requirements: Requirements, hooks: Hooks) -> None:
        wanted = concurrency or MOST
        most = max(allow_connections(wanted * len(urls)) // len(urls), 1)
        if most < wanted and concurrency:
            log.warning("The limit on open files allows %d requests per server. Raise it with `ulimit -Hn`.", most)
        self.servers = [Server(url, Concurrency(concurrency, most), self.dispatch, hooks.on_tokens) for url in urls]
        self.requirements = requirements
        self.changed = asyncio.Event()
        self.is_stopped = False
        self._hooks = hooks
        self._monitors = [Monitor(server, self, hooks.admit) for server in self.servers]
        self._waiters: deque[asyncio.Future[Server]] = deque()
        self._lone_waiters: deque[asyncio.Future[Server]] = deque()  # each wants an empty server to itself
        self._known_good: deque[Request] = deque(maxlen=KNOWN_GOOD)

    @property
    def capacity(self) -> int:
        return sum(server.concurrency.limit for server in self.servers if server.fit)

    @property
    def in_flight(self) -> int:
        return sum(server.in_flight for server in self.servers)

    @property
    def tokens(self) -> int:
        """Output tokens received, kept or not."""
        return sum(server.tokens for server in self.servers)

    @property
    def flights(self) -> list[Flight]:
        return [flight for server in self.servers for flight in server.flights]

    @property
    def is_idle(self) -> bool:
        """No request is out, and no new prompt waits for a slot."""
        return not self.in_flight and not self._waiters

    @property
    def has_known_good(self) -> bool:
        return bool(self._known_good)

    @property
    def waiting_to_be_alone(self) -> int:
        return len(self._lone_waiters)

    @property
    def is_held_back(self) -> bool:
        """Whether `may_start` refuses every server that could work."""
        fit = [server for server in self.servers if server.fit]
        return bool(fit) and not any(map(self._hooks.may_start, fit))

    def unfit(self) -> list[Diagnosis]:
        return [server.diagnosis for server in self.servers if server.diagnosis and server.diagnosis.findings]

    def discard(self, reason: str, tokens: int) -> None:
        self._hooks.on_discard(reason, tokens)

    def known_good(self) -> Request | None:
        """A request of this job that has worked. Each call gives another, in turn."""
        self._known_good.rotate()
        return self._known_good[0] if self._known_good else None

    def remember_good(self, request: Request) -> None:
        self._known_good.append(replace(request, start=None, retry_key=None, seed=None))

    def require_tools(self) -> None:
        """No server gets more work until it has passed the probe with tools."""
        if not self.requirements.tools:
            self.requirements = replace(self.requirements, tools=True)
            for server in self.servers:
                server.is_held = True

    async def probed(self) -> None:
        """Wait until one server is fit. The others get a moment more, so that a mix of models is refused at once."""
        await until(lambda: self.capacity)
        deadline = time.monotonic() + STRAGGLERS
        await until(lambda: all(server.diagnosis for server in self.servers) or time.monotonic() > deadline)

    async def monitor(self) -> None:
        tasks = [asyncio.create_task(loop) for monitor in self._monitors for loop in monitor.loops()]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def give_up_after(self, wait: float | None) -> None:
        """Log each pause, and raise once no server has been well for `wait` seconds."""
        told: dict[str, object] = {}
        well_at = time.monotonic()
        while True:
            self.dispatch()  # limits and rests wear off with time
            unfit = self.unfit()
            allowed = (LONG_WAIT if self.tokens else 0) if wait is None else wait
            if any(server.fit and not server.health.is_on_probation for server in self.servers):
                well_at = time.monotonic()
            elif len(unfit) == len(self.servers) and time.monotonic() - well_at >= allowed:
                then = "The rest is pending: run the same command again." if self.tokens else "Nothing was generated."
                raise NoServerError("\n".join([*map(str, unfit), then]))
            if allowed or self.capacity:
                problems: dict[str, object] = {each.url: [f.problem for f in each.findings] for each in unfit}
                for diagnosis in (each for each in unfit if told.get(each.url) != problems[each.url]):
                    then = "The other servers go on." if self.capacity else f"Waiting for up to {allowed:g} s."
                    log.warning("Paused. %s\nNo prompt is charged for this. %s", diagnosis, then)
                told = problems
            await asyncio.sleep(0.1)

    async def board(self, request: Request, home: Server | None = None, is_alone: bool = False) -> Flight:
        """Wait for a slot, at `home` if that takes work. Pass the flight to `complete` at once."""
        while True:
            server = await self._take_slot(self._lone_waiters if is_alone else home.waiters if home else self._waiters)
            if server.fit:
                return server.board(request, server.fit)
            self._release(server)  # it was paused in the meantime

    async def complete(self, flight: Flight, complaints: Complaints) -> Completion:
        """A good reply from the job's model, or a Failure."""
        server = flight.server
        try:
            completion = await self._run(flight, complaints)
            await server.confirm(flight, completion)
        except Failure as failure:
            await _look_after(failure, flight)
            raise
        finally:
            server.unconfirmed.discard(flight)
        server.health.on_good_reply(flight.sent_at)
        self.remember_good(flight.request)
        return completion

    async def _run(self, flight: Flight, complaints: Complaints) -> Completion:
        server = flight.server
        try:
            completion = await server.run(flight)
            server.concurrency.on_reply(flight.sent_at, flight.progress.tokens, server.in_flight)
            return completion
        except Failure as failure:
            if not flight.server_was_at_fault and not isinstance(failure, TakenBack):
                _count_against(server, flight, failure, complaints)
            raise
        finally:
            self._release(server)

    async def try_alone(self, request: Request) -> Flight:
        """Send `request` once some server is empty, and nothing beside it. The reply is not kept."""
        flight = await self.board(request, is_alone=True)
        try:
            await flight.server.run(flight)
        except Failure as failure:
            await _look_after(failure, flight)
        finally:
            flight.server.unconfirmed.discard(flight)
            self._release(flight.server)
            self.discard("replay", flight.progress.tokens)
        return flight

    def elsewhere(self, tried: Collection[Server]) -> Server | None:
        """The server for a retry: the one with most room of those that have not failed this turn, if there is one."""
        working = [server for server in self.servers if server.takes_work]
        trusted = [each for each in working if not each.health.is_on_probation and not each.health.is_unsteady]
        trusted = trusted or working
        return max([server for server in trusted if server not in tried] or trusted, key=_free_share, default=None)

    async def has_witness(self, flight: Flight, outages: int) -> bool:
        """Whether the server answers a prompt of this job after `flight` failed, with no pause past `outages`."""
        server, failed_at = flight.server, flight.ended_at or 0

        def is_decided() -> bool:
            if self.is_stopped or server.outages > outages or server.health.good_sent_at >= failed_at:
                return True
            newest = next(reversed(server.flights), None)
            if server.fit and (newest is None or newest.sent_at < failed_at):  # no request on its way will tell
                server.wants_witness = True
            # While it stays down, another server may take the prompt.
            return not server.fit and not self.in_flight and self.capacity > 0

        await until(is_decided)
        if self.is_stopped and server.health.good_sent_at < failed_at:
            raise Stopped
        return server.outages <= outages and server.health.good_sent_at >= failed_at

    def stop(self) -> None:
        self.is_stopped = True
        for waiters in (self._waiters, self._lone_waiters, *(server.waiters for server in self.servers)):
            while waiters:
                if not (waiter := waiters.popleft()).done():
                    waiter.set_exception(Stopped())

    async def close(self) -> None:
        for server in self.servers:
            await server.connection.close()

    def dispatch(self) -> None:
        """Grant every slot that can be granted: to lone requests, then to begun conversations, then to new ones."""
        for server in self.servers:
            if not server.takes_work and server.waiters and any(other.takes_work for other in self.servers):
                self._waiters.extendleft(reversed(server.waiters))
                server.waiters.clear()
            while self._lone_waiters and not server.in_flight and self._has_room(server):
                server.is_reserved = _grant(self._lone_waiters.popleft(), server)
            while server.waiters and self._has_room(server):
                _grant(server.waiters.popleft(), server)
        while self._waiters and (free := [server for server in self.servers if self._has_room(server)]):
            _grant(self._waiters.popleft(), max(free, key=_free_share))
        self.changed.set()

    def _has_room(self, server: Server) -> bool:
        return server.room > 0 and self._hooks.may_start(server)

    async def _take_slot(self, queue: deque[asyncio.Future[Server]]) -> Server:
        if self.is_stopped:
            raise Stopped
        waiter = asyncio.get_running_loop().create_future()
        queue.append(waiter)
        self.dispatch()
        return await waiter

    def _release(self, server: Server) -> None:
        server.in_flight -= 1
        server.is_reserved = False
        self.dispatch()


async def _look_after(failure: Failure, flight: Flight) -> None:
    """Find out whether the server went down, and whether the tokens that came before the failure can be trusted."""
    may_be_down = failure.reason in (Reason.UNREACHABLE, Reason.SERVER_ERROR)
    flight.server.may_have_restarted |= may_be_down
    if may_be_down or (flight.progress.tokens and not flight.is_confirmed):
        await flight.server.check_identity()


def _count_against(server: Server, flight: Flight, failure: Failure, complaints: Complaints) -> None:
    is_refusal = failure.reason == Reason.BUSY
    if is_refusal and server not in complaints.against_concurrency:
        complaints.against_concurrency.add(server)
        server.concurrency.on_refusal(server.in_flight - 1)
    is_queue_full = is_refusal and server.is_accepting
    is_stuck_in_queue = failure.reason == Reason.SILENT and not flight.progress.begun_at
    is_excused = is_queue_full or is_stuck_in_queue or failure.reason == Reason.PROMPT_TOO_LONG
    if is_excused or server in complaints.against_health:
        return
    complaints.against_health.add(server)
    server.health.on_failure(failure)
    if is_refusal:
        server.rests_until = time.monotonic() + failure.retry_after


def _free_share(server: Server) -> float:
    return server.room / server.concurrency.limit


def _grant(waiter: asyncio.Future[Server], server: Server) -> bool:
    if waiter.done():  # its worker was cancelled
        return False
    server.in_flight += 1
    waiter.set_result(server)
    return True
