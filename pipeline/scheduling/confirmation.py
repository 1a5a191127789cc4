"""No reply is stored until its server was seen to have the job's model, at some moment after the reply began.

A reply comes from one process, so that one look covers all of it. The same look tells whether a server has gone down.
"""

from collections.abc import Callable

from pipeline.client.probe.diagnosis import Capabilities
from pipeline.client.probe.model_identity import Fingerprint, read_fingerprint
from pipeline.core.clock import now
from pipeline.core.records import Failure, Reason
from pipeline.scheduling.health import Event
from pipeline.scheduling.server import InFlight, Server


class Confirmer:
    def __init__(self, server: Server, report: Callable[[Event], None], notify: Callable[[], None]) -> None:
        self._server = server
        self._report = report
        self._notify = notify
        self._asked = self._answered = 0  # the numbers of the latest ticket, and of the latest that has its answer
        self._cut: list[InFlight] = []  # requests that have lost their connection since the server last answered
        self.checked_at = 0.0  # when the latest look that it answered began

    @property
    def is_wanted(self) -> bool:
        return self._asked > self._answered

    def ask(self) -> Callable[[], bool]:
        """The result says whether a look that began after this call has shown anything yet."""
        self._asked = ticket = self._asked + 1
        return lambda: self._answered >= ticket

    def on_lost_connection(self, sent: InFlight) -> None:
        # What is sent after the first loss is only refused, and so is what the server's pause has overtaken.
        is_first_wave = not self._cut or sent.sent_at < self._cut[0].ended_at
        sent.was_on_server = is_first_wave and not sent.server_paused_since_sent
        self._cut.append(sent)

    async def check(self, capabilities: Capabilities) -> None:
        """Look once, and again for all who ask meanwhile."""
        while await self._look(capabilities) and self.is_wanted:
            pass

    def give_up(self) -> None:
        """No later look is to be had. One that the server answered while it held the request will have to do."""
        for sent in self._server.unconfirmed:
            sent.is_confirmed = self.checked_at > sent.sent_at
        self._server.unconfirmed.clear()
        self._answered = self._asked
        self._notify()

    async def _look(self, capabilities: Capabilities) -> bool:
        """Whether it has shown anything."""
        server, started, ticket = self._server, now(), self._asked
        begun, pauses = list(server.unconfirmed), server.health.pauses
        seen = await self._read(capabilities) or await self._read(capabilities)  # one reset connection means nothing
        if seen is None:
            if server.has_request_from_before(started):  # a server that holds a connection open has not gone down
                return False
            self._note_crash()
            if server.health.pauses == pauses:
                self._report(Event.WENT_DOWN)
            self.give_up()
            return True
        self.checked_at, self._answered = started, max(ticket, self._answered)
        self._cut = [sent for sent in self._cut if sent.ended_at > started]
        for sent in begun:
            sent.is_confirmed = sent.capabilities.fingerprint == seen
            server.unconfirmed.pop(sent, None)
        if seen != capabilities.fingerprint:
            for sent in server.requests:  # weights can also be replaced under a running reply
                if sent.capabilities.fingerprint != seen:
                    sent.interrupt(Failure(Reason.OTHER_MODEL, "the server's model or parsers have changed"))
            if server.capabilities is capabilities:
                self._report(Event.CHANGED)
        self._notify()
        return True

    def _note_crash(self) -> None:
        for sent in self._cut:
            sent.met_crash = True
        self._cut = []

    async def _read(self, capabilities: Capabilities) -> Fingerprint | None:
        try:
            return await read_fingerprint(self._server.connection, capabilities.client.model, capabilities.info_path)
        except Failure:
            return None
