"""Move bad files to the quarantine folder, and keep each conversation in them that is proven intact.

Nothing is deleted. Bad shards are handled one at a time, so memory does not grow with the dataset. The steps are: write
the shard's intact conversations to a journal, move the shard, move its seal, and seal the journal into a new shard.
After a crash between any two steps, the next run or quarantine finishes the work.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.core.records import Share
from pipeline.store import views
from pipeline.store.gate import read_gate
from pipeline.store.journal import read_journals, write_journal
from pipeline.store.layout import REASON_SUFFIX, Folder, missing_folders, shard_version, unique_name, write_lock
from pipeline.store.opening import check_folder_names, refuse_half_erased, refuse_later_version
from pipeline.store.recovery import copy_aside, move_aside, recover
from pipeline.store.rejects import unreadable_rejects
from pipeline.store.removed import read_removed
from pipeline.store.schema import Record, conversation_of
from pipeline.store.settings import read_settings, upgrade, write_settings
from pipeline.store.shards import finish_sealing, read_seals, seal_path
from pipeline.store.snapshot import SealCache
from pipeline.store.unfinished import read_log, write_log
from pipeline.store.validation import check_bookkeeping, check_shards
from pipeline.store.verify import EVERY_SHARE, Damage, Inspector, Selector, Verdict, is_selected
from pipeline.store.withholding import seal_shards, sort_shards

log = logging.getLogger(__name__)


def mend(folder: Folder, shard_rows: int) -> list[Verdict]:
    """Check each shard's checksum, quarantine damaged shards, and recover from any crash. `run` starts with this."""
    folder.create()
    with write_lock(folder.out):
        finish_sealing(folder)
    inspector = Inspector(folder)
    bad = [verdict for path in inspector.paths() if (verdict := inspector.check_file(path)).problems]
    moved = _quarantine_shards(inspector, bad)
    with write_lock(folder.out):
        moved += recover(folder, shard_rows)
    if lines := unreadable_rejects(folder):
        log.warning(
            "%d lines of %s cannot be read. They stay there, and their prompts are pending.", lines, folder.rejects
        )
    return moved


def check_and_quarantine(out: Path, folders: Sequence[Folder], select: Selector | None) -> list[Verdict]:
    """Check every row, and move aside what is bad or selected. This is `validate --quarantine`."""
    refuse_later_version(out)
    read_gate(out)  # if the exclusions are damaged, no shard can be written, so nothing is moved
    verdicts = check_bookkeeping(out, folders)
    for folder in folders:
        verdicts += _quarantine_unsealed(folder, select, EVERY_SHARE)
        inspector = Inspector(folder, select)
        found = check_shards(inspector)
        _quarantine_shards(inspector, [verdict for verdict in found if verdict.problems])
        with write_lock(out):
            verdicts += found + recover(folder)
        sort_shards(folder)
    return verdicts


def quarantine_recent(folder: Folder, share: Share, server: str, since_ms: int) -> list[Verdict]:
    """Move aside the conversations and unfinished replies of `share` that `server` has worked on since `since_ms`.

    The share's own writer must be closed. Only the shards that hold a row from that time on are opened.
    """

    def select(made_by: str, made_ms: int) -> bool:
        return made_by == server and made_ms >= since_ms

    verdicts = _quarantine_unsealed(folder, select, share)
    inspector = Inspector(folder, select, share)
    recent = [shard for shard, seal in read_seals(folder).items() if seal.tally.last_ms >= since_ms]
    bad = [verdict for shard in recent if (verdict := inspector.check_rows(shard)[0]).problems]
    verdicts += _quarantine_shards(inspector, bad)
    with write_lock(folder.out):
        return verdicts + recover(folder)


def _quarantine_unsealed(folder: Folder, select: Selector | None, share: Share) -> list[Verdict]:
    """Finish what a crash left half sealed, and move aside the selected rows and replies that are in no shard."""
    folder.create()
    with write_lock(folder.out):
        if folder.orphans(folder.journals):
            upgrade(folder.out)
        finish_sealing(folder)
        if not select:
            return []
        return [
            *recover(folder),
            *_quarantine_journalled(folder, select, share),
            *_quarantine_unfinished(folder, select, share),
        ]


