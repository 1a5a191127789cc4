"""What a dataset's folder holds, derived from its shards, journals and rejects."""

from collections.abc import Collection, Iterator, Set
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.records import Row
from pipeline.store.journal import Journalled, edited, read_conversations, read_journals
from pipeline.store.layout import Folder, read_lock, shard_version
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record, conversation_of, conversations, to_row
from pipeline.store.shards import Tally, read_seal, read_seals, read_sound_shard


@dataclass(frozen=True)
class Inventory:
    """Everything here is keyed by conversation id."""

    done: set[str]
    rejected: dict[str, str]  # the reason
    unfinished: dict[str, list[Record]]  # the turns so far
    tallies: list[Tally]
    unsealed: int  # how many of `done` are still in a journal
    live: bool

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
    with read_lock(folder.out):
        tallies = sealed_tallies(folder)
        journalled = read_conversations(folder.journal_files())
        live = bool(folder.live_writers())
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
        live=live,
    )


def read_stored(folder: Folder, wanted: Set[str]) -> Iterator[list[Record]]:
    """These conversations, of those that have ended. Only the shards that hold one are opened."""
    if not wanted:
        return
    with read_lock(folder.out):
        seals = read_seals(folder)
        unsealed = read_conversations(folder.journal_files())
    for shard, seal in seals.items():
        if not wanted.isdisjoint(seal.tally.prompt_ids):
            with read_lock(folder.out):
                records = _rows_of(newest_version(folder, shard))
            for turns in conversations(records):
                if conversation_of(turns[0]) in wanted:
                    unsealed.pop(conversation_of(turns[0]), None)
                    yield turns
    yield from (turns for name, turns in unsealed.items() if name in wanted and turns[-1]["ending"])


def read_ended(folder: Folder, ending: str) -> Iterator[list[Row]]:
    """The stored conversations that have this ending, a shard at a time. No lock is held between them.

    Of one that was reopened and has not ended again, this gives the newest turns, and the last has no ending.
    """
    with read_lock(folder.out):
        seals = read_seals(folder)
        journalled = read_journals(folder.journal_files())
    sealed = {conversation for seal in seals.values() for conversation in seal.tally.prompt_ids}
    unsealed = [turns for conversation, turns in journalled.conversations.items() if conversation not in sealed]
    shards = (shard for shard, seal in seals.items() if ending in seal.tally.endings)

    def stored() -> Iterator[list[Record]]:
        for shard in shards:
            with read_lock(folder.out):
                records = _rows_of(newest_version(folder, shard))
            yield from conversations(records)
        yield from unsealed

    for turns in stored():
        if turns[-1]["ending"] == ending:
            newest = edited(turns, journalled.edits.get(conversation_of(turns[0]), ()))
            if newest[-1]["ending"] in (None, ending):
                yield [to_row(_detached(record)) for record in newest]


def last_checksums(folder: Folder, journalled: Journalled, wanted: Collection[str]) -> dict[str, str]:
    """The checksum of the newest turn of each wanted conversation that has any. Call this under a lock."""
    found = {name: journalled.conversations[name] for name in wanted if name in journalled.conversations}
    for shard, seal in read_seals(folder).items():
        if any(conversation in wanted for conversation in seal.tally.prompt_ids):
            for turns in conversations(_rows_of(shard)):
                if (conversation := conversation_of(turns[0])) in wanted:
                    found[conversation] = list(map(_detached, turns))
    return {name: edited(turns, journalled.edits.get(name, ()))[-1]["checksum"] for name, turns in found.items()}


def newest_version(folder: Folder, shard: Path) -> Path:
    """`shard`, or its replacement if it was replaced after it was listed."""
    if shard.exists():
        return shard
    original, number = shard_version(shard.stem)
    for other in folder.sealed():
        other_original, other_number = shard_version(other.stem)
        if other_original == original and other_number > number:
            return other
    return shard


def _rows_of(shard: Path) -> list[Record]:
    """A damaged shard gives none. `validate` and the start of a run deal with it."""
    seal = read_seal(shard)
    return (read_sound_shard(shard, seal) or []) if seal else []


def _detached(record: Record) -> Record:
    """A copy that does not keep its whole shard in memory."""
    return {**record, "input_ids": record["input_ids"].copy()}
