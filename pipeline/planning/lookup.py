"""Find the conversations that `show` prints, each together with its latest rejected turn."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace

from pipeline.core.records import Reject
from pipeline.planning.choice import Choice, choose
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record
from pipeline.store.snapshot import Snapshot, take_snapshot
from pipeline.store.walk import ShardFilter, every_shard, refuse_damage, walk_conversations


@dataclass(frozen=True)
class Found:
    """A conversation that is stored, or whose first turn was rejected."""

    dataset: str
    id: str
    turns: list[Record]
    is_in_shard: bool
    reject: Reject | None  # None if no turn was rejected, or if the rejected turn has been stored since

    @property
    def full_id(self) -> str:
        return f"{self.dataset}-{self.id}"


@dataclass(frozen=True)
class Selection:
    """Some conversations of one dataset. Their rows have not been read yet."""

    folder: Folder
    ids: Set[str]
    snapshot: Snapshot
    rejects: dict[str, Reject]  # the latest reject of each conversation of the dataset

    def only(self, ids: Set[str]) -> "Selection":
        return replace(self, ids=self.ids & ids)

    def stored(self) -> "Selection":
        """Return the selection without the conversations that have no stored turn."""
        return self.only(self.snapshot.stored_ids())

    def load(self, needs_shard: ShardFilter = every_shard) -> Iterator[Found]:
        """Yield the stored conversations, and then those whose first turn was rejected."""
        for stored in walk_conversations(self.folder, self.ids, needs_shard=needs_shard, snapshot=self.snapshot):
            reject = self.rejects.get(stored.id)
            reject = reject if reject and reject.turn >= len(stored.turns) else None
            yield Found(self.folder.name, stored.id, stored.turns, stored.shard is not None, reject)
        not_stored = self.ids - self.snapshot.stored_ids()
        for name, reject in self.rejects.items():
            if name in not_stored:
                yield Found(self.folder.name, name, [], is_in_shard=False, reject=reject)

    def rejected(self, reason: str | None) -> Iterator[Found]:
        """Yield the conversations that have a rejected turn. `reason` limits them to one reason."""
        candidates = {name for name, reject in self.rejects.items() if reason in (None, reject.reason)}
        return (found for found in self.only(candidates).load() if found.reject)

    def truncated(self) -> Iterator[Found]:
        """Yield the conversations whose last reply ran out of tokens."""
        candidates = self.stored().load(lambda tally: tally.truncated > 0)
        return (found for found in candidates if found.turns[-1]["finish_reason"] == "length")


def select(folders: Sequence[Folder], choice: Choice) -> list[Selection]:
    """Return the conversations of each dataset that meet the choice. A choice with no condition takes them all.

    Raises PipelineError if a damaged or missing shard may hold a conversation that belongs in the result.
    """
    chosen = choose(folders, choice, everywhere=False) if choice.conditions else None
    for shard in chosen.unreadable if chosen else ():
        refuse_damage(folders[0], shard)
    selections = []
    for folder in folders:
        snapshot = take_snapshot(folder)
        rejects = {reject.conversation_id: reject for reject in read_rejects(folder)}
        known = snapshot.stored_ids() | rejects.keys()
        ids = chosen.conversations[folder] if chosen else known
        has_found_named_ids = chosen and choice == Choice(choice.ids) and ids <= known
        if snapshot.lost and not has_found_named_ids:
            refuse_damage(folder, snapshot.lost[0])
        selections.append(Selection(folder, ids & known, snapshot, rejects))
    return selections
