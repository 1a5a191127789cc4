"""Split /generate's text into reasoning, answer and tool calls: by the server's parsers, or here behind a router."""

import json
import re
from contextlib import suppress
from typing import Any

import orjson

from pipeline.records import Failure
from pipeline.server.connection import Connection

OPEN, CLOSE = "<think>", "</think>"
KIMI_CALLS = "<|tool_calls_section_begin|>"
DEADLINE = 60
_KIMI_CALL = re.compile(
    r"<\|tool_call_begin\|>\s*(?:functions\.)?(\S+?):\d+\s*<\|tool_call_argument_begin\|>\s*(.*?)\s*<\|tool_call_end\|>",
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


def split_calls(content: str) -> tuple[str, Calls]:
    """Kimi's markers, and the <tool_call> JSON of Qwen3."""
    if KIMI_CALLS in content and (calls := _KIMI_CALL.findall(content)):
        return content.partition(KIMI_CALLS)[0], calls
    with suppress(ValueError, KeyError, TypeError):
        if parsed := [json.loads(call) for call in _JSON_CALL.findall(content)]:
            calls = [(str(call["name"]), json.dumps(call["arguments"], ensure_ascii=False)) for call in parsed]
            return content.partition("<tool_call>")[0].strip(), calls
    return content, []


class Splitter:
    """A finished generation is never lost to a failed split: what the server does not answer is split here."""

    def __init__(self, connection: Connection, reasoning_parser: str | None, tool_parser: str | None) -> None:
        self._connection = connection
        self._parsers = {"reasoning_parser": reasoning_parser, "tool_call_parser": tool_parser}

    async def reasoning(self, text: str) -> tuple[str, str]:
        if reply := await self._ask("/separate_reasoning", "reasoning_parser", {"text": text}):
            return reply.get("reasoning_text") or "", reply.get("text") or ""
        return split_reasoning(text)

    async def calls(self, content: str, tools: str) -> tuple[str, Calls]:
        body = {"text": content, "tools": orjson.Fragment(tools)}
        if reply := await self._ask("/parse_function_call", "tool_call_parser", body):
            calls = [(call["name"], call["parameters"]) for call in reply["calls"]]
            return (reply.get("normal_text") or "") if calls else content, calls
        return split_calls(content)

    async def _ask(self, path: str, parser: str, body: dict[str, Any]) -> Any:
        if not self._parsers[parser]:
            return None
        try:
            return await self._connection.post(path, {**body, parser: self._parsers[parser]}, DEADLINE)
        except Failure as failure:
            if failure.status in (404, 405):
                self._parsers[parser] = None
            return None
