"""glaive-function-calling-v2: a `system` text that holds the tools, and a `chat` text that holds the turns."""

import json
import re
from typing import Any

from pipeline.sources.transcript import Call, SourceRow, SourceTurn, Transcript, Unusable, call_of, text_of

_TURN = re.compile(r"(?:\A\s*|(?<!\n)(?:\r?\n){2,})(USER|ASSISTANT|FUNCTION RESPONSE):[ ]?")
_ROLES = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')
_ARGUMENTS = re.compile(r""""arguments"\s*:\s*'?\s*""")
_TOOL = re.compile(r'\{\s*"')
_SPACE = re.compile(r"\s*")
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
    while position < len(text):
        try:
            tool, position = _DECODER.raw_decode(text, position)
        except (ValueError, RecursionError):
            raise Unusable("a tool in system is not valid JSON") from None
        tools.append(tool)
        position = space.end() if (space := _SPACE.match(text, position)) else position
    return text[: first.start()].rstrip().removesuffix(" -"), tools


def _turn(role: str, text: str) -> SourceTurn:
    text = text.rstrip().removesuffix("<|endoftext|>").rstrip()
    if role != "assistant":
        return SourceTurn(role, text)
    prose, *calls = text.split("<functioncall>")
    return SourceTurn(role, prose.rstrip(), tuple(map(_call, calls)))


def _call(text: str) -> Call:
    """The call as a whole is not valid JSON, so its name and its arguments are searched for separately."""
    name = found[1] if (found := _NAME.search(text)) else ""
    if not (start := _ARGUMENTS.search(text)):
        return call_of({"name": name})
    try:
        arguments, _ = _DECODER.raw_decode(text[start.end() :].replace("\\'", "'"))
    except (ValueError, RecursionError):
        return Call(name, None)
    return call_of({"name": name, "arguments": arguments})
