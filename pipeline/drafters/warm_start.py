"""`export --from-drafter`: turn any trainer's drafter into a speculators checkpoint that computes the same drafts."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.drafters import history
from pipeline.drafters.checkpoint import open_checkpoint
from pipeline.drafters.interface import CONFIG, Checkpoint, Recipe, Trainable
from pipeline.drafters.target import TargetModel
from pipeline.drafters.weights import INDEX, SINGLE, Weights, write_tensors
from pipeline.export_files import trained


@dataclass(frozen=True)
class WarmStart:
    """The drafter of --from-drafter, as `export` needs it."""

    name: str
    folder: Path  # where the drafter is on this machine, also if it came from the Hub
    kind: type[Checkpoint]
    vocabulary: NDArray[np.int64]  # the ids of the model's tokens that the drafter can propose
    is_reduced: bool  # whether that is only a part of the model's vocabulary
    recipe: Recipe
    write: Callable[[Path], None]  # writes the drafter into a new folder, as a speculators checkpoint
    warnings: Callable[[int], Iterable[str]]  # takes the length of the job's longest row


def load_warm_start(name: str, target: TargetModel, check: Callable[[Checkpoint], None]) -> WarmStart:
    """Check the drafter in the folder or Hub repository `name`, and prepare it for fine-tuning.

    The config is checked, by the caller's `check` too, before the weights are downloaded.
    """
    if not target.config:
        raise UsageError(
            f"No config.json of {target.path} can be read, so the drafter cannot be checked against the model. "
            "Export where that folder or the Hub can be reached."
        )
    path = Path(name).expanduser()
    is_local = path.exists()
    checkpoint = open_checkpoint(path if is_local else _download(name, [CONFIG]))
    trainable = checkpoint.trainable(name, target)
    check(checkpoint)
    if not is_local:
        _download(name, ["model*.safetensors", INDEX, trained.FILE, *checkpoint.OTHER_FILES])
    weights = checkpoint.trainable_weights(target)
    return WarmStart(
        name=name if not is_local else path.resolve().name,  # no path of this machine, as the card may be published
        folder=checkpoint.folder,
        kind=type(checkpoint),
        vocabulary=checkpoint.vocabulary,
        is_reduced="d2t" in weights,
        recipe=trainable.recipe,
        write=partial(_write, trainable, weights, _trained_on(checkpoint, path if is_local else None)),
        warnings=partial(_warnings, checkpoint, trainable),
    )


def _download(name: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # no such id, no access or no network
        why = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"--from-drafter {name} is not a folder, and cannot be had from the Hub ({why:.200}). Check the name, and "
            "for a private drafter run `hf auth login`."
        ) from None


def _trained_on(checkpoint: Checkpoint, path: Path | None) -> set[str]:
    """Return the hashes of the prompts that the drafter has seen, which the fine-tuned drafter inherits."""
    if checkpoint.needs_converting:
        return history.read_training(checkpoint)[1]
    return history.hashes_seen_by(checkpoint, path.absolute().parent.iterdir() if path else ())


def _warnings(checkpoint: Checkpoint, trainable: Trainable, longest_row: int) -> Iterator[str]:
    yield from checkpoint.serving_notes()
    if trainable.context_length < longest_row:
        yield (
            f"The drafter has {trainable.context_length:,} positions, and the job's rows can have {longest_row:,} "
            "tokens. `convert` will refuse the fine-tuned drafter until max_position_embeddings is raised in its "
            f"{CONFIG}."
        )


def _write(trainable: Trainable, weights: Weights, trained_on: set[str], folder: Path) -> None:
    """Write the checkpoint. A reduced vocabulary's map is also written as the two files that the trainer asks for."""
    folder.mkdir()
    write_tensors(folder / SINGLE, weights)
    # The trainer keeps the weights in the config's dtype. In bfloat16, a small fine-tuning step would be rounded away.
    for_the_trainer = {"speculators_model_type": trainable.recipe.speculator_type, "dtype": "float32"}
    files.write_json(folder / CONFIG, {**trainable.config, **for_the_trainer})
    for name in ("d2t", "t2d"):
        if isinstance(values := weights.get(name), np.ndarray):
            np.save(folder / f"{name}.npy", values)
    if trained_on:
        trained.write_trained(folder, trained_on)
