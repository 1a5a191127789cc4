"""Unfinished replies: the token ids of replies that are being generated, kept so that a later run can continue them.

Each writer appends to its own log. A line either holds the token ids that are new since the last line, or says that a
reply is dropped. The log is rewritten when over half of it is dropped replies, so the bytes written stay within twice
the data.

A reply records the checksum of the turn that it follows, and counts only while that turn is the conversation's newest.
The reply therefore stops counting when its row is stored, or when the earlier turns are quarantined.

A reply is in only one log, because a new writer first moves the replies of its share out of the logs of dead writers.
"""

import base64
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import xxhash

from pipeline.core import files
from pipeline.core.records import Share, TokenIds, Unfinished
from pipeline.store import jsonl
from pipeline.store.journal import edited
from pipeline.store.layout import Folder, share_of
from pipeline.store.schema import Record
from pipeline.store.snapshot import Snapshot, take_snapshot
from pipeline.store.walk import walk_conversations, warn_of_damage

SLACK_BYTES = 16 << 20  # a log with less than this of dropped replies is not worth rewriting

Line = Callable[[], bytes]  # encodes a line when it is written, so that long replies are not in memory twice
Part = tuple[str, int]  # a server that generated some of a reply, and when (Unix time in ms) its last ids arrived


@dataclass(frozen=True)
class Kept:
    """A reply in a log."""

    reply: Unfinished
    after: str | None  # the checksum of the conversation's newest turn; None where it has no turn yet
    parts: list[Part]


@dataclass(frozen=True)
class LogContents:
    replies: dict[str, Kept]  # by conversation id
    unreadable: int  # the number of damaged lines


def _pack(ids: TokenIds) -> str:
    return base64.b64encode(np.ascontiguousarray(ids, "<i4").data).decode()


def _unpack(text: str) -> TokenIds:
    return np.frombuffer(base64.b64decode(text), "<i4")


def _encode(body: dict[str, Any]) -> bytes:
    return orjson.dumps(files.with_checksum(body))


def _line(kept: Kept, start: int = 0) -> bytes:
    """Return a line with the output ids from `start` on. A line that starts at 0 replaces the reply's earlier lines."""
    reply = kept.reply
    body = {"id": reply.conversation_id, "start": start, "ids": _pack(reply.output_ids[start:]), "parts": kept.parts}
    if not start:
        body.update(turn=reply.turn, after=kept.after, made_by=reply.made_by, prompt_ids=_pack(reply.prompt_ids))
    return _encode(body)


def read_log(path: Path) -> LogContents:
    replies: dict[str, Kept] = {}
    pieces: dict[str, list[TokenIds]] = {}
    lengths: dict[str, int] = {}
    unreadable: dict[Path, int] = {}
    for body in jsonl.read(path, files.parse_checked, unreadable):
        name = body["id"]
        if body.get("dropped"):
            replies.pop(name, None)
            pieces.pop(name, None)
            continue
        ids, parts = _unpack(body["ids"]), [(server, when) for server, when in body["parts"]]
        if body["start"] == 0:
            reply = Unfinished(name, body["turn"], _unpack(body["prompt_ids"]), ids, body["made_by"])
            replies[name] = Kept(reply, body["after"], parts)
            pieces[name], lengths[name] = [ids], len(ids)
        elif name in pieces and body["start"] == lengths[name]:
            replies[name] = replace(replies[name], parts=parts)
            pieces[name].append(ids)
            lengths[name] += len(ids)
    for name, kept in replies.items():
        reply = replace(kept.reply, output_ids=np.concatenate(pieces.pop(name)), server=kept.parts[-1][0])
        replies[name] = replace(kept, reply=reply)
    return LogContents(replies, unreadable.get(path, 0))


def write_log(path: Path, replies: Iterable[Kept]) -> None:
    """Replace a log, or delete it if there are no replies."""
    if replies := list(replies):
        jsonl.replace(path, map(_line, replies))
    else:
        path.unlink(missing_ok=True)


def still_current(folder: Folder, snapshot: Snapshot, replies: dict[str, Kept]) -> dict[str, Kept]:
    """Return the replies that follow their conversation's newest turn."""
    newest = {
        stored.id: edited(stored.turns, snapshot.journalled.edits.get(stored.id, ()))[-1]["checksum"]
        for stored in walk_conversations(folder, replies.keys(), on_damage=warn_of_damage, snapshot=snapshot)
    }
    return {name: kept for name, kept in replies.items() if kept.after == newest.get(name)}


def _may_hold(path: Path, share: Share) -> bool:
    return share.overlaps(share_of(path) or Share())


def read_unfinished(folder: Folder, share: Share | None = None) -> dict[str, Unfinished]:
    """Return the replies that can be continued, by conversation id. With `share`, other ranks' logs are not read."""
    share, replies = share or Share(), {}
    for path in files.matching(folder.unfinished, "[!.]*.jsonl"):
        if _may_hold(path, share):
            replies.update({name: kept for name, kept in read_log(path).replies.items() if share.owns(name)})
    if replies:
        replies = still_current(folder, take_snapshot(folder), replies)
    return {name: kept.reply for name, kept in replies.items()}


