"""Move bad shards aside, delete nothing, and keep each conversation in them that is proven intact.

The intact conversations go to a journal before the shard moves, and the shard moves before its checksum file. A crash
between any two steps leaves a state that the next run or quarantine finishes.
"""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.store import views
from pipeline.store.journal import read_conversations, write_journal
from pipeline.store.layout import Folder, changing, unique_name
from pipeline.store.recovery import orphaned_journals, recover
from pipeline.store.shards import seal_path
from pipeline.store.verify import Damage, Inspector, Selector, Verdict

REASON_SUFFIX = ".reason.json"


def mend(folder: Folder, shard_rows: int) -> list[Verdict]:
    """What `run` does first: check checksums, quarantine the damaged and recover from any crash."""
    inspector = Inspector(folder)
    bad = [verdict for path in inspector.paths() if (verdict := inspector.check_file(path)).problems]
    moved = quarantine(folder, bad)
    with changing(folder.out):
        recover(folder, shard_rows)
    return moved


def quarantine(folder: Folder, bad: Sequence[Verdict], select: Selector | None = None) -> list[Verdict]:
    """Move these files aside, and say what each lost."""
    moved = []
    folder.create()
    for found in bad:
        with changing(folder.out):
            if (folder.quarantine / found.path.name).exists() and not found.path.exists():
                _move(seal_path(found.path), folder)  # another quarantine came first
                continue
            verdict, intact = Inspector(folder, select).check_rows(found.path)
            verdict.problems |= found.problems
            verdict.bad_rows = max(verdict.bad_rows, found.bad_rows)
            salvage = folder.journals / f"{unique_name()}-salvage.jsonl"
            write_journal(salvage, (record for turns in intact for record in turns))
            _write_reason(folder, verdict)
            _move(found.path, folder)
            if found.path.suffix == ".arrow":
                _move(seal_path(found.path), folder)
            # Recovery takes a checksum file's word for what is stored, so it waits for the last bad shard. Until
            # then the salvage stays in journals, and memory holds one shard at a time.
            views.refresh(folder.out)
            moved.append(verdict)
    if bad:
        with changing(folder.out):
            recover(folder)
    return moved


def quarantine_journalled(folder: Folder, select: Selector) -> list[Verdict]:
    """Seal what dead runs left, so that it can be inspected, and move aside the selected unfinished conversations."""
    folder.create()
    with changing(folder.out):
        recover(folder)
        moved = []
        for path in orphaned_journals(folder):
            found = list(read_conversations([path]).values())
            kept = [record for turns in found if not any(map(select, turns)) for record in turns]
            if lost := (rows := sum(map(len, found))) - len(kept):
                verdict = Verdict(path, rows, lost)
                verdict.problems[Damage.SELECTED] = lost
                write_journal(folder.journals / f"{unique_name()}-unfinished.jsonl", kept)
                _write_reason(folder, verdict)
                _move(path, folder)
                moved.append(verdict)
    return moved


def _free_name(folder: Folder, name: str) -> Path:
    folder.quarantine.mkdir(exist_ok=True)
    target = folder.quarantine / name
    return folder.quarantine / f"{unique_name()}.{name}" if target.exists() else target


def _move(path: Path, folder: Folder) -> None:
    if path.exists() or path.is_symlink():
        path.rename(_free_name(folder, path.name))
        files.sync_directory(folder.quarantine)
        files.sync_directory(path.parent)


def _write_reason(folder: Folder, verdict: Verdict) -> None:
    reason = {
        "file": verdict.path.name,
        "rows": verdict.rows,
        "bad_rows": verdict.bad_rows,
        "problems": {str(problem): count for problem, count in verdict.problems.items()},
        "created_ms": time.time_ns() // 1_000_000,
    }
    files.write_json(_free_name(folder, verdict.path.name + REASON_SUFFIX), reason)


def read_reasons(folder: Folder) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.quarantine.glob(f"[!.]*{REASON_SUFFIX}")):
        reason = files.read_json(path)
        if isinstance(reason, dict) and {"file", "rows", "bad_rows", "problems"} <= set(reason):
            yield reason
