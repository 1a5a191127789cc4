"""Decide which prompts an export holds out, and have OUT remember them.

OUT keeps its first holdout, because a drafter must never be measured on a prompt that an earlier round trained on.

The seed picks a dataset's N prompts from the first 2N of its plan that are stored. A plan is in random order and a run
works through it from the start, so the pick is fair.
"""

import errno
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import xxhash

from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.sameness import conversation_key
from pipeline.core.text import one_line
from pipeline.export.corpus import Entry
from pipeline.export.training_set import Options
from pipeline.export_files import holdout_file, trained
from pipeline.planning.plan import prompt_ids
from pipeline.store.holdout import HeldOutPrompt, Holdout, read_holdout, write_holdout
from pipeline.store.layout import all_folders, write_lock
from pipeline.store.settings import upgrade
from pipeline.store.withholding import sort_shards

READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)  # what a write to a read-only OUT fails with
_REPLACE_IT = "Drafters that were trained on earlier exports cannot be measured on a new holdout."


def remembered_by(outs: Collection[Path]) -> Holdout | None:
    """Return the holdouts of these OUTs as one, or None if none of them has recorded any."""
    known = [found for out in outs if (found := read_holdout(out))]
    if not known:
        return None
    prompts = tuple(dict.fromkeys(prompt for one in known for prompt in one.prompts))
    was_chosen_alike = len({(one.size, one.seed) for one in known}) == 1
    return replace(known[0], prompts=prompts) if was_chosen_alike else Holdout(prompts)


def decide(remembered: Holdout | None, stored: Sequence[Entry], options: Options) -> Holdout:
    """Return the export's holdout. `stored` has the conversations that may be trained on or held out."""
    known = remembered or Holdout()
    if options.holdout_from:
        asked = _of_file(options.holdout_from, stored)
        is_same = asked.ids <= known.ids  # the file lacks the prompts that were erased or excluded when it was written
    elif options.holdout is None:
        return known
    elif (options.holdout, options.seed) == (known.size, known.seed):
        has_some = {prompt.dataset for prompt in known.prompts}
        of_new_datasets = [entry for entry in stored if entry.dataset not in has_some]
        return replace(known, prompts=known.prompts + _choose(of_new_datasets, options.holdout, options.seed))
    else:
        asked = Holdout(_choose(stored, options.holdout, options.seed), options.holdout, options.seed)
        is_same = asked.ids == known.ids
    if not known.prompts:
        return asked
    if is_same:
        return known
    chosen_by = f"--holdout {known.size} --seed {known.seed}" if known.size else "--holdout-from"
    raise UsageError(
        f"OUT already has a holdout of {len(known.prompts):,} prompts, from {chosen_by}, and this command asks for "
        "another. Leave out --holdout and --holdout-from to keep it, or add --new-holdout to replace it. "
        f"{_REPLACE_IT}"
    )


def refuse_unrecorded(
    outs: Collection[Path], remembered: Holdout | None, allowed: Sequence[Entry], options: Options
) -> None:
    """Refuse to train on the holdout of an export that an earlier release made nearby, which OUT knows nothing of.

    `allowed` has the conversations that this export would train on. Once OUT remembers a holdout for a dataset, or that
    it is to have no holdout at all, the user has decided, and the older exports no longer count.
    """
    if options.new_holdout or options.holdout_from or (remembered and not remembered.prompts):
        return
    decided = {prompt.dataset for prompt in remembered.prompts} if remembered else set()
    to_train_on = {entry.prompt_id for entry in allowed}
    for folder in dict.fromkeys(path.resolve().parent for path in (options.to, *outs)):
        for file in sorted(folder.glob(f"[!.]*/{holdout_file.FILE}")):
            held_out: list[holdout_file.HeldOut] = []
            with suppress(UsageError):  # the file is not one of ours
                held_out = [] if file.with_name(trained.FILE).exists() else holdout_file.read(str(file))
            if to_train_on.intersection(line.id for line in held_out if line.dataset not in decided):
                keep = f"{'--new-holdout ' if remembered else ''}--holdout-from {one_line(file.parent)}"
                raise UsageError(
                    f"{one_line(file.parent)} holds out prompts that this export would train on. To keep that holdout, "
                    f"pass {keep}. To give it up, pass --new-holdout with --holdout N, which may be 0. {_REPLACE_IT}"
                )


