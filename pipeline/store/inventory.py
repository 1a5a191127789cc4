"""What a dataset's folder holds, derived from its shards, journals and rejects."""

from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.records import Row
from pipeline.store.journal import edited
from pipeline.store.layout import Folder, is_withheld
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record, conversation_of, conversations, to_row
from pipeline.store.shards import Tally, read_seals, sound_rows
from pipeline.store.snapshot import Snapshot, read_newest, take_snapshot


@dataclass(frozen=True)
class Inventory:
    """Everything here is keyed by conversation id."""

    done: set[str]
    rejected: dict[str, str]  # the reason
    unfinished: dict[str, list[Record]]  # the turns so far
    tallies: list[Tally]
    unsealed: int  # how many of `done` are still in a journal
    live: bool
    withheld: int = 0  # how many of `done` are in shards that the views leave out
    lost: Sequence[Path] = ()  # shards that should be there, and are not counted because they are gone or unsealed

    @property
    def last_ms(self) -> int:
        """When the newest row was generated; 0 where there is none."""
        times = [turns[-1]["created_ms"] for turns in self.unfinished.values()]
        return max([0, *times, *(tally.last_ms for tally in self.tallies)])

    def settled(self, conversation_id: str) -> bool:
        return conversation_id in self.done or conversation_id in self.rejected


def sealed_tallies(folder: Folder) -> list[Tally]:
    return [seal.tally for seal in read_seals(folder).values()]


def take_inventory(folder: Folder) -> Inventory:
    live = bool(folder.live_writers())
    snapshot = take_snapshot(folder)
    tallies = [seal.tally for seal in snapshot.seals.values()]
    journalled = snapshot.journalled.conversations
    done = {conversation for tally in tallies for conversation in tally.prompt_ids}
    unsealed = {conversation: turns for conversation, turns in journalled.items() if conversation not in done}
    finished = [turns for turns in unsealed.values() if turns[-1]["ending"]]
    if finished:
        tallies.append(Tally.of([record for turns in finished for record in turns]))
        done.update(tallies[-1].prompt_ids)
    first_turn_rejects = (reject for reject in read_rejects(folder) if reject.turn == 0)
    return Inventory(
        done=done,
        rejected={r.conversation_id: r.reason for r in first_turn_rejects if r.conversation_id not in done},
        unfinished={conversation: turns for conversation, turns in unsealed.items() if conversation not in done},
        tallies=tallies,
        unsealed=len(finished),
        live=live or bool(folder.live_writers()),
        withheld=sum(len(seal.tally.prompt_ids) for shard, seal in snapshot.seals.items() if is_withheld(shard.name)),
        lost=snapshot.lost,
    )


def read_stored(folder: Folder, wanted: Set[str]) -> Iterator[list[Record]]:
    """These conversations, of those that have ended. Only the shards that hold one are opened."""
    if not wanted:
        return
    snapshot = take_snapshot(folder)
    unsealed = snapshot.journalled.conversations
    for shard, seal in snapshot.seals.items():
        if not wanted.isdisjoint(seal.tally.prompt_ids):
            for turns in conversations(_rows_of(folder, shard)):
                if conversation_of(turns[0]) in wanted:
                    unsealed.pop(conversation_of(turns[0]), None)
                    yield turns
    yield from (turns for name, turns in unsealed.items() if name in wanted and turns[-1]["ending"])


def read_ended(folder: Folder, ending: str) -> Iterator[list[Row]]:
    """The stored conversations that have this ending, a shard at a time.

    Of one that was reopened and has not ended again, this gives the newest turns, and the last has no ending.
    """
    snapshot = take_snapshot(folder)
    seals, journalled = snapshot.seals, snapshot.journalled
    sealed = {conversation for seal in seals.values() for conversation in seal.tally.prompt_ids}
    unsealed = [turns for conversation, turns in journalled.conversations.items() if conversation not in sealed]
    shards = (shard for shard, seal in seals.items() if ending in seal.tally.endings)

    def stored() -> Iterator[list[Record]]:
        for shard in shards:
            yield from conversations(_rows_of(folder, shard))
        yield from unsealed

    for turns in stored():
        if turns[-1]["ending"] == ending:
            newest = edited(turns, journalled.edits.get(conversation_of(turns[0]), ()))
            if newest[-1]["ending"] in (None, ending):
                yield [to_row(_detached(record)) for record in newest]


def last_checksums(folder: Folder, snapshot: Snapshot, wanted: Collection[str]) -> dict[str, str]:
    """Return the checksum of the newest turn of each wanted conversation that has any turn."""
    journalled = snapshot.journalled
    found = {name: journalled.conversations[name] for name in wanted if name in journalled.conversations}
    for shard, seal in snapshot.seals.items():
        if any(conversation in wanted for conversation in seal.tally.prompt_ids):
            for turns in conversations(_rows_of(folder, shard)):
                if (conversation := conversation_of(turns[0])) in wanted:
                    found[conversation] = list(map(_detached, turns))
    return {name: edited(turns, journalled.edits.get(name, ()))[-1]["checksum"] for name, turns in found.items()}


def _rows_of(folder: Folder, shard: Path) -> list[Record]:
    """Return a shard's rows. A damaged shard gives none: `validate` and the start of a run deal with it."""
    _, seal, data = read_newest(folder, shard)
    return (sound_rows(data, seal) or []) if seal else []


def _detached(record: Record) -> Record:
    """A copy that does not keep its whole shard in memory."""
    return {**record, "input_ids": record["input_ids"].copy()}
