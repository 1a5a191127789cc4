"""Read glaive-function-calling-v2, whose `system` text holds the tools and whose `chat` text holds the turns."""

import json
import re
from typing import Any

from pipeline.sources.transcript import Call, SourceRow, SourceTurn, Transcript, Unusable, call_of, text_of

_TURN = re.compile(r"(?:\A\s*|(?<!\n)(?:\r?\n){2,})(USER|ASSISTANT|FUNCTION RESPONSE):[ ]?")
_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_ARGUMENTS = re.compile(r""""arguments"\s*:\s*'?\s*""")
_TOOL = re.compile(r'\{\s*"')
_NOT_SPACE = re.compile(r"\S")
_DECODER = json.JSONDecoder(strict=False)


def parse(row: SourceRow, key: str) -> Transcript:
    lead_in, tools = _system(text_of(row.get("system")))
    before, *pieces = _TURN.split(text_of(row[key]))
    if before.strip():
        raise Unusable("chat does not start with USER:")
    turns = [_turn(_ROLES[label], text) for label, text in zip(pieces[::2], pieces[1::2], strict=True)]
    return Transcript([SourceTurn("system", lead_in), *turns] if lead_in else turns, tools, ["system"])


def _system(text: str) -> tuple[str, list[Any]]:
    text = text.strip().removeprefix("SYSTEM:").strip()
    if not (first := _TOOL.search(text)):
        return text, []
    tools, position = [], first.start()
    while start := _NOT_SPACE.search(text, position):
        try:
            tool, position = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            raise Unusable("a tool in system is not valid JSON") from None
        tools.append(tool)
    return text[: first.start()].rstrip().removesuffix(" -"), tools


def _turn(role: str, text: str) -> SourceTurn:
    text = text.rstrip().removesuffix("<|endoftext|>").rstrip()
    if role != "assistant":
        return SourceTurn(role, text)
    prose, *calls = text.split("<functioncall>")
    return SourceTurn(role, prose.rstrip(), tuple(map(_call, calls)))


def _call(text: str) -> Call:
    """Read a call. Its text is not valid JSON, so the name and the arguments are searched for separately."""
    name = found[1] if (found := _NAME.search(text)) else ""
    start = _ARGUMENTS.search(text)
    try:
        arguments = _DECODER.raw_decode(text[start.end() :].replace("\\'", "'"))[0] if start else None
    except (ValueError, RecursionError):
        return Call(name, None)
    return call_of({"name": name, "arguments": arguments})
