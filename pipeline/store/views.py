"""Views: the state.json files through which `datasets.load_from_disk` opens the shards.

The views are derived from the shards, and are rebuilt when they no longer match. They leave out the withheld shards,
which each dataset lists in withheld.json instead.

A shard that has vanished stays listed until quarantine records the loss. The list may be the only trace of that shard,
and a trainer should fail on the missing file and not train on fewer rows unnoticed.
"""

import hashlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.store.layout import (
    INFO,
    STATE,
    WITHHELD_LIST,
    Folder,
    all_folders,
    back_up_unless_ours,
    is_withheld,
    listed_files,
    missing_folders,
    shard_version,
)
from pipeline.store.schema import TRAINING_COLUMNS


def state_of(filenames: Sequence[str], for_torch: bool, content: str = "") -> dict[str, Any]:
    """Return the contents of a state.json that lists these files.

    The fingerprint is a hash of the names, since a shard never changes. For files that can change, pass a hash of their
    bytes as `content`.
    """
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
    return [f"shards/{name}" for name in names]


def expected(out: Path) -> dict[Path, dict[str, Any]]:
    """Return the state that each view should have, by the view's folder."""
    present = all_folders(out)
    return _states(out, present, _shards_by_folder(out, present, forget=()))


def _shards_by_folder(out: Path, present: list[Folder], forget: Container[Folder]) -> dict[Folder, list[str]]:
    """Return the shards of each dataset. A dataset whose folder is missing keeps its shards, unless it is forgotten."""
    missing = (folder for folder in missing_folders(out) if folder not in forget)
    return {folder: _shards_to_list(folder) for folder in (*present, *missing)}


def _states(out: Path, present: list[Folder], shards: dict[Folder, list[str]]) -> dict[Path, dict[str, Any]]:
    states, spread = {}, []
    for folder, all_names in shards.items():
        names = [name for name in all_names if not is_withheld(name)]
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
    """Bring every view up to date, and return how many shards OUT's view lists. Call this under `write_lock`."""
    present = all_folders(out)
    shards = _shards_by_folder(out, present, forget)
    states = _states(out, present, shards)
    for directory, state in states.items():
        if not is_current(directory, state):
            write_view(directory, state)
    for folder in present:
        _list_withheld(folder, [name for name in shards[folder] if is_withheld(name)])
    return len(states[out]["_data_files"])


def _list_withheld(folder: Folder, names: list[str]) -> None:
    path = folder.path / WITHHELD_LIST
    if names == listed_files(path):
        return
    if names:
        files.write_json(path, {"_data_files": [{"filename": name} for name in names]})
    else:
        path.unlink()


def delete_replaced(folder: Folder) -> None:
    """Delete the shards that a newer version has replaced, once no view lists them. Call this under `write_lock`."""
    refresh(folder.out)
    for path in folder.replaced_files():
        path.unlink()
