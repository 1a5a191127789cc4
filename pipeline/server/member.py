"""One server of the pool: whether it is well, and how much room it has."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable

from pipeline.records import Failure, Reason
from pipeline.server.advice import Finding, Problem
from pipeline.server.chat import MALFORMED
from pipeline.server.client import Client
from pipeline.server.connection import Connection
from pipeline.server.needs import Needs
from pipeline.server.pool.concurrency import Load, Window
from pipeline.server.probe import Diagnosis, examine, is_well

SILENCE = 300  # seconds without any reply, after which a server is probed
LONGEST_PAUSE = 5  # seconds between two probes of a server that is not well
_MAY_BE_A_RESTART = (Reason.UNREACHABLE, Reason.SERVER_ERROR, Reason.TIMEOUT, Reason.BUSY)

Admit = Callable[[Diagnosis], Awaitable[Finding | None]]
log = logging.getLogger(__name__)


class Member:
    def __init__(self, url: str, window: Window, needs: Needs, admit: Admit, changed: Callable[[], None]) -> None:
        self.url = url
        self.window = window
        self.needs = needs
        self.client: Client | None = None  # None while it is paused
        self.diagnosis: Diagnosis | None = None
        self.in_flight = 0
        self.last_heard = time.monotonic()
        self.waiters: deque[asyncio.Future[Member]] = deque()  # conversations whose prefix is cached here
        self.connection = Connection(url)
        self._admit = admit
        self._changed = changed
        self._suspicions: list[tuple[Reason, asyncio.Future[bool]]] = []
        self._alerted = asyncio.Event()

    @property
    def room(self) -> int:
        return self.window.limit - self.in_flight if self.client else 0

    def was_well(self, reason: Reason) -> asyncio.Future[bool]:
        """After a failure: whether a probe that starts later passes. One probe serves all who ask meanwhile."""
        verdict = asyncio.get_running_loop().create_future()
        if self.client:
            self._suspicions.append((reason, verdict))
            self._alerted.set()
        else:
            verdict.set_result(False)
        return verdict

    def require(self, needs: Needs) -> None:
        """Take no work until a probe has passed with these needs."""
        self.needs, self.client = needs, None
        self._alerted.set()

    async def watch_health(self) -> None:
        pause = 0.1
        while True:
            if self.client:
                await self._until_suspect()
                pause = 0.1
            suspicions, self._suspicions = self._suspicions, []
            self._alerted.clear()
            await self._check({reason for reason, _ in suspicions})
            if self.diagnosis and self.diagnosis.has(Problem.BUSY) and self.in_flight:
                self._suspicions += suspicions  # our own requests kept the probe out, which proves nothing
            else:
                self._settle(suspicions)
            self._changed()
            if not self.client:
                await asyncio.sleep(pause := min(2 * pause, LONGEST_PAUSE))

    def _settle(self, suspicions: list[tuple[Reason, asyncio.Future[bool]]]) -> None:
        if not self.client:
            suspicions, self._suspicions = suspicions + self._suspicions, []
        for _, verdict in suspicions:
            if not verdict.done():
                verdict.set_result(self.client is not None)

    async def _until_suspect(self) -> None:
        while not self._suspicions and self.client and not self._is_silent():
            try:
                await asyncio.wait_for(self._alerted.wait(), SILENCE / 10)
            except TimeoutError:
                continue
            self._alerted.clear()

    def _is_silent(self) -> bool:
        return self.in_flight > 0 and time.monotonic() - self.last_heard > SILENCE

    async def _check(self, reasons: set[Reason]) -> None:
        short = self.client and not reasons.intersection(_MAY_BE_A_RESTART)
        if self.client and short and await is_well(self.client, self.needs, Reason.UNPARSED_TOOL_CALL in reasons):
            self.last_heard = time.monotonic()
            return
        needs = self.needs
        diagnosis = await examine(self.connection, needs)
        if not diagnosis.findings and (finding := await self._admit(diagnosis)):
            diagnosis.findings.append(finding)
        if needs is self.needs:
            self._note(diagnosis)

    def _note(self, diagnosis: Diagnosis) -> None:
        before, self.diagnosis = self.diagnosis, diagnosis
        self.client = None if diagnosis.findings else diagnosis.client
        if self.client:
            self.last_heard = time.monotonic()
            if before and before.findings:
                self.window.on_recovery()
            if not before or before.findings:
                log.info("%s is well: %s, token ids from %s.", self.url, self.client.model, self.client.route.name)
                for warning in diagnosis.warnings:
                    log.warning("%s %s", self.url, warning)

    async def watch_load(self) -> None:
        paths = ["/v1/loads", "/get_load"]
        while paths and not self.window.is_fixed:
            await asyncio.sleep(0.05 if self.window.is_growing and self.in_flight else 0.25)
            if not self.client or not self.in_flight:
                continue
            try:
                self.window.on_load(Load.parse(await self.connection.get(paths[0])), self.in_flight)
            except Failure as failure:
                self.window.has_load = self.window.is_growing = False
                if failure.status in (404, 405):
                    paths.pop(0)
            except MALFORMED:
                self.window.has_load = self.window.is_growing = False
            self._changed()
