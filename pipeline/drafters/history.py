"""What a drafter was trained on. `convert` records it, and `measure` uses it to refuse prompts that the drafter saw."""

import logging
import shlex
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.drafters.checkpoint import open_checkpoint
from pipeline.drafters.interface import Checkpoint
from pipeline.drafters.notes import Training
from pipeline.drafters.target import local_folder
from pipeline.export_files import holdout_file
from pipeline.export_files.manifest import Sizes, read_manifest
from pipeline.export_files.trained import read_trained
from pipeline.store.layout import STATE

log = logging.getLogger(__name__)


def read_training(checkpoint: Checkpoint) -> tuple[Training, set[str]]:
    """Return what is known about a speculators checkpoint's training, and the hashes of the prompts that it saw.

    speculators leaves its command and its validation metrics beside the weights. The command names the export and the
    drafter that the training began from. The hashes include those of that earlier drafter.
    """
    flags = _training_flags(checkpoint.folder)
    metrics = files.read_json(checkpoint.folder / "val_metrics.json")
    accuracy = metrics.get(checkpoint.accuracy_metric) if isinstance(metrics, dict) else None
    training = Training(accuracy=accuracy if isinstance(accuracy, float) else None)
    trained_on = read_trained(checkpoint.folder) or set()
    if name := flags.get("--from-pretrained"):
        parent = _earlier_drafter(checkpoint, name)
        training.from_drafter = parent.digest if parent else name
        trained_on |= hashes_seen_by(parent) if parent else set()
    if name := flags.get("--data-path"):
        data = _named_folder(checkpoint, name)
        training.data_path = str(data or name)
        trained_on |= _hashes_in(data) if data else set()
        if data and (manifest := read_manifest(data)):
            training.export = Sizes.model_validate(manifest.model_dump())
            training.holdout = manifest.files[holdout_file.FILE].sha256 if holdout_file.FILE in manifest.files else None
        elif not data:
            log.warning(
                "The training set %s is not on this machine, so the drafter will not record which prompts it was "
                "trained on. `measure` will look for the training set again.",
                name,
            )
    return training, trained_on


def hashes_seen_by(drafter: Checkpoint, exports: Iterable[Path] = ()) -> set[str]:
    """Return the prompt ids and conversation keys that the drafter is known to have been trained on.

    A drafter with no record of its own may still name its export. An earlier release noted only the export's sizes, so
    the export is looked for among `exports` by its sizes.
    """
    if (recorded := read_trained(drafter.folder)) is not None and drafter.notes.training.export:
        return recorded
    training, seen = drafter.notes.training, recorded or set()
    if training.data_path:
        seen |= _hashes_in(Path(training.data_path))
    for folder in exports if training.export else ():
        with suppress(OSError):  # a neighbouring folder may belong to someone else
            if (manifest := read_manifest(folder)) and Sizes.model_validate(manifest.model_dump()) == training.export:
                seen |= _hashes_in(folder)
    return seen


def _hashes_in(data: Path) -> set[str]:
    """Return the hashes of a training set's prompts.

    An export of an earlier release has no file of hashes, and neither has an OUT that a trainer was pointed at. For
    those, the prompt ids are read from the Arrow files that the trainer loads.
    """
    if (recorded := read_trained(data)) is not None:
        return recorded
    state = files.read_json(data / STATE)
    ids: set[str] = set()
    try:
        for entry in state["_data_files"] if state else ():
            with pa.memory_map(str(data / entry["filename"])) as file:
                batches = pa.ipc.open_stream(file)
                for batch in batches if "prompt_id" in batches.schema.names else ():
                    ids.update(batch["prompt_id"].to_pylist())
    except (KeyError, TypeError, pa.ArrowInvalid):
        raise PipelineError(
            f"The training set {data} is damaged, so the prompts that the drafter saw cannot be read. Copy it again."
        ) from None
    return ids


def _training_flags(folder: Path) -> dict[str, str]:
    """Return each flag of the training command with the word that follows it."""
    try:
        words = shlex.split((folder / "train_command.txt").read_text(errors="replace"), comments=True)
    except (FileNotFoundError, ValueError):
        return {}
    return dict(pairwise(part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])))


def _named_folder(checkpoint: Checkpoint, name: str) -> Path | None:
    """Find a folder that the training command names.

    A relative path started from the folder in which the trainer ran. That is usually a folder above the checkpoint, or
    else the current one.
    """
    starts = (*checkpoint.folder.absolute().parents, Path.cwd())
    return next((start / name for start in starts if (start / name).is_dir()), None)


def _earlier_drafter(checkpoint: Checkpoint, name: str) -> Checkpoint | None:
    """Return the drafter that the training began from, if it is here. It must have the checkpoint's vocabulary map."""
    parent = None
    with suppress(PipelineError):  # the folder has moved, or held only a config
        folder = _named_folder(checkpoint, name) or local_folder(name)
        if folder and (found := open_checkpoint(folder)).tensors:
            parent = found
    if parent and not np.array_equal(parent.vocabulary, checkpoint.vocabulary):
        raise PipelineError(
            f"{checkpoint.folder} has the head of {name}, but another vocabulary map: the trainer built a new map from "
            "the export's token_freq.pt. The drafter would propose the wrong tokens.\nExport again with "
            f"--from-drafter {shlex.quote(name)}, and train with the command that it prints. Nothing was written."
        )
    return parent
