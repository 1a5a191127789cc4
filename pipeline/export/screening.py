"""Check every stored conversation with the gate, using what the OUTs remember and what the command adds."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from operator import or_
from pathlib import Path

from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.text import counted, one_line
from pipeline.export import holding_out
from pipeline.export.corpus import Corpus, Entry
from pipeline.export.training_set import Contents, Options
from pipeline.planning import exclusion
from pipeline.store.gate import Barred, Gate, read_gate
from pipeline.store.holdout import Holdout
from pipeline.store.layout import Folder
from pipeline.store.opening import refuse_half_erased
from pipeline.store.removed import read_removed

log = logging.getLogger(__name__)


def screen(
    folders: Sequence[Folder], corpus: Corpus, options: Options, contents: Contents, may_write: bool
) -> tuple[list[Entry], Gate]:
    """Return the conversations that may be trained on, and the gate that allowed them.

    With `may_write`, each OUT remembers the new exclusions.
    """
    outs = list(dict.fromkeys(folder.out for folder in folders))
    changes = {out: exclusion.read_change(out, options.exclude) for out in outs}
    remembered = None if options.new_holdout else holding_out.remembered_by(outs)
    gate = Gate(
        exclusions=exclusion.distinct(one for out, change in changes.items() for one in change.applied_to(out)),
        removed=reduce(or_, map(read_removed, outs)),
        holdout=remembered or Holdout(),
    )
    entries = corpus.collect(folders, gate, options, contents)
    if options.exclude and may_write:
        for out, change in changes.items():
            _remember(out, change, corpus)
    if options.keep_superseded is None and (rows := contents.left_out.get(Barred.SUPERSEDED)):
        raise UsageError(
            f"{rows.total():,} rows are superseded ({one_line(counted(rows))}): their prompts have left the plan. If "
            "you changed the prompts to correct them, pass --drop-superseded. If the old prompts are still good, as "
            "after rotating a log, pass --keep-superseded. `show --superseded` prints them."
        )

    gate = replace(gate, holdout=holding_out.decide(remembered, [*entries, *corpus.held_out], options))
    allowed = []
    for entry in entries:  # the holdout may have grown since these entries were collected
        if bar := gate.holds_out(entry.prompt_id, entry.key):
            contents.leave_out(bar.reason, entry.dataset, entry.rows)
            corpus.held_out.append(entry)
        else:
            allowed.append(entry)
    holding_out.refuse_unrecorded(outs, remembered, allowed, options)
    return allowed, gate


def require_unchanged(outs: Collection[Path], gate: Gate) -> None:
    """Refuse to finish an export if another command has erased, excluded or held out prompts since it began."""
    for out in outs:
        refuse_half_erased(out)
        is_known = (
            gate.removed | read_removed(out) == gate.removed
            and set(read_gate(out).digests) <= set(gate.digests)
            and (holding_out.remembered_by([out]) or Holdout()).ids <= gate.holdout.ids
        )
        if not is_known:
            raise PipelineError(
                f"Prompts of {one_line(out)} were erased, excluded or held out while this export was being written, so "
                "nothing was exported. Run the same command again."
            )


def _remember(out: Path, change: exclusion.ExclusionChange, corpus: Corpus) -> None:
    """Record the new exclusions in OUT, or warn that a read-only OUT cannot record them."""
    try:
        exclusion.remember(out, change, corpus.sorted_shards)
    except OSError as error:
        if error.errno not in holding_out.READ_ONLY:
            raise
        log.warning("%s is read-only, so it cannot remember the exclusions. Name them in every export.", one_line(out))
