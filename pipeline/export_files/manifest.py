"""export.json: an export's sizes and each file's checksum. `validate` uses the file to check a copy."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel, PositiveInt, ValidationError

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.store.layout import SETTINGS
from pipeline.store.shards import sha256_of
from pipeline.store.verify import Damage, Verdict

FILE = "export.json"
CARD = "README.md"
CARD_TITLE = "# EAGLE-3 training data for"


class Checksum(BaseModel):
    size: int
    sha256: str


class Sizes(BaseModel):
    """The sizes of an export. `convert` notes them in a drafter that was trained on the export."""

    rows: PositiveInt
    tokens: PositiveInt  # including the prompts' tokens, since the trainer stores hidden states for those too
    loss_tokens: PositiveInt
    longest_row: PositiveInt
    longest_stored_row: PositiveInt  # before --max-length
    reasoning: list[str]  # the thinking modes of the rows


class Manifest(Sizes):
    files: dict[str, Checksum]


def write_manifest(folder: Path, sizes: Sizes) -> None:
    checksums = {
        path.relative_to(folder).as_posix(): Checksum(size=path.stat().st_size, sha256=sha256_of(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    files.write_json(folder / FILE, files.with_checksum(Manifest(**dict(sizes), files=checksums).model_dump()))


def read_manifest(folder: Path) -> Manifest | None:
    """Return the export's manifest, or None if the file is missing or has been changed."""
    try:
        return Manifest.model_validate(files.read_checked(folder / FILE))
    except ValidationError:
        return None


def is_export(folder: Path) -> bool:
    """Say whether the folder is an export. The card shows this even if the manifest is missing."""
    has_card = (folder / CARD).is_file() and CARD_TITLE in (folder / CARD).read_text(errors="replace")
    return ((folder / FILE).exists() or has_card) and not (folder / SETTINGS).exists()


def check_export(folder: Path) -> list[Verdict]:
    """Check the files that the manifest lists. Other files are ignored, as a trainer keeps its caches in the export."""
    if not (manifest := read_manifest(folder)):
        raise PipelineError(
            f"{folder / FILE} is missing or damaged, so this export cannot be checked. Copy that file again. An export "
            "of an earlier release has no such file, so export again."
        )
    damages = {folder / name: _damage(folder / name, checksum) for name, checksum in manifest.files.items()}
    damages[folder / FILE] = None
    return [Verdict(path, problems=Counter([damage] if damage else [])) for path, damage in damages.items()]


def _damage(path: Path, checksum: Checksum) -> Damage | None:
    try:
        if path.stat().st_size < checksum.size:
            return Damage.CUT_SHORT
        return None if path.is_file() and sha256_of(path) == checksum.sha256 else Damage.CHANGED_BYTES
    except FileNotFoundError:
        return Damage.MISSING_FILE
