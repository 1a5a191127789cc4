"""Decide the sizes and the settings of a round, before anything is written or started."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from pipeline import cli
from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.text import one_line
from pipeline.drafters.checkpoint import kind_named, open_checkpoint
from pipeline.drafters.history import hashes_seen_by
from pipeline.drafters.serving import default_context
from pipeline.export import add_choices, card, holding_out, prepare, speculators
from pipeline.export.build import Exported, build, survey
from pipeline.export.training_set import Contents, LeftOut, Options
from pipeline.export_files.manifest import HiddenStates
from pipeline.finetune import sizing
from pipeline.finetune.machine import Machine
from pipeline.finetune.servers import Servers
from pipeline.finetune.work import Work
from pipeline.planning.counts import count
from pipeline.serve.for_capture import least_context
from pipeline.store.layout import Folder

EPOCHS_TO_FINE_TUNE, EPOCHS_FOR_NEW = 3, 6
HOLDOUT = 100  # prompts of each dataset, but at most a fifth of the smallest dataset
PREFILL_SPEED = 7000  # tokens a second, as Kimi-K2.5 has on eight RTX PRO 6000
Survey = Callable[[Options], tuple[Contents, set[str]]]


class Plan(BaseModel):
    """What was decided. It is saved, so that a resumed round goes on with the same sizes."""

    asked: dict[str, dict[str, Any]]  # the user's flags, by the step whose result depends on them
    model: str
    context: int
    old_drafter: Path | None
    epochs: int  # unless the user gives --epochs
    train_flags: list[str]
    description: list[str]


def resumed_plan(work: Work, flags: Namespace, servers: Servers) -> Plan | None:
    """Return the plan of the round that --to holds, or None if that round has not got as far as its export."""
    if not work.export.exists() and not work.after.exists():
        # A new export could hold out prompts that the drafter has already been trained on.
        if work.drafter.exists() or any(work.checkpoints.glob("*/")):
            raise UsageError(
                f"{work.export} is missing, and a drafter was trained on it. Restore it, or pass another --to."
            )
        return None
    try:
        plan = Plan.model_validate(files.read_json(work.plan))
    except ValidationError:
        raise UsageError(f"{work.plan} is missing or damaged. Restore it, or start again with another --to.") from None
    asked = _asked(flags, servers)
    results = {"export": [work.folder], "measure": [work.before, work.after], "train": [work.checkpoints, work.drafter]}
    for step, paths in results.items():
        before, now = plan.asked[step], asked[step]
        changed = [name for name in now | before if before.get(name) != now.get(name)]
        made = [path for path in paths if path.exists()]
        if changed and made and (step != "train" or work.drafter.exists()):  # other flags may cure a failed training
            cure = "" if step == "export" else f" To do that step again, delete {' and '.join(map(str, made))}."
            raise UsageError(
                f"{work.folder} holds a round that was begun with another --{changed[0].replace('_', '-')}. Repeat the "
                f"first command, whose flags are in {work.plan.name}, or pass another --to.{cure}"
            )
    return plan.model_copy(update={"asked": asked})


def _asked(flags: Namespace, servers: Servers) -> dict[str, dict[str, Any]]:
    add_choices(of_export := cli.Parser("export", None, ""), "", "", "")
    names = {
        "export": list(vars(of_export.parse_args([]))),
        "measure": ["concurrency", "max_tokens", "temperature"],
        "train": ["epochs", "train_flags"],
    }
    asked = {step: {name: getattr(flags, name) for name in of_step} for step, of_step in names.items()}
    # If the two servers had different flags, the effect of those flags would be credited to the new drafter.
    asked["measure"] |= servers.settings
    return orjson.loads(orjson.dumps(asked, default=lambda path: str(path.resolve())))


def make_plan(flags: Namespace, work: Work, machine: Machine, servers: Servers) -> tuple[Plan, Callable[[], Exported]]:
    """Return the plan, and the function that writes its export."""
    folders, settings, options = prepare(Namespace(**{**vars(flags), "to": work.export}))
    if not (options.target.layers and options.target.config.keys() >= {"hidden_size", "vocab_size"}):
        raise UsageError(f"The config.json of {options.target.path} cannot be read. Name the model with --model PATH.")
    old_drafter = options.warm_start.folder.absolute() if options.warm_start else None
    size, ranks = sizing.drafter_size(options), servers.gpu_count
    gpu = sizing.gpu_settings(options, size, machine, ranks)
    reserved = sizing.checkpoint_bytes(size)

    options = _with_a_holdout(replace(options, max_length=gpu.length), folders)
    fitted = _fit_the_disk(options, partial(survey, folders, settings), machine, reserved, servers.dtype)
    options, contents, held_out = fitted
    if not flags.max_length:  # Shrink a batch to the longest row, so that an epoch has more steps.
        options = replace(options, max_length=min(gpu.length, speculators.batch_length(contents.longest_row)))
        gpu = sizing.gpu_settings(options, size, machine, ranks)
    _require_a_fair_holdout(held_out, old_drafter)
    states = _states_of(options, contents)
    batch_bytes = states.bytes_for(gpu.length, servers.dtype)
    workers, prefetch = sizing.loader_settings(batch_bytes, machine, ranks)
    train_flags = speculators.training_flags(options, contents, (workers, prefetch)) + ["--fsdp-shard"] * gpu.is_sharded
    plan = Plan(
        asked=_asked(flags, servers),
        model=options.target.path,
        context=_context(options, contents, old_drafter),
        old_drafter=old_drafter,
        epochs=EPOCHS_TO_FINE_TUNE if old_drafter else EPOCHS_FOR_NEW,
        train_flags=train_flags,
        description=[
            *_describe_rows(options, contents, flags),
            f"  disk         {_size(states.bytes_for(contents.tokens, servers.dtype))} of hidden states and up to "
            f"{_size(reserved)} of checkpoints, of {_size(machine.free_disk)} free",
            f"  host memory  {_size(ranks * workers * prefetch * batch_bytes)} for the trainer's loaders "
            f"(--num-workers {workers} --prefetch-factor {prefetch}), of {_size(machine.host_memory)}",
            f"  GPU memory   {_describe_gpus(gpu, machine, ranks)}",
            f"  hours        {states.prefill_tokens / PREFILL_SPEED / 3600:.1f} to capture, if the model prefills "
            f"{PREFILL_SPEED:,} tokens a second as Kimi does on eight GPUs. Training and measuring are not estimated.",
        ],
    )
    servers.launch(plan.model, plan.context, old_drafter)  # this checks the drafter against the model
    return plan, partial(build, folders, settings, options)


def _with_a_holdout(options: Options, folders: Sequence[Folder]) -> Options:
    """Keep the holdout that the user names or that OUT remembers, and otherwise ask for a new holdout."""
    if options.holdout is not None or options.holdout_from:
        return options
    known = holding_out.remembered_by({folder.out for folder in folders})
    if known and known.prompts:
        return options
    smallest = min(filter(None, (count(folder).done for folder in folders)), default=0)
    return replace(options, holdout=max(min(HOLDOUT, smallest // 5), 1))


def _fit_the_disk(
    options: Options, surveyed: Survey, machine: Machine, reserved: int, dtype: str
) -> tuple[Options, Contents, set[str]]:
    """Return the options of the largest export whose hidden states fit, and what `surveyed` says of that export."""
    room, is_given = sizing.USABLE * machine.free_disk - reserved, bool(options.loss_tokens)
    while True:
        contents, held_out = surveyed(options)
        needed = _states_of(options, contents).bytes_for(contents.tokens, dtype)
        if needed <= room:
            return options, contents, held_out
        # Aim a little lower than the proportion says, because conversations differ in the length of their prompts.
        fitting = int(0.98 * min(contents.loss_tokens, options.loss_tokens or contents.loss_tokens) * room / needed)
        if is_given or fitting < 1 or sum(totals.conversations for totals in contents.datasets.values()) == 1:
            cure = f" or lower --loss-tokens to {fitting:,}" if is_given and fitting > 0 else ""
            raise UsageError(
                f"The round needs {_size(needed)} for hidden states and {_size(reserved)} for checkpoints, and the "
                f"plan may fill {sizing.USABLE:.0%} of the {_size(machine.free_disk)} that are free. Put --to on a "
                f"larger disk{cure}. Nothing was written."
            )
        options = replace(options, loss_tokens=fitting)


def _states_of(options: Options, contents: Contents) -> HiddenStates:
    states = speculators.hidden_states(options, contents)
    assert states, "the model's sizes have been checked"
    return states


def _require_a_fair_holdout(held_out: set[str], old_drafter: Path | None) -> None:
    """Refuse now what `measure` would refuse only after the model has loaded."""
    if not held_out:
        raise UsageError(
            "No prompt of these datasets is held out, so the drafters could not be compared. Pass --new-holdout with "
            "--holdout N, where N is the number of prompts to keep from each dataset."
        )
    if old_drafter and held_out & hashes_seen_by(open_checkpoint(old_drafter)):
        raise UsageError(
            f"{old_drafter} was trained on some of the prompts that would be held out, so it would score too high. "
            "Pass --holdout-from with the export that it was trained on, or use rows that it has not seen."
        )


def _context(options: Options, contents: Contents, old_drafter: Path | None) -> int:
    """Return the servers' context: the default, capped at the old drafter's limit, and raised to fit every row."""
    target = options.target
    longest = min(max(contents.longest_stored_row, contents.longest_held_out), target.context_length or 1 << 30)
    needed = max(least_context(contents.longest_merged_row, target), longest)
    usual = min(default_context(target), open_checkpoint(old_drafter).context_length if old_drafter else 1 << 30)
    return max(needed, usual)


def _describe_rows(options: Options, contents: Contents, flags: Namespace) -> Iterator[str]:
    kind = kind_named(options.recipe.speculator_type).KIND
    start = flags.from_drafter
    drafter = f"fine-tune the {kind} drafter {one_line(start)}" if start else f"train a new {kind} drafter"
    yield f"Plan: {drafter} for {one_line(options.target.path)}."
    yield (
        f"  tokens       {contents.loss_tokens:,} loss tokens, among {contents.tokens:,} tokens in {contents.rows:,} "
        f"rows; {contents.held_out_prompts:,} prompts are held out"
    )
    if options.loss_tokens != flags.loss_tokens:
        unused = contents.left_out[LeftOut.OVER_SIZE].total()
        yield f"               That is as much as fits on the disk. {unused:,} more generations are not used."
    if options.windows:
        yield f"  row length   {options.max_length:,} tokens; {contents.windowed_rows:,} longer rows become windows"
    else:
        yield f"  row length   {options.max_length:,} tokens, which cuts {contents.lost_tokens.total():,} loss tokens"
    yield from (f"  {line}" for line in card.superseded(contents))


def _describe_gpus(gpu: sizing.GpuSettings, machine: Machine, ranks: int) -> str:
    estimate = f"roughly {_size(gpu.memory)} to train{', with --fsdp-shard' if gpu.is_sharded else ''}"
    if not machine.gpus:
        return f"{estimate}. No GPU was found, so the plan cannot tell whether that fits."
    room = f"on each of {ranks} GPUs, of {_size(min(one.memory for one in machine.gpus[:ranks]))}"
    return f"{estimate}, {room}" + ("" if gpu.fits else ". The trainer may run out of memory.")


def _size(size: float) -> str:
    return tqdm.format_sizeof(size, "B")
