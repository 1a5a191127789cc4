"""Control requests: prompts of the job that have worked, sent again to show whether a server still works.

Their replies are discarded, and counted under the reason `replay`.
"""

import asyncio
import math
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from pipeline.client.request import CHECK_EVERY, Progress, Request
from pipeline.core.clock import now
from pipeline.core.records import Failure
from pipeline.scheduling.identity_checks import send_and_confirm
from pipeline.scheduling.server import Period, Preempted, Purpose, Server

KNOWN_GOOD = 8  # prompts that are kept for control requests
SIDE_BY_SIDE = 3  # prompts in one check, since a broken server may fail only some prompts


class KnownGood:
    """A random sample of the prompts that have worked. It is false until one has.

    The sample is drawn from the whole job, since the newest prompts are those that a half-broken server still answers.
    """

    def __init__(self) -> None:
        self.since = math.inf  # when the first prompt was known to work
        self._sample: deque[Request] = deque()
        self._population = 0
        self._random = Random(0)

    def __bool__(self) -> bool:
        return bool(self._sample)

    def add(self, request: Request, stands_for: int = 1) -> None:
        self.since = min(self.since, now())
        self._population += stands_for
        if len(self._sample) == KNOWN_GOOD:
            if self._random.random() * self._population >= KNOWN_GOOD * stands_for:
                return
            del self._sample[self._random.randrange(KNOWN_GOOD)]
        self._sample.append(replace(request, start=None, retry_key=None, seed=None, is_last_try=True))

    def take(self) -> list[Request]:
        """Return the prompts for one check. Successive calls go through the sample in turn."""
        chosen = list(self._sample)[:SIDE_BY_SIDE]
        self._sample.rotate(-SIDE_BY_SIDE)
        return chosen


@dataclass(frozen=True)
class FailedControl:
    request: Request  # sending this again shows whether the fault is still there
    failure: Failure


@dataclass(frozen=True)
class Controls:
    """Sends control requests to one server, within one period."""

    server: Server
    period: Period
    on_discard: Callable[[str, int], None]

    async def send(self, request: Request) -> FailedControl | None:
        """Send one control request. Return its failure, unless the server was only full or the run took it back."""
        sent = self.server.add(replace(request, retry_key=secrets.token_hex(8)), self.period, Purpose.CONTROL)
        try:
            await send_and_confirm(sent)
        except Failure as failure:
            if not isinstance(failure, Preempted) and not sent.found_server_full(failure):
                return FailedControl(_long_enough(request, sent.progress), failure)
        finally:
            self.on_discard("replay", sent.progress.tokens)
        return None

    async def find_fault(self, requests: list[Request]) -> FailedControl | None:
        """Send the requests side by side, and return the first that fails twice."""
        tasks = [asyncio.create_task(self._send_twice(request)) for request in requests]
        try:
            for task in asyncio.as_completed(tasks):
                if failed := await task:
                    return failed
            return None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _send_twice(self, request: Request) -> FailedControl | None:
        """A prompt that has worked can fail by chance, but seldom twice in a row."""
        return await self.send(request) and await self.send(request)


def _long_enough(request: Request, failed: Progress) -> Request:
    """Shorten the request: a fault that showed in mid-reply will show again within twice as many tokens."""
    if not failed.tokens or failed.is_whole:
        return request
    return replace(request, max_tokens=min(2 * max(failed.tokens, CHECK_EVERY), request.max_tokens))
