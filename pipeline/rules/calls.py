"""Tool calls, as a model marks them in its text and as a row stores them."""

import re
from collections.abc import Sequence

import orjson

# Kimi, Hermes and Qwen, and DeepSeek's two markups. Kimi and DeepSeek put a section around their calls.
_CALL_START = r"<\|tool_call_begin\|>|<tool_call>|<｜tool▁call▁begin｜>|<｜DSML｜invoke"
_CALL_END = r"<\|tool_call_end\|>|</tool_call>|<｜tool▁call▁end｜>|</｜DSML｜invoke>"
MARKS = re.compile(rf"{_CALL_START}|<\|tool_calls_section_begin\|>|<｜tool▁calls▁begin｜>|<｜DSML｜|<\|call\|>")
_KIMI_CALL_NUMBER = re.compile(r"\d+\s*(?=<\|tool_call_argument_begin\|>)")

REPEATS = 32  # calls that an earlier call of the same reply has made already. Fewer may be rolls of a die.


def written(text: str) -> list[str]:
    """The complete calls in raw text, without the number that Kimi gives each."""
    pieces = (re.split(_CALL_END, piece, maxsplit=1) for piece in re.split(_CALL_START, text)[1:])
    return [_KIMI_CALL_NUMBER.sub("", call, count=1) for call, *after_end in pieces if after_end]


def parsed(tool_calls: str) -> list[tuple[str, str]]:
    """The name and the arguments of each call in a row's JSON."""
    return [(call["function"]["name"], call["function"]["arguments"]) for call in orjson.loads(tool_calls)]


def keep_repeating(calls: Sequence[object]) -> bool:
    return len(calls) - len(set(calls)) >= REPEATS


def count_undeclared(tool_calls: str | None, tools: str | None) -> int:
    """How many of a row's calls name a tool that its prompt does not declare. Both are the row's JSON columns."""
    if not tool_calls:
        return 0
    declared = {tool["function"]["name"] for tool in orjson.loads(tools or "[]")}
    return sum(name not in declared for name, _ in parsed(tool_calls))
