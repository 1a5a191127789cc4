"""Turn the journals that no live writer owns into shards. Every step may be cut short and repeated."""

from pathlib import Path

from pipeline.store import views
from pipeline.store.inventory import sealed_tallies
from pipeline.store.journal import read_conversations, write_journal
from pipeline.store.layout import Folder, unique_name, writer_of
from pipeline.store.schema import Record, size_of
from pipeline.store.shards import draft_shard, publish_shard, seal_path

SHARD_ROWS = 1000
SHARD_BYTES = 32 << 20


def orphaned_journals(folder: Folder) -> list[Path]:
    live = folder.live_writers()
    return [path for path in folder.journal_files() if writer_of(path) not in live]


def half_sealed(shard: Path) -> bool:
    """Whether a crash came between publishing this shard and its checksum file, so a journal still holds its rows."""
    return not seal_path(shard).exists() and shard.with_name(f".{shard.stem}.json.tmp").exists()


def recover(folder: Folder, shard_rows: int = SHARD_ROWS) -> None:
    """Seal the finished conversations, and gather the unfinished ones in one journal. Call this under `changing`."""
    _remove_leftovers(folder)
    if journals := orphaned_journals(folder):
        stored = {prompt_id for tally in sealed_tallies(folder) for prompt_id in tally.prompt_ids}
        fresh = [turns for prompt_id, turns in read_conversations(journals).items() if prompt_id not in stored]
        name = unique_name()
        finished = [turns for turns in fresh if turns[-1]["ending"]]
        for number, records in enumerate(_shard_sized(finished, shard_rows)):
            shard = folder.shards / f"{name}-{number:05}.arrow"
            draft_shard(shard, records)
            publish_shard(shard)
        if unfinished := [record for turns in fresh if not turns[-1]["ending"] for record in turns]:
            write_journal(folder.journals / f"{name}-unfinished.jsonl", unfinished)
    views.refresh(folder.out)
    for path in journals:
        path.unlink()


def _remove_leftovers(folder: Folder) -> None:
    live = folder.live_writers()
    for shard in filter(half_sealed, list(folder.shards.glob("[!.]*.arrow"))):
        shard.unlink()
    for path in [*folder.shards.glob(".*.tmp"), *folder.journals.glob(".*.tmp"), *folder.journals.glob("*.lock")]:
        if writer_of(path) not in live:
            path.unlink()


def _shard_sized(conversations: list[list[Record]], shard_rows: int) -> list[list[Record]]:
    shards: list[list[Record]] = []
    size = 0
    for turns in conversations:
        if not shards or len(shards[-1]) >= shard_rows or size >= SHARD_BYTES:
            shards.append([])
            size = 0
        shards[-1] += turns
        size += sum(map(size_of, turns))
    return shards
