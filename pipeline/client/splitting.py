"""Split the text from /generate into reasoning, answer and tool calls.

SGLang's own parsers do this where they can be reached. A router does not forward their endpoints, so behind a router
the text is split by core/reply_text.py.
"""

from dataclasses import dataclass

import orjson
from pydantic import BaseModel, JsonValue

from pipeline.client.chat import json_text
from pipeline.client.connection import Connection, parse
from pipeline.core.reply_text import Calls, split_calls, split_reasoning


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
    """Splits text with the server's parsers. If a parser's name is None, as behind a router, the text is split here."""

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
