"""Checks that a server still applies the chat template that it had when it was admitted.

A server's info pages do not show its chat template. The only way to see the template is to have the server render a
fixed conversation, and on the chat route that request waits in the server's queue. Replies are therefore stored without
waiting for this check. When the check finds a change, the run quarantines the server's rows since the last good check.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace

from pipeline.client.probe import model_identity
from pipeline.client.probe.diagnosis import Capabilities
from pipeline.client.probe.questions import Asker
from pipeline.client.request import Route
from pipeline.core.clock import now
from pipeline.core.identity import Identity
from pipeline.core.records import Failure

CHECK_EVERY = 60  # ticks of the server's monitor, which are seconds by default
RETRY_AFTER = 5  # ticks after a check that got no answer


class TemplateWatch:
    """The template checks of one server: every minute, after a lost connection, and at the end of a run."""

    def __init__(self, asker: Asker, tick: float, on_change: Callable[[int], None]) -> None:
        """`on_change` is called with the Unix time, in milliseconds, at which the last good check was sent."""
        self._asker = asker
        self._tick = tick
        self._on_change = on_change
        self._route: Route | None = None
        self._expected: Identity | None = None
        self._requests = self._checked_requests = 0  # how many were sent in all, and before the last good check
        self._passed_ms = 0
        self._due_at = math.inf

    @property
    def has_unchecked_requests(self) -> bool:
        return self._expected is not None and self._requests > self._checked_requests

    @property
    def is_due(self) -> bool:
        return self.has_unchecked_requests and now() >= self._due_at

    def on_admitted(self, capabilities: Capabilities) -> None:
        """Take the template that the probe saw as the right one, unless earlier requests still await their check."""
        self._route = capabilities.client.route
        if not self.has_unchecked_requests:
            self._expected, self._checked_requests = capabilities.identity, self._requests
            self._passed_ms, self._due_at = _unix_ms(), now() + CHECK_EVERY * self._tick

    def on_request(self) -> None:
        self._requests += 1

    def on_lost_connection(self) -> None:
        """Make a check due at once, because the server may have been restarted with another template."""
        self._due_at = -math.inf

    async def check(self) -> None:
        """Compare the server's template with the expected one. A server that does not answer is not held to differ."""
        route, expected, requests, sent_ms = self._route, self._expected, self._requests, _unix_ms()
        if not route or not expected or not self.has_unchecked_requests:
            return
        self._due_at = now() + CHECK_EVERY * self._tick
        try:
            seen = replace(expected, template=await self._asker.wait_for(model_identity.render_template(route)))
            differs = await self._asker.wait_for(model_identity.differences_at(route, expected, seen))
        except Failure:
            self._due_at = now() + RETRY_AFTER * self._tick
            return
        if self._expected is not expected:  # another check has already reported a change
            return
        if differs:
            self._expected = None
            self._on_change(self._passed_ms)
        elif requests > self._checked_requests:
            self._checked_requests, self._passed_ms = requests, sent_ms


def _unix_ms() -> int:
    return time.time_ns() // 1_000_000
