"""Keep the replies that are still growing on disk, so that a stop or a kill loses only their last seconds."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.records import Unfinished
from pipeline.scheduling.turn import Turn
from pipeline.store.writer import Writer

EVERY = 10  # seconds, or a twelfth of --silence if that is less


class Checkpoints:
    """Of one dataset."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._turns: dict[Turn, Unfinished | None] = {}  # each turn in work, and the start that it began with
        self._left: dict[str, Unfinished] = {}  # by the turns that a stop has ended, by conversation id

    @contextmanager
    def watching(self, turn: Turn) -> Iterator[None]:
        self._turns[turn] = turn.unfinished()
        try:
            yield
        finally:
            del self._turns[turn]

    def leave(self, turn: Turn) -> None:
        """One write serves all the turns that a stop ends together."""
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
