"""A prompt's token ids from the model's own tokenizer, rendered as SGLang renders them."""

import copy
import json
import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from pipeline.server.request import Request

SAMPLING_DEFAULTS = ("top_k", "min_p", "repetition_penalty")  # chat takes them from generation_config.json
_loading = threading.Lock()


class NoExactIds(Exception):
    """The message says what to install or change."""


_ALIASES = {
    **{"bool": "boolean", "dict": "object", "double": "number", "float": "number", "int": "integer"},
    **{"list": "array", "str": "string", "tuple": "array"},
}


@dataclass(frozen=True)
class ToolStyle:
    """How SGLang rewrites a tool before its template sees it. It differs by version, so the probe tries each."""

    fills_in_strict: bool = False  # and puts the keys in its own order
    adds_defer_loading: bool = False
    renames_types: bool = False

    def applied(self, tool: dict[str, Any]) -> dict[str, Any]:
        given = tool["function"]
        known = {
            "description": None,
            "name": None,
            "parameters": None,
            **({"strict": False} if self.fills_in_strict else {}),
        }
        kept = {key: value for key, value in given.items() if key in (*known, "strict")}
        function = {**known, **kept} if self.fills_in_strict else {**kept, **known, **kept}
        if self.renames_types:
            function["parameters"] = _with_standard_types(function["parameters"])
        return {
            "type": "function",
            "function": function,
            **({"defer_loading": None} if self.adds_defer_loading else {}),
        }


# SGLang 1.0.1, 0.5.23, 0.5.9, and the mixture of the last two.
STYLES = (ToolStyle(), ToolStyle(False, True), ToolStyle(True, False), ToolStyle(True, True))


def _with_standard_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_standard_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _ALIASES.get(value.lower(), value)
        if key == "type" and isinstance(value, str)
        else _with_standard_types(value)
        for key, value in schema.items()
    }


class Renderer:
    def __init__(self, name: str, trust_remote_code: bool) -> None:
        with _loading:
            self._tokenizer, self.sampling_defaults = _load(name, trust_remote_code)
        self._lock = threading.Lock()
        self.tool_style = ToolStyle()

    def render(self, request: Request) -> tuple[list[int], str]:
        """The ids, and the end of the text."""
        messages = copy.deepcopy(list(request.messages))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        effort = request.generation.extra_body.get("reasoning_effort")
        with self._lock:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=request.tools and [self.tool_style.applied(tool) for tool in json.loads(request.tools)],
                tokenize=False,
                add_generation_prompt=True,
                **{**({"reasoning_effort": effort} if effort else {}), **request.template_kwargs},
            )
            # Kimi's tokenizer takes another, slower path when it is given any keyword.
            plain = {"add_special_tokens": False} if self._tokenizer.encode("") else {}
            return list(self._tokenizer.encode(text, **plain)), text[-32:]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        with self._lock:
            return self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)


@cache
def _load(name: str, trust_remote_code: bool) -> tuple[Any, dict[str, Any]]:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import transformers
    except ImportError:
        raise NoExactIds("Install the tokenizer extra: pip install '.[tokenizer]' in the checkout.") from None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers has no error type of its own for this
        if "trust_remote_code" in str(error):
            raise NoExactIds(
                f"The tokenizer {name} has code of its own. To let it run, pass --trust-remote-code."
            ) from None
        raise NoExactIds(
            f"The tokenizer {name} cannot be loaded here ({(str(error).splitlines() or [''])[0][:200]}). Pass "
            "--tokenizer with the model's Hub id, or a folder that holds its tokenizer files."
        ) from None
    defaults = {}
    with suppress(OSError, ValueError):
        defaults = transformers.GenerationConfig.from_pretrained(name).to_diff_dict()
    return tokenizer, {key: defaults[key] for key in SAMPLING_DEFAULTS if defaults.get(key) is not None}
