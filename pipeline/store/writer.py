"""One run's writes to one dataset: journal each row, and seal whole conversations in the background.

When enough conversations have ended, the writer starts a new journal, and a thread publishes the ended conversations as
a shard. The old journals may still hold turns of conversations that are going on. Once at least half of their bytes are
in shards, those turns are copied to a new journal and the old journals are deleted. So at every moment each row is in a
journal or a shard, and the bytes written to journals stay within twice the data.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import orjson

from pipeline.core import files
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.records import Reject, Row, Share, TokenIds, Unfinished
from pipeline.core.text import one_line
from pipeline.store import rejects, views
from pipeline.store.journal import Journal, edited, write_journal
from pipeline.store.layout import FORMAT_VERSION, Folder, unique_name, write_lock
from pipeline.store.opening import check_writable, refuse_half_erased
from pipeline.store.recovery import recover
from pipeline.store.schema import Record, conversation_of, size_of, to_record, to_row
from pipeline.store.settings import upgrade
from pipeline.store.shards import SHARD_BYTES, SHARD_ROWS
from pipeline.store.unfinished import Part, ReplyLog, parts_of
from pipeline.store.withholding import seal_shards

BACKLOG_BYTES = 2 * SHARD_BYTES  # `add` waits if a slow disk leaves more than this in memory
VIEW_LAG = 0.01  # a view lists every shard, so it is rewritten only when it lacks this fraction of the shards


@dataclass
class _Conversation:
    """A conversation that is going on."""

    turns: list[Record] = field(default_factory=list)
    edits: list[Record] | None = None  # the rows added by this writer, if the conversation was reopened

    @property
    def unsealed(self) -> list[Record]:
        return self.turns if self.edits is None else self.edits


@dataclass
class _Rows:
    """The rows of new conversations, and the edits to reopened ones."""

    new: list[Record] = field(default_factory=list)
    edits: list[Record] = field(default_factory=list)
    size: int = 0

    def take(self, conversation: _Conversation) -> None:
        (self.new if conversation.edits is None else self.edits).extend(conversation.unsealed)
        self.size += sum(map(size_of, conversation.unsealed))

    def __len__(self) -> int:
        return len(self.new) + len(self.edits)


class Writer:
    """Writes one share of a dataset. A file lock keeps other writers out, and is released however the process ends."""

    def __init__(self, folder: Folder, share: Share) -> None:
        """Claim the share. This blocks until OUT's lock is free, so use `open` on an event loop."""
        self.folder = folder
        self.shard_rows = SHARD_ROWS
        self.unsealed_bytes = 0  # the size of the conversations that have ended and are not in a shard yet
        self._name = unique_name()
        self._replies = ReplyLog(folder, self._name, share)
        check_writable(folder)
        folder.create()
        with write_lock(folder.out):
            _refuse_rivals(folder, share)
            refuse_half_erased(folder.out)
            upgrade(folder.out)
            self._lock_path = folder.journals / f"{self._name}-{share.rank}-of-{share.world_size}.lock"
            self._lock = files.create_locked(self._lock_path, b"%d\n" % FORMAT_VERSION)
            self._replies.take_over()
        # Journals and replies each have their own thread, so that sealing and locks never delay the fsync of a row.
        self._journal_thread = ThreadPoolExecutor(1)
        self._reply_thread = ThreadPoolExecutor(1)
        self._journal: Journal | None = None
        self._journal_count = 0
        self._old_journals: list[Path] = []
        self._sealed_bytes = 0  # the size of the rows in `_old_journals` that are also in shards
        self._going: dict[str, _Conversation] = {}
        self._ended = _Rows()
        self._sealing: asyncio.Task[None] | None = None
        self._shards_in_views = 0
        self._shards_not_in_views = 0
        self._discarded = Counter[str]()

    @classmethod
    async def open(cls, folder: Folder, share: Share) -> Self:
        return await asyncio.to_thread(cls, folder, share)

    def resume(self, turns: list[Record]) -> list[Row]:
        """Take over a conversation of `Inventory.unfinished`."""
        self._going[conversation_of(turns[0])] = _Conversation(list(turns))
        return [to_row(record) for record in turns]

    def reopen(self, rows: Sequence[Row]) -> None:
        """Take over a conversation from `read_ended`. Its stored version stays until `add` ends it again."""
        name = rows[0].conversation_id
        earlier = self._going.get(name)
        self._going[name] = _Conversation([to_record(row) for row in rows], (earlier and earlier.edits) or [])

    async def add(self, row: Row) -> None:
        """Make `row` its conversation's last turn. The row is in the journal before the first `await`."""
        if self._sealing and self._sealing.done():
            self._sealing.result()
        name = row.conversation_id
        conversation = self._going.setdefault(name, _Conversation())
        record = self._record_of(row, conversation)
        journal = self._open_journal()
        journal.append(record, is_edit=conversation.edits is not None)
        self._replies.drop(name)
        if conversation.edits is None:
            conversation.turns[row.turn :] = [record]
        else:
            conversation.turns = edited(conversation.turns, [record])
            conversation.edits.append(record)
        if row.ending:
            self._ended.take(self._going.pop(name))
            self.unsealed_bytes += sum(map(size_of, conversation.unsealed))
            if len(self._ended) >= self.shard_rows or self._ended.size >= SHARD_BYTES:
                self.seal()
        await journal.synced()
        if self.unsealed_bytes > BACKLOG_BYTES and self._sealing:
            await asyncio.shield(self._sealing)

    def _record_of(self, row: Row, conversation: _Conversation) -> Record:
        """Return the row as a record, with `revision` and `continued_from` filled in."""
        ids = (row.completion.prompt_ids, row.completion.output_ids)
        parts = self._replies.parts_before(row.conversation_id, *ids, row.server)
        parts = parts or _parts_continued(conversation, row.turn, *ids)
        parts = [part for part in parts if part != (row.server, row.created_ms)]
        revision = 0 if conversation.edits is None else conversation.turns[-1]["revision"] + 1
        return to_record(
            replace(row, revision=revision, continued_from=orjson.dumps(parts).decode() if parts else None)
        )

    async def reject(self, reject: Reject) -> None:
        await self.drop_unfinished(reject.conversation_id)
        await asyncio.to_thread(rejects.add_reject, self.folder, reject)

    async def withdraw_rejects(self, conversation_ids: Iterable[str]) -> None:
        """Make these conversations pending, as if their first turn had never been rejected."""
        await asyncio.to_thread(rejects.withdraw_rejects, self.folder, set(conversation_ids))

    async def keep_unfinished(self, replies: Sequence[Unfinished]) -> None:
        """Write these replies and the counts of `discard` to disk. Each reply must have all its token ids so far."""
        for reply in replies:
            conversation = self._going.get(reply.conversation_id, _Conversation())
            after = conversation.turns[-1]["checksum"] if conversation.turns else None
            earlier = _parts_continued(conversation, reply.turn, reply.prompt_ids, reply.output_ids)
            if len(reply.output_ids):
                self._replies.keep(reply, after, earlier)
        await self._flush()

    async def drop_unfinished(self, conversation_id: str) -> None:
        if self._replies.drop(conversation_id):
            await self._flush()

    def discard(self, reason: str, tokens: int) -> None:
        """Count tokens that were generated and will not be stored."""
        if tokens:
            self._discarded[str(reason)] += int(tokens)

    async def _flush(self) -> None:
        lines, compact = self._replies.take_lines()
        discarded, self._discarded = dict(self._discarded), Counter()

        def write() -> None:
            self._require_own_lock()
            self._replies.write(lines, compact)
            if discarded:
                rejects.add_discarded(self.folder, discarded)

        # Shielded, because later lines continue these lines even if the caller is cancelled.
        await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._reply_thread, write))

    def seal(self) -> None:
        """Start sealing the conversations that have ended."""
        if self._ended:
            self._start_sealing(is_last=False)

    async def close(self) -> None:
        """Seal the conversations that have ended, and leave all that is unfinished for the next run."""
        try:
            self._start_sealing(is_last=True)
            try:
                await self._flush()
            finally:
                if self._sealing:
                    await self._sealing
        finally:
            self._journal_thread.shutdown()
            self._reply_thread.shutdown()
            self._lock.close()
        await asyncio.to_thread(self._recover)

    def _recover(self) -> None:
        with write_lock(self.folder.out):
            recover(self.folder, self.shard_rows)

    def _open_journal(self) -> Journal:
        if self._journal is None:
            self._journal = Journal(self._next_journal_path(), self._journal_thread)
        return self._journal

    def _next_journal_path(self) -> Path:
        self._journal_count += 1
        return self.folder.journals / f"{self._name}-{self._journal_count:05}.jsonl"

    def _start_sealing(self, is_last: bool) -> None:
        journal, ended = self._journal, self._ended
        self._journal, self._ended = None, _Rows()
        going = _Rows()
        for conversation in self._going.values():
            going.take(conversation)
        self._sealing = asyncio.create_task(self._retire(self._sealing, journal, ended, going, is_last))

    async def _retire(
        self, before: asyncio.Task[None] | None, journal: Journal | None, ended: _Rows, going: _Rows, is_last: bool
    ) -> None:
        try:
            if journal:
                await journal.close()
        finally:
            if before:  # shards are sealed one at a time and in order, and none after a failure
                await before
        if journal:
            self._old_journals.append(journal.path)
            await asyncio.to_thread(self._publish, journal.path.stem, ended)
            self.unsealed_bytes -= ended.size
            self._sealed_bytes += ended.size
        if self._sealed_bytes and (is_last or self._sealed_bytes >= going.size):
            await asyncio.to_thread(self._compact, going)

    def _require_own_lock(self) -> None:
        """Stop if this writer's lock file is gone, because its journals may have been sealed by someone else.

        Where locks work only within one node, a command on another node takes a live writer for dead and tidies up.
        """
        if not files.exists(self._lock_path):
            raise PipelineError(
                f"This run's lock file in {one_line(self.folder.journals)} has gone, so the run stops before it "
                "stores any row twice. Either that folder was deleted or unmounted, or file locks (flock) do not work "
                f"between nodes and a command on another node took this run for dead. {files.LOCKS_CURE}"
            )

    def _publish(self, name: str, ended: _Rows) -> None:
        self._require_own_lock()
        if ended.new:
            seal_shards(self.folder, name, ended.new, write_lock(self.folder.out))
            self._shards_not_in_views += 1
            if self._shards_not_in_views >= VIEW_LAG * self._shards_in_views:
                with write_lock(self.folder.out):
                    self._shards_in_views = views.refresh(self.folder.out)
                self._shards_not_in_views = 0
        if ended.edits:
            # `recover` applies the edits, because a dead writer may have left earlier edits to the same conversations.
            with write_lock(self.folder.out):
                write_journal(self.folder.journals / f"{unique_name()}-edits.jsonl", (), ended.edits)
                recover(self.folder, self.shard_rows)

    def _compact(self, going: _Rows) -> None:
        """Replace the old journals by a single journal that holds only the conversations that are going on."""
        copy = self.folder.journals / f"{self._name}-open.jsonl"
        with write_lock(self.folder.out):
            if going:
                write_journal(copy, going.new, going.edits)
            else:
                copy.unlink(missing_ok=True)
            for path in self._old_journals:
                path.unlink()
        self._old_journals, self._sealed_bytes = [], 0


def _refuse_rivals(folder: Folder, share: Share) -> None:
    for other in folder.live_writers().values():
        if other.overlaps(share):
            rank = f" as rank {other.rank} of {other.world_size}" if other.world_size > 1 else ""
            raise UsageError(
                f"Another run is generating {folder.name} in {folder.out}{rank}, and the two would pay for the same "
                "prompts. Stop it or let it finish; `status` shows how far it is."
            )


def _parts_continued(conversation: _Conversation, turn: int, prompt_ids: TokenIds, output_ids: TokenIds) -> list[Part]:
    """Return the parts of the stored row for this turn, if the given token ids continue that row."""
    if turn >= len(conversation.turns):
        return []
    stored = conversation.turns[turn]
    ids = np.concatenate([prompt_ids, output_ids])
    return parts_of(stored) if np.array_equal(ids[: stored["seq_len"]], stored["input_ids"]) else []
