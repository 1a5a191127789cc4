"""Write an export under a temporary name, and rename it when it is whole."""

import os
import shutil
from collections.abc import Sequence
from importlib import import_module

from pipeline import files
from pipeline.errors import PipelineError, UsageError
from pipeline.exports.base import Export
from pipeline.exports.card import card, figures
from pipeline.exports.shuffling import shuffled
from pipeline.store.layout import Folder
from pipeline.store.settings import Settings


def freeze(kind: str, folders: Sequence[Folder], settings: Settings, export: Export) -> list[str]:
    """Returns what to tell the user."""
    exporter, to = import_module(f"{__package__}.{kind}"), export.to.resolve()
    if to.is_relative_to(folders[0].out.resolve()):
        raise UsageError(f"--to {export.to} is inside --out. Name a folder beside it.")
    draft = files.draft_of(to)
    to.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(draft.with_suffix(".lock")):
        try:
            if to.exists() and (not to.is_dir() or any(to.iterdir())):
                raise UsageError(
                    f"{export.to} exists, and an export is never changed: a trainer keys its hidden states by row "
                    "number. Remove it, or pass another --to."
                )
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            exporter.write(draft, shuffled(folders, export.seed, draft), export)
            if not export.rows:
                why = f"All {export.dropped:,} rows are too long or truncated. Raise --max-length."
                raise PipelineError(f"Nothing to export. {why if export.dropped else 'There are no shards yet.'}")
            lead, command = exporter.advice(export)
            (draft / "README.md").write_text(card(export, kind, settings, (lead, command)), "utf-8", "replace")
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            files.sync_directory(draft)
            files.publish(to)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            draft.with_suffix(".lock").unlink(missing_ok=True)
    return [f"Wrote {export.to}, with its data set card in README.md.", *figures(export), "", lead, f"  {command}"]
