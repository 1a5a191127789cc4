"""Keep the conversations that must not be trained on in shards of their own, which the views do not list.

Such a shard is named NAME.withheld.arrow. In every other way it is an ordinary shard, so `show`, `validate` and
`remove` read it, and its conversations count as stored. Every shard with new rows is written through this module.
"""

from collections.abc import Container, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from pipeline.core import files
from pipeline.store import views
from pipeline.store.gate import read_gate
from pipeline.store.journal import write_journal
from pipeline.store.layout import EXCLUSIONS, WITHHELD, Folder, is_withheld, unique_name, write_lock
from pipeline.store.schema import Record, conversations
from pipeline.store.settings import upgrade
from pipeline.store.shards import (
    finish_sealing,
    half_sealed_shards,
    next_version,
    prepare_shard,
    publish_shard,
    seal_path,
)
from pipeline.store.walk import OpenedShard, list_shards, open_shard, walk_shards, warn_of_damage


@dataclass(frozen=True)
class _Split:
    """The rows of some conversations, divided by whether a trainer may load them."""

    visible: list[Record]
    withheld: list[Record]


class _Splitter:
    """Divides conversations by the gate as it was when the splitter was made.

    Asking the gate is slow, so it is done before OUT's lock is taken. Once the caller holds the lock, it must check
    `is_outdated`, because another command may have changed the exclusions in between.
    """

    def __init__(self, out: Path) -> None:
        self._exclusions = out / EXCLUSIONS
        self._version = self._current_version()
        self._gate = read_gate(out)

    def split(self, stored: Iterable[list[Record]]) -> _Split:
        result = _Split([], [])
        for turns in stored:
            (result.withheld if self._gate.bars_rows(turns) else result.visible).extend(turns)
        return result

    def is_outdated(self) -> bool:
        return self._current_version() != self._version

    def _current_version(self) -> tuple[int, int] | None:
        if not files.exists(self._exclusions):
            return None
        status = self._exclusions.stat()
        return status.st_ino, status.st_mtime_ns


def seal_shards(
    folder: Folder, name: str, records: Sequence[Record], lock: AbstractContextManager[None] | None = None
) -> None:
    """Store whole conversations as the shard `name`, and those that the gate bars as a withheld shard.

    Either call this under `write_lock`, or pass that lock as `lock`. In the second case the files are written first,
    and the lock is held only to publish them.
    """
    splitter = _Splitter(folder.out)
    shards = _prepare(folder, name, splitter.split(conversations(records)))
    with lock or nullcontext():
        if splitter.is_outdated():
            for shard in shards:
                for path in (shard, seal_path(shard)):
                    files.temporary_path(path).unlink()
            shards = _prepare(folder, name, _Splitter(folder.out).split(conversations(records)))
        for shard in shards:
            publish_shard(shard)


def replace_shard(folder: Folder, shard: Path, records: Sequence[Record]) -> None:
    """Publish `records` as the next version of `shard`. Call this under `write_lock`."""
    _replace(folder, shard, _Splitter(folder.out).split(conversations(records)))


def sort_shards(folder: Folder, sorted_shards: Container[Path] = ()) -> tuple[int, int]:
    """Move barred conversations out of the views, and bring back those that are no longer barred.

    Returns how many conversations left the views, and how many came back. `sorted_shards` are shards in which the
    caller has found nothing to move. A damaged shard is reported and left for quarantine.
    """
    if half_sealed_shards(folder) or folder.replaced_files():
        # A killed command has left a shard that is about to count, or views that still list a replaced shard.
        with write_lock(folder.out):
            finish_sealing(folder)
            views.delete_replaced(folder)
    splitter, hidden, returned = _Splitter(folder.out), 0, 0
    listing = list_shards(folder, lambda: (path for path in folder.sealed() if path not in sorted_shards))
    for shard in walk_shards(folder, listing):
        if is_withheld(shard.path.name):
            returned += _sort_shard(folder, shard, splitter)
        else:
            hidden += _sort_shard(folder, shard, splitter)
    return hidden, returned


def _sort_shard(folder: Folder, shard: OpenedShard, splitter: _Splitter) -> int:
    """Replace the shard if some of its conversations are on the wrong side of the gate, and return their number."""
    if not shard.is_sound:
        if shard.data is not None:
            warn_of_damage(folder, shard.path)
        return 0
    split = splitter.split(shard.intact_conversations())
    misplaced = split.visible if is_withheld(shard.path.name) else split.withheld
    if not misplaced:
        return 0
    with write_lock(folder.out):
        finish_sealing(folder)
        can_replace = shard.path in folder.sealed() and not splitter.is_outdated()
        if can_replace:
            upgrade(folder.out)
            folder.create()
            _replace(folder, shard.path, split)
        views.delete_replaced(folder)
    if can_replace:
        return sum(record["turn"] == 0 for record in misplaced)
    # Another command was faster. It may have been `remove`, which replaces a shard without asking the gate.
    return _sort_shard(folder, open_shard(folder, shard.path), _Splitter(folder.out))


def _replace(folder: Folder, shard: Path, split: _Split) -> None:
    """Publish the next version of `shard`.

    If only some of the conversations are barred, those pass through a journal into a new shard. After a crash at any
    step, recovery therefore finds each conversation, and stores it once.
    """
    name = unique_name()
    journal = folder.journals / f"{name}-withheld.jsonl"
    is_mixed = bool(split.visible and split.withheld)
    if is_mixed:
        write_journal(journal, split.withheld)
    replacement = next_version(shard, withheld=not split.visible)
    prepare_shard(replacement, split.visible or split.withheld)
    publish_shard(replacement)
    if is_mixed:
        (withheld,) = _prepare(folder, f"{name}-00000", _Split([], split.withheld))
        publish_shard(withheld)
        journal.unlink()


def _prepare(folder: Folder, name: str, split: _Split) -> list[Path]:
    """Write a shard for each side that has rows, under temporary names, and return the shards' final paths."""
    sides = {f"{name}.arrow": split.visible, f"{name}-2{WITHHELD}.arrow": split.withheld}
    shards = {folder.shards / file_name: rows for file_name, rows in sides.items() if rows}
    for shard, rows in shards.items():
        prepare_shard(shard, rows)
    return list(shards)
