"""Finds a server that sends nothing, and a request that its server has lost.

A healthy server is often silent: it compiles kernels, or our requests wait in its queue. A request that is cancelled
loses its place in that queue. So a request is cancelled only if another server can take it, or if the server has begun
requests that were sent well after it.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from pipeline.client.load import Load, LoadReader
from pipeline.client.probe.model_identity import template_request
from pipeline.core.clock import now
from pipeline.core.records import Failure, Reason
from pipeline.scheduling.server import InFlight, Preempted, Server

OVERTAKES = 2  # after which a request is lost. SGLang can pass a retracted request over once before it sends again.
BLIND_SILENCE = 5  # times --silence, for a server that shows no progress until a reply is whole


class SilenceWatch:
    def __init__(self, server: Server, serving: Callable[[], list[Server]]) -> None:
        """`serving` returns the servers that could take this server's work."""
        self._server = server
        self._serving = serving
        self._silence = server.asker.requirements.silence
        self.margin = self._silence / (OVERTAKES + 1)  # seconds. A request sent this much later is sent "well after".
        self.loads = LoadReader(server.connection)
        self._canary_sent_at = -math.inf

    @property
    def quiet_for(self) -> float:
        """Seconds since the server last showed progress. They count only while it has requests."""
        return now() - self._server.heard_at if self._server.requests else 0

    def on_tick(self) -> None:
        server, oldest = self._server, self._server.oldest
        is_blind = oldest and not oldest.streams and not self.loads.last
        if self.quiet_for >= self._silence * (BLIND_SILENCE if is_blind else 1):
            server.is_silent = True
            self._move_work()
        silent = [sent for sent in server.requests if sent.streams and now() - sent.silent_since >= self.margin]
        for sent in silent:
            self._cancel_if_lost(sent)
        if self._needs_canary(silent):
            self._canary_sent_at = now()
            server.spawn(self.send_canary())

    async def read_load(self) -> None:
        """Read the server's load, which can show progress while no token reaches us. Only a token ends a silence."""
        server, before = self._server, self.loads.last
        after = await self.loads.read()
        if before and after and server.oldest and not server.is_silent:
            server.heard_at = now() if _shows_progress(before, after, server.oldest.streams) else server.heard_at

    async def send_canary(self) -> None:
        """Ask for one token. The reply shows that the server works, and that it has begun all that was sent earlier."""
        server, sent_at = self._server, now()
        if capabilities := server.oldest.capabilities if server.oldest else server.capabilities:
            with suppress(Failure):
                await server.asker.one_token(capabilities.client, template_request())
                server.on_begun(sent_at)

    def _move_work(self) -> None:
        """Move work from a silent server to the others.

        A server that falls silent in mid-reply hangs, and loses all its work. A server that has begun nothing may only
        have a long queue, and loses its newest requests to those slots of the others that would stand free.
        """
        requests, others = list(self._server.requests), self._serving()
        if not others or not any(sent.has_begun for sent in requests):
            requests = requests[::-1][: sum(max(other.limit - len(other.requests), 0) for other in others)]
        for sent in requests:
            sent.interrupt(Preempted(Reason.SILENT))

    def _cancel_if_lost(self, sent: InFlight) -> None:
        if sent.overtakes >= OVERTAKES:
            sent.interrupt(Failure(Reason.SILENT, "the server passed the request over for later ones"))
        elif self._server.begun_sent_at >= sent.silent_since + self.margin:
            sent.overtakes, sent.silent_since = sent.overtakes + 1, now()

    def _needs_canary(self, silent: list[InFlight]) -> bool:
        """Return whether something is silent, and no request has been sent lately that could show why."""
        server = self._server
        last_sent_at = max(server.newest_sent_at, server.begun_sent_at, self._canary_sent_at)
        if any(last_sent_at < sent.silent_since + self.margin for sent in silent):
            return True
        return bool(silent or server.is_silent or self.quiet_for >= self.margin) and now() - last_sent_at >= self.margin


def _shows_progress(before: Load, after: Load, streams: bool) -> bool:
    """Return whether two readings of the load explain why a server sends us nothing although it works.

    A rise in the running requests shows nothing, because a hung server may still admit ours. A streamed request is
    silent for a good reason only while it waits, so the server must then report a queue.
    """
    has_decoded = after.running == before.running and after.used_tokens != before.used_tokens
    return (has_decoded or after.running < before.running) and (after.waiting > 0 or not streams)
