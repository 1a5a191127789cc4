"""Build an export: screen, shuffle and select the conversations, count them, and write the trainer's files.

The export's folder appears whole or not at all.
"""

import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.folders import new_folder
from pipeline.core.text import one_line
from pipeline.export import card, holding_out, messages, mix, screening, specforge, speculators, torchspec
from pipeline.export.chat_template import drops_reasoning
from pipeline.export.corpus import Corpus, Entry, shuffled, without_copies
from pipeline.export.training_set import Contents, LeftOut, Options, rows_of, trim
from pipeline.export_files import holdout_file
from pipeline.export_files.manifest import CARD, Sizes, write_manifest
from pipeline.export_files.trained import write_trained
from pipeline.store.attribution import source_of
from pipeline.store.gate import Gate
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_discarded
from pipeline.store.schema import Record
from pipeline.store.settings import Settings

log = logging.getLogger(__name__)


class TrainerFormat(Protocol):
    """What the module of each --format provides."""

    DATA: str  # the name of the file that holds the rows

    def write(self, folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
        """Write the conversations into `folder`. They have already been counted in `contents`."""

    def next_step(self, options: Options, contents: Contents) -> tuple[str, list[str]]:
        """Return the advice on what to do with the export, and the commands that do it."""


FORMATS: dict[str, TrainerFormat] = {
    "speculators": speculators,
    "specforge": specforge,
    "torchspec": torchspec,
    "messages": messages,
}


@dataclass(frozen=True)
class Exported:
    """The lines to print after an export."""

    summary: list[str]
    next_step: list[str]  # the advice on what to do with the export, and the commands that do it


def build(folders: Sequence[Folder], settings: Mapping[Path, Settings], options: Options) -> Exported:
    """Write the export, and return the lines to print. `settings` maps each OUT to its settings."""
    exporter = FORMATS[options.format]
    contents = Contents()
    for folder in folders:
        contents.tokens_discarded.update(read_discarded(folder))
    frozen = "an export is never changed, because a trainer stores its hidden states by row number"
    with (
        new_folder(options.to, frozen, lambda: screening.require_unchanged(settings, gate)) as temporary,
        tempfile.TemporaryFile(dir=temporary) as scratch,
    ):
        corpus = Corpus(scratch)
        entries, gate = screening.screen(folders, corpus, options, contents, may_write=True)
        contents.held_out_prompts = _write_holdout(temporary / holdout_file.FILE, corpus, gate, settings, options)
        entries = _select(entries, corpus, settings, options, contents)
        for out in settings:
            holding_out.remember(out, gate.holdout, options, corpus.sorted_shards)

        conversations = (
            rows_of(trim(corpus.load(entry), options)[0], options) for entry in entries if entry.loss_tokens
        )
        exporter.write(temporary, conversations, options, contents)
        write_trained(
            temporary, (one for entry in entries if entry.loss_tokens for one in (entry.prompt_id, entry.key))
        )
        next_step = exporter.next_step(card.without_local_paths(options), contents)
        text = card.render(options, contents, list(settings.values()), exporter.DATA, *next_step)
        (temporary / CARD).write_text(text, "utf-8", "replace")
        write_manifest(temporary, _sizes(contents), speculators.hidden_states(options, contents))
    advice, commands = exporter.next_step(options, contents)
    for warning in _warnings(options, contents):
        log.warning("%s", warning)
    wrote = f"Wrote {one_line(options.to)}, with its data set card in README.md."
    indented = (f"  {one_line(line)}" for line in commands)
    return Exported([*card.superseded(contents), wrote, *card.summary(options, contents)], [advice, *indented])


def survey(folders: Sequence[Folder], settings: Mapping[Path, Settings], options: Options) -> tuple[Contents, set[str]]:
    """Return what an export would hold, and the ids and keys of the prompts that it would hold out. Write nothing."""
    contents = Contents()
    with tempfile.TemporaryFile() as scratch:
        corpus = Corpus(scratch)
        entries, gate = screening.screen(folders, corpus, options, contents, may_write=False)
        _select(entries, corpus, settings, options, contents)
        lengths = (turn["seq_len"] for entry in corpus.held_out for turn in corpus.load(entry))
        contents.longest_held_out = max(lengths, default=0)
    stored = {entry.prompt_id for entry in corpus.held_out}
    held_out = [prompt for prompt in gate.holdout.prompts if options.holdout_from or prompt.id in stored]
    contents.held_out_prompts = len(held_out)
    return contents, {name for prompt in held_out for name in (prompt.id, prompt.key)}


def _select(
    entries: list[Entry], corpus: Corpus, settings: Mapping[Path, Settings], options: Options, contents: Contents
) -> list[Entry]:
    """Return the conversations to write, in order, and count them in `contents`."""
    entries = without_copies(shuffled(entries, options.seed), contents)
    if options.mix and entries:
        entries = mix.select(entries, options.mix, contents)
    if options.loss_tokens:
        entries = mix.first_tokens(entries, options.loss_tokens, contents)
    _count(entries, corpus, settings, options, contents)
    _require_trainable(options, contents)
    _require_reasoning_kept(entries, options)
    return entries


def _write_holdout(file: Path, corpus: Corpus, gate: Gate, settings: Mapping[Path, Settings], options: Options) -> int:
    """Write holdout.jsonl, and return its number of lines. A prompt that OUT no longer stores gets no new line."""
    stored = {(entry.dataset, entry.prompt_id): entry for entry in sorted(corpus.held_out, key=lambda e: -e.sample)}
    if options.holdout_from:
        return holdout_file.copy_allowed(options.holdout_from, file, gate, {prompt_id for _, prompt_id in stored})
    lines = []
    for prompt in gate.holdout.prompts:
        if entry := stored.get((prompt.dataset, prompt.id)):
            generations = settings[entry.folder.out].datasets.get(entry.dataset, {}).get("generations", [])
            lines.append(holdout_file.line(entry.dataset, corpus.load(entry), prompt.key, generations))
    if lines:
        file.write_bytes(b"".join(lines))
    return len(lines)


def _count(
    entries: Sequence[Entry], corpus: Corpus, settings: Mapping[Path, Settings], options: Options, contents: Contents
) -> None:
    """Count in `contents` the rows that will be written, and the rows that `trim` drops."""
    for entry in entries:
        turns = corpus.load(entry)
        kept, dropped = trim(turns, options)
        if options.max_length:
            uncut, _ = trim(turns, replace(options, max_length=None))
            contents.lost_tokens[entry.dataset] += sum(turn["completion_tokens"] for turn in uncut) - entry.loss_tokens
        if kept:
            about = settings[entry.folder.out].datasets.get(entry.dataset, {})
            source = source_of(about, kept[0], entry.is_superseded)
            contents.add(entry.dataset, source, kept, rows_of(kept, options), entry.is_superseded)
        for reason in dropped:
            contents.leave_out(reason, entry.dataset, 1)


def _require_trainable(options: Options, contents: Contents) -> None:
    """Raise an error if the export would be empty, or would hold a token that the model lacks."""
    if not contents.rows:
        raise PipelineError("\n".join(["Nothing to export.", *card.why_empty(contents)]))
    size = options.target_vocab_size
    if size and contents.highest_token >= size and options.format != "messages":
        raise UsageError(
            f"The data holds token {contents.highest_token}, which is outside a vocabulary of {size} tokens. "
            "Check --target-vocab-size."
        )


def _require_reasoning_kept(entries: Sequence[Entry], options: Options) -> None:
    """Refuse --format messages if the model's chat template would drop reasoning that the rows hold.

    Some templates keep only the last answer's reasoning, so the check uses two turns if any conversation has several.
    """
    turns = min(max(entry.turns_with_reasoning for entry in entries), 2)
    if options.format == "messages" and turns and not options.force and drops_reasoning(options.target, turns):
        raise UsageError(
            f"The chat template of {one_line(options.target.path)} drops reasoning when it renders finished answers, "
            "so a trainer that reads --format messages would lose that reasoning. Use --format speculators, specforge "
            "or torchspec, which hold the token ids. If you render the messages in another way, pass --force."
        )


def _sizes(contents: Contents) -> Sizes:
    modes = {thinking for totals in contents.datasets.values() for thinking, _ in totals.samplings}
    return Sizes(
        rows=contents.rows,
        tokens=contents.tokens,
        loss_tokens=contents.loss_tokens,
        longest_row=contents.longest_row,
        longest_stored_row=contents.longest_stored_row,
        reasoning=sorted("required" if thinking else "none" for thinking in modes),
    )


def _warnings(options: Options, contents: Contents) -> Iterator[str]:
    is_whole = LeftOut.OVER_SIZE not in contents.left_out
    if options.loss_tokens and is_whole and contents.loss_tokens < options.loss_tokens:
        yield f"--loss-tokens asks for {options.loss_tokens:,}, and there are only {contents.loss_tokens:,}."
    if options.warm_start:
        yield from options.warm_start.warnings(contents.longest_stored_row)
