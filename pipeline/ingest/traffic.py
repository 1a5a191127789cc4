"""Take the requests of SGLang's log into OUT, as one conversation for each session.

The log is read once. Its new requests wait in a scratch file, are linked into sessions, and are then stored a session
at a time. Which requests OUT has already is read from its rows, so there is no record of progress that could go stale.
"""

import hashlib
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.identity import Identity, names_match
from pipeline.core.records import Exchange, Message, Origin, Prompt, Reason, Share, last_user_message
from pipeline.core.text import one_line
from pipeline.ingest.log_reader import LoggedRequest, LogReader
from pipeline.ingest.logged_messages import tidy
from pipeline.ingest.sessions import Links, MessageHashes, SessionIndex, hash_of_ids
from pipeline.ingest.waiting import WaitingRequest, WaitingRoom
from pipeline.planning import exclusion
from pipeline.rules import checks
from pipeline.rules.copies import CopiedReplies
from pipeline.sources.prompt_ids import ID_LENGTH
from pipeline.store import growing
from pipeline.store.attribution import Source, note_source
from pipeline.store.gate import Barred, gate_for_prompts
from pipeline.store.layout import Folder, all_folders
from pipeline.store.opening import claim_out
from pipeline.store.quarantine import mend
from pipeline.store.recording import check_modes, note_config, update_settings
from pipeline.store.schema import Record, histories, reply_of
from pipeline.store.settings import SETTINGS, Settings, read_settings
from pipeline.store.walk import walk_conversations
from pipeline.store.writer import Writer

# What has been read is stored when the scratch file reaches this size, or this many requests are waiting.
BATCH_BYTES, BATCH_REQUESTS = 2 << 30, 50_000
SOURCE = "a server's request log"


@dataclass
class Ingested:
    """What an ingest has stored, and what it has left out. All but the two counts of sessions count requests."""

    model: str
    new_sessions: int = 0
    grown_sessions: int = 0
    rows: int = 0
    already_there: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # by Skipped, Reason or Barred
    other_versions: Counter[str] = field(default_factory=Counter)  # by a weight version that OUT does not hold

    @property
    def broke_rules(self) -> bool:
        """Say whether any request was left out for its reply. SGLang's own warm-up has no ids, and does not count."""
        return any(isinstance(why, Reason) and why != Reason.NO_TOKEN_IDS for why in self.skipped)


