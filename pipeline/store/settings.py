"""settings.json: what made the data in OUT, so that data which must not mix never does."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline import files
from pipeline.errors import UsageError
from pipeline.store.layout import FORMAT_VERSION

SETTINGS = "settings.json"


@dataclass
class Settings:
    reasoning: list[str] = field(default_factory=list)  # the thinking modes that its datasets may have
    models: list[str] = field(default_factory=list)  # every name that rows may carry
    identities: list[dict[str, Any]] = field(default_factory=list)  # the first, and those accepted as the same
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)  # name -> source, licence, generations used


def read_settings(out: Path) -> Settings | None:
    """None where the file is missing or damaged, or names no model: shards are never judged by such a file."""
    if not (body := files.read_checked(out / SETTINGS)):
        return None
    if body["format"] > FORMAT_VERSION:
        raise UsageError(f"{out} is in format {body['format']}, and this version reads {FORMAT_VERSION}. Upgrade it.")
    return Settings(**{name: body[name] for name in Settings.__dataclass_fields__}) if body["identities"] else None


def write_settings(out: Path, settings: Settings) -> None:
    """Call this under `changing`."""
    files.write_json(out / SETTINGS, files.with_checksum({"format": FORMAT_VERSION, **vars(settings)}))
