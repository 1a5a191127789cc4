"""What a dataset's folder holds, derived from its shards, journals and rejects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.records import Row
from pipeline.store.journal import edited
from pipeline.store.layout import Folder, is_withheld
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record, to_row
from pipeline.store.shards import Tally, read_seals
from pipeline.store.snapshot import take_snapshot
from pipeline.store.walk import walk_conversations, warn_of_damage


@dataclass(frozen=True)
class Inventory:
    """The state of each conversation of a dataset. The sets and dictionaries are keyed by conversation id."""

    done: set[str]
    rejected: dict[str, str]  # why the first turn was rejected
    unfinished: dict[str, list[Record]]  # the turns so far
    tallies: list[Tally]
    unsealed: int  # how many of `done` are still in a journal
    live: bool  # whether a run is writing to the dataset
    withheld: int = 0  # how many of `done` are in shards that the views leave out
    lost: Sequence[Path] = ()  # shards that are not counted, because the shard or its seal is gone or damaged

    @property
    def last_ms(self) -> int:
        """Return when the newest row was generated, as Unix time in milliseconds, or 0 if there is no row."""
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
    done = snapshot.sealed_ids()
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


def read_ended(folder: Folder, ending: str) -> Iterator[list[Row]]:
    """Yield the stored conversations that have this ending.

    If a conversation was reopened and has not ended again, its newest turns are given, and the last turn has no ending.
    """
    snapshot = take_snapshot(folder)
    for stored in walk_conversations(
        folder, needs_shard=lambda tally: ending in tally.endings, on_damage=warn_of_damage, snapshot=snapshot
    ):
        if stored.turns[-1]["ending"] == ending:
            newest = edited(stored.turns, snapshot.journalled.edits.get(stored.id, ()))
            if newest[-1]["ending"] in (None, ending):
                yield [to_row(_detached(record)) for record in newest]


def _detached(record: Record) -> Record:
    """Return a copy of a row whose token ids do not keep the whole shard in memory."""
    return {**record, "input_ids": record["input_ids"].copy()}
