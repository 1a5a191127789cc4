"""Freeze a checked, shuffled training set in a trainer's format."""

import os
from argparse import Namespace
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import PipelineError, UsageError, suggest
from pipeline.core.text import DEFAULT_OUT, command_line, one_line

if TYPE_CHECKING:
    from pipeline.core.config import Config
    from pipeline.export.training_set import Options
    from pipeline.store.layout import Folder
    from pipeline.store.settings import Settings

FORMATS = ("speculators", "specforge", "torchspec", "messages")
LARGEST_VOCABULARY = 10_000_000  # far above that of any model


def _parser() -> cli.Parser:
    parser = cli.Parser("export", __doc__, "--format speculators --to data/train --max-length 8192 --holdout 50")
    add = parser.add_argument
    add("--format", choices=FORMATS, type=str.lower, default=FORMATS[0], help="default: speculators")
    add("--to", type=cli.path, metavar="DIR", help="a new folder (default: beside OUT, named after the format)")
    add_choices(parser, size="all", length="no limit", long_rows="cut")
    return parser


def add_choices(parser: cli.Parser, size: str, length: str, long_rows: str) -> None:
    """Add the flags that choose the drafter and the rows. `finetune` has them too, with other defaults."""
    add, vocabulary = parser.add_argument, cli.whole(1, LARGEST_VOCABULARY)
    add("--out", type=cli.path, nargs="+", action="extend", metavar="DIR", help="the rows (default: data/out)")
    add("--accept-changes", action="store_true", help="merge several --out although their model's name or path differs")
    add("--model", type=cli.words, metavar="PATH", help="the model's folder or Hub id (default: as OUT records it)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--from-drafter", metavar="DIR|HUB_ID", help="fine-tune this drafter, whatever its kind")
    add("--draft-vocab-size", type=vocabulary, metavar="N", help="default: 32000, or all of a smaller vocabulary")
    add = parser.add_argument
    add("--drafter-kind", metavar="KIND", help="of a new drafter: eagle3 (the default), dflash, dflash2 or dspark")
    add("--target-vocab-size", type=vocabulary, metavar="N", help="default: from the model's config.json")
    add(
        "--force",
        action="store_true",
        help="go on although the template drops the reasoning, or the drafter does not suit the model",
    )
    add("--config", type=cli.path, metavar="FILE", help="read its exclude and keep_secrets (default: that of `run`)")
    parser.add_datasets()
    parser.add_exclude()
    parser.add_keep_secrets()
    rows = parser.add_argument_group("which rows")
    add = rows.add_mutually_exclusive_group().add_argument
    add("--holdout", type=cli.whole(0), metavar="N", help="set N prompts of each dataset aside, in holdout.jsonl")
    add("--holdout-from", type=cli.path, metavar="EXPORT", help="set the prompts of an earlier export's holdout aside")
    add = rows.add_mutually_exclusive_group().add_argument
    add("--drop-superseded", action="store_true", help="leave out conversations whose prompt has left the plan")
    add("--keep-superseded", action="store_true", help="train on those conversations too")
    add = rows.add_argument
    add("--new-holdout", action="store_true", help="replace the holdout that OUT remembers")
    add("--loss-tokens", type=cli.whole(1), metavar="N", help=f"use about this many loss tokens (default: {size})")
    add("--mix", nargs="+", action="extend", metavar="NAME=SHARE", help="shares of the loss tokens, as 0.3 or 30%%")
    add("--max-length", type=cli.whole(2), metavar="N", help=f"the most tokens in a row (default: {length})")
    meaning = f"cut a longer row, or make windows of it that need `capture` (default: {long_rows})"
    add("--long-rows", choices=("cut", "window"), default=long_rows, help=meaning)
    add("--no-merge", action="store_true", help="write a row for each generation, although it continues the last")
    add("--drop-truncated", action="store_true", help="leave out the replies that ran out of tokens")
    add("--seed", type=cli.whole(0), default=0, metavar="N", help="seeds the shuffle and the holdout (default: 0)")


def _export(flags: Namespace) -> int:
    from pipeline.export.build import build

    if flags.long_rows == "window" and (flags.format != "speculators" or not flags.max_length):
        raise UsageError(
            "--long-rows window needs --max-length, which is the length of a window, and --format speculators. Other "
            "trainers would compute a window's hidden states without the tokens before it."
        )
    exported = build(*prepare(flags))
    cli.say("\n".join([*exported.summary, "", *exported.next_step]))
    return 0


def prepare(flags: Namespace) -> tuple[list["Folder"], dict[Path, "Settings"], "Options"]:
    """Check the flags and the output folders. Return the datasets, each OUT's settings, and the export's options."""
    if flags.new_holdout and flags.holdout is None and not flags.holdout_from:
        raise UsageError("--new-holdout needs a holdout to use. Add --holdout N (0 for none) or --holdout-from EXPORT.")
    outs = list({out.resolve(): out for out in flags.out or [DEFAULT_OUT]}.values())
    folders = _chosen_folders(outs, flags.dataset)
    settings = {out: _settings_of(out) for out in outs}
    if not flags.accept_changes:
        _require_one_model(settings)
    options = _options(flags, outs[0], settings[outs[0]], folders, _configs(flags.config, settings.values()))
    if any(options.to.resolve().is_relative_to(out.resolve()) for out in outs):
        raise UsageError(f"--to {options.to} is inside --out. Name a folder beside it.")
    for folder in folders:
        _warn_of_unsealed(folder, folder.path if len(outs) > 1 else folder.name)
    return folders, settings, options