def remember(out: Path, chosen: Holdout, options: Options, sorted_shards: Container[Path]) -> None:
    """Record the holdout in OUT. A read-only OUT is no error if the same flags will give the same holdout again."""
    if not options.new_holdout and chosen.ids == (read_holdout(out) or Holdout()).ids:
        return
    try:
        with write_lock(out):
            if not options.new_holdout and not (read_holdout(out) or Holdout()).ids <= chosen.ids:
                raise PipelineError(f"Another export has just chosen a holdout for {one_line(out)}. Export again.")
            upgrade(out)
            write_holdout(out, chosen)
        # OUT may just have been upgraded, and the views of the present format list no barred conversation.
        for folder in all_folders(out):
            sort_shards(folder, sorted_shards)
    except OSError as error:
        if error.errno not in READ_ONLY:
            raise
        if options.holdout or (options.new_holdout and read_holdout(out)):
            raise UsageError(
                f"{one_line(out)} is read-only, so it cannot remember a new holdout, and a later export would train on "
                "it. Make the folder writable, pass --holdout-from EXPORT, or export with no holdout."
            ) from None


def _of_file(file: Path, stored: Sequence[Entry]) -> Holdout:
    """Return the holdout in a holdout.jsonl.

    A line from an earlier release has no conversation key. The key is then taken from the stored conversation, because
    the line lacks the later user turns.
    """
    keys = {entry.prompt_id: entry.key for entry in stored}
    prompts = (
        HeldOutPrompt(one.dataset, one.id, one.conversation_key or keys.get(one.id) or conversation_key(one.messages))
        for one in holdout_file.read(str(file))
    )
    return Holdout(tuple(prompts))


def _choose(entries: Sequence[Entry], count: int, seed: int) -> tuple[HeldOutPrompt, ...]:
    """Pick `count` prompts of each dataset, no two of which are the same conversation."""
    by_dataset: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries if count else ():
        by_dataset[entry.dataset].append(entry)
    chosen = []
    for name, of_dataset in sorted(by_dataset.items()):
        distinct = list(_distinct(_in_plan_order(of_dataset)))
        if len(distinct) <= count:
            raise UsageError(
                f"--holdout {count} would leave nothing of {name} to train on: it has {len(distinct):,} different "
                "conversations. Lower --holdout, or choose the other datasets with --dataset."
            )
        candidates = distinct[: 2 * count]
        candidates.sort(key=lambda entry: xxhash.xxh3_64_intdigest(f"holdout {seed} {entry.prompt_id}".encode()))
        chosen += candidates[:count]
    return tuple(HeldOutPrompt(entry.dataset, entry.prompt_id, entry.key) for entry in chosen)


def _distinct(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Yield the first entry of each distinct conversation.

    Prompt ids are compared as well as keys, because two samples of a prompt have different keys if one ended early.
    """
    seen: set[str] = set()
    for entry in entries:
        if seen.isdisjoint((entry.key, entry.prompt_id)):
            seen.update((entry.key, entry.prompt_id))
            yield entry


def _in_plan_order(entries: Sequence[Entry]) -> list[Entry]:
    """Sort the entries by their prompt's place in the plan. Prompts in no plan, such as ingested ones, come last."""
    positions: dict[str, int] = {}
    for folder in dict.fromkeys(entry.folder for entry in entries):
        for prompt_id in prompt_ids(folder.path):
            positions.setdefault(prompt_id, len(positions))
    return sorted(entries, key=lambda e: (positions.get(e.prompt_id, len(positions)), e.prompt_id, e.sample))
