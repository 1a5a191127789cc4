"""Split a model's raw text into reasoning, answer and tool calls, without the server's parsers.

That works for a plain answer after think tags, and for the tool calls of Kimi-K2 and Qwen3.
"""

import json
import re
from contextlib import suppress

from pipeline.core.families import KIMI_CALLS, TAGGED_CALLS, THINK_TAGS, any_of

PLAIN_THINK_TAGS = tuple(tags for tags in THINK_TAGS if tags.answer_is_plain)
_KIMI_SECTION = re.compile(any_of([KIMI_CALLS.opener]))
_KIMI_CALL = re.compile(
    rf"{any_of([KIMI_CALLS.call_start])}\s*(?:(?:functions\.)?([^\s<|]+):)?\d+\s*"
    rf"{any_of([KIMI_CALLS.arguments_start])}\s*(.*?)\s*{any_of([KIMI_CALLS.call_end])}",
    re.S,
)
_TAGGED_CALL = re.compile(f"{any_of([TAGGED_CALLS.call_start])}(.*?){any_of([TAGGED_CALLS.call_end])}", re.S)

Calls = list[tuple[str, str]]  # the name and the arguments of each call


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and the rest of the text. The reasoning is empty unless the text opens with a think tag."""
    tags = next((tags for tags in PLAIN_THINK_TAGS if text.lstrip().startswith(tags.start)), None)
    if not tags:
        return "", text
    reasoning, closed, content = text.lstrip().removeprefix(tags.start).partition(tags.end)
    if not closed and (section := _KIMI_SECTION.search(reasoning)):  # Kimi may call a tool without the closing tag.
        return reasoning[: section.start()], reasoning[section.start() :]
    return reasoning, content


def split_calls(content: str, tools: str = "[]") -> tuple[str, Calls]:
    """Return the answer and the tool calls that follow it. If no call can be read, all of `content` is the answer."""
    named = ((name or _tool_for(arguments, tools), arguments) for name, arguments in _KIMI_CALL.findall(content))
    section = _KIMI_SECTION.search(content)
    if section and (calls := [(name, arguments) for name, arguments in named if name]):
        return content[: section.start()], calls
    with suppress(ValueError, KeyError, TypeError):
        if parsed := [json.loads(call) for call in _TAGGED_CALL.findall(content)]:
            calls = [(str(call["name"]), json.dumps(call["arguments"], ensure_ascii=False)) for call in parsed]
            return _TAGGED_CALL.split(content)[0].strip(), calls
    return content, []


def _tool_for(arguments: str, tools: str) -> str | None:
    """Return the tool whose parameters fit the arguments best, as SGLang does when Kimi omits a call's name."""
    functions = [tool["function"] for tool in json.loads(tools)]
    if len(functions) == 1:
        return functions[0]["name"]
    with suppress(ValueError, AttributeError):
        keys = json.loads(arguments).keys()
        parameters = {each["name"]: (each.get("parameters") or {}).get("properties") or {} for each in functions}
        scores = {name: len(keys & known) - len(keys - known) for name, known in parameters.items() if known}
        return max((name for name in scores if scores[name] >= 0), key=scores.__getitem__, default=None)
    return None
