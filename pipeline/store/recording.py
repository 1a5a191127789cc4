"""The updates to settings.json that `run` and `ingest` share."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pipeline.core.config import PACKAGED, Dataset
from pipeline.core.errors import UsageError
from pipeline.core.text import storable
from pipeline.store.layout import Folder, all_folders, missing_folders, write_lock
from pipeline.store.settings import SETTINGS, Settings, read_settings, write_settings


def check_modes(out: Path, datasets: Sequence[Dataset], accept_changes: bool) -> None:
    """Refuse to add rows in another thinking mode than OUT has. Call this before claiming any dataset.

    An OUT that holds no rows, and that no run is using, forgets its settings and starts afresh.
    """
    with write_lock(out):
        settings, folders = read_settings(out), all_folders(out)
        if not missing_folders(out) and not any(folder.has_rows() or folder.live_writers() for folder in folders):
            (out / SETTINGS).unlink(missing_ok=True)
            return
    if not settings or accept_changes:
        return
    for dataset in datasets:
        recorded = settings.datasets.get(dataset.name, {}).get("generations")
        own = [used["reasoning"] for used in recorded] if recorded and Folder(out, dataset.name).has_rows() else []
        modes = own or settings.reasoning
        if new := next((each.reasoning for each in dataset.generations if each.reasoning not in modes), None):
            raise UsageError(
                f"{out} was generated with `reasoning: {modes[0]}`, and {dataset.name} now asks for "
                f"`reasoning: {new}`. That data must not mix by accident: use another --out, or pass "
                "--accept-changes."
            )


def update_settings(out: Path, change: Callable[[Settings], None]) -> Settings:
    """Apply `change` to settings.json under OUT's lock, and return the new settings."""
    with write_lock(out):
        settings = read_settings(out) or Settings()
        before = asdict(settings)
        change(settings)
        if asdict(settings) != before:
            write_settings(out, settings)
    return settings


def note_config(about: dict[str, Any], dataset: Dataset) -> None:
    """Record the dataset's config file, so that `export` sees an `exclude` that is added to it later."""
    if dataset.config and dataset.config != PACKAGED:
        about["config"] = storable(str(dataset.config))
