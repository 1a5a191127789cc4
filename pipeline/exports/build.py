"""Make an export: collect, hold out, shuffle, mix, size, count, write. The folder appears whole or not at all."""

import logging
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from pipeline.core import files
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.text import one_line
from pipeline.exports import card, holdout, messages, mix, specforge, speculators, torchspec
from pipeline.exports.corpus import Corpus, Entry, shuffled
from pipeline.exports.manifest import CARD, Sizes, write_manifest
from pipeline.exports.training_set import Contents, LeftOut, Options, trim
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_discarded
from pipeline.store.schema import Record
from pipeline.store.settings import Settings

log = logging.getLogger(__name__)


class Format(Protocol):
    """What a format's module has."""

    DATA: str  # the file of its rows

    def write(self, folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
        """`contents` has already counted the conversations."""

    def next_step(self, options: Options, contents: Contents) -> tuple[str, str]:
        """What to do with the export, and the command that does it."""


FORMATS: dict[str, Format] = {
    "speculators": speculators,
    "specforge": specforge,
    "torchspec": torchspec,
    "messages": messages,
}


def build(folders: Sequence[Folder], settings: Mapping[Path, Settings], options: Options) -> list[str]:
    """Returns the lines to tell the user. `settings` has those of each OUT."""
    if any(options.to.resolve().is_relative_to(out.resolve()) for out in settings):
        raise UsageError(f"--to {options.to} is inside --out. Name a folder beside it.")
    exporter = FORMATS[options.format]
    contents = Contents()
    for folder in folders:
        contents.tokens_discarded.update(read_discarded(folder))
    frozen = "an export is never changed: a trainer keys its hidden states by row number"
    with new_folder(options.to, frozen) as draft, tempfile.TemporaryFile(dir=draft) as scratch:
        corpus = Corpus(scratch)
        entries = corpus.collect(folders, options, contents)
        if options.holdout_from:
            files.copy(options.holdout_from, draft / holdout.FILE)
        elif options.holdout:
            _write_holdout(draft, holdout.choose(entries, options.holdout, options.seed), corpus, settings)
        if entries and (options.holdout_from or options.holdout):
            held_out = holdout.read(str(draft / holdout.FILE))
            contents.held_out_prompts = len(held_out)
            entries = holdout.without(entries, held_out, contents)
        entries = shuffled(entries, options.seed)
        if options.mix and entries:
            entries = mix.select(entries, options.mix, contents)
        if options.loss_tokens:
            entries = mix.first_tokens(entries, options.loss_tokens, contents)
        _count(entries, corpus, options, contents)
        _require_trainable(options, contents)

        conversations = (trim(corpus.load(entry), options)[0] for entry in entries if entry.loss_tokens)
        exporter.write(draft, conversations, options, contents)
        advice, command = exporter.next_step(options, contents)
        command = one_line(command)
        text = card.render(options, contents, list(settings.values()), exporter.DATA, advice, command)
        (draft / CARD).write_text(text, "utf-8", "replace")
        write_manifest(draft, _sizes(contents))
    for warning in _warnings(options, contents):
        log.warning("%s", warning)
    wrote = f"Wrote {one_line(options.to)}, with its data set card in README.md."
    return [*card.superseded(contents), wrote, *card.summary(options, contents), "", advice, f"  {command}"]


def _write_holdout(draft: Path, held_out: Sequence[Entry], corpus: Corpus, settings: Mapping[Path, Settings]) -> None:
    with (draft / holdout.FILE).open("wb") as file:
        for entry in held_out:
            generations = settings[entry.folder.out].datasets.get(entry.dataset, {}).get("generations", [])
            file.write(holdout.line(entry.dataset, corpus.load(entry)[0], generations))


def _count(entries: Sequence[Entry], corpus: Corpus, options: Options, contents: Contents) -> None:
    for entry in entries:
        kept, dropped = trim(corpus.load(entry), options)
        if kept:
            contents.add(entry.dataset, kept, entry.is_superseded)
        for reason in dropped:
            contents.leave_out(reason, entry.dataset, 1)


def _require_trainable(options: Options, contents: Contents) -> None:
    if not contents.rows:
        raise PipelineError("\n".join(["Nothing to export.", *card.why_empty(contents)]))
    size = options.target.vocab_size
    if size and contents.highest_token >= size and options.format != "messages":
        raise UsageError(
            f"The data holds token {contents.highest_token}, so its vocabulary exceeds {size}. "
            "Check --target-vocab-size."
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
    if options.holdout and (others := holdout.unlike_neighbours(options.to)):
        yield (
            f"{one_line(others[0])} has another holdout, so a drafter that was trained on it may have seen prompts of "
            f"this one. To compare the two, export with --holdout-from {one_line(others[0])} in place of --holdout."
        )
    if options.warm_start:
        yield from options.warm_start.warnings(contents.longest_stored_row)


@contextmanager
def new_folder(to: Path, why_new: str) -> Iterator[Path]:
    """A temporary folder, which is renamed to `to` if the block ends without an error."""
    final = to.resolve()
    draft = files.draft_of(final)
    lock = draft.with_suffix(".lock")
    final.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(lock):
        try:
            if final.exists() and (not final.is_dir() or any(final.iterdir())):
                raise UsageError(f"{to} exists, and {why_new}. Remove it, or pass another --to.")
            shutil.rmtree(draft, ignore_errors=True)  # left by a command that was killed
            draft.mkdir()
            yield draft
            for path in (*draft.rglob("*"), draft):
                files.sync_directory(path)  # it syncs a file as well
            files.publish(final)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.unlink(missing_ok=True)
