"""Find conversations for `show`, in shards, journals and rejects. Only the shards that hold one are opened."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.records import Reject
from pipeline.core.text import command_line, one_line
from pipeline.store.hashes import checksum
from pipeline.store.inventory import newest_version
from pipeline.store.journal import read_conversations
from pipeline.store.layout import Folder, read_lock
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record, conversation_of, conversations, is_whole
from pipeline.store.shards import read_rows, read_seal

LISTED_MATCHES = 5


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


def with_id(locations: Sequence[Location], typed: str) -> list[Location]:
    """`typed` is a row's id, a conversation's id with or without its dataset, or the start of one."""
    without_turn = re.sub(r"-\d+$", "", typed)
    if exact := [place for place in locations if typed in (place.id, place.full_id) or without_turn == place.full_id]:
        return exact
    matches = [place for place in locations if place.id.startswith(typed.lower()) or place.full_id.startswith(typed)]
    if not matches:
        raise UsageError(f"Nothing that is stored or rejected has the id {one_line(typed)}. Check it, and --out.")
    prompt_ids = {place.id.partition(".")[0] for place in matches}
    if len(prompt_ids) > 1:
        some = ", ".join(place.full_id for place in matches[:LISTED_MATCHES])
        raise UsageError(f"{len(matches):,} ids start with {one_line(typed)}, such as {some}. Type more of it.")
    return matches


def rejected(locations: Sequence[Location]) -> Iterator[Found]:
    return (found for found in load(place for place in locations if place.reject) if found.reject)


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
