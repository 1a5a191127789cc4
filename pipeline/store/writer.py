"""One run's writes to one dataset: journal each row, and seal whole conversations in the background.

When enough conversations have ended, the writer turns to a new journal and a thread retires the old one: it publishes
the shard, rewrites the writer's "open" journal with the turns of the conversations still going, and only then deletes
the old journal. At every moment each row is in a journal or a shard.
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pipeline.records import Reject, Row, Share
from pipeline.store import views
from pipeline.store.journal import Journal, write_journal
from pipeline.store.layout import Claim, Folder, changing
from pipeline.store.recovery import SHARD_BYTES, SHARD_ROWS, recover
from pipeline.store.rejects import add_reject
from pipeline.store.schema import Record, size_of, to_record, to_row
from pipeline.store.shards import draft_shard, publish_shard

BACKLOG_BYTES = 2 * SHARD_BYTES  # rows that wait in memory for a slow disk


class Writer:
    def __init__(self, folder: Folder, share: Share) -> None:
        self.folder = folder
        self.shard_rows = SHARD_ROWS
        self.unsealed_bytes = 0
        self._claim = Claim(folder, share)
        self._syncer = ThreadPoolExecutor(1)  # its own thread, so that no seal and no lock delays an fsync
        self._journal: Journal | None = None
        self._journals = 0
        self._open: dict[str, list[Record]] = {}
        self._ended: list[Record] = []
        self._ended_bytes = 0
        self._sealing: asyncio.Task[None] | None = None

    def resume(self, turns: list[Record]) -> list[Row]:
        """Take over an unfinished conversation."""
        self._open[turns[0]["prompt_id"]] = list(turns)
        return [to_row(record) for record in turns]

    async def add(self, row: Row) -> None:
        """The row is in the journal before this first yields. A row for a turn that exists replaces it."""
        if self._sealing and self._sealing.done():
            self._sealing.result()
        if self._journal is None:
            self._journals += 1
            self._journal = Journal(self._journal_path(f"{self._journals:05}"), self._syncer)
        journal, record = self._journal, to_record(row)
        journal.append(record)
        self._open.setdefault(row.prompt_id, [])[row.turn :] = [record]
        if row.ending:
            turns = self._open.pop(row.prompt_id)
            size = sum(map(size_of, turns))
            self._ended += turns
            self._ended_bytes += size
            self.unsealed_bytes += size
            if len(self._ended) >= self.shard_rows or self._ended_bytes >= SHARD_BYTES:
                self.seal()
        await journal.synced()
        if self.unsealed_bytes > BACKLOG_BYTES and self._sealing:
            await asyncio.shield(self._sealing)

    async def reject(self, reject: Reject) -> None:
        await asyncio.to_thread(add_reject, self.folder, reject)

    def seal(self) -> None:
        """Start sealing the conversations that have ended."""
        if self._journal and self._ended:
            still_open = [record for turns in self._open.values() for record in turns]
            retiring = self._retire(self._sealing, self._journal, self._ended, self._ended_bytes, still_open)
            self._sealing = asyncio.create_task(retiring)
            self._journal, self._ended, self._ended_bytes = None, [], 0

    async def close(self) -> None:
        """Seal what there is, and leave the unfinished conversations for the next run."""
        try:
            self.seal()
            if self._sealing:
                await self._sealing
            if self._journal:
                await self._journal.close()
        finally:
            self._syncer.shutdown()
            self._claim.release()
        with changing(self.folder.out):
            recover(self.folder, self.shard_rows)

    def _journal_path(self, label: str) -> Path:
        return self.folder.journals / f"{self._claim.writer}-{label}.jsonl"

    async def _retire(
        self, before: asyncio.Task[None] | None, journal: Journal, ended: list[Record], size: int, kept: list[Record]
    ) -> None:
        await journal.close()
        if before:  # in order, and not at all after a failure: this "open" journal replaces the one before
            await before
        await asyncio.to_thread(self._publish, journal.path, ended, kept)
        self.unsealed_bytes -= size

    def _publish(self, journal: Path, ended: list[Record], still_open: list[Record]) -> None:
        shard = self.folder.shards / f"{journal.stem}.arrow"
        draft_shard(shard, ended)
        with changing(self.folder.out):
            publish_shard(shard)
            views.refresh(self.folder.out)
            if still_open:
                write_journal(self._journal_path("open"), still_open)
            else:
                self._journal_path("open").unlink(missing_ok=True)
            journal.unlink()
