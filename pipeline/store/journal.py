"""Journals: one JSON line per generation, on disk before its worker moves on.

A line carries its own checksum, so a torn or damaged line costs that line and the later turns that build on it.

A line marked "edit" belongs to a stored conversation that was reopened. It becomes that conversation's last turn. Edits
are numbered by the `revision` column, so each applies once and in order, whichever journals hold it.
"""

import asyncio
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import orjson

from pipeline.core import files
from pipeline.core.clock import now
from pipeline.store import jsonl
from pipeline.store.hashes import ADDED_COLUMNS, checksum
from pipeline.store.schema import RECORD_KEYS, Record, changed, conversation_of

SYNC_GAP = 0.05  # seconds between fsyncs. A worker that waits for one holds no slot at a server.


def _line(record: Record, is_edit: bool) -> bytes:
    body = {"id": record["id"], **record}  # `jsonl.is_torn` knows our lines by this first key
    if is_edit:
        body["edit"] = True
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


class Journal:
    """`append` survives a kill at once. `synced` survives a power cut, and one fsync serves all who wait."""

    def __init__(self, path: Path, executor: Executor) -> None:
        self.path = path
        self._executor = executor
        self._descriptor = jsonl.open_for_append(path)
        self._written = self._synced = 0
        self._synced_at = 0.0
        self._syncing: asyncio.Future[None] | None = None

    def append(self, record: Record, is_edit: bool = False) -> None:
        jsonl.write(self._descriptor, [_line(record, is_edit)])
        self._written += 1

    async def synced(self) -> None:
        wanted = self._written
        while self._synced < wanted:
            if self._syncing is None or self._syncing.done():
                self._syncing = asyncio.create_task(self._sync_soon())
            await asyncio.shield(self._syncing)

    async def _sync_soon(self) -> None:
        await asyncio.sleep(self._synced_at + SYNC_GAP - now())
        await asyncio.get_running_loop().run_in_executor(self._executor, self._sync)
        self._synced_at = now()

    def _sync(self) -> None:
        written = self._written
        os.fsync(self._descriptor)
        if not self._synced:
            files.sync_directory(self.path.parent)
        self._synced = written

    async def close(self) -> None:
        try:
            await self.synced()
        finally:
            os.close(self._descriptor)


def write_journal(path: Path, records: Iterable[Record], edits: Iterable[Record] = ()) -> None:
    new = (_line(record, is_edit=False) for record in records)
    jsonl.replace(path, chain(new, (_line(record, is_edit=True) for record in edits)))


def _parse(dataset: str, line: bytes) -> tuple[Record, bool] | None:
    """The row and whether it is an edit, or None unless it is intact, of this dataset, and has only known keys."""
    try:
        record = {**ADDED_COLUMNS, **orjson.loads(line)}
        is_edit = record.pop("edit", False)
        record["input_ids"] = np.array(record["input_ids"], np.int32)
        is_intact = record.keys() == RECORD_KEYS and record["checksum"] == checksum(record)
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    return (record, is_edit) if is_intact and record["dataset"] == dataset else None


def read_journal(path: Path) -> Iterator[Record]:
    """The intact rows, in the order in which they were written."""
    return (record for record, _ in _read(path))


def _read(path: Path, unreadable: dict[Path, int] | None = None) -> Iterator[tuple[Record, bool]]:
    return jsonl.read(path, partial(_parse, path.parent.parent.name), unreadable)


@dataclass
class Journalled:
    """What some journals hold, by conversation id."""

    conversations: dict[str, list[Record]] = field(default_factory=dict)  # the unbroken run of turns from 0
    edits: dict[str, list[Record]] = field(default_factory=dict)  # by revision
    after_a_gap: list[Record] = field(default_factory=list)  # turns of which an earlier one is missing
    unreadable: dict[Path, int] = field(default_factory=dict)  # how many lines; a torn last line is not counted


def read_journals(paths: Iterable[Path]) -> Journalled:
    found = Journalled()
    turns: dict[str, dict[int, Record]] = defaultdict(dict)
    edits: dict[str, dict[int, Record]] = defaultdict(dict)
    for path in paths:
        for record, is_edit in _read(path, found.unreadable):
            conversation = conversation_of(record)
            if is_edit:
                edits[conversation][record["revision"]] = record
            # When a turn fails for good, the one before it is written again, with the ending.
            elif record["turn"] not in turns[conversation] or record["ending"]:
                turns[conversation][record["turn"]] = record
    for conversation, by_turn in turns.items():
        run: list[Record] = []
        while len(run) in by_turn and not (run and run[-1]["ending"]):
            run.append(by_turn.pop(len(run)))
        if run:
            found.conversations[conversation] = run
        found.after_a_gap += by_turn.values()
    for conversation, by_revision in edits.items():
        found.edits[conversation] = [by_revision[revision] for revision in sorted(by_revision)]
    return found


def edited(turns: Sequence[Record], edits: Iterable[Record]) -> list[Record]:
    """The conversation after those of `edits` that follow on from it."""
    result = list(turns)
    for edit in edits:
        if edit["revision"] == result[-1]["revision"] + 1 and edit["turn"] <= len(result):
            earlier = [changed(turn, ending=None) if turn["ending"] else turn for turn in result[: edit["turn"]]]
            result = [*earlier, edit]
    return result
