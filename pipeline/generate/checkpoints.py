"""Keep the replies that are still growing on disk, so that a stop or a kill loses only their last seconds."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.generate.attempts import Attempts
from pipeline.store.writer import Writer

EVERY = 10  # seconds, or a twelfth of --silence if that is less


class Checkpoints:
    """Of one dataset."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._saved: dict[Attempts, int] = {}  # each turn in work, and how many of its tokens are on disk
        self._lock = asyncio.Lock()

    @contextmanager
    def watching(self, attempts: Attempts) -> Iterator[None]:
        self._saved[attempts] = _length(attempts)
        try:
            yield
        finally:
            del self._saved[attempts]

    async def save_regularly(self, silence: float) -> None:
        while True:
            await asyncio.sleep(min(EVERY, silence / 12))
            await self.save()

    async def save(self) -> None:
        async with self._lock:
            await self._save_all()

    async def update(self, attempts: Attempts) -> None:
        """After a failure: store the turn's reply so far, or drop it. One write serves all that fail together."""
        async with self._lock:
            if _length(attempts) < self._saved[attempts]:
                self._saved[attempts] = 0
                await self._writer.drop_unfinished(attempts.conversation_id)
            if _length(attempts) > self._saved[attempts]:
                await self._save_all()

    async def _save_all(self) -> None:
        grown = []
        for attempts, saved in self._saved.items():
            if (reply := attempts.unfinished()) and len(reply.output_ids) > saved:
                self._saved[attempts] = len(reply.output_ids)
                grown.append(reply)
        await self._writer.keep_unfinished(grown)


def _length(attempts: Attempts) -> int:
    reply = attempts.unfinished()
    return len(reply.output_ids) if reply else 0
