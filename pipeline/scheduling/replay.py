"""Prompts of the job that have worked, sent again to show whether a server still works. The replies are discarded."""

import asyncio
import secrets
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

from pipeline.client.probe.diagnosis import Capabilities
from pipeline.client.request import CHECK_EVERY, Progress, Request
from pipeline.core.records import Failure, Reason
from pipeline.scheduling.server import Server

KNOWN_GOOD = 8  # requests kept for replay
REPLAYED_PROMPTS = 3  # on a server that fails prompts, since it may fail only some
REPLAYS = 2  # a prompt that has worked can fail by chance, but seldom twice


class KnownGood:
    """A reservoir sample of the whole job. The newest would be those that a half-broken server still answers."""

    def __init__(self) -> None:
        self._sample: deque[Request] = deque()
        self._population = 0
        self._random = Random(0)

    def __bool__(self) -> bool:
        return bool(self._sample)

    def add(self, request: Request, stands_for: int = 1) -> None:
        self._population += stands_for
        if len(self._sample) == KNOWN_GOOD:
            if self._random.random() * self._population >= KNOWN_GOOD * stands_for:
                return
            del self._sample[self._random.randrange(KNOWN_GOOD)]
        self._sample.append(replace(request, start=None, retry_key=None, seed=None, is_last_try=True))

    def take(self, count: int) -> list[Request]:
        """Each call gives others, in turn."""
        chosen = list(self._sample)[:count]
        self._sample.rotate(-count)
        return chosen


@dataclass(frozen=True)
class FailedReplay:
    request: Request  # that shows whether the fault is still there
    failure: Failure


@dataclass(frozen=True)
class Replayer:
    server: Server
    capabilities: Capabilities
    on_discard: Callable[[str, int], None]

    async def replay(self, request: Request, tries: int = 1) -> FailedReplay | None:
        sent = self.server.add(replace(request, retry_key=secrets.token_hex(8)), self.capabilities)
        try:
            await self.server.complete(sent)
            return None
        except Failure as failure:
            if tries == 1 or failure.reason == Reason.BUSY:
                return FailedReplay(_far_enough(request, sent.progress), failure)
        finally:
            self.server.unconfirmed.pop(sent, None)
            self.on_discard("replay", sent.progress.tokens)
        return await self.replay(request, tries - 1)

    async def find_fault(self, known: KnownGood) -> FailedReplay | None:
        """For a server that is in doubt: the first prompt that fails twice."""
        return await self._race(known.take(REPLAYED_PROMPTS), REPLAYS, until_one_fails=True)

    async def find_witness(self, known: KnownGood) -> FailedReplay | None:
        """For a turn that waits on an idle server: None as soon as any prompt works."""
        return await self._race((known.take(REPLAYS) * REPLAYS)[:REPLAYS], 1, until_one_fails=False)

    async def _race(self, requests: list[Request], tries: int, until_one_fails: bool) -> FailedReplay | None:
        """Replay them side by side, and wait for no more than the result needs."""
        tasks = [asyncio.create_task(self.replay(request, tries)) for request in requests]
        failed = None
        try:
            for task in asyncio.as_completed(tasks):
                if bool(failed := await task) == until_one_fails:
                    break
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        return failed


def _far_enough(request: Request, failed: Progress) -> Request:
    """A fault that showed in mid-reply needs no whole reply to show again. Twice as many tokens will do."""
    if not failed.tokens or failed.is_whole:
        return request
    return replace(request, max_tokens=min(2 * max(failed.tokens, CHECK_EVERY), request.max_tokens))
