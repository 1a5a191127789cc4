"""Split /generate's text into reasoning, answer and tool calls: by the server's parsers, or here behind a router."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

import orjson
from pydantic import BaseModel, JsonValue

from pipeline.client.chat import json_text
from pipeline.client.connection import Connection, parse

OPEN, CLOSE = "<think>", "</think>"
KIMI_CALLS = "<|tool_calls_section_begin|>"
_KIMI_CALL = re.compile(
    r"<\|tool_call_begin\|>\s*(?:(?:functions\.)?([^\s<|]+):)?\d+\s*<\|tool_call_argument_begin\|>\s*(.*?)\s*<\|tool_call_end\|>",
    re.S,
)
_JSON_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.S)

Calls = list[tuple[str, str]]  # name, arguments


def split_reasoning(text: str) -> tuple[str, str]:
    if not text.lstrip().startswith(OPEN):
        return "", text
    reasoning, closed, content = text.lstrip().removeprefix(OPEN).partition(CLOSE)
    if closed:
        return reasoning, content
    reasoning, marker, calls = reasoning.partition(KIMI_CALLS)  # Kimi may call a tool without closing the block
    return reasoning, marker + calls


def split_calls(content: str, tools: str = "[]") -> tuple[str, Calls]:
    """Kimi's markers, and the <tool_call> JSON of Qwen3."""
    named = ((name or _tool_for(arguments, tools), arguments) for name, arguments in _KIMI_CALL.findall(content))
    if KIMI_CALLS in content and (calls := [(name, arguments) for name, arguments in named if name]):
        return content.partition(KIMI_CALLS)[0], calls
    with suppress(ValueError, KeyError, TypeError):
        if parsed := [json.loads(call) for call in _JSON_CALL.findall(content)]:
            calls = [(str(call["name"]), json.dumps(call["arguments"], ensure_ascii=False)) for call in parsed]
            return content.partition("<tool_call>")[0].strip(), calls
    return content, []


def _tool_for(arguments: str, tools: str) -> str | None:
    """Kimi may give a call only a number. SGLang then takes the first tool whose parameters fit the arguments best."""
    functions = [tool["function"] for tool in json.loads(tools)]
    if len(functions) == 1:
        return functions[0]["name"]
    with suppress(ValueError, AttributeError):
        keys = json.loads(arguments).keys()
        parameters = {each["name"]: (each.get("parameters") or {}).get("properties") or {} for each in functions}
        scores = {name: len(keys & known) - len(keys - known) for name, known in parameters.items() if known}
        return max((name for name in scores if scores[name] >= 0), key=scores.__getitem__, default=None)
    return None


class _Separated(BaseModel):
    reasoning_text: str | None = None
    text: str | None = None


class _ParsedCall(BaseModel):
    name: str
    parameters: JsonValue


class _Parsed(BaseModel):
    normal_text: str | None = None
    calls: list[_ParsedCall]


@dataclass(frozen=True)
class Splitter:
    """Asks the server's parsers by name. Where a name is None, as behind a router, the text is split here."""

    connection: Connection
    reasoning_parser: str | None
    tool_parser: str | None

    async def reasoning(self, text: str) -> tuple[str, str]:
        if not self.reasoning_parser:
            return split_reasoning(text)
        body = {"text": text, "reasoning_parser": self.reasoning_parser}
        reply = parse(_Separated, await self.connection.post("/separate_reasoning", body, None), "a split text")
        return reply.reasoning_text or "", reply.text or ""

    async def calls(self, content: str, tools: str) -> tuple[str, Calls]:
        if not self.tool_parser:
            return split_calls(content, tools)
        body = {"text": content, "tools": orjson.Fragment(tools), "tool_call_parser": self.tool_parser}
        reply = parse(_Parsed, await self.connection.post("/parse_function_call", body, None), "a list of calls")
        if not reply.calls:
            return content, []
        return reply.normal_text or "", [(call.name, json_text(call.parameters)) for call in reply.calls]
