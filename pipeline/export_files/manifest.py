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
ARROW_DATA = "data-00000-of-00001.arrow"  # the rows of --format speculators
CONTEXT_IDS = "context_ids"  # With --long-rows window, this column has the tokens that come before each window.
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


class HiddenStates(BaseModel):
    """The hidden states that the export's drafter is trained on, which `capture` stores."""

    model: str  # the model's Hub id, or the last part of its path
    weight_versions: list[str]
    kind: str  # of the drafter, as in --drafter-kind
    layer_ids: list[int]  # As in speculators, the id n means the input of layer n.
    hidden_size: PositiveInt
    prefill_tokens: PositiveInt  # the tokens that the model must read, including those before and between windows
    longest_prefill: PositiveInt

    def bytes_for(self, tokens: int, dtype: str = "bfloat16") -> int:
        """Return the disk space for this many tokens. Each has the layers' states, the last layer's, and its id."""
        value = 4 if dtype in ("float32", "float") else 2
        return tokens * ((len(self.layer_ids) + 1) * self.hidden_size * value + 8)


class Manifest(Sizes):
    files: dict[str, Checksum]
    hidden_states: HiddenStates | None = None  # None for another trainer's format, or if the model's sizes are unknown


def write_manifest(folder: Path, sizes: Sizes, hidden_states: HiddenStates | None) -> None:
    checksums = {
        path.relative_to(folder).as_posix(): Checksum(size=path.stat().st_size, sha256=sha256_of(path))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    manifest = Manifest(**dict(sizes), files=checksums, hidden_states=hidden_states)
    files.write_json(folder / FILE, files.with_checksum(manifest.model_dump()))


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
