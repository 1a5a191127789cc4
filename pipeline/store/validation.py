"""Check all of OUT, as `validate` does: shards, journals, views and what OUT remembers. Nothing here changes a file."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.store import views
from pipeline.store.gate import Gate
from pipeline.store.journal import read_journal, read_journals
from pipeline.store.layout import (
    EXCLUSIONS,
    HOLDOUT,
    REMOVED,
    SETTINGS,
    STATE,
    Folder,
    all_folders,
    is_withheld,
    listed_files,
)
from pipeline.store.settings import read_settings
from pipeline.store.snapshot import read_consistently
from pipeline.store.unfinished import read_log
from pipeline.store.verify import Damage, Inspector, Selector, Verdict, is_selected, unreadable_lines


def check(
    out: Path, folders: Sequence[Folder], select: Selector | None = None, gate: Gate | None = None
) -> list[Verdict]:
    """Check every shard, journal and view, as `validate` does."""
    verdicts = []
    for folder in folders:
        verdicts += check_shards(Inspector(folder, select), gate)
        verdicts += check_journals(folder)
        verdicts += selected_unsealed(folder, select) if select else ()
    return verdicts + check_bookkeeping(out, folders)


def check_shards(inspector: Inspector, gate: Gate | None = None) -> list[Verdict]:
    """Check every row. With a `gate`, also count the conversations that it bars in shards that are not withheld."""
    folder = inspector.folder
    verdicts = []
    for verdict, sound in inspector.walk():
        if gate and not is_withheld(verdict.path.name):
            verdict.problems.update(Damage.NOT_WITHHELD for turns in sound if gate.bars_rows(turns))
        verdicts.append(verdict)
    return [verdict for verdict in verdicts if not _was_quarantined(folder, verdict)]


def _was_quarantined(folder: Folder, verdict: Verdict) -> bool:
    """Return whether a missing shard was only moved aside, by a quarantine that is under way or was interrupted."""
    return Damage.MISSING_FILE in verdict.problems and files.exists(folder.quarantine / verdict.path.name)


def check_journals(folder: Folder) -> list[Verdict]:
    """Return the journals and logs of unfinished replies that dead runs have left with unreadable lines."""
    unreadable = read_journals(folder.orphans(folder.journals)).unreadable
    unreadable.update({path: read_log(path).unreadable for path in folder.orphans(folder.unfinished)})
    return [unreadable_lines(path, lines) for path, lines in unreadable.items() if lines]


def selected_unsealed(folder: Folder, select: Selector) -> list[Verdict]:
    """Return the journals and the logs of unfinished replies that hold something which `select` chooses."""
    chosen = {path: [is_selected(row, select) for row in read_journal(path)] for path in folder.journal_files()}
    for path in files.matching(folder.unfinished, "[!.]*.jsonl"):
        chosen[path] = [any(select(*part) for part in kept.parts) for kept in read_log(path).replies.values()]
    return [
        Verdict(path, len(rows), sum(rows), Counter({Damage.SELECTED: sum(rows)}))
        for path, rows in chosen.items()
        if any(rows)
    ]


def check_bookkeeping(out: Path, folders: Collection[Folder]) -> list[Verdict]:
    """Check the views of OUT and of `folders`, the settings, and what OUT remembers."""
    # A live run can make a good view look bad for a moment, so a bad view is checked again.
    views_found = _bad_views(out, folders) and read_consistently(all_folders(out), lambda: _bad_views(out, folders))
    bad = dict.fromkeys(views_found, Damage.BAD_STATE)
    if any(folder.sealed_names() for folder in all_folders(out)) and read_settings(out) is None:
        bad[out / SETTINGS] = Damage.BAD_SETTINGS
    records = {REMOVED: Damage.BAD_REMOVED, EXCLUSIONS: Damage.BAD_EXCLUSIONS, HOLDOUT: Damage.BAD_HOLDOUT}
    for name, damage in records.items():
        if files.exists(out / name) and files.read_checked(out / name) is None:
            bad[out / name] = damage
    return [Verdict(path, problems=Counter([damage])) for path, damage in bad.items()]


def _bad_views(out: Path, folders: Collection[Folder]) -> list[Path]:
    states = views.expected(out)
    # While a writer is alive, and after it has crashed, a view may lack the newest shards.
    may_lag = any(folder.writer_locks() or folder.journal_files() for folder in all_folders(out))
    return [
        directory / STATE
        for directory in (*(folder.path for folder in folders), out)
        if (state := states.get(directory))
        and not views.is_current(directory, state)
        and not (may_lag and _only_lags(out, directory, state))
    ]


def _only_lags(out: Path, directory: Path, wanted: dict[str, Any]) -> bool:
    """Return whether a view is only out of date: it is missing, or lists only current or just replaced shards."""
    if not files.exists(directory / STATE):
        return True
    allowed = {directory / entry["filename"] for entry in wanted["_data_files"]}
    allowed.update(path for folder in all_folders(out) for path in folder.replaced_files())
    listed = listed_files(directory / STATE)
    return bool(listed) and all(directory / name in allowed for name in listed)
