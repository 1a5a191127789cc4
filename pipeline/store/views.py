"""The state.json files through which `datasets.load_from_disk` opens the shards. They are derived, never trusted."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.store.layout import all_folders
from pipeline.store.schema import TRAINING_COLUMNS

STATE = "state.json"
INFO = "dataset_info.json"


def state_of(filenames: Sequence[str], for_torch: bool, content: str = "") -> dict[str, Any]:
    """A shard's name stands for its content. Where names do not, pass a digest as `content`."""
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
    """Each view's folder and its state, as the shards on disk call for."""
    states, spread = {}, []
    for folder in all_folders(out):
        names = [f"shards/{shard.name}" for shard in folder.sealed()]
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
    if not state["_data_files"]:  # `datasets` cannot open an empty list
        (directory / STATE).unlink(missing_ok=True)
        return
    if not isinstance(files.read_json(directory / INFO), dict):
        files.write_json(directory / INFO, {})
    files.write_json(directory / STATE, state)


def refresh(out: Path) -> None:
    """Call this under `changing`."""
    for directory, state in expected(out).items():
        if not is_current(directory, state):
            write_view(directory, state)
