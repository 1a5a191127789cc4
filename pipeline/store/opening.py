"""Open OUT for reading or writing, or refuse it and say why. A command calls this before it touches any row."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import PipelineError, UsageError, suggest
from pipeline.core.text import command_line, one_line
from pipeline.store.layout import (
    INFO,
    REMOVING,
    SETTINGS,
    STATE,
    WITHHELD_LIST,
    Folder,
    all_folders,
    dataset_folders,
    is_our_json,
    missing_folders,
    refuse_later_format,
)

_OUR_FILE_PREFIXES = ("plan.json", "excluded.json", "rejects.", "discarded.")
log = logging.getLogger(__name__)


def chosen_folders(out: Path, names: Sequence[str] | None) -> list[Folder]:
    """Return the datasets that --dataset names, or all datasets. Every command that reads OUT calls this first."""
    refuse_later_format(out / SETTINGS, files.read_json(out / SETTINGS))
    refuse_half_erased(out)
    check_folder_names(out, names or ())
    for folder in missing_folders(out):
        if not names or folder.name in names:
            raise _not_there(folder)
    found = {folder.name: folder for folder in all_folders(out)}
    if not found:
        cure = "Check --out, or generate some with `python -m pipeline.run`."
        if (out / "shards").is_dir():
            cure = f"That is one dataset's folder: pass --out {out.parent}."
        raise UsageError(f"There are no datasets in {out}. {cure}")
    for name in names or ():
        if name not in found:
            raise UsageError(f"{out} has no dataset named {name}. {suggest(name, found)}")
    return [found[name] for name in dict.fromkeys(names or found)]


def claim_out(out: Path, names: Sequence[str] = ()) -> None:
    """Create OUT, or refuse it without touching anything. Every command that writes OUT calls this first.

    `names` are the datasets that will be written.
    """
    if files.exists(out) and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Name a folder.")
    refuse_later_version(out)
    # If OUT has rows, these three files must be ours even if they are damaged. A damaged file is kept as *.bak.
    if not any(folder.has_rows() for folder in dataset_folders(out)):
        for path in (out / SETTINGS, out / STATE, out / INFO):
            if os.path.lexists(path) and not is_our_json(path):
                raise _foreign(path)
    check_folder_names(out, names)
    for name in names:
        check_writable(Folder(out, name))
    out.mkdir(parents=True, exist_ok=True)


def check_writable(folder: Folder) -> None:
    """Refuse a dataset's folder that is not mounted, holds another dataset, or holds another program's files."""
    if folder in missing_folders(folder.out):
        raise _not_there(folder)
    if folder.is_there():
        if folder.made_as() != folder.name:
            raise _misnamed(folder)
        return
    if files.exists(folder.path) and not folder.path.is_dir():
        raise _foreign(folder.path)
    for name in sorted(files.names_in(folder.path)):
        path = folder.path / name
        is_our_file = name in (STATE, INFO, WITHHELD_LIST) or name.startswith(_OUR_FILE_PREFIXES)
        is_our_directory = path in (folder.shards, folder.journals, folder.unfinished)
        if is_our_file or (is_our_directory and (files.names_in(path) or not path.is_dir())):
            raise _foreign(path)


def refuse_half_erased(out: Path) -> None:
    """Refuse an OUT in which `remove` has begun to erase prompts and has not finished."""
    if files.exists(out / REMOVING):
        raise PipelineError(
            f"`remove` is at work in {out}, or was cut short. To finish it: {command_line('remove', out, '--yes')}"
        )


def refuse_later_version(out: Path) -> None:
    """Refuse an OUT in which any file is in a later format."""
    refuse_later_format(out / SETTINGS, files.read_json(out / SETTINGS))
    for folder in dataset_folders(out):
        for path in files.matching(folder.shards, "[!.]*.json"):
            refuse_later_format(path, files.read_checked(path))


def check_folder_names(out: Path, wanted: Sequence[str]) -> None:
    """Warn that a copy of a dataset is left out, and refuse a renamed dataset, which a run would generate again."""
    for folder in dataset_folders(out):
        original = folder.made_as()
        if original == folder.name:
            continue
        if folder.name in wanted or not Folder(out, original).has_rows():
            raise _misnamed(folder)
        log.warning(
            "%s is a copy of the dataset %s. It is left out of everything; move it out of %s.",
            *(one_line(folder.path), one_line(original), one_line(out)),
        )


def _misnamed(folder: Folder) -> UsageError:
    original = one_line(folder.made_as())
    cure = f"Rename the folder back to {original}, use that name in the config, and run the same command again."
    if Folder(folder.out, folder.made_as()).has_rows():
        cure = f"It is a copy: move it out of {folder.out}."
    return UsageError(
        f"{one_line(folder.path)} holds the dataset {original}, whose name is part of every row and cannot change. "
        f"{cure} Nothing was changed."
    )


def _not_there(folder: Folder) -> PipelineError:
    forget = command_line("validate", folder.out, "--quarantine", "--dataset", folder.name)
    return PipelineError(
        f"{one_line(folder.out)} should hold the dataset {one_line(folder.name)}, but {one_line(folder.path)} is "
        "missing or empty. If that folder is on another disk, mount the disk and run the same command again. If you "
        f"deleted the folder on purpose, run this first: {one_line(forget)}"
    )


def _foreign(path: Path) -> UsageError:
    return UsageError(
        f"{one_line(path)} was not written by this pipeline, which needs that name. Move it away, or use another "
        "--out. Nothing was changed."
    )
