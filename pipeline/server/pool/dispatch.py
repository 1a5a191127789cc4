"""Several servers behind one queue. Work goes where there is room, and a conversation stays where its prefix is."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pipeline.errors import NoServerError
from pipeline.records import Completion, Failure, Reason
from pipeline.server.connection import allow_connections
from pipeline.server.member import Admit, Member
from pipeline.server.needs import Needs
from pipeline.server.pool.concurrency import MOST, Window
from pipeline.server.request import Request

LONG_WAIT = 1800  # seconds. A cold start of Kimi takes about ten minutes.
log = logging.getLogger(__name__)


class Stopped(Exception):
    """The pool takes no new work."""


@dataclass(frozen=True)
class Reply:
    member: Member
    model: str
    outcome: Completion | Failure


class Pool:
    def __init__(self, urls: Sequence[str], concurrency: int | None, needs: Needs, admit: Admit) -> None:
        wanted = concurrency or MOST
        most = max(allow_connections(wanted * len(urls)) // len(urls), 1)
        if most < wanted and concurrency:
            log.warning("The limit on open files allows %d requests per server. Raise it with `ulimit -Hn`.", most)
        self.members = [Member(url, Window(concurrency, most), needs, admit, self._dispatch) for url in urls]
        self.has_generated = False
        self.changed = asyncio.Event()
        self._waiters: deque[asyncio.Future[Member]] = deque()
        self._stopped = False

    @property
    def capacity(self) -> int:
        return sum(member.window.limit for member in self.members if member.client)

    @property
    def in_flight(self) -> int:
        return sum(member.in_flight for member in self.members)

    def require_tools(self) -> None:
        for member in self.members:
            if not member.needs.tools:
                member.require(replace(member.needs, tools=True))

    async def probed(self) -> None:
        """Wait until one server is well and each has had its first probe."""
        while not self.capacity or not all(member.diagnosis for member in self.members):
            self.changed.clear()
            await self.changed.wait()

    async def watch(self, wait: float | None) -> None:
        """Probe and tune the servers. Raises once none has been well for `wait` seconds."""
        tasks = [asyncio.create_task(job()) for m in self.members for job in (m.watch_health, m.watch_load)]
        told: dict[str, object] = {}
        well_at = time.monotonic()
        try:
            while True:
                for task in tasks:
                    if task.done():
                        task.result()
                self._dispatch()  # the cap from a 503 wears off with time
                unfit = [m.diagnosis for m in self.members if m.diagnosis and m.diagnosis.findings]
                allowed = (LONG_WAIT if self.has_generated else 0) if wait is None else wait
                if len(unfit) < len(self.members):
                    well_at = time.monotonic()
                elif time.monotonic() - max(well_at, *(m.last_heard for m in self.members)) >= allowed:
                    then = (
                        "The rest is pending: run the same command again."
                        if self.has_generated
                        else "Nothing was generated."
                    )
                    raise NoServerError("\n".join([*map(str, unfit), then]))
                problems: dict[str, object] = {d.url: [finding.problem for finding in d.findings] for d in unfit}
                if allowed or self.capacity:
                    for diagnosis in (d for d in unfit if told.get(d.url) != problems[d.url]):
                        then = "The other servers go on." if self.capacity else f"Waiting for up to {allowed:g} s."
                        log.warning("Paused. %s\nNo prompt is charged for this. %s", diagnosis, then)
                    told = problems
                await asyncio.sleep(0.1)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def complete(self, request: Request, home: Member | None) -> Reply:
        member = await self._take_slot(home)
        while (client := member.client) is None:  # paused in the meantime
            self._release(member)
            member = await self._take_slot(None)
        started, outcome = time.monotonic(), None
        try:
            outcome = await client.complete(request)
        except Failure as failure:
            if failure.reason == Reason.BUSY:
                member.window.on_refusal(member.in_flight - 1)
            return Reply(member, client.model, failure)
        finally:
            if outcome:
                self.has_generated, member.last_heard = True, time.monotonic()
                member.window.on_reply(started, outcome.completion_tokens, member.in_flight)
            self._release(member)
        return Reply(member, client.model, outcome)

    def stop(self) -> None:
        self._stopped = True
        for waiters in (self._waiters, *(member.waiters for member in self.members)):
            while waiters:
                if not (waiter := waiters.popleft()).done():
                    waiter.set_exception(Stopped())

    async def close(self) -> None:
        for member in self.members:
            await member.connection.close()

    async def _take_slot(self, home: Member | None) -> Member:
        if self._stopped:
            raise Stopped
        waiter = asyncio.get_running_loop().create_future()
        (home.waiters if home else self._waiters).append(waiter)
        self._dispatch()
        return await waiter

    def _release(self, member: Member) -> None:
        member.in_flight -= 1
        self._dispatch()

    def _dispatch(self) -> None:
        for member in self.members:
            if not member.client and member.waiters:
                self._waiters.extendleft(reversed(member.waiters))
                member.waiters.clear()
            while member.waiters and member.room > 0:
                _grant(member.waiters.popleft(), member)
        while self._waiters and (member := max(self.members, key=_free_share)).room > 0:
            _grant(self._waiters.popleft(), member)
        self.changed.set()


def _free_share(member: Member) -> float:
    return member.room / member.window.limit


def _grant(waiter: asyncio.Future[Member], member: Member) -> None:
    if not waiter.done():
        member.in_flight += 1
        waiter.set_result(member)
