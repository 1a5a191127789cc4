"""What a dataset's folder holds, derived from its shards, journals and rejects."""

from dataclasses import dataclass

from pipeline.store.journal import read_conversations
from pipeline.store.layout import Folder, reading
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record
from pipeline.store.shards import Tally, read_seal


@dataclass(frozen=True)
class Inventory:
    done: set[str]
    rejected: dict[str, str]  # prompt id -> reason
    unfinished: dict[str, list[Record]]  # prompt id -> the turns so far
    tallies: list[Tally]
    unsealed: int  # how many of `done` are still in a journal
    live: bool

    def settled(self, prompt_id: str) -> bool:
        return prompt_id in self.done or prompt_id in self.rejected


def sealed_tallies(folder: Folder) -> list[Tally]:
    return [seal.tally for shard in folder.sealed() if (seal := read_seal(shard))]


def take_inventory(folder: Folder) -> Inventory:
    with reading(folder.out):
        tallies = sealed_tallies(folder)
        journalled = read_conversations(folder.journal_files())
        live = bool(folder.live_writers())
    done = {prompt_id for tally in tallies for prompt_id in tally.prompt_ids}
    fresh = {prompt_id: turns for prompt_id, turns in journalled.items() if prompt_id not in done}
    finished = [turns for turns in fresh.values() if turns[-1]["ending"]]
    if finished:
        tallies.append(Tally.of([record for turns in finished for record in turns]))
        done.update(tallies[-1].prompt_ids)
    return Inventory(
        done=done,
        rejected={r.prompt_id: r.reason for r in read_rejects(folder) if r.turn == 0 and r.prompt_id not in done},
        unfinished={prompt_id: turns for prompt_id, turns in fresh.items() if prompt_id not in done},
        tallies=tallies,
        unsealed=len(finished),
        live=live,
    )
