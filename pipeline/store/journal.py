"""Journals: one JSON line for each generated turn, written to disk before the conversation goes on.

Each line carries its own checksum. A half-written or damaged line therefore loses only that turn and the later turns of
its conversation.

A line that is marked "edit" belongs to a stored conversation that was reopened, for example by --redo. The edit becomes
that conversation's last turn. Edits are numbered by the `revision` column, so each edit is applied once and in order,
whichever journals hold it.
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

SYNC_GAP = 0.05  # seconds between fsyncs. Waiting for an fsync does not hold up a server.


def _line(record: Record, is_edit: bool) -> bytes:
    body = {"id": record["id"], **record}  # `jsonl.is_torn` recognises our lines by this first key
    if is_edit:
        body["edit"] = True
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


class Journal:
    """A journal that is being written.

    A row survives a kill as soon as `append` returns, and a power cut once `synced` returns. All the callers that wait
    in `synced` share one fsync.
    """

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
    """Return a line's row and whether it is an edit.

    Returns None if the line is damaged, belongs to another dataset, or has a key that this version does not know.
    """
    try:
        record = {**ADDED_COLUMNS, **orjson.loads(line)}
        is_edit = record.pop("edit", False)
        record["input_ids"] = np.array(record["input_ids"], np.int32)
        is_intact = record.keys() == RECORD_KEYS and record["checksum"] == checksum(record)
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    return (record, is_edit) if is_intact and record["dataset"] == dataset else None


def read_journal(path: Path) -> Iterator[Record]:
    """Yield the intact rows, in the order in which they were written."""
    return (record for record, _ in _read(path))


def _read(path: Path, unreadable: dict[Path, int] | None = None) -> Iterator[tuple[Record, bool]]:
    return jsonl.read(path, partial(_parse, path.parent.parent.name), unreadable)


@dataclass
class Journalled:
    """What some journals hold, by conversation id."""

    conversations: dict[str, list[Record]] = field(default_factory=dict)  # the turns from 0 up to any gap
    edits: dict[str, list[Record]] = field(default_factory=dict)  # in the order of their revisions
    after_a_gap: list[Record] = field(default_factory=list)  # turns that follow a missing turn
    unreadable: dict[Path, int] = field(default_factory=dict)  # the number of damaged lines in each journal


def read_journals(paths: Iterable[Path]) -> Journalled:
    found = Journalled()
    turns: dict[str, dict[int, Record]] = defaultdict(dict)
    edits: dict[str, dict[int, Record]] = defaultdict(dict)
    for path in paths:
        for record, is_edit in _read(path, found.unreadable):
            conversation = conversation_of(record)
            if is_edit:
                edits[conversation][record["revision"]] = record
            # When a turn fails for good, the previous turn is written a second time, now with the ending.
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
    """Return the conversation with `edits` applied. An edit that does not have the next revision is skipped."""
    result = list(turns)
    for edit in edits:
        if edit["revision"] == result[-1]["revision"] + 1 and edit["turn"] <= len(result):
            earlier = [changed(turn, ending=None) if turn["ending"] else turn for turn in result[: edit["turn"]]]
            result = [*earlier, edit]
    return result
