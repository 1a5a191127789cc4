"""Journals: one JSON line per generation, on disk before its worker moves on.

A line carries its own checksum, so a torn or damaged line costs that line and the later turns that build on it.

A line marked "edit" belongs to a stored conversation that was reopened. It becomes that conversation's last turn. Edits
are numbered by the `revision` column, so each applies once and in order, whichever journals hold it.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import orjson

from pipeline.core import files
from pipeline.store.hashes import ADDED_COLUMNS, checksum
from pipeline.store.schema import RECORD_KEYS, Record, changed, conversation_of

SYNC_GAP = 0.05  # seconds between fsyncs. A worker that waits for one holds no slot at a server.


def _line(record: Record, is_edit: bool) -> bytes:
    body = {"id": record["id"], **record}  # `is_torn` knows our lines by this first key
    if is_edit:
        body["edit"] = True
    # The line break comes first, so that a record written after a torn one still has a line to itself.
    return b"\n" + orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


class Journal:
    """`append` survives a kill at once. `synced` survives a power cut, and one fsync serves all who wait."""

    def __init__(self, path: Path, executor: Executor) -> None:
        self.path = path
        self._executor = executor
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._written = self._synced = 0
        self._synced_at = 0.0
        self._syncing: asyncio.Future[None] | None = None

    def append(self, record: Record, is_edit: bool = False) -> None:
        line = _line(record, is_edit)
        while line:
            line = line[os.write(self._descriptor, line) :]
        self._written += 1

    async def synced(self) -> None:
        wanted = self._written
        while self._synced < wanted:
            if self._syncing is None or self._syncing.done():
                self._syncing = asyncio.get_running_loop().run_in_executor(self._executor, self._sync)
            await asyncio.shield(self._syncing)

    def _sync(self) -> None:
        time.sleep(max(self._synced_at + SYNC_GAP - time.monotonic(), 0))
        written = self._written
        os.fsync(self._descriptor)
        if not self._synced:
            files.sync_directory(self.path.parent)
        self._synced, self._synced_at = written, time.monotonic()

    async def close(self) -> None:
        try:
            await self.synced()
        finally:
            os.close(self._descriptor)


def write_journal(path: Path, records: Iterable[Record], edits: Iterable[Record] = ()) -> None:
    with files.replacing(path) as file:
        file.writelines(_line(record, is_edit=False) for record in records)
        file.writelines(_line(record, is_edit=True) for record in edits)


def _parse(line: bytes) -> tuple[Record, bool] | None:
    """The row and whether it is an edit, or None unless the line is intact and every key is known."""
    try:
        record = {**ADDED_COLUMNS, **orjson.loads(line)}
        is_edit = record.pop("edit", False)
        record["input_ids"] = np.array(record["input_ids"], np.int32)
        is_intact = record.keys() == RECORD_KEYS and record["checksum"] == checksum(record)
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    return (record, is_edit) if is_intact else None


def is_torn(line: bytes) -> bool:
    """Whether this is a file's last line, begins as ours do, and was cut short."""
    start = b'{"id":"'
    return line[: len(start)] == start[: len(line)] and not line.endswith((b"\n", b"}"))


def read_journal(path: Path) -> Iterator[Record]:
    """The intact rows, in the order in which they were written."""
    with path.open("rb") as file:
        yield from (parsed[0] for parsed in map(_parse, file) if parsed)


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
        for record, is_edit in _intact_lines(path, found.unreadable):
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


def _intact_lines(path: Path, unreadable: dict[Path, int]) -> Iterator[tuple[Record, bool]]:
    """Count the other lines in `unreadable`. A row of another dataset is one of those."""
    dataset = path.parent.parent.name
    with path.open("rb") as file:
        for line in file:
            parsed = _parse(line)
            if parsed and parsed[0]["dataset"] == dataset:
                yield parsed
            elif line.strip() and not is_torn(line):
                unreadable[path] = unreadable.get(path, 0) + 1


def read_conversations(paths: Iterable[Path]) -> dict[str, list[Record]]:
    """By conversation id, the unbroken run of turns from 0 that these journals hold."""
    return read_journals(paths).conversations


def edited(turns: Sequence[Record], edits: Iterable[Record]) -> list[Record]:
    """The conversation after those of `edits` that follow on from it."""
    result = list(turns)
    for edit in edits:
        if edit["revision"] == result[-1]["revision"] + 1 and edit["turn"] <= len(result):
            earlier = [changed(turn, ending=None) if turn["ending"] else turn for turn in result[: edit["turn"]]]
            result = [*earlier, edit]
    return result
