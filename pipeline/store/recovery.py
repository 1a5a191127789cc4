"""Clean up after writers that have ended or died. Every step can be interrupted and repeated.

A journal is deleted only when all of its rows are safely on disk elsewhere: in a shard, a new journal or quarantine.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from pipeline.core import files
from pipeline.store import views
from pipeline.store.journal import Journalled, edited, read_journals, write_journal
from pipeline.store.layout import REASON_SUFFIX, Folder, has_our_name, unique_name, writer_of
from pipeline.store.schema import Record, conversation_of, size_of
from pipeline.store.shards import SHARD_BYTES, SHARD_ROWS, finish_sealing, read_seals
from pipeline.store.snapshot import take_snapshot
from pipeline.store.unfinished import read_log, still_current, write_log
from pipeline.store.verify import Damage, Verdict, unreadable_lines
from pipeline.store.walk import open_shard
from pipeline.store.withholding import replace_shard, seal_shards


def recover(folder: Folder, shard_rows: int = SHARD_ROWS) -> list[Verdict]:
    """Seal what dead writers left, and return what had to go to quarantine. Call this under `write_lock`."""
    finish_sealing(folder)
    verdicts = []
    journals = folder.orphans(folder.journals)
    if journals:
        found = read_journals(journals)
        verdicts += _store(folder, found, shard_rows)
        for path, lines in found.unreadable.items():
            verdicts.append(unreadable_lines(path, lines))
            move_aside(folder, verdicts[-1])
    views.refresh(folder.out)
    for path in (*folder.replaced_files(), *journals):
        path.unlink(missing_ok=True)
    verdicts += _prune_unfinished(folder)
    _remove_leftovers(folder)
    return verdicts


def _store(folder: Folder, found: Journalled, shard_rows: int) -> list[Verdict]:
    """Put each row of `found` in a shard, in one new journal, or in quarantine."""
    name = unique_name()
    seals = read_seals(folder)
    stored = {conversation for seal in seals.values() for conversation in seal.tally.prompt_ids}
    fresh = [turns for conversation, turns in found.conversations.items() if conversation not in stored]
    for number, records in enumerate(shard_sized([turns for turns in fresh if turns[-1]["ending"]], shard_rows)):
        seal_shards(folder, f"{name}-{number:05}", records)

    unfinished = [record for turns in fresh if not turns[-1]["ending"] for record in turns]
    waiting, unattached = _apply_edits(folder, found.edits) if found.edits else ([], [])
    if unfinished or waiting:
        write_journal(folder.journals / f"{name}-unfinished.jsonl", unfinished, waiting)

    after_a_gap = [record for record in found.after_a_gap if conversation_of(record) not in stored]
    if not (rows := len(after_a_gap) + len(unattached)):
        return []
    path = folder.quarantine_path(f"{name}-broken.jsonl")
    write_journal(path, after_a_gap, unattached)
    verdict = Verdict(path, rows, rows, Counter({Damage.BROKEN_CONVERSATION: rows}))
    write_reason(folder, verdict)
    return [verdict]


def shard_sized(finished: Iterable[list[Record]], shard_rows: int = SHARD_ROWS) -> Iterator[list[Record]]:
    """Group whole conversations into lists of rows, each of the size of one shard."""
    records: list[Record] = []
    size = 0
    for turns in finished:
        records += turns
        size += sum(map(size_of, turns))
        if len(records) >= shard_rows or size >= SHARD_BYTES:
            yield records
            records, size = [], 0
    if records:
        yield records


def _apply_edits(folder: Folder, edits: dict[str, list[Record]]) -> tuple[list[Record], list[Record]]:
    """Rewrite the shards of the reopened conversations that have ended again.

    Returns two lists: the edits whose conversation has not ended yet, and the edits that continue no stored turn.
    """
    remaining = dict(edits)
    waiting: list[Record] = []
    unattached: list[Record] = []
    for shard, seal in read_seals(folder).items():
        here = {name: remaining.pop(name) for name in seal.tally.prompt_ids if name in remaining}
        if not here:
            continue
        old = open_shard(folder, shard)
        if not old.is_sound:  # wait until quarantine has salvaged what it can
            waiting += chain(*here.values())
            continue
        records: list[Record] = []
        for stored in old.intact_conversations():
            own = here.get(conversation_of(stored[0]), [])
            newest = edited(stored, own)
            unattached += [edit for edit in own if edit["revision"] > newest[-1]["revision"]]
            if newest[-1]["ending"]:
                records += newest
            else:
                records += stored
                waiting += [edit for edit in own if stored[-1]["revision"] < edit["revision"] <= newest[-1]["revision"]]
        if [record["checksum"] for record in records] != [record["checksum"] for record, _ in old.rows]:
            replace_shard(folder, shard, records)
    return waiting, [*unattached, *chain(*remaining.values())]


def _prune_unfinished(folder: Folder) -> list[Verdict]:
    """Remove from the logs of dead writers the replies that can no longer be continued."""
    verdicts: list[Verdict] = []
    logs = folder.orphans(folder.unfinished)
    if not logs:
        return verdicts
    snapshot = take_snapshot(folder)
    for path in logs:
        contents = read_log(path)
        if lines := contents.unreadable:
            verdicts.append(unreadable_lines(path, lines))
            copy_aside(folder, verdicts[-1])
        current = still_current(folder, snapshot, contents.replies)
        if lines or not current or len(current) < len(contents.replies):
            write_log(path, current.values())
    return verdicts


def _remove_leftovers(folder: Folder) -> None:
    """Delete the locks and temporary files of dead writers. A temporary file is never the only copy of a row."""
    live = folder.live_writers()
    directories = (folder.shards, folder.journals, folder.unfinished)
    temporaries = [path for directory in directories for path in files.matching(directory, ".*.tmp")]
    for path in (*temporaries, *folder.writer_locks()):
        if has_our_name(path) and writer_of(path) not in live:
            path.unlink()


def write_reason(folder: Folder, verdict: Verdict) -> None:
    reason = {
        "file": verdict.path.name,
        "rows": verdict.rows,
        "bad_rows": verdict.bad_rows,
        "problems": {str(problem): count for problem, count in verdict.problems.items()},
        "created_ms": time.time_ns() // 1_000_000,
    }
    files.write_json(folder.quarantine_path(verdict.path.name + REASON_SUFFIX), reason)


def move_aside(folder: Folder, verdict: Verdict) -> None:
    """Move a file to quarantine, with the reason beside it."""
    write_reason(folder, verdict)
    folder.move_to_quarantine(verdict.path)


def copy_aside(folder: Folder, verdict: Verdict) -> None:
    """Copy a file to quarantine, with the reason beside it. This is for a file that is about to be rewritten."""
    write_reason(folder, verdict)
    files.copy(verdict.path, folder.quarantine_path(verdict.path.name))
