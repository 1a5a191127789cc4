"""A drafter's folder, whichever trainer wrote it: its config, its tensors and its vocabulary."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from pipeline.core.errors import PipelineError, UsageError
from pipeline.drafter.configs import SglangConfig, SpeculatorsConfig
from pipeline.drafter.weights import DTYPES, SINGLE, Tensor, read_tensors, weight_files

CONFIG = "config.json"
BEST = "checkpoint_best"  # a link that speculators keeps in its --save-path
# SGLang reads each of these under either name. SpecForge and TorchSpec write the first, and speculators the second.
_OLDER_NAMES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: SpeculatorsConfig | SglangConfig

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """By speculators' names."""
        if not (paths := weight_files(self.folder)):
            raise PipelineError(f"{self.folder} has no {SINGLE}. Copy the whole checkpoint.")
        tensors = {}
        for name, tensor in read_tensors(paths).items():
            if tensor.dtype not in DTYPES:
                raise PipelineError(
                    f"{tensor.path} holds {name} as {tensor.dtype}. Use the checkpoint from before quantization."
                )
            module, dot, rest = name.removeprefix("model.").partition(".")
            tensors[_OLDER_NAMES.get(module, module) + dot + rest] = tensor
        return tensors

    @property
    def is_pickled(self) -> bool:
        """SGLang also loads weights that only torch can read."""
        return not weight_files(self.folder) and any(self.folder.glob("pytorch_model*.bin"))

    @property
    def target_vocab_size(self) -> int:
        config = self.config
        return config.vocab_size if isinstance(config, SglangConfig) else config.transformer_layer_config.vocab_size

    @cached_property
    def vocabulary(self) -> NDArray[np.int64]:
        """The target's id for each row of the head: draft token i is the target's i + d2t[i]."""
        if "d2t" not in self.tensors:
            return np.arange(self.target_vocab_size)
        d2t = self.tensors["d2t"].read().ravel().astype(np.int64)
        return d2t + np.arange(len(d2t))

    @property
    def digest(self) -> str:
        """Tells drafters apart. Every training changes fc, and no conversion does."""
        digest = xxhash.xxh3_64(self.vocabulary.tobytes())
        if "fc.weight" in self.tensors:
            digest.update(self.tensors["fc.weight"].stored.data)
        return digest.hexdigest()


def open_checkpoint(path: Path) -> Checkpoint:
    """`path` is the folder, a file in it, or the trainer's --save-path. The weights are read on first use."""
    folder = _find(path)
    raw = _read_config(folder / CONFIG)
    if raw.get("speculators_model_type") == "eagle3":
        return Checkpoint(folder, _parsed(SpeculatorsConfig, raw, folder))
    kind = raw.get("speculators_model_type") or raw.get("architectures") or "of no known kind"
    if "transformer_layer_config" not in raw and ("eagle3" in str(kind).lower() or "draft_vocab_size" in raw):
        return Checkpoint(folder, _parsed(SglangConfig, raw, folder))
    raise UsageError(
        f"{folder} is not an EAGLE-3 drafter: it is {kind!s:.80}. "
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


def _parsed(model: type[Model], raw: dict[str, Any], folder: Path) -> Model:
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UsageError(f"{folder / CONFIG}: {key}: {first['msg']}. Restore the trainer's file.") from None
