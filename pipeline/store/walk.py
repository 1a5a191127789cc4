"""The one way to read the shards and conversations of a dataset.

`walk_shards` opens shards, and `walk_conversations` builds on it to yield conversations. Both hold one shard in memory
at a time, open only the shards that the caller needs, and take no lock.

Another command may change the shards during a walk. If it has replaced a shard, the walk reads the replacement. If it
has moved some conversations to a new shard, as withholding and quarantine do, the walk reads that shard at the end.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.core.text import command_line, one_line
from pipeline.store.hashes import checksum
from pipeline.store.layout import Folder, shard_version
from pipeline.store.schema import Record, conversation_of, conversations, is_whole
from pipeline.store.shards import Measured, Seal, Tally, read_rows, read_seal
from pipeline.store.snapshot import Snapshot, read_consistently, take_snapshot

log = logging.getLogger(__name__)

Listing = Mapping[Path, Seal | None]  # shards, each with its seal, or with None if the seal is missing or damaged
ShardFilter = Callable[[Tally], bool]  # says from a shard's counts whether the shard has to be opened
OnDamage = Callable[[Folder, Path], None]  # is called with each shard that cannot give a needed conversation


@dataclass(frozen=True)
class OpenedShard:
    """A shard that has been read into memory. It may be damaged."""

    path: Path
    seal: Seal | None
    data: bytes | None  # None if there is no such file

    @cached_property
    def rows(self) -> list[tuple[Record, bytes]]:
        """Return every row that can be decoded, with its stored loss mask."""
        return list(read_rows(self.data or b""))

    @cached_property
    def is_sound(self) -> bool:
        """Return whether the shard is exactly as it was written."""
        if self.data is None or not self.seal:
            return False
        found = Measured.of_bytes(self.data)
        return found.sha256 == self.seal.sha256 and found.has_known_columns and len(self.rows) == self.seal.tally.rows

    def intact_conversations(self) -> Iterator[list[Record]]:
        """Yield the conversations that are whole and unchanged. In a damaged shard, each row's checksum decides."""
        if self.is_sound:
            return conversations(record for record, _ in self.rows)
        return filter(is_whole, conversations(row for row, _ in self.rows if row["checksum"] == checksum(row)))


@dataclass(frozen=True)
class StoredConversation:
    id: str
    turns: list[Record]  # the last turn has no ending if the conversation is still going on
    shard: Path | None  # None if the conversation is in a journal


def refuse_damage(folder: Folder, shard: Path) -> NoReturn:
    raise PipelineError(_damage_message(folder, shard))


def warn_of_damage(folder: Folder, shard: Path) -> None:
    """Log the damage, for callers that must go on. A run, for example, has to get as far as repairing the shard."""
    log.warning("%s", _damage_message(folder, shard))


def _damage_message(folder: Folder, shard: Path) -> str:
    return f"{one_line(shard)} is damaged or missing. Run `{command_line('validate', folder.out)}`."


def every_shard(_: Tally) -> bool:
    return True


def walk_conversations(
    folder: Folder,
    wanted: Set[str] | None = None,
    *,
    needs_shard: ShardFilter = every_shard,
    on_damage: OnDamage = refuse_damage,
    snapshot: Snapshot | None = None,
) -> Iterator[StoredConversation]:
    """Yield each conversation of the dataset once: first those in shards, then those that are only in a journal.

    `wanted` limits the walk to these conversation ids. Pass `snapshot` if you have taken one already.

    A shard that has lost its seal may have held any conversation. It therefore counts as damage for a walk of the whole
    dataset. A walk for some ids yields those of them that the dataset is known to hold.
    """
    snapshot = snapshot or take_snapshot(folder)
    for path in snapshot.lost if wanted is None else ():
        on_damage(folder, path)
    sealed = snapshot.sealed_ids()
    needed = {
        path: seal
        for path, seal in snapshot.seals.items()
        if needs_shard(seal.tally) and (wanted is None or not wanted.isdisjoint(seal.tally.prompt_ids))
    }
    remaining = {name for seal in needed.values() for name in seal.tally.prompt_ids if wanted is None or name in wanted}
    for shard in walk_shards(folder, needed):
        for turns in shard.intact_conversations():
            if (name := conversation_of(turns[0])) in remaining:
                remaining.remove(name)
                yield StoredConversation(name, turns, shard.path)
        if shard.seal and (unreadable := remaining.intersection(shard.seal.tally.prompt_ids)):
            remaining -= unreadable
            on_damage(folder, shard.path)
    for name, turns in snapshot.journalled.conversations.items():
        if name not in sealed and (wanted is None or name in wanted):
            yield StoredConversation(name, turns, None)
    if remaining:  # another command has erased these conversations, or is moving them through a journal
        later = take_snapshot(folder)
        for path in filter(needed.__contains__, later.lost):
            on_damage(folder, path)
        yield from walk_conversations(folder, remaining, on_damage=on_damage, snapshot=later)


def walk_shards(folder: Folder, listing: Listing) -> Iterator[OpenedShard]:
    """Open each listed shard in turn, and then the shards to which their conversations have moved in the meantime."""
    moved: set[str] = set()
    for path, listed_seal in listing.items():
        shard = open_shard(folder, path)
        if listed_seal and (shard.path != path or shard.data is None):
            still_here = shard.seal.tally.prompt_ids if shard.seal and shard.path != path else ()
            moved.update(set(listed_seal.tally.prompt_ids).difference(still_here))
        yield shard
    if moved:
        new = {path: seal for path, seal in list_shards(folder, folder.sealed).items() if path not in listing}
        yield from walk_shards(
            folder, {path: seal for path, seal in new.items() if seal and not moved.isdisjoint(seal.tally.prompt_ids)}
        )


def list_shards(folder: Folder, find_paths: Callable[[], Iterable[Path]]) -> Listing:
    """Return the shards that `find_paths` finds, with their seals, as they all were at one moment."""
    known: dict[Path, Seal | None] = {}

    def read() -> Listing:
        paths = list(find_paths())
        known.update({path: read_seal(path) for path in paths if path.suffix == ".arrow" and not known.get(path)})
        return {path: known.get(path) for path in paths}

    return read_consistently([folder], read)


def open_shard(folder: Folder, path: Path) -> OpenedShard:
    """Read the shard at `path`, or its replacement if it has been replaced since it was listed."""
    if path.suffix != ".arrow":  # another program's file, which `validate` lists among the shards
        return OpenedShard(path, None, None)
    while True:
        try:
            # A replaced shard is deleted before its seal, so the two are read in the opposite order.
            seal, data = read_seal(path), files.read_bytes(path)
        except OSError:
            if newest_version(folder, path) == path:
                raise
            seal = data = None
        if data is not None or (newest := newest_version(folder, path)) == path:
            return OpenedShard(path, seal, data)
        path = newest


def newest_version(folder: Folder, shard: Path) -> Path:
    """Return `shard`, or its replacement if it has been replaced since it was listed."""
    if files.exists(shard):
        return shard
    original, number = shard_version(shard.stem)
    for other in read_consistently([folder], folder.sealed):
        other_original, other_number = shard_version(other.stem)
        if other_original == original and other_number > number:
            return other
    return shard
