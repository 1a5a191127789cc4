"""settings.json: OUT's format, and the models and settings that made its rows.

Commands compare themselves with this file, so that the data of different models or thinking modes is never mixed by
accident.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.store import layout
from pipeline.store.layout import FORMAT_VERSION, back_up_unless_ours, refuse_later_format
from pipeline.store.older_formats import refuse_older_writers

SETTINGS = layout.SETTINGS


@dataclass
class Settings:
    reasoning: list[str] = field(default_factory=list)  # the thinking modes that its datasets may have
    models: list[str] = field(default_factory=list)  # every model name that rows may carry
    identities: list[dict[str, Any]] = field(default_factory=list)  # the first model, and any accepted later
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> source, licence, generations used


def read_settings(out: Path) -> Settings | None:
    """Return OUT's settings, or None if the file is missing or damaged, or names no model."""
    body = files.read_checked(out / SETTINGS)
    refuse_later_format(out / SETTINGS, body)
    if not body or not body.get("identities"):
        return None
    return Settings(**{name: body[name] for name in Settings.__dataclass_fields__ if name in body})


def write_settings(out: Path, settings: Settings) -> None:
    """Replace the file. Call this under `write_lock`."""
    back_up_unless_ours(out / SETTINGS)
    files.write_json(out / SETTINGS, files.with_checksum({"format": FORMAT_VERSION, **vars(settings)}))


def upgrade(out: Path) -> None:
    """Mark OUT as being in the present format, so that earlier versions refuse it. No other file needs to change.

    Call this under `write_lock`, before writing a row.
    """
    body = files.read_checked(out / SETTINGS)
    refuse_later_format(out / SETTINGS, body)
    refuse_older_writers(out)
    if body and body["format"] < FORMAT_VERSION:
        files.write_json(out / SETTINGS, files.with_checksum({**body, "format": FORMAT_VERSION}))
