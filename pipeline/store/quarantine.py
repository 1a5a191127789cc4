"""Move bad files aside, delete nothing, and keep each conversation in them that is proven intact.

The intact conversations go to a journal before the shard moves, and the shard moves before its checksum file. A crash
between any two steps leaves a state that the next run or quarantine finishes.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.store import views
from pipeline.store.journal import read_journals, write_journal
from pipeline.store.layout import (
    REASON_SUFFIX,
    Folder,
    refuse_later_version,
    shard_version,
    unique_name,
    write_lock,
)
from pipeline.store.recovery import copy_aside, finish_sealing, move_aside, recover
from pipeline.store.rejects import unreadable_rejects
from pipeline.store.removed import read_removed
from pipeline.store.schema import Record
from pipeline.store.settings import upgrade
from pipeline.store.shards import seal_path
from pipeline.store.unfinished import read_log, write_log
from pipeline.store.verify import (
    Damage,
    Inspector,
    Selector,
    Verdict,
    check_bookkeeping,
    check_shards,
    is_selected,
)

log = logging.getLogger(__name__)


def mend(folder: Folder, shard_rows: int) -> list[Verdict]:
    """What `run` does first: check checksums, quarantine the damaged and recover from any crash."""
    folder.create()
    with write_lock(folder.out):
        finish_sealing(folder)
    inspector = Inspector(folder)
    bad = [verdict for path in inspector.paths() if (verdict := inspector.check_file(path)).problems]
    moved = _quarantine_shards(folder, bad)
    with write_lock(folder.out):
        moved += recover(folder, shard_rows)
    if lines := unreadable_rejects(folder):
        log.warning(
            "%d lines of %s cannot be read. They stay there, and their prompts are pending.", lines, folder.rejects
        )
    return moved


def check_and_quarantine(out: Path, folders: Sequence[Folder], select: Selector | None) -> list[Verdict]:
    """What `validate --quarantine` does: check every row, and move aside what is bad or selected."""
    refuse_later_version(out)
    verdicts = check_bookkeeping(out, folders)
    for folder in folders:
        folder.create()
        with write_lock(out):
            if folder.orphans(folder.journals):
                upgrade(out)
            finish_sealing(folder)
            if select:
                verdicts += recover(folder)
                verdicts += _quarantine_journalled(folder, select)
                verdicts += _quarantine_unfinished(folder, select)
        found = check_shards(folder, select)
        _quarantine_shards(folder, [verdict for verdict in found if verdict.problems], select)
        with write_lock(out):
            verdicts += found + recover(folder)
    return verdicts


def _quarantine_shards(folder: Folder, bad: Sequence[Verdict], select: Selector | None = None) -> list[Verdict]:
    """Move these files aside, and say what each lost.

    Their intact conversations stay in journals, so call `recover` next. It must wait for the last bad shard, because
    it takes a checksum file's word for what is stored.
    """
    moved = []
    for found in bad:
        with write_lock(folder.out):
            if (folder.quarantine / found.path.name).exists() and not found.path.exists():
                folder.move_to_quarantine(seal_path(found.path))  # another quarantine came first
                continue
            upgrade(folder.out)
            verdict, intact = Inspector(folder, select).check_rows(found.path)
            verdict.problems |= found.problems
            verdict.bad_rows = max(verdict.bad_rows, found.bad_rows)
            salvage = folder.journals / f"{unique_name()}-salvage.jsonl"
            erased = read_removed(folder.out).prompts.get(folder.name, ())  # `remove` cannot rewrite every bad shard
            write_journal(salvage, (row for turns in intact for row in turns if row["prompt_id"] not in erased))
            # An earlier version that a crash left behind would otherwise become the newest again.
            for path in folder.replaced_files():
                if shard_version(path.stem)[0] == shard_version(verdict.path.stem)[0]:
                    folder.move_to_quarantine(path)
            move_aside(folder, verdict)
            if verdict.path.suffix == ".arrow":
                folder.move_to_quarantine(seal_path(verdict.path))
            views.refresh(folder.out)
            moved.append(verdict)
    return moved


def _quarantine_journalled(folder: Folder, select: Selector) -> list[Verdict]:
    """Move aside the selected conversations that dead runs left unfinished. Call this after `recover`."""

    def unselected(by_conversation: dict[str, list[Record]]) -> list[Record]:
        kept = (rows for rows in by_conversation.values() if not any(is_selected(row, select) for row in rows))
        return [record for rows in kept for record in rows]

    verdicts = []
    for path in folder.orphans(folder.journals):
        found = read_journals([path])
        turns, edits = unselected(found.conversations), unselected(found.edits)
        rows = sum(map(len, (*found.conversations.values(), *found.edits.values())))
        if lost := rows - len(turns) - len(edits):
            verdicts.append(Verdict(path, rows, lost, Counter({Damage.SELECTED: lost})))
            write_journal(folder.journals / f"{unique_name()}-unfinished.jsonl", turns, edits)
            move_aside(folder, verdicts[-1])
    return verdicts


def _quarantine_unfinished(folder: Folder, select: Selector) -> list[Verdict]:
    """Move aside the unfinished replies that a selected server or time had a part in."""
    verdicts = []
    for path in folder.orphans(folder.unfinished):
        replies = read_log(path).replies.values()
        others = [kept for kept in replies if not any(select(*part) for part in kept.parts)]
        if lost := len(replies) - len(others):
            verdicts.append(Verdict(path, len(replies), lost, Counter({Damage.SELECTED: lost})))
            copy_aside(folder, verdicts[-1])
            write_log(path, others)
    return verdicts


def read_reasons(folder: Folder) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.quarantine.glob(f"[!.]*{REASON_SUFFIX}")):
        reason = files.read_json(path)
        if isinstance(reason, dict) and {"file", "rows", "bad_rows", "problems"} <= set(reason):
            yield reason
