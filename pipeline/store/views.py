"""Views: the state.json files through which `datasets.load_from_disk` opens the shards.

They are derived from the shards, and rebuilt when they differ. They leave out the withheld shards.

A view goes on listing a shard that has vanished, until quarantine records the loss. The view may be the only trace of
that shard, and a trainer should fail on the missing file and not train on fewer rows unnoticed.
"""

import hashlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.store.layout import (
    INFO,
    STATE,
    Folder,
    all_folders,
    back_up_unless_ours,
    is_withheld,
    missing_folders,
    shard_version,
)
from pipeline.store.schema import TRAINING_COLUMNS


def state_of(filenames: Sequence[str], for_torch: bool, content: str = "") -> dict[str, Any]:
    """The fingerprint follows the names, since a shard never changes. For other files, pass a digest as `content`."""
    return {
        "_data_files": [{"filename": name} for name in filenames],
        "_fingerprint": hashlib.sha256("\n".join([*filenames, content]).encode()).hexdigest()[:16],
        "_format_type": "torch" if for_torch else None,
        "_format_columns": TRAINING_COLUMNS if for_torch else None,
        "_format_kwargs": {},
        "_output_all_columns": False,
        "_split": None,
    }


def _shards_to_list(folder: Folder) -> list[str]:
    vanished = [name for name in folder.lost_names() if not files.exists(folder.shards / name)]
    names = [*folder.sealed_names(), *vanished]
    if vanished:
        names.sort(key=lambda name: shard_version(name.removesuffix(".arrow")))
    return [f"shards/{name}" for name in names if not is_withheld(name)]


def expected(out: Path, forget: Container[Folder] = ()) -> dict[Path, dict[str, Any]]:
    """Return the state that each view should have, by the view's folder.

    OUT's view keeps the shards of a dataset whose folder is missing, unless that dataset is in `forget`.
    """
    states, spread = {}, []
    present = all_folders(out)
    for folder in (*present, *(missing for missing in missing_folders(out) if missing not in forget)):
        names = _shards_to_list(folder)
        if folder in present:
            states[folder.path] = state_of(names, for_torch=False)
        spread += [((index + 0.5) / len(names), f"{folder.name}/{name}") for index, name in enumerate(names)]
    # Each dataset is spread evenly over the list, since the trainer validates on its last tenth.
    states[out] = state_of([name for _, name in sorted(spread)], for_torch=True)
    return states


def is_current(directory: Path, state: dict[str, Any]) -> bool:
    if not state["_data_files"]:
        return not files.exists(directory / STATE)
    return files.read_json(directory / STATE) == state and isinstance(files.read_json(directory / INFO), dict)


def write_view(directory: Path, state: dict[str, Any]) -> None:
    back_up_unless_ours(directory / STATE)
    if not state["_data_files"]:  # `datasets` cannot open an empty list
        (directory / STATE).unlink(missing_ok=True)
        return
    if not isinstance(files.read_json(directory / INFO), dict):
        back_up_unless_ours(directory / INFO)
        files.write_json(directory / INFO, {})
    files.write_json(directory / STATE, state)


def refresh(out: Path, forget: Container[Folder] = ()) -> int:
    """Bring every view up to date, and return the number of shards in OUT. Call this under `write_lock`."""
    states = expected(out, forget)
    for directory, state in states.items():
        if not is_current(directory, state):
            write_view(directory, state)
    return len(states[out]["_data_files"])
