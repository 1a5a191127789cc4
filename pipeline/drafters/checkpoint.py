"""The kinds of drafter. Find a drafter's folder, and open it as the kind of drafter that its config describes."""

from pathlib import Path
from typing import Any

import orjson

from pipeline.core.errors import UsageError
from pipeline.drafters.dflash import DFlash, DFlash2
from pipeline.drafters.dspark import DSpark
from pipeline.drafters.eagle3 import Eagle3
from pipeline.drafters.interface import CONFIG, Checkpoint
from pipeline.drafters.target import TargetModel

KINDS: tuple[type[Checkpoint], ...] = (DFlash, DFlash2, DSpark, Eagle3)  # EAGLE-3 is last, as it is the least choosy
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
        f"{folder} is not a drafter of a known kind ({', '.join(kind.KIND for kind in KINDS)}): it is {found!s:.80}. "
        "Name a drafter's folder, or the --save-path of `speculators train`."
    )


def kind_named(name: str) -> type[Checkpoint]:
    """Return the kind that --drafter-kind names. "EAGLE-3" and "eagle3" are the same."""
    for kind in KINDS:
        if name.lower() in (kind.NAME, kind.KIND.lower()):
            return kind
    names = ", ".join(sorted(kind.NAME for kind in KINDS))
    raise UsageError(f"--drafter-kind {name!r} is not a kind of drafter. Choose from: {names}.")


def likely_mistakes(algorithm: str | None) -> str | None:
    """Return what a wrong conversion usually gets wrong for the kind that SGLang serves with this algorithm."""
    return next((kind.LIKELY_MISTAKES for kind in KINDS if (algorithm or "").upper() == kind.ALGORITHM), None)


def why_not_servable(kind: type[Checkpoint], target: TargetModel) -> str | None:
    """Return a sentence that names the other kinds if SGLang cannot serve this kind for the model, and else None."""
    if (hooks := target.drafter_hooks) is None or hooks.intersection(kind.HOOKS):
        return None
    others = " or ".join(other.NAME for other in KINDS if hooks.intersection(other.HOOKS))
    return (
        f"SGLang 0.5.23 and 1.0.1 cannot serve a drafter of the kind {kind.KIND} for {target.path}, because their code "
        "for that model does not hand out the hidden states that this kind reads. "
        + (
            f"They can serve a drafter from `export --drafter-kind {others}`."
            if others
            else "No other kind works either."
        )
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
