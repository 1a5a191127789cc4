"""The model that a drafter drafts for, as far as its files on this machine describe it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.drafters.target import local_folder
from pipeline.drafters.weights import Tensor, read_tensors, weight_files

USUAL_DTYPE = "bfloat16"  # assumed for a model whose config.json is not on this machine


@dataclass(frozen=True)
class TargetModel:
    path: str | None = None  # its folder or Hub id
    architectures: list[str] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)  # of the text model; empty if it is not known

    @property
    def dtype(self) -> str:
        return stated_dtype(self.config) if self.config else USUAL_DTYPE

    @property
    def context_length(self) -> int | None:
        return context_length(self.config) if "max_position_embeddings" in self.config else None

    def head(self) -> Tensor | None:
        """Return the model's output head, or None if its weights are quantized or are not on this machine."""
        with suppress(PipelineError, OSError):
            tensors = read_tensors(weight_files(folder)) if (folder := local_folder(self.path)) else {}
            endings = ("lm_head.weight", "embed_tokens.weight")  # a model with a tied head stores only the embedding
            names = [name for ending in endings for name in sorted(tensors, key=len) if name.endswith(ending)]
            if names and not tensors[names[0]].is_quantized:
                return tensors[names[0]]
        return None


def read_target_model(path: str | None) -> TargetModel:
    """Read the model's config.json from its folder or from the Hub's local cache. Nothing is downloaded."""
    config = files.read_json(folder / "config.json") if (folder := local_folder(path)) else None
    if not isinstance(config, dict):
        return TargetModel(path)
    text_config = {key: value for key, value in (config.get("text_config") or {}).items() if value is not None}
    return TargetModel(path, config.get("architectures") or [], {**config, **text_config})


def stated_dtype(config: Mapping[str, Any]) -> str:
    """Return the dtype in a transformers config. Like SGLang, this takes a config without a dtype as float32."""
    return str(config.get("dtype") or config.get("torch_dtype") or "float32")


def served_dtype(dtype: str) -> str:
    """Return the dtype in which SGLang loads weights of this dtype when it is given no --dtype."""
    return "float16" if dtype == "float32" else dtype


def context_length(config: Mapping[str, Any]) -> int:
    """Return the longest context that SGLang allows for a model or a drafter with this transformers config."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    is_scaled_already = "original_max_position_embeddings" in rope or rope.get("rope_type") == "llama3"
    return int(config["max_position_embeddings"] * (1 if is_scaled_already else rope.get("factor") or 1))
