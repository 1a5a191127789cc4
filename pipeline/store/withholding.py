"""Keep the conversations that must not be trained on in shards of their own, which the views do not list.

Such a shard is named NAME.withheld.arrow. In every other way it is an ordinary shard, so `show`, `validate` and
`remove` read it, and its conversations count as stored. Every shard with new rows is written through this module.
"""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from pipeline.core import files
from pipeline.store import views
from pipeline.store.gate import Gate, read_gate
from pipeline.store.journal import write_journal
from pipeline.store.layout import EXCLUSIONS, WITHHELD, Folder, is_withheld, unique_name, write_lock
from pipeline.store.schema import Record, conversations
from pipeline.store.settings import upgrade
from pipeline.store.shards import next_version, prepare_shard, publish_shard, read_seal, read_sound_shard


def seal_shards(
    folder: Folder, name: str, records: Sequence[Record], lock: AbstractContextManager[None] | None = None
) -> None:
    """Store whole conversations as the shard `name`, and those that the gate bars as a withheld shard.

    Call this under `write_lock`, or pass it as `lock`: the slow part is then done before the lock is taken.
    """
    exclusions_seen = _stamp(folder.out / EXCLUSIONS)
    shards = _draft(folder, name, records)
    with lock or nullcontext():
        if _stamp(folder.out / EXCLUSIONS) != exclusions_seen:  # another command has changed them meanwhile
            for shard in shards:
                for path in (shard, shard.with_suffix(".json")):
                    files.temporary_path(path).unlink()
            shards = _draft(folder, name, records)
        for shard in shards:
            publish_shard(shard)


def replace_shard(folder: Folder, shard: Path, records: Sequence[Record]) -> None:
    """Publish `records` as the next version of `shard`. Call this under `write_lock`.

    If only some of the conversations are barred, those pass through a journal into a new shard. After a crash at any
    step, recovery therefore finds each conversation, and stores it once.
    """
    visible, withheld = _split(read_gate(folder.out), records)
    name = unique_name()
    journal = folder.journals / f"{name}-withheld.jsonl"
    if visible and withheld:
        write_journal(journal, withheld)
    replacement = next_version(shard, withheld=not visible)
    prepare_shard(replacement, visible or withheld)
    publish_shard(replacement)
    if visible and withheld:
        seal_shards(folder, f"{name}-00000", withheld)
        journal.unlink()


def sort_shards(folder: Folder, sorted_shards: Container[Path] = ()) -> tuple[int, int]:
    """Move barred conversations out of the views, and bring back those that are no longer barred.

    Returns how many conversations left the views, and how many came back. `sorted_shards` are known to need no move.
    A damaged shard is left to quarantine.
    """
    gate, hidden, returned = read_gate(folder.out), 0, 0
    for shard in folder.sealed():
        if shard in sorted_shards or not (seal := read_seal(shard)) or not (records := read_sound_shard(shard, seal)):
            continue
        was_barred = is_withheld(shard.name)
        if not (misplaced := sum(bool(gate.bars_rows(turns)) != was_barred for turns in conversations(records))):
            continue
        with write_lock(folder.out):
            if shard not in folder.sealed():  # another command has replaced the shard, and has asked the gate too
                continue
            upgrade(folder.out)
            folder.create()
            replace_shard(folder, shard, records)
            views.refresh(folder.out)
            for path in folder.replaced_files():
                path.unlink()
        hidden, returned = (hidden, returned + misplaced) if was_barred else (hidden + misplaced, returned)
    return hidden, returned


def _draft(folder: Folder, name: str, records: Sequence[Record]) -> list[Path]:
    visible, withheld = _split(read_gate(folder.out), records)
    parts = {folder.shards / f"{name}.arrow": visible, folder.shards / f"{name}-2{WITHHELD}.arrow": withheld}
    for shard, rows in parts.items():
        if rows:
            prepare_shard(shard, rows)
    return [shard for shard, rows in parts.items() if rows]


def _split(gate: Gate, records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    visible: list[Record] = []
    withheld: list[Record] = []
    for turns in conversations(records):
        (withheld if gate.bars_rows(turns) else visible).extend(turns)
    return visible, withheld


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_ino, path.stat().st_mtime_ns) if files.exists(path) else None