def forget_missing(out: Path, names: Collection[str]) -> list[str]:
    """Make OUT forget each named dataset whose folder is not there, and return the names of those datasets."""
    if not (missing := [folder for folder in missing_folders(out) if folder.name in names]):
        return []
    refuse_later_version(out)
    refuse_half_erased(out)
    check_folder_names(out, ())  # a dataset whose folder was only renamed is not forgotten
    with write_lock(out):
        views.refresh(out, forget=missing)
        if settings := read_settings(out):
            upgrade(out)
            for folder in missing:
                settings.datasets.pop(folder.name, None)
            write_settings(out, settings)
    return [folder.name for folder in missing]


def _quarantine_shards(inspector: Inspector, bad: Sequence[Verdict]) -> list[Verdict]:
    """Move the bad files aside, seal their intact conversations again, and return what each file lost.

    Call `recover` afterwards, since some conversations may have to wait in journals.
    """
    folder, moved = inspector.folder, []
    seals = SealCache(folder)
    doubtful = {verdict.path.name for verdict in bad}
    for found in bad:
        with write_lock(folder.out):
            if files.exists(folder.quarantine / found.path.name) and not files.exists(found.path):
                folder.move_to_quarantine(seal_path(found.path))  # another command has already moved the shard
            else:
                moved.append(_replace_bad_shard(inspector.afresh(), found, seals, doubtful))
    return moved


def _replace_bad_shard(inspector: Inspector, found: Verdict, seals: SealCache, doubtful: Collection[str]) -> Verdict:
    """Move one file aside, and seal its intact conversations. `doubtful` names all the shards that were found bad."""
    folder = inspector.folder
    verdict, intact = inspector.check_rows(found.path)
    verdict.problems |= found.problems
    verdict.bad_rows = max(verdict.bad_rows, found.bad_rows)
    erased = read_removed(folder.out).prompts.get(folder.name, ())  # `remove` cannot rewrite every bad shard
    rows = [row for turns in intact for row in turns if row["prompt_id"] not in erased]
    others = {name: seal for name, seal in seals.read().items() if seal and name != verdict.path.name}

    upgrade(folder.out)
    name = unique_name()
    salvage = folder.journals / f"{name}-salvage.jsonl"
    write_journal(salvage, rows)
    # An earlier version that a crash left behind would otherwise become the newest again.
    for path in folder.replaced_files():
        if shard_version(path.stem)[0] == shard_version(verdict.path.stem)[0]:
            folder.move_to_quarantine(path)
    move_aside(folder, verdict)
    if verdict.path.suffix == ".arrow":
        folder.move_to_quarantine(seal_path(verdict.path))
    views.refresh(folder.out)

    # A conversation that another shard also holds is not sealed twice. If that shard is bad too, its copy may be the
    # damaged one, so this copy waits in the journal until `recover` can see what is stored in the end.
    salvaged = set(map(conversation_of, rows))
    holders = {one: shard for shard, seal in others.items() for one in salvaged.intersection(seal.tally.prompt_ids)}
    if fresh := [row for row in rows if conversation_of(row) not in holders]:
        seal_shards(folder, f"{name}-00000", fresh)
        views.refresh(folder.out)
    if waiting := [row for row in rows if holders.get(conversation_of(row)) in doubtful]:
        write_journal(salvage, waiting)
    else:
        salvage.unlink()
    return verdict


def _quarantine_journalled(folder: Folder, select: Selector, share: Share) -> list[Verdict]:
    """Move aside the selected conversations that dead runs left unfinished. Call this after `recover`."""

    def unselected(by_conversation: dict[str, list[Record]]) -> list[Record]:
        kept = (rows for rows in by_conversation.values() if not any(is_selected(row, select, share) for row in rows))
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


def _quarantine_unfinished(folder: Folder, select: Selector, share: Share) -> list[Verdict]:
    """Move aside the unfinished replies of which `select` chooses any part."""
    verdicts = []
    for path in folder.orphans(folder.unfinished):
        replies = read_log(path).replies
        chosen = {name for name, kept in replies.items() if any(select(*part) for part in kept.parts)}
        others = [kept for name, kept in replies.items() if not (name in chosen and share.owns(name))]
        if lost := len(replies) - len(others):
            verdicts.append(Verdict(path, len(replies), lost, Counter({Damage.SELECTED: lost})))
            copy_aside(folder, verdicts[-1])
            write_log(path, others)
    return verdicts


def read_reasons(folder: Folder) -> Iterator[dict[str, Any]]:
    """Yield the record of why each file was quarantined."""
    for path in files.matching(folder.quarantine, f"[!.]*{REASON_SUFFIX}"):
        reason = files.read_json(path)
        if isinstance(reason, dict) and {"file", "rows", "bad_rows", "problems"} <= set(reason):
            yield reason
