"""Views: the state.json files through which `datasets.load_from_disk` opens the shards.

They are derived from the shards, and rebuilt when they differ. They leave out the withheld shards.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.store.layout import INFO, STATE, all_folders, back_up_unless_ours, is_withheld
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


def expected(out: Path) -> dict[Path, dict[str, Any]]:
    """Each view's folder, and the state that the shards on disk call for."""
    states, spread = {}, []
    for folder in all_folders(out):
        names = [f"shards/{name}" for name in folder.sealed_names() if not is_withheld(name)]
        states[folder.path] = state_of(names, for_torch=False)
        spread += [((index + 0.5) / len(names), f"{folder.name}/{name}") for index, name in enumerate(names)]
    # Each dataset is spread evenly over the list, since the trainer validates on its last tenth.
    states[out] = state_of([name for _, name in sorted(spread)], for_torch=True)
    return states


def is_current(directory: Path, state: dict[str, Any]) -> bool:
    if not state["_data_files"]:
        return not (directory / STATE).exists()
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


def refresh(out: Path) -> int:
    """Bring every view up to date, and return the number of shards in OUT. Call this under `write_lock`."""
    states = expected(out)
    for directory, state in states.items():
        if not is_current(directory, state):
            write_view(directory, state)
    return len(states[out]["_data_files"])
