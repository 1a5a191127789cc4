"""Store whole conversations straight into shards, and add turns to conversations that are in a shard already.

`ingest` stores a server's log in this way. New rows need no journal, because after a crash they are read from the log
again. The caller must hold the dataset's `Writer`, so that no other command adds to the same conversations.
"""

from collections.abc import Callable, Iterable, Set
from itertools import chain

from pipeline.store import views
from pipeline.store.journal import write_journal
from pipeline.store.layout import Folder, unique_name, write_lock
from pipeline.store.recovery import shard_sized
from pipeline.store.schema import Record, conversation_of
from pipeline.store.shards import read_seals
from pipeline.store.walk import OpenedShard, open_shard, refuse_damage
from pipeline.store.withholding import replace_shard, seal_shards

Grow = Callable[[list[Record]], list[Record]]  # takes a conversation's stored turns, and returns all of its turns


def add_conversations(folder: Folder, conversations: Iterable[list[Record]]) -> None:
    name = unique_name()
    for number, records in enumerate(shard_sized(conversations)):
        with write_lock(folder.out):
            seal_shards(folder, f"{name}-{number:05}", records)


def grow_conversations(folder: Folder, ids: Set[str], grow: Grow) -> None:
    """Replace each of the stored conversations with these ids by what `grow` makes of it."""
    remaining = set(ids)
    while remaining:
        with write_lock(folder.out):  # The shard is looked up under the lock, since `export --exclude` moves rows.
            seals = read_seals(folder).items()
            path = next((path for path, seal in seals if not remaining.isdisjoint(seal.tally.prompt_ids)), None)
            if path is None:  # `validate --quarantine` has just taken them, and the next ingest stores them again
                return
            shard = open_shard(folder, path)
            if not (shard.seal and shard.is_sound):
                refuse_damage(folder, path)
            _grow_shard(folder, shard, remaining, grow)
            remaining.difference_update(shard.seal.tally.prompt_ids)


def _grow_shard(folder: Folder, shard: OpenedShard, ids: Set[str], grow: Grow) -> None:
    """Replace one shard. The conversations that no longer fit into it move to new shards.

    Until the new shards are there, a journal holds the stored turns of the conversations that move. So a crash at any
    step leaves each conversation stored once, with or without its new turns.
    """
    stored = list(shard.intact_conversations())
    growing = [turns for turns in stored if conversation_of(turns[0]) in ids]
    others = [record for turns in stored for record in turns if conversation_of(record) not in ids]
    groups = shard_sized(chain([others], map(grow, growing)))
    staying = next(groups)
    name, staying_ids = unique_name(), set(map(conversation_of, staying))
    journal = folder.journals / f"{name}-growing.jsonl"
    if moving := [record for turns in growing for record in turns if conversation_of(record) not in staying_ids]:
        write_journal(journal, moving)
    if [record["checksum"] for record in staying] != [record["checksum"] for record, _ in shard.rows]:
        replace_shard(folder, shard.path, staying)
    for number, records in enumerate(groups):
        seal_shards(folder, f"{name}-{number:05}", records)
    views.delete_replaced(folder)
    journal.unlink(missing_ok=True)
