"""Journals: one JSON line per generation, on disk before its worker moves on.

A line carries its own checksum, so a torn or damaged line costs that line and the later turns that build on it.
"""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
import orjson

from pipeline import files
from pipeline.store.schema import Record, checksum

SYNC_GAP = 0.05  # seconds between fsyncs. A worker that waits for one holds no slot at a server.


def _line(record: Record) -> bytes:
    # The line break comes first, so that a record written after a torn one still has a line to itself.
    return b"\n" + orjson.dumps(record, option=orjson.OPT_SERIALIZE_NUMPY)


class Journal:
    """`append` survives a kill at once. `synced` survives a power cut, and one fsync serves all who wait."""

    def __init__(self, path: Path, executor: Executor) -> None:
        self.path = path
        self._executor = executor
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._written = self._synced = 0
        self._synced_at = 0.0
        self._syncing: asyncio.Future[None] | None = None

    def append(self, record: Record) -> None:
        line = _line(record)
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
        await self.synced()
        os.close(self._descriptor)


def write_journal(path: Path, records: Iterable[Record]) -> None:
    with files.replacing(path) as file:
        file.writelines(map(_line, records))


def read_journal(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        for line in file:
            try:
                record = orjson.loads(line)
                record["input_ids"] = np.array(record["input_ids"], np.int32)
                intact = record["checksum"] == checksum(record)
            except (ValueError, KeyError, TypeError, OverflowError):
                continue
            if intact:
                yield record


def read_conversations(paths: Iterable[Path]) -> dict[str, list[Record]]:
    """By prompt id, the unbroken run of turns from 0 that these journals hold."""
    found: dict[str, dict[int, Record]] = defaultdict(dict)
    for path in paths:
        for record in read_journal(path):
            turns = found[record["prompt_id"]]
            # When a turn fails for good, the one before it is written again, with the ending.
            if record["turn"] not in turns or record["ending"]:
                turns[record["turn"]] = record
    conversations = {}
    for prompt_id, turns in found.items():
        run: list[Record] = []
        while len(run) in turns and not (run and run[-1]["ending"]):
            run.append(turns[len(run)])
        if run:
            conversations[prompt_id] = run
    return conversations