def _chosen_folders(outs: Sequence[Path], names: Sequence[str] | None) -> list["Folder"]:
    """Return the dataset folders to export. A name in --dataset must be in at least one of the OUTs."""
    from pipeline.store.opening import chosen_folders

    if len(outs) == 1:
        return sorted(chosen_folders(outs[0], names), key=lambda folder: folder.name)
    folders = [folder for out in outs for folder in chosen_folders(out, None)]
    known = [folder.name for folder in folders]
    for name in names or ():
        if name not in known:
            raise UsageError(f"No --out has a dataset named {name}. {suggest(name, known)}")
    return [folder for folder in folders if not names or folder.name in names]


def _settings_of(out: Path) -> "Settings":
    from pipeline.store.settings import SETTINGS, read_settings

    if settings := read_settings(out):
        return settings
    raise PipelineError(
        f"{out} has no rows yet, or its {SETTINGS} is damaged. `{command_line('validate', out)}` says which."
    )


def _require_one_model(settings: Mapping[Path, "Settings"]) -> None:
    """Raise an error unless every OUT shares a model identity with the first OUT."""
    from pipeline.core.identity import Identity, differences

    (first_out, first), *others = settings.items()
    for out, other in others:
        found = [differences(Identity(**a), Identity(**b)) for a in first.identities for b in other.identities]
        if all(found):
            raise UsageError(
                f"{one_line(out)} was not made by the model of {one_line(first_out)}: {one_line(found[0][0])}. "
                "A drafter learns one model, so export each alone. If the model is the same, pass --accept-changes."
            )


def _configs(named: Path | None, settings: Iterable["Settings"]) -> list["Config"]:
    """Return the config of --config, or else those that the runs used, or else the default config."""
    from pipeline.core.config import load_config

    recorded = {Path(about["config"]) for one in settings for about in one.datasets.values() if "config" in about}
    paths = [] if named else sorted(filter(Path.is_file, recorded))
    return [load_config(path) for path in paths] or [load_config(named)]


def _options(
    flags: Namespace, out: Path, settings: "Settings", folders: Sequence["Folder"], configs: Sequence["Config"]
) -> "Options":
    """Turn the flags into the export's options, and refuse flags that contradict each other or the model."""
    from pipeline.drafters.target import find_target_model
    from pipeline.export import mix
    from pipeline.export.drafter_choice import choose_drafter
    from pipeline.export.training_set import Options
    from pipeline.export_files import holdout_file

    shares = mix.parse(flags.mix, sorted({folder.name for folder in folders})) if flags.mix else None
    needs_size = flags.format == "specforge" and not flags.target_vocab_size
    has_windows = flags.long_rows == "window"
    needs_config = needs_size or has_windows or bool(flags.from_drafter or flags.drafter_kind or flags.model)
    target = find_target_model(_model_path(flags, settings), settings.models, download=needs_config)
    target_size = flags.target_vocab_size or target.vocab_size
    if needs_size and not target_size:
        raise UsageError(
            "--format specforge needs the size of the model's vocabulary, but the config.json of "
            f"{one_line(target.path)} cannot be read. Pass --target-vocab-size with the `vocab_size` of that file."
        )
    if has_windows and not (target.layers and target.config.get("hidden_size")):
        raise UsageError(
            f"The config.json of {one_line(target.path)} cannot be read, so it is not known which hidden states to "
            "store. Name the model's folder or Hub id with --model."
        )
    drafter = choose_drafter(flags, target, target_size, settings.models)
    return Options(
        to=flags.to or out.resolve().with_name(f"{out.resolve().name}-{flags.format}"),
        format=flags.format,
        target=target,
        weight_versions=sorted({one["weight_version"] for one in settings.identities if one.get("weight_version")}),
        target_vocab_size=target_size,
        draft_vocab_size=drafter.draft_vocab_size,
        recipe=drafter.recipe,
        seed=flags.seed,
        max_length=flags.max_length,
        windows=has_windows,
        drop_truncated=flags.drop_truncated,
        merge=not flags.no_merge and flags.format != "messages",
        holdout=flags.holdout,
        holdout_from=flags.holdout_from and holdout_file.of_export(flags.holdout_from),
        mix=shares,
        loss_tokens=flags.loss_tokens,
        keep_superseded=flags.keep_superseded if flags.keep_superseded or flags.drop_superseded else None,
        new_holdout=flags.new_holdout,
        exclude=[*(source for config in configs for source in config.every_exclude), *flags.exclude],
        keep_secrets={
            folder.name
            for folder in folders
            if flags.keep_secrets or all(config.datasets.get(folder.name, config).keep_secrets for config in configs)
        },
        force=flags.force,
        warm_start=drafter.warm_start,
    )


def _model_path(flags: Namespace, settings: "Settings") -> str:
    """Return where the model is. --model may say that it has moved, but must name the model that made the rows."""
    from pipeline.core.identity import names_match
    from pipeline.export.card import public_name

    recorded: str = settings.identities[0].get("model_path") or settings.identities[0]["model"]
    if not flags.model:
        return recorded
    if not (flags.force or names_match(public_name(recorded), flags.model)):
        raise UsageError(
            f"The rows are from {one_line(recorded)}, and --model names {one_line(flags.model)}. If that is the same "
            "model under another name, pass --force."
        )
    return os.path.expanduser(flags.model)  # noqa: PTH111 - a Hub id must stay as it is


def _warn_of_unsealed(folder: "Folder", label: object) -> None:
    """Warn if some of the dataset's prompts are missing from the export because they are not in a shard yet."""
    from pipeline.planning.counts import count

    counts = count(folder)
    if missing := counts.pending + counts.unsealed:
        cli.warn(
            f"{one_line(label)}: {missing:,} prompts are not in a shard yet, and are left out: {counts.pending:,} are "
            f"pending, and {counts.unsealed:,} wait in a journal for `run` to seal them."
        )


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _export, argv)