def parts_of(record: Record) -> list[Part]:
    """Return the server and time of each part in which a row was generated."""
    earlier = orjson.loads(record["continued_from"] or "[]")
    return [*((server, when) for server, when in earlier), (record["server"], record["created_ms"])]


@dataclass(frozen=True)
class _Logged:
    """What a writer remembers of a reply in its log. The ids themselves stay on disk."""

    after: str | None
    made_by: str
    length: int  # the number of output ids
    digest: int  # a hash of the prompt ids and the output ids
    parts: list[Part]
    size: int  # the bytes of its lines
    is_inherited: bool = False  # an earlier run generated its last part

    def is_start_of(self, prompt_ids: TokenIds, output_ids: TokenIds) -> bool:
        return self.digest == _digest(prompt_ids, output_ids[: self.length])


def _digest(prompt_ids: TokenIds, output_ids: TokenIds) -> int:
    digest = xxhash.xxh3_64(np.ascontiguousarray(prompt_ids, np.int32).data)
    digest.update(np.ascontiguousarray(output_ids, np.int32).data)
    return digest.intdigest()


class ReplyLog:
    """One writer's log. `keep`, `drop` and `take_lines` only change memory; `write` does the I/O, in a thread."""

    def __init__(self, folder: Folder, writer: str, share: Share) -> None:
        self._folder = folder
        self._share = share
        self._path = folder.unfinished / f"{writer}-{share.rank}-of-{share.world_size}.jsonl"
        self._logged: dict[str, _Logged] = {}
        self._lines: list[Line] = []
        self._dropped_bytes = 0

    def take_over(self) -> None:
        """Move the share's replies here from the logs of dead writers. Call this under `write_lock`."""
        paths = [path for path in self._folder.orphans(self._folder.unfinished) if _may_hold(path, self._share)]
        logs = {path: read_log(path) for path in paths}
        ours = {name: kept for log in logs.values() for name, kept in log.replies.items() if self._share.owns(name)}
        if not ours:
            return
        write_log(self._path, ours.values())
        for name, kept in ours.items():
            self._logged[name] = replace(_remember(kept, len(_line(kept))), is_inherited=True)
        for path, log in logs.items():
            if not ours.keys().isdisjoint(log.replies):
                if log.unreadable:
                    files.copy(path, self._folder.quarantine_path(path.name))
                write_log(path, (kept for name, kept in log.replies.items() if name not in ours))

    def keep(self, reply: Unfinished, after: str | None, earlier_parts: Sequence[Part]) -> None:
        """Queue a line with the reply's new token ids.

        If the reply continues a stored row, `earlier_parts` are the parts of that row.
        """
        name, start, size, parts = reply.conversation_id, 0, 0, list(earlier_parts)
        known = self._logged.get(name)
        if known and known.is_start_of(reply.prompt_ids, reply.output_ids):
            parts = self.parts_before(name, reply.prompt_ids, reply.output_ids, reply.server)
            if (known.after, known.made_by) == (after, reply.made_by):
                if known.length == len(reply.output_ids):
                    return
                start, size = known.length, known.size
        if known and not start:
            self._dropped_bytes += known.size
        kept = Kept(reply, after, [*parts, (reply.server, time.time_ns() // 1_000_000)])
        self._lines.append(partial(_line, kept, start))
        self._logged[name] = _remember(kept, size + len(_line(kept, start)))

    def parts_before(self, name: str, prompt_ids: TokenIds, output_ids: TokenIds, server: str) -> list[Part]:
        """Return the parts of this reply that were generated before `server` continued it in this run."""
        known = self._logged.get(name)
        if not known or not known.is_start_of(prompt_ids, output_ids):
            return []
        is_same_part = not known.is_inherited and known.parts[-1][0] == server
        return known.parts[:-1] if is_same_part else known.parts

    def drop(self, conversation_id: str) -> bool:
        """Mark a conversation's reply as dropped, and return whether the log had one."""
        known = self._logged.pop(conversation_id, None)
        if known:
            self._lines.append(partial(_encode, {"id": conversation_id, "dropped": True}))
            self._dropped_bytes += known.size
        return known is not None

    def take_lines(self) -> tuple[list[Line], bool]:
        """Return the next arguments for `write`: the queued lines, and whether to rewrite the log."""
        lines, self._lines = self._lines, []
        compact = self._dropped_bytes > max(SLACK_BYTES, sum(known.size for known in self._logged.values()))
        if compact:
            self._dropped_bytes = 0
        return lines, compact

    def write(self, lines: Sequence[Line], compact: bool) -> None:
        """Write what `take_lines` returned. Calls must come one at a time, in the order of the `take_lines` calls."""
        if lines:
            self._path.parent.mkdir(exist_ok=True)
            jsonl.append(self._path, (line() for line in lines))
        if compact:
            jsonl.replace(self._path, map(_line, read_log(self._path).replies.values()))


def _remember(kept: Kept, size: int) -> _Logged:
    reply = kept.reply
    digest = _digest(reply.prompt_ids, reply.output_ids)
    return _Logged(kept.after, reply.made_by, len(reply.output_ids), digest, kept.parts, size)
