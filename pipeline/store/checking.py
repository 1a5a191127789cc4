"""Check whole datasets, and on request quarantine what is bad."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.store import views
from pipeline.store.layout import Folder, changing
from pipeline.store.quarantine import quarantine, quarantine_journalled
from pipeline.store.verify import Inspector, Selector, Verdict, check_bookkeeping, was_quarantined


def check(out: Path, folders: Sequence[Folder], select: Selector | None = None) -> list[Verdict]:
    """Changes nothing."""
    return [*(v for folder in folders for v in _of_shards(folder, select)), *check_bookkeeping(out, folders)]


def check_and_quarantine(out: Path, folders: Sequence[Folder], select: Selector | None) -> list[Verdict]:
    verdicts = check_bookkeeping(out, folders)
    for folder in folders:
        if select:
            verdicts += quarantine_journalled(folder, select)
        found = _of_shards(folder, select)
        quarantine(folder, [verdict for verdict in found if verdict.problems], select)
        verdicts += found
    with changing(out):
        views.refresh(out)
    return verdicts


def _of_shards(folder: Folder, select: Selector | None) -> list[Verdict]:
    inspector = Inspector(folder, select)
    verdicts = (inspector.check_rows(path)[0] for path in inspector.paths())
    return [verdict for verdict in verdicts if not was_quarantined(folder, verdict)]
