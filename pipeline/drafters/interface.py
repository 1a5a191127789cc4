"""What every kind of drafter provides. The commands use only this interface, and never ask which kind they have.

To add a kind, subclass `Checkpoint`, and add the subclass to `KINDS` in checkpoint.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from pipeline.core.errors import PipelineError, UsageError
from pipeline.drafters.notes import Notes, Training
from pipeline.drafters.speculation import DRAFT_STEPS
from pipeline.drafters.target import TargetModel
from pipeline.drafters.weights import DIVERGED, SINGLE, TARGET_COPIES, Tensor, Weights, read_tensors, weight_files

CONFIG = "config.json"
SHOWN_PROBLEMS = 8
# The trainer's defaults, a rate of 1e-3 and 20 epochs, suit a new drafter. A trained drafter would forget what it knew.
FINE_TUNING = ("--lr", "1e-4", "--epochs", "3")
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Recipe:
    """What `speculators train` must be told in order to train a drafter of one kind that SGLang can serve."""

    speculator_type: str
    layer_ids: list[int]  # the model's layers whose hidden states the drafter reads; empty if they are not known
    flags: list[str]  # the flags that are particular to the kind
    draft_config: dict[str, Any] | None = None  # for --draft-config, if the trainer's own choice of shape will not do

    def batch_flags(self, loss_tokens: int) -> list[str]:
        """Return the flags that depend on how many loss tokens an average batch has."""
        return []

    def drafts_in_a_batch(self, length: int) -> int:
        """Return the most tokens that the trainer drafts for a batch of this length. Its memory grows with them."""
        return length * DRAFT_STEPS


@dataclass(frozen=True)
class Trainable:
    """The config of a speculators checkpoint to fine-tune, and what the training command must say about it."""

    config: dict[str, Any]
    recipe: Recipe
    context_length: int


@dataclass(frozen=True)
class Checkpoint(ABC):
    """A drafter's folder, in the trainer's layout or in SGLang's. Its weights are read on first use."""

    NAME: ClassVar[str]  # the value of --drafter-kind, and of the trainer's --speculator-type
    KIND: ClassVar[str]  # the name of the kind, for messages
    ALGORITHM: ClassVar[str]  # the value of SGLang's --speculative-algorithm
    HOOKS: ClassVar[
        tuple[str, ...]
    ]  # SGLang can serve the kind for a model that has any of these hooks; see families.py
    HAS_OWN_VOCABULARY: ClassVar[bool]  # False if the drafter always uses the model's head
    LIKELY_MISTAKES: ClassVar[str]  # what a wrong conversion of this kind usually gets wrong, as a phrase for messages
    OTHER_FILES: ClassVar[tuple[str, ...]] = ()  # what SGLang reads in the folder besides the config and the weights

    folder: Path

    @classmethod
    @abstractmethod
    def recognise(cls, folder: Path, config: dict[str, Any]) -> Self | None:
        """Return the checkpoint that has this config.json, or None if the config is not of this kind."""

    @classmethod
    @abstractmethod
    def recipe_for_new(cls, target: TargetModel, draft_vocab_size: int | None) -> Recipe:
        """Return how to train a new drafter of this kind. The size is None unless the kind has its own vocabulary."""

    @classmethod
    @abstractmethod
    def usual_flags(cls, path: str) -> list[str]:
        """Return SGLang's --speculative flags for a drafter of this kind that has the default settings."""

    @classmethod
    def sglang_layer_ids(cls, layer_ids: list[int], target: TargetModel) -> list[int]:
        """Return the ids that make SGLang hand out these layers. Its id means a layer's output, and ours the input."""
        return [layer_id - 1 for layer_id in layer_ids]

    @property
    @abstractmethod
    def needs_converting(self) -> bool:
        """Say whether the config is in the trainer's layout, which SGLang cannot read."""

    @property
    @abstractmethod
    def notes(self) -> Notes:
        """Return what is known about the drafter's model and its training."""

    @property
    @abstractmethod
    def vocabulary(self) -> NDArray[np.int64]:
        """Return the ids of the model's tokens that the drafter can propose."""

    @property
    @abstractmethod
    def context_length(self) -> int:
        """Return the longest context with which SGLang will load the drafter."""

    @property
    @abstractmethod
    def dtype(self) -> str:
        """Return the dtype that the drafter's config states."""

    @property
    @abstractmethod
    def accuracy_metric(self) -> str:
        """Return the key in the trainer's val_metrics.json that says how often the first draft token was right."""

    @abstractmethod
    def check(self, target: TargetModel) -> None:
        """Raise an error that names the cure, unless SGLang would compute what the drafter was trained to compute."""

    @abstractmethod
    def sglang_config(self, target: TargetModel, training: Training) -> dict[str, Any]:
        """Return the config.json for SGLang of a checkpoint that needs converting. The weights stay as they are."""

    @abstractmethod
    def speculative_flags(self) -> list[str]:
        """Return SGLang's --speculative flags for the drafter."""

    @abstractmethod
    def trainable(self, name: str, target: TargetModel) -> Trainable:
        """Return the config with which speculators fine-tunes the drafter, or raise an error that calls it `name`.

        This must not read the weights, because they are downloaded only after the config is known to fit.
        """

    @abstractmethod
    def trainable_weights(self, target: TargetModel) -> Weights:
        """Check the weights, and return those of the checkpoint that `trainable` describes."""

    def faults(self, target: TargetModel) -> Iterator[tuple[str, str]]:
        """Yield a name and an explanation for each fault in the files that would make a measurement low."""
        yield from ()

    def serving_notes(self) -> Iterator[str]:
        """Yield what the user should know about serving the drafter on a GPU."""
        yield from ()

    def tensor_name(self, stored_name: str) -> str:
        """Return speculators' name for a tensor. Other trainers store some tensors under other names."""
        return stored_name

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        if not (paths := weight_files(self.folder)):
            raise self._no_safetensors()
        stored = read_tensors(paths)
        for name, tensor in stored.items():
            if tensor.is_quantized:
                raise PipelineError(
                    f"{tensor.path} holds {name} as {tensor.dtype}. Use the checkpoint from before quantization."
                )
        return {self.tensor_name(name): tensor for name, tensor in stored.items()}

    @property
    def digest(self) -> str:
        """Return a hash that tells drafters apart. Every training changes fc.weight, and no conversion does."""
        digest = xxhash.xxh3_64(self.vocabulary.tobytes())
        if fc := self.tensors.get("fc.weight"):
            for block in fc.blocks():
                digest.update(block.tobytes())
        return digest.hexdigest()

    @property
    def hidden_state_bytes(self) -> int | None:
        """Return the disk space that offline training takes for each token, in bfloat16.

        The trainer stores the hidden states that go into fc.weight, and one more of the size that comes out.
        """
        return 2 * sum(fc.shape) if (fc := self.tensors.get("fc.weight")) else None

    @property
    def parameters(self) -> int:
        """Return the number of values that a draft is computed from, which stands for the cost of the drafter."""
        return sum(prod(tensor.shape) for name, tensor in self.tensors.items() if name not in TARGET_COPIES)

    def refuse_config(self, problems: Iterable[str]) -> None:
        """Raise an error that lists what SGLang would compute differently from the trainer, if there is anything."""
        if found := list(problems):
            raise UsageError(
                f"SGLang would misread {self.folder / CONFIG}, and not compute what the drafter was trained to:"
                f"{indented(found)}\nNothing was written."
            )

    def refuse_misfits(self, misfits: Iterable[str]) -> None:
        """Raise an error that lists the signs that the drafter was made for another model, if there are any."""
        if found := list(misfits):
            raise UsageError(
                f"{self.folder} is a drafter for another model:{indented(found)}\nName a drafter for this model."
            )

    def refuse_fine_tuning(self, name: str, reasons: Iterable[str]) -> None:
        """Raise an error that lists why the drafter called `name` cannot be fine-tuned, if there is any reason."""
        if found := list(reasons):
            raise UsageError(
                f"{name} cannot be fine-tuned for this model and served by SGLang:{indented(found)}\n"
                "Name another drafter, or leave out --from-drafter to train a new one. Nothing was written."
            )

    def refuse_weights(self, problems: Iterable[str]) -> None:
        """Raise an error that lists these problems with the weights, if there are any."""
        if found := list(problems):
            more = f"\n  And {len(found) - SHOWN_PROBLEMS:,} more." if len(found) > SHOWN_PROBLEMS else ""
            cure = (
                "Train again with a lower learning rate (--lr)."
                if all(problem.endswith(DIVERGED) for problem in found)
                else f"Use a checkpoint whose {CONFIG} and weights belong together."
            )
            raise PipelineError(
                f"The weights in {self.folder} cannot be served:{indented(found[:SHOWN_PROBLEMS])}{more}\n"
                f"{cure} Nothing was written."
            )

    def _no_safetensors(self) -> PipelineError:
        if not any(self.folder.glob("pytorch_model*.bin")):
            return PipelineError(f"{self.folder} has no {SINGLE}. Copy the whole checkpoint.")
        return UsageError(
            f"{self.folder} has no {SINGLE}, and its pickled weights cannot be checked without torch. In a copy of the "
            "folder, run this with SGLang's or the trainer's Python:\n  python -c "
            f"\"import torch, safetensors.torch as s; s.save_file(torch.load('pytorch_model.bin', 'cpu'), '{SINGLE}')\""
        )


def indented(lines: Iterable[str]) -> str:
    """Return the lines as an indented list that follows a colon in a message."""
    return "".join(f"\n  {line}" for line in lines)


def parse_config(model: type[Model], config: dict[str, Any], folder: Path) -> Model:
    """Validate a drafter's config.json, or raise an error that names the first wrong key."""
    try:
        return model.model_validate(config)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UsageError(f"{folder / CONFIG}: {key}: {first['msg']}. Restore the trainer's file.") from None
