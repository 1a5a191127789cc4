"""Turn a request into its prompt's token ids with a local copy of the model's tokenizer, exactly as SGLang does."""

import copy
import json
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from pipeline.client.request import Request

_loading = threading.Lock()


class NoExactIds(Exception):
    """A route cannot give the server's exact token ids. The message says what to install or change."""


_STANDARD_TYPES = {
    "bool": "boolean",
    "dict": "object",
    "double": "number",
    "float": "number",
    "int": "integer",
    "list": "array",
    "str": "string",
    "tuple": "array",
}


@dataclass(frozen=True)
class ToolStyle:
    """How one version of SGLang rewrites a tool's schema for the chat template. The probe tries each style."""

    fills_in_strict: bool = False  # Such a version also puts the keys in its own order.
    adds_defer_loading: bool = False
    renames_types: bool = False

    def applied(self, tool: dict[str, Any]) -> dict[str, Any]:
        defaults = {"description": None, "name": None, "parameters": None}
        given = {key: value for key, value in tool["function"].items() if key in (*defaults, "strict")}
        if self.fills_in_strict:
            function = {**defaults, "strict": False, **given}
        else:
            function = given | {key: value for key, value in defaults.items() if key not in given}
        if self.renames_types:
            function["parameters"] = _with_standard_types(function["parameters"])
        rewritten: dict[str, Any] = {"type": "function", "function": function}
        if self.adds_defer_loading:
            rewritten["defer_loading"] = None
        return rewritten


SGLANG_0_5_23 = ToolStyle(adds_defer_loading=True, renames_types=True)
STYLES = (
    ToolStyle(),  # SGLang 1.0.1
    SGLANG_0_5_23,
    ToolStyle(fills_in_strict=True),  # SGLang 0.5.9
    ToolStyle(fills_in_strict=True, adds_defer_loading=True),
)


def _with_standard_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_with_standard_types(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    renamed = {key: _with_standard_types(value) for key, value in schema.items()}
    if isinstance(name := schema.get("type"), str):
        renamed["type"] = _STANDARD_TYPES.get(name.lower(), name)
    return renamed


class Renderer:
    """A model's tokenizer and chat template. It may be used from several threads."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        with _loading:
            self._tokenizer = _load(name, trust_remote_code)
        self._lock = threading.Lock()
        self.tool_style = ToolStyle()

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def render(self, request: Request) -> tuple[list[int], str]:
        """Return the prompt's token ids, and the last few characters of the prompt's text."""
        # SGLang gives the template each call's arguments as an object.
        messages = copy.deepcopy(list(request.messages))
        for message in messages:
            for call in message.get("tool_calls", ()):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        text = self.text(replace(request, messages=messages))
        return self.encode(text), text[-32:]

    def text(self, request: Request, add_generation_prompt: bool = True) -> str:
        """Return the text that the chat template makes of the request's messages."""
        tools = [self.tool_style.applied(tool) for tool in json.loads(request.tools)] if request.tools else None
        effort = request.generation.extra_body.get("reasoning_effort")
        switches = ({"reasoning_effort": effort} if effort else {}) | request.template_kwargs
        with self._lock:
            return self._tokenizer.apply_chat_template(
                list(request.messages),
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **switches,
            )

    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, with no BOS or EOS token added."""
        with self._lock:
            # The keyword is passed only if needed. Kimi's tokenizer adds no tokens, and is slower with any keyword.
            adds_tokens = bool(self._tokenizer.encode(""))
            return list(self._tokenizer.encode(text, **({"add_special_tokens": False} if adds_tokens else {})))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        with self._lock:
            return self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens)


@cache
def _load(name: str, trust_remote_code: bool) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        import transformers
    except ImportError:
        raise NoExactIds("This needs a local tokenizer. Install it: pip install transformers jinja2 tiktoken") from None
    try:
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:  # transformers has no error type of its own for this.
        if "trust_remote_code" in str(error):
            raise NoExactIds(
                f"The tokenizer {name} has code of its own. To let it run, pass --trust-remote-code."
            ) from None
        raise NoExactIds(
            f"The tokenizer {name} cannot be loaded here ({(str(error).splitlines() or [''])[0][:200]}). Pass "
            "--tokenizer with the model's Hub id, or a folder that holds its tokenizer files."
        ) from None
