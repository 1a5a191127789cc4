"""Find the sampling settings that SGLang's chat endpoint adds by itself, so that /generate can be sent the same.

The chat endpoint takes `top_k`, `min_p` and `repetition_penalty` from the model's generation_config.json, unless the
server was started with `--sampling-defaults openai`. /generate never does so, and no endpoint reports the values.
"""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import orjson

from pipeline.core.config import Generation

MODEL_KEYS = ("top_k", "min_p", "repetition_penalty")
# The chat endpoint uses these values if nothing else sets them. So --preferred-sampling-params affects only /generate.
CHAT_DEFAULTS = {
    "top_k": -1,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}
RECORDED_AS = "model_defaults"  # the key in a row's `sampling`
UNREAD = "applied by the server"


@cache
def read_model_defaults(model_path: str | None, tokenizer: str | None) -> dict[str, Any] | None:
    """Return the settings in the model's generation_config.json, or None if that file cannot be read here.

    `model_path` is the folder or Hub id that the server names, and `tokenizer` is the user's --tokenizer.
    """
    for name in filter(None, (model_path, tokenizer)):
        try:
            file = _find(name, "generation_config.json")
            if file:
                config = orjson.loads(file.read_bytes())
                return {key: config[key] for key in MODEL_KEYS if config.get(key) is not None}
            # A folder with only the tokenizer's files does not show that the model has no such file.
            if name == model_path or _find(name, "config.json"):
                return {}
        except Exception:  # The cure is the same for a wrong name, no permission, no network and a damaged file.
            continue
    return None


def _find(model: str, file_name: str) -> Path | None:
    """Return a file of a model's folder or Hub repository, or None if the model has no such file."""
    import huggingface_hub

    if Path(model).is_dir():
        return next((path for path in Path(model).iterdir() if path.name == file_name), None)
    try:
        return Path(huggingface_hub.hf_hub_download(model, file_name, etag_timeout=5))
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None


def sampling_record(generation: Generation, model_defaults: Mapping[str, Any] | None) -> str:
    """Return the JSON for a row's `sampling`: the config's settings, and the model's defaults that they leave in force.

    `model_defaults` is None if the server applied defaults that could not be read here.
    """
    unset = [key for key in MODEL_KEYS if key not in generation.extra_body]
    if model_defaults is None:
        used: object = UNREAD if unset else None
    else:
        used = {key: model_defaults[key] for key in unset if key in model_defaults}
    if not used:
        return generation.sampling
    return json.dumps({**json.loads(generation.sampling), RECORDED_AS: used}, sort_keys=True)
