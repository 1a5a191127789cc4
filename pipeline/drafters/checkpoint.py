"""Find a drafter's folder, and open it as the kind of drafter that its config describes."""

from pathlib import Path
from typing import Any

import orjson

from pipeline.core.errors import UsageError
from pipeline.drafters.eagle3 import Eagle3
from pipeline.drafters.interface import CONFIG, Checkpoint

KINDS: tuple[type[Checkpoint], ...] = (Eagle3,)
DEFAULT_KIND: type[Checkpoint] = Eagle3  # the kind of a new drafter
BEST = "checkpoint_best"  # a link that speculators keeps in its --save-path


def open_checkpoint(path: Path) -> Checkpoint:
    """Open the drafter at `path`, which is its folder, a file in that folder, or the trainer's --save-path."""
    folder = _find(path)
    config = _read_config(folder / CONFIG)
    for kind in KINDS:
        if checkpoint := kind.recognise(folder, config):
            return checkpoint
    found = config.get("speculators_model_type") or config.get("architectures") or "of no known kind"
    raise UsageError(
        f"{folder} is not an {' or '.join(kind.KIND for kind in KINDS)} drafter: it is {found!s:.80}. "
        "Name a drafter's folder, or the --save-path of `speculators train --speculator-type eagle3`."
    )


def _find(path: Path) -> Path:
    if path.is_file() and (path.name == CONFIG or path.suffix == ".safetensors"):
        path = path.parent
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder. Name a checkpoint on this machine.")
    for folder in (path, path / BEST):
        if (folder / CONFIG).is_file():
            return folder
    inside = sorted(path.glob(f"*/{CONFIG}"), key=lambda config: config.stat().st_mtime)
    cure = f"Name one checkpoint, such as {inside[-1].parent}." if inside else "Name the trainer's --save-path."
    raise UsageError(f"{path} has no {CONFIG}. {cure}")


def _read_config(path: Path) -> dict[str, Any]:
    try:
        raw = orjson.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{path} is not JSON in UTF-8 ({error}). Restore the trainer's file.") from None
    if not isinstance(raw, dict):
        raise UsageError(f"{path} is not a JSON object. Restore the trainer's file.")
    return raw
