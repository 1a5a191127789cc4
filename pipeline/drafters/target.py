"""The target model, which a drafter drafts for, as far as its config and its weights describe it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.core.families import FAMILIES, Family, WeightNames, drafter_hooks, family_of
from pipeline.drafters.weights import Tensor, read_tensors, weight_files

USUAL_DTYPE = "bfloat16"  # assumed for a model whose config.json is not on this machine


@dataclass(frozen=True)
class TargetModel:
    path: str  # its folder or Hub id; empty if it is not known
    architectures: list[str] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)  # of the text model; empty if it is not known
    family: Family | None = None
    weight_names: WeightNames = field(default_factory=WeightNames)

    @property
    def vocab_size(self) -> int | None:
        return self.config.get("vocab_size")

    @property
    def layers(self) -> int | None:
        return self.config.get("num_hidden_layers")

    @property
    def drafter_hooks(self) -> frozenset[str] | None:
        """Return the hooks for drafters that SGLang's code for the model has, or None if they are not known."""
        return drafter_hooks(self.architectures or [self.family.architecture if self.family else None])

    @property
    def captures_its_last_layer(self) -> bool:
        """Say whether SGLang can give a drafter the output of the last layer. Only its hook for DSpark can."""
        return "dspark" in (self.drafter_hooks or ())

    @property
    def needs_remote_code(self) -> bool:
        """Say whether transformers must run the model's own code to load the model."""
        return "auto_map" in self.config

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
            # The names' endings also fit a model of no known family. A tied head is stored only as the embedding.
            endings = ("lm_head.weight", "embed_tokens.weight")
            names = [name for ending in endings for name in sorted(tensors, key=len) if name.endswith(ending)]
            if names and not tensors[names[0]].is_quantized:
                return tensors[names[0]]
        return None


def read_target_model(path: str | None) -> TargetModel:
    """Read the model's config.json from its folder or from the Hub's local cache. Nothing is downloaded."""
    return _from_config(path or "", _read_config(path, download=False), ())


def find_target_model(path: str, served_names: Sequence[str], download: bool) -> TargetModel:
    """Describe the model to a trainer, even on a machine that lacks the model's files.

    With `download`, config.json is fetched from the Hub if necessary. If that file cannot be read, the table of
    families may know the config from the model's path or from the names under which it was served.
    """
    if config := _read_config(path, download):
        return _from_config(path, config, served_names)
    if not (family := _most_specific_family(path, *served_names)):
        return TargetModel(path)
    architectures = [family.architecture] if family.architecture else []
    return TargetModel(path, architectures, family.known_config, family, family.weights)


def _from_config(path: str, config: Mapping[str, Any], served_names: Sequence[str]) -> TargetModel:
    architectures = config.get("architectures") or []
    text_config = {key: value for key, value in (config.get("text_config") or {}).items() if value is not None}
    # Only a multimodal model, which wraps its text model, has unusual weight names. The config decides this and the
    # model's name does not, because a distilled model is often named after its teacher.
    wrapper = family_of(config.get("model_type"), *architectures) if text_config else None
    return TargetModel(
        path,
        architectures,
        {**config, **text_config},
        family=_most_specific_family(path, *architectures, *served_names),
        weight_names=wrapper.weights if wrapper else WeightNames(),
    )


def _most_specific_family(*names: str) -> Family | None:
    """Return the highest row of the table that any name matches, so that Kimi-K2.5 served as "kimi" is Kimi-K2.5."""
    return min(filter(None, map(family_of, names)), key=FAMILIES.index, default=None)


def local_folder(name: str | None) -> Path | None:
    """Return the folder of a model or a drafter on this machine, given its path or its id in the Hub's local cache."""
    import huggingface_hub

    with suppress(OSError, ValueError):  # the name is neither a valid path nor a valid id
        if name and Path(name).is_dir():
            return Path(name)
        if name and isinstance(found := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            return Path(found).parent
    return None


def _read_config(model: str | None, download: bool) -> dict[str, Any]:
    """Return the model's config.json, or an empty dict if it is not on this machine and cannot be downloaded."""
    import huggingface_hub

    folder = local_folder(model)
    if model and download and not folder:
        with suppress(Exception):  # the Hub has no such id or cannot be reached, and the caller names the cure
            folder = Path(huggingface_hub.hf_hub_download(model, "config.json", etag_timeout=5)).parent
    config = folder and files.read_json(folder / "config.json")
    return config if isinstance(config, dict) else {}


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
