"""Keep the replies that are still growing on disk, so that a stop or a kill loses only their last seconds."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.records import Unfinished
from pipeline.scheduling.turn import Turn
from pipeline.store.writer import Writer

EVERY = 10  # seconds, or a twelfth of --silence if that is less


class Checkpoints:
    """Saves the partial replies of one dataset's turns."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        # Each turn that is being generated, with the partial reply from which that turn started.
        self._turns: dict[Turn, Unfinished | None] = {}
        # Partial replies that shutdown cancelled and that are not saved yet, keyed by conversation id.
        self._left: dict[str, Unfinished] = {}

    @contextmanager
    def watching(self, turn: Turn) -> Iterator[None]:
        self._turns[turn] = turn.unfinished()
        try:
            yield
        finally:
            del self._turns[turn]

    def leave(self, turn: Turn) -> None:
        """Keep the partial reply of a turn that shutdown has cancelled, until the next `save` stores it."""
        if (reply := turn.unfinished()) and reply is not self._turns[turn]:
            self._left[reply.conversation_id] = reply

    async def save_regularly(self, silence: float) -> None:
        while True:
            await asyncio.sleep(min(EVERY, silence / 12))
            await self.save()

    async def save(self) -> None:
        replies = ((turn.unfinished(), first) for turn, first in self._turns.items())
        grown = [reply for reply, first in replies if reply and reply is not first]
        left, self._left = self._left, {}
        await self._writer.keep_unfinished([*left.values(), *grown])
