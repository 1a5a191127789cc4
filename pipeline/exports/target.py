"""The model that made the data, and what a trainer has to be told about it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.identity import Identity, differences
from pipeline.core.text import one_line
from pipeline.store.settings import Settings

_KIMI = re.compile(r"kimi.?k2", re.IGNORECASE)
_KIMI_K25 = re.compile(r"kimi.?k2.?5", re.IGNORECASE)


@dataclass(frozen=True)
class Target:
    path: str  # as a trainer can load it: the folder or Hub id that the server had
    vocab_size: int | None
    remote_code: bool
    nested_weights: bool  # Kimi-K2.5 keeps its text model under `language_model.`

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
    if config := _read_config(path, download):
        return Target(
            path,
            vocab_size or (config.get("text_config") or config).get("vocab_size"),
            remote_code="auto_map" in config,
            nested_weights=config.get("model_type") == "kimi_k25",
        )
    names = " ".join([path, *settings.models])
    return Target(path, vocab_size, remote_code=bool(_KIMI.search(names)), nested_weights=bool(_KIMI_K25.search(names)))


def _read_config(model: str, download: bool) -> dict[str, Any] | None:
    """From the model's folder, else from the Hub's local cache, else with `download` from the Hub."""
    import huggingface_hub

    try:
        path = Path(model, "config.json")
        if not path.exists():
            found = huggingface_hub.hf_hub_download(model, "config.json", etag_timeout=5, local_files_only=not download)
            path = Path(found)
        config = files.read_json(path)
    except Exception:  # no such folder, no such id or no network: --target-vocab-size is the cure for each
        return None
    return config if isinstance(config, dict) else None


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
