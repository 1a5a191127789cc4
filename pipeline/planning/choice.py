"""Choose conversations for `show` and `remove`: by id, by text, by model, or because they are superseded.

Files are read one at a time, and only the chosen ids stay in memory.
"""

import re
import unicodedata
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

import orjson

from pipeline.core.errors import UsageError, suggest
from pipeline.core.text import one_line
from pipeline.planning.plan import LINES
from pipeline.planning.superseded import superseded_ids
from pipeline.store.erasure import Entry, entries_of_log, entries_of_shard, logs_of, shards_of
from pipeline.store.layout import Folder
from pipeline.store.removed import fingerprint, read_removed, texts_in
from pipeline.store.schema import prompt_of
from pipeline.store.settings import read_settings
from pipeline.store.walk import ShardFilter, every_shard, list_shards, walk_shards

LISTED_MATCHES = 5
_SAMPLE_AND_TURN = re.compile(r"(?<=[0-9a-f]{24})(\.\d+)?(-\d+)?$")
# The keys that hold text, or JSON with text in it, in rows, rejects and the plan's lines.
_TEXT_KEYS = ("reasoning", "content", "last_message", "detail", "exchanges")
_JSON_KEYS = ("new_messages", "tool_calls", "tools")


@dataclass(frozen=True)
class Choice:
    """The conditions from the command line. A conversation is chosen if it meets all the conditions that are given."""

    ids: Sequence[str] = ()
    matching: str | None = None
    model: str | None = None
    superseded: bool = False

    @classmethod
    def of(cls, flags: Namespace) -> Self:
        return cls(flags.ids, flags.matching, flags.model, flags.superseded)

    @property
    def conditions(self) -> int:
        return sum(map(bool, vars(self).values()))


@dataclass
class Chosen:
    conversations: dict[Folder, set[str]] = field(default_factory=dict)
    texts: set[str] = field(default_factory=set)  # the fingerprints of the texts that matched
    unreadable: set[Path] = field(default_factory=set)  # shards that could not be searched whole


def choose(folders: Sequence[Folder], choice: Choice, everywhere: bool) -> Chosen:
    """Return the stored or rejected conversations that meet the choice.

    With `everywhere`, the search also covers prompts that are only planned, are in quarantine or were already erased.
    """
    settings = read_settings(folders[0].out)
    if choice.model and settings and choice.model not in settings.models:
        raise UsageError(f"No row is by {one_line(choice.model)}. {suggest(choice.model, settings.models)}")
    chosen = Chosen()
    by_id = _with_ids(folders, choice.ids, everywhere) if choice.ids else {}
    for folder in folders:
        found = [by_id.get(folder, set())] if choice.ids else []
        if choice.matching:
            found.append(_with_text(folder, choice.matching, everywhere, chosen))
        if choice.model:
            # Quarantined rows do not count here, because another model may have generated the conversation again.
            rows = entries(folder, False, lambda tally: choice.model in tally.models, chosen.unreadable)
            found.append({conversation for conversation, row in rows if row.get("model") == choice.model})
        if choice.superseded:
            found.append(superseded_ids(folder, strict=True))
        chosen.conversations[folder] = set.intersection(*found)
    return chosen


def entries(folder: Folder, everywhere: bool, needs_rows: ShardFilter, unreadable: set[Path]) -> Iterator[Entry]:
    """Yield every row, reject and line of the dataset, also the damaged ones that a search must still find.

    A shard that `needs_rows` turns down is not opened, and gives only the ids of its conversations. Shards that cannot
    be read whole are added to `unreadable`.

    A live run moves rows from journals to shards, so the journals are read first. No row is missed that way, but a row
    may come twice.
    """
    if everywhere:
        yield from entries_of_log(folder.path / LINES)

    def logs() -> list[Path]:
        return logs_of(folder) if everywhere else [*folder.journal_files(), folder.rejects]

    first = logs()
    for path in first:
        yield from entries_of_log(path)
    for path in logs():
        if path not in first or path.name.endswith("-open.jsonl"):  # a writer rewrites that journal in place
            yield from entries_of_log(path)
    to_open = {}
    for path, seal in list_shards(folder, partial(shards_of, folder) if everywhere else folder.sealed).items():
        if seal and path.parent == folder.shards and not needs_rows(seal.tally):
            yield from ((conversation, {}) for conversation in seal.tally.prompt_ids)
        else:
            to_open[path] = seal
    for shard in walk_shards(folder, to_open):
        yield from entries_of_shard(shard, unreadable)


def _with_text(folder: Folder, text: str, everywhere: bool, chosen: Chosen) -> set[str]:
    pattern = re.compile(r"\s+".join(map(re.escape, _folded(text).split())))
    found = set()
    for conversation, entry in entries(folder, everywhere, every_shard, chosen.unreadable):
        if matches := [one for one in _texts_of(entry) if pattern.search(_folded(one))]:
            found.add(conversation)
            chosen.texts.update(map(fingerprint, matches))
    return found


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _texts_of(entry: dict[str, Any]) -> Iterator[str]:
    values = [entry.get(key) for key in _TEXT_KEYS]
    for text in filter(None, map(entry.get, _JSON_KEYS)):
        values.append(text)
        with suppress(ValueError):
            values[-1] = orjson.loads(text)
    return texts_in(values)


def _with_ids(folders: Sequence[Folder], ids: Sequence[str], everywhere: bool) -> dict[Folder, set[str]]:
    """Return the conversations that the user's ids name, by dataset.

    An id may be a row's id, a conversation's id with or without its dataset, or the start of either.
    """
    # A prompt that is only planned or was already erased has no samples, so `everywhere` ignores the sample's number.
    wholes = {typed: {typed, _SAMPLE_AND_TURN.sub("" if everywhere else r"\1", typed)} for typed in ids}
    starts = {start for typed, whole in wholes.items() for start in (*whole, typed.lower())}
    lengths = set(map(len, starts))
    starting_with: dict[str, set[tuple[Folder, str]]] = defaultdict(set)
    for folder in folders:
        for conversation in _ids_in(folder, everywhere):
            names = (conversation, f"{folder.name}-{conversation}")
            for start in starts.intersection(name[:length] for name in names for length in lengths):
                starting_with[start].add((folder, conversation))
    found: dict[Folder, set[str]] = defaultdict(set)
    for typed, whole in wholes.items():
        matches = set().union(*(starting_with[start] for start in (*whole, typed.lower())))
        exact = {(folder, one) for folder, one in matches if whole & {one, f"{folder.name}-{one}"}}
        for folder, conversation in exact or _of_one_prompt(typed, matches):
            found[folder].add(conversation)
    return found


def _ids_in(folder: Folder, everywhere: bool) -> Iterator[str]:
    yield from (conversation for conversation, _ in entries(folder, everywhere, lambda _: False, set()))
    if everywhere:
        yield from read_removed(folder.out).prompts.get(folder.name, ())


def _of_one_prompt(typed: str, matches: set[tuple[Folder, str]]) -> set[tuple[Folder, str]]:
    """Return the conversations whose ids start with `typed`, or refuse unless they all belong to one prompt."""
    if not matches:
        raise UsageError(f"Nothing that is stored or rejected has the id {one_line(typed)}. Check it, and --out.")
    if len({prompt_of(conversation) for _, conversation in matches}) > 1:
        some = ", ".join(sorted(f"{folder.name}-{conversation}" for folder, conversation in matches)[:LISTED_MATCHES])
        raise UsageError(f"{len(matches):,} ids start with {one_line(typed)}, such as {some}. Type more of it.")
    return matches
