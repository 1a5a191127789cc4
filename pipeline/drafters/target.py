"""The model that made the data, and what a trainer has to be told about it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.identity import Identity, differences
from pipeline.core.text import one_line
from pipeline.store.settings import Settings

_KIMI = re.compile(r"kimi.?k2", re.IGNORECASE)
_WRAPPED_KIMI = re.compile(r"kimi.?k2.?[5-9]", re.IGNORECASE)  # K2.5 and later wrap the text model
# What a trainer needs of the config of Kimi's text model, for where that file cannot be read.
_KIMI_CONFIG = {
    **{"vocab_size": 163840, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61},
    **{"num_attention_heads": 64, "kv_lora_rank": 512, "rms_norm_eps": 1e-5},
    **{"max_position_embeddings": 262144, "rope_theta": 50000.0},
    "rope_scaling": {
        **{"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096},
        **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}


@dataclass(frozen=True)
class Target:
    path: str  # as a trainer can load it: the folder or Hub id that the server had
    vocab_size: int | None
    remote_code: bool
    nested_weights: bool  # Kimi-K2.5 keeps its text model under `language_model.`
    architectures: list[str] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)  # of the text model; empty where it is not known
    served_names: Sequence[str] = ()

    @property
    def layers(self) -> int | None:
        return self.config.get("num_hidden_layers")

    def overrides(self) -> list[str]:
        """The `model` keys of SpecForge's config. TorchSpec's have the same names."""
        keys = [f"model.target_model_path={self.path}"]
        if self.remote_code:
            keys.append("model.trust_remote_code=true")
        if self.nested_weights:
            keys.append("model.embedding_key=language_model.model.embed_tokens.weight")
            keys.append("model.lm_head_key=language_model.lm_head.weight")
        return keys


def find_target(settings: Settings, vocab_size: int | None, download: bool) -> Target:
    """From the model's config.json. Where that cannot be read, Kimi is known by its name."""
    identity = settings.identities[0]
    path = identity.get("model_path") or identity["model"]
    config = _read_config(path, download) or _config_by_name(" ".join([path, *settings.models]))
    text_config = config.get("text_config") or config
    return Target(
        path,
        vocab_size or text_config.get("vocab_size"),
        remote_code="auto_map" in config,
        nested_weights=config.get("model_type") == "kimi_k25",
        architectures=config.get("architectures") or [],
        config=text_config,
        served_names=settings.models,
    )


def local_folder(name: str | None) -> Path | None:
    """Where a model or a drafter is on this machine: `name` is its folder, or its id in the Hub's local cache."""
    import huggingface_hub

    with suppress(OSError, ValueError):  # neither a path nor an id
        if name and Path(name).is_dir():
            return Path(name)
        if name and isinstance(found := huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
            return Path(found).parent
    return None


def _read_config(model: str, download: bool) -> dict[str, Any] | None:
    """From this machine, else with `download` from the Hub."""
    import huggingface_hub

    try:
        if not (folder := local_folder(model)) and download:
            folder = Path(huggingface_hub.hf_hub_download(model, "config.json", etag_timeout=5)).parent
        config = folder and files.read_json(folder / "config.json")
    except Exception:  # no such id or no network: the caller names the cure
        return None
    return config if isinstance(config, dict) else None


def _config_by_name(names: str) -> dict[str, Any]:
    kimi = {"auto_map": {}, "text_config": _KIMI_CONFIG}
    if _WRAPPED_KIMI.search(names):
        return {**kimi, "model_type": "kimi_k25", "architectures": ["KimiK25ForConditionalGeneration"]}
    return {**kimi, "architectures": ["DeepseekV3ForCausalLM"]} if _KIMI.search(names) else {}


def require_one_model(settings: Mapping[Path, Settings]) -> None:
    """Each OUT must have an identity that the first OUT has too."""
    (first_out, first), *others = settings.items()
    for out, other in others:
        found = [differences(Identity(**a), Identity(**b)) for a in first.identities for b in other.identities]
        if all(found):
            raise UsageError(
                f"{one_line(out)} was not made by the model of {one_line(first_out)}: {one_line(found[0][0])}. "
                "A drafter learns one model, so export them apart. If it is the same model, pass --accept-changes."
            )