class TrafficIntake:
    def __init__(self, out: Path, dataset: Dataset, model: str, accept_changes: bool) -> None:
        self._folder = Folder(out, dataset.name)
        self._dataset = dataset
        self._accept_changes = accept_changes
        self._result = Ingested(model)
        self._name = model  # as the user gave it. OUT may have another spelling.
        self._sessions = SessionIndex()
        self._replies = CopiedReplies()
        self._stored_sessions: set[str] = set()
        self._sources: set[str] = set()  # of the requests that OUT has, or that are waiting
        self._versions: list[str] = []  # the weight versions that rows may have
        self._modes: set[str] = set()  # the thinking modes of the rows

    async def run(self, logs: Sequence[Path]) -> Ingested:
        folder, out = self._folder, self._folder.out
        change = exclusion.read_change(out, self._dataset.exclude)
        claim_out(out, [folder.name])
        check_modes(out, [], self._accept_changes)  # Each row has its own mode, so this only resets an empty OUT.
        identities = self._identities_in(read_settings(out) or Settings())
        self._versions = [one["weight_version"] for one in identities if one.get("weight_version")]
        writer = await Writer.open(folder, Share())
        try:
            mend(folder, writer.shard_rows)
            exclusion.remember(out, change)
            self._index_stored_sessions()
            reader = LogReader(self._sources, folder.path)
            requests = filter(self._is_good, reader.requests(logs))
            while self._store_a_batch(requests, reader):
                pass
        finally:
            await writer.close()
        self._result.already_there = reader.already_there
        self._result.skipped += reader.skipped
        return self._result

    def _identities_in(self, settings: Settings) -> list[dict[str, Any]]:
        """Return OUT's identities that have the model's name. Raise an error if OUT belongs to another model."""
        out = self._folder.out
        same = [one for one in settings.identities if names_match(self._name, one["model"], one["model_path"])]
        if settings.identities and not same and not self._accept_changes:
            model = one_line(settings.identities[0]["model"])
            raise UsageError(
                f"{out} holds rows of {model}, and these would be rows of {one_line(self._name)}. That data must not "
                f"mix: use another --out. If the log is from {model}, pass that name as --model."
            )
        if not settings.identities and any(folder.has_rows() for folder in all_folders(out)):
            raise UsageError(
                f"{out / SETTINGS} is missing or damaged, so nothing shows which model made the data there. Restore "
                "that file, or write it again with `run --accept-changes`."
            )
        return same

    def _admit(self, settings: Settings) -> None:
        """Record the model, its weight versions, the thinking modes and the source, before their rows are stored."""
        same = self._identities_in(settings)
        self._result.model = same[0]["model"] if same else self._name
        versions: list[str | None] = [*self._versions] or [None]
        for version in versions:
            match = next((one for one in same if not version or one.get("weight_version") in (version, None)), None)
            if not match:
                match = asdict(Identity(self._result.model, None, [], provisional=True))
                settings.identities.append(match)
                same.append(match)
            match["weight_version"] = version or match.get("weight_version")
        settings.models = sorted({*settings.models, self._result.model})
        settings.reasoning = list(dict.fromkeys([*settings.reasoning, *sorted(self._modes, reverse=True)]))
        about = settings.datasets.setdefault(self._folder.name, {"generations": []})
        note_source(about, Source(SOURCE, self._dataset.licence), Origin.LOGGED)
        note_config(about, self._dataset)

    def _index_stored_sessions(self) -> None:
        for stored in walk_conversations(self._folder):
            hashes: dict[int, tuple[Message, MessageHashes]] = {}  # The histories share their messages, by identity.
            for record, history in zip(stored.turns, histories(stored.turns), strict=True):
                self._replies.is_copy(last_user_message(history), record["reasoning"], record["content"])
                if record["origin"] == Origin.LOGGED:
                    hashes.update({id(one): (one, MessageHashes.of(one)) for one in history if id(one) not in hashes})
                    links = Links.of([hashes[id(one)][1] for one in history], MessageHashes.of(reply_of(record)))
                    self._sessions.add(stored.id, links, hash_of_ids(record["input_ids"]), not record["ending"])
                    self._sources.add(record["server"])
                    self._stored_sessions.add(stored.id)

    def _is_good(self, request: LoggedRequest) -> bool:
        """Say whether a request passes the rules and has OUT's weights. If it does not, count it."""
        reply = request.completion
        if reply.weight_version and reply.weight_version not in self._versions:
            if self._versions and not self._accept_changes:
                self._result.other_versions[reply.weight_version] += 1
                return False
            self._versions.append(reply.weight_version)
        reason = checks.check_after(reply, lambda: map(tidy, request.messages))
        if not reason and reply.finish_reason == "length" and self._dataset.generation.on_truncation == "drop":
            reason = Reason.TRUNCATED
        question = next((tidy(one)["content"] for one in reversed(request.messages) if one["role"] == "user"), "")
        if not reason and self._replies.is_copy(question, reply.reasoning, reply.content):
            reason = Reason.COPIED_REPLY
        if reason:
            self._result.skipped[reason] += 1
        return not reason

    def _store_a_batch(self, requests: Iterator[LoggedRequest], reader: LogReader) -> bool:
        """Read and store the next requests. Return whether the log may have more."""
        with tempfile.TemporaryFile(dir=self._folder.path, buffering=1 << 16) as scratch:
            room, is_full = WaitingRoom(scratch), False
            for request in requests:
                room.add(request)
                self._sources.add(request.source)
                self._modes.add("required" if request.completion.thinking else "none")
                if is_full := room.size >= BATCH_BYTES or len(room.requests) >= BATCH_REQUESTS:
                    break
            reader.require_level_3()
            if room.requests:
                update_settings(self._folder.out, self._admit)
                self._store(room, self._link(room))
        return is_full

    def _link(self, room: WaitingRoom) -> dict[str, list[WaitingRequest]]:
        """Return the waiting requests by session, in the order in which they finished."""
        by_session: dict[str, list[WaitingRequest]] = defaultdict(list)
        for waiting in sorted(room.requests, key=lambda one: one.finished_ms):
            if not (session := self._sessions.by_messages(waiting.links)):
                reply = room.load(waiting).completion
                session = self._sessions.by_ids(reply.prompt_ids, reply.stop_token)
            session = session or hashlib.blake2b(waiting.source.encode(), digest_size=ID_LENGTH // 2).hexdigest()
            self._sessions.add(session, waiting.links, waiting.ids_hash)
            by_session[session].append(waiting)
        return by_session

    def _store(self, room: WaitingRoom, by_session: dict[str, list[WaitingRequest]]) -> None:
        folder, result = self._folder, self._result
        gate = gate_for_prompts(folder.out, self._dataset.keep_secrets)

        def with_new_steps(session: str, stored: list[Record]) -> list[Record]:
            """Return all of a session's turns. If the gate bars the grown session, return only the stored turns."""
            new, like = by_session[session], {"dataset": folder.name, "prompt_id": session, "model": result.model}
            turns = room.turns(stored, new, like)
            bar = gate.bars_rows(turns)
            if bar or (gate.removed.texts and any(map(partial(gate.removed.bars, folder.name), _branches(turns)))):
                result.skipped[bar.reason if bar else Barred.ERASED] += len(new)
                return stored
            result.rows += len(new)
            result.grown_sessions += bool(stored)
            result.new_sessions += not stored
            self._stored_sessions.add(session)
            return turns

        known = by_session.keys() & self._stored_sessions
        growing.grow_conversations(folder, known, lambda stored: with_new_steps(stored[0]["prompt_id"], stored))
        growing.add_conversations(
            folder, (with_new_steps(session, []) for session in by_session if session not in known)
        )


def _branches(turns: Sequence[Record]) -> Iterator[Prompt]:
    """Yield a session's texts as prompts, which can be compared with what `remove` has erased.

    A history that the next turn only extends is left out, since the next history holds all of it.
    """
    before: list[Message] = []
    tools = None
    for record, history in zip(turns, histories(turns), strict=True):
        if history[: len(before)] != before or (before and tools != record["tools"]):
            yield Prompt(record["prompt_id"], (Exchange(tuple(before)),), tools)
        before, tools = [*history, reply_of(record)], record["tools"]
    yield Prompt(turns[-1]["prompt_id"], (Exchange(tuple(before)),), tools)
