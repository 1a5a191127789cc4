"""Find conversations for `show`, in shards, journals and rejects. Only the shards that hold one are opened."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from pipeline.core.errors import PipelineError
from pipeline.core.records import Reject
from pipeline.core.text import command_line, one_line
from pipeline.planning.choice import Choice, choose
from pipeline.store.hashes import checksum
from pipeline.store.inventory import newest_version
from pipeline.store.journal import read_conversations
from pipeline.store.layout import Folder, read_lock
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record, conversation_of, conversations, is_whole
from pipeline.store.shards import read_rows, read_seal


@dataclass
class Location:
    """Where one conversation is."""

    folder: Folder
    id: str
    shard: Path | None = None
    shard_has_truncated: bool = False
    journalled: list[Record] = field(default_factory=list)
    reject: Reject | None = None  # its latest

    @property
    def full_id(self) -> str:
        return f"{self.folder.name}-{self.id}"


@dataclass(frozen=True)
class Found:
    location: Location
    turns: list[Record]

    @property
    def reject(self) -> Reject | None:
        """A reject no longer counts once its turn has been stored."""
        reject = self.location.reject
        return reject if reject and reject.turn >= len(self.turns) else None


def locate_all(folder: Folder) -> list[Location]:
    locations: dict[str, Location] = {}
    with read_lock(folder.out):
        for shard in folder.sealed():
            if not (seal := read_seal(shard)):
                raise _damaged(folder, shard)
            for identifier in seal.tally.prompt_ids:
                locations[identifier] = Location(folder, identifier, shard, seal.tally.truncated > 0)
        for identifier, turns in read_conversations(folder.journal_files()).items():
            locations.setdefault(identifier, Location(folder, identifier, journalled=turns))
    for reject in read_rejects(folder):
        locations.setdefault(reject.conversation_id, Location(folder, reject.conversation_id)).reject = reject
    return list(locations.values())


def locate(folders: Sequence[Folder], choice: Choice) -> list[Location]:
    """With no condition, all."""
    if not choice.conditions:
        return [place for folder in folders for place in locate_all(folder)]
    chosen = choose(folders, choice, everywhere=False)
    for shard in chosen.unreadable:
        raise _damaged(folders[0], shard)
    return [place for folder, ids in chosen.conversations.items() for place in locate_all(folder) if place.id in ids]


def rejected(locations: Sequence[Location], reason: str | None = None) -> Iterator[Found]:
    possible = (place for place in locations if place.reject and reason in (None, place.reject.reason))
    return (found for found in load(possible) if found.reject)


def truncated(locations: Sequence[Location]) -> Iterator[Found]:
    possible = (place for place in locations if place.shard_has_truncated or place.journalled)
    return (found for found in load(possible) if found.turns[-1]["finish_reason"] == "length")


def load(locations: Iterable[Location]) -> Iterator[Found]:
    """Neighbours in one shard are read together."""
    for (folder, shard), neighbours in groupby(locations, lambda place: (place.folder, place.shard)):
        stored = _whole_conversations(folder, shard) if shard else {}
        for place in neighbours:
            if shard and place.id not in stored:
                raise _damaged(folder, shard)
            yield Found(place, stored.get(place.id, place.journalled))


def _whole_conversations(folder: Folder, shard: Path) -> dict[str, list[Record]]:
    with read_lock(folder.out):
        data = newest_version(folder, shard).read_bytes()
    intact = (record for record, _ in read_rows(data) if record["checksum"] == checksum(record))
    return {conversation_of(turns[0]): turns for turns in conversations(intact) if is_whole(turns)}


def _damaged(folder: Folder, shard: Path) -> PipelineError:
    return PipelineError(f"{one_line(shard)} is damaged. Run `{command_line('validate', folder.out)}`.")
