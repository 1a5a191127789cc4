"""Find conversations for `show`, in shards, journals and rejects. Only the shards that hold one are opened."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from pipeline.core.errors import PipelineError
from pipeline.core.records import Reject
from pipeline.core.text import command_line, one_line
from pipeline.planning.choice import Choice, choose
from pipeline.store.hashes import checksum
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record, conversation_of, conversations, is_whole
from pipeline.store.shards import read_rows
from pipeline.store.snapshot import read_newest, take_snapshot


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


def locate_all(folder: Folder, only: Set[str] | None = None) -> list[Location]:
    """Return where each conversation is, or `only` these. Raises PipelineError if a lost shard may hold any of them."""
    locations: dict[str, Location] = {}
    snapshot = take_snapshot(folder)
    for shard, seal in snapshot.seals.items():
        for identifier in seal.tally.prompt_ids:
            locations[identifier] = Location(folder, identifier, shard, seal.tally.truncated > 0)
    for identifier, turns in snapshot.journalled.conversations.items():
        locations.setdefault(identifier, Location(folder, identifier, journalled=turns))
    for reject in read_rejects(folder):
        locations.setdefault(reject.conversation_id, Location(folder, reject.conversation_id)).reject = reject
    if snapshot.lost and (only is None or not only <= locations.keys()):
        raise _damaged(folder, snapshot.lost[0])
    return [place for place in locations.values() if only is None or place.id in only]


def locate(folders: Sequence[Folder], choice: Choice) -> list[Location]:
    """With no condition, all."""
    if not choice.conditions:
        return [place for folder in folders for place in locate_all(folder)]
    chosen = choose(folders, choice, everywhere=False)
    for shard in chosen.unreadable:
        raise _damaged(folders[0], shard)
    if choice == Choice(choice.ids):
        return [place for folder, ids in chosen.conversations.items() for place in locate_all(folder, ids)]
    # A search is complete only if no shard is lost, which `locate_all` checks.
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
        absent = set()
        for place in neighbours:
            if shard and place.id not in stored:
                absent.add(place.id)
            else:
                yield Found(place, stored.get(place.id, place.journalled))
        if shard and absent:  # the shard is damaged, or another command has moved or erased these conversations
            moved = locate_all(folder, absent)
            if any(place.shard == shard for place in moved):
                raise _damaged(folder, shard)
            yield from load(moved)


def _whole_conversations(folder: Folder, shard: Path) -> dict[str, list[Record]]:
    data = read_newest(folder, shard)[2] or b""
    intact = (record for record, _ in read_rows(data) if record["checksum"] == checksum(record))
    return {conversation_of(turns[0]): turns for turns in conversations(intact) if is_whole(turns)}


def _damaged(folder: Folder, shard: Path) -> PipelineError:
    return PipelineError(f"{one_line(shard)} is damaged or missing. Run `{command_line('validate', folder.out)}`.")
