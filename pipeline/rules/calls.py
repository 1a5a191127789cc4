"""Tool calls, as a model marks them in its text and as a row stores them."""

import re
from collections.abc import Sequence

import orjson

# What opens and closes one call: for Kimi-K2, for Hermes, Qwen and GLM, in DeepSeek's two markups, and for Kimi-K3.
_CALL_START = r"<\|tool_call_begin\|>|<tool_call>|<｜tool▁call▁begin｜>|<｜DSML｜invoke|<\|open\|>call\s+\w+="
_CALL_END = r"<\|tool_call_end\|>|</tool_call>|<｜tool▁call▁end｜>|</｜DSML｜invoke>|<\|close\|>call"
_OTHER_MARKS = (
    r"<\|tool_calls_section_begin\|>|<｜tool▁calls▁begin｜>|<｜DSML｜",  # the sections of Kimi-K2 and DeepSeek
    r"<\|call\|>",  # gpt-oss
    # These count only with the start of a call after them, so that a reply may name the marker.
    r"<\|open\|>tools<\|sep\|>\s*<\|",  # Kimi-K3
    r"<minimax:tool_call>\s*<invoke",
    r"\[TOOL_CALLS\](?:\s*\[\s*\{|\w+(?:\[ARGS\]|\{))",  # Mistral
    r"<\|python_tag\|>\s*\{",  # Llama 3
)
MARKS = re.compile("|".join([_CALL_START, *_OTHER_MARKS]))
_KIMI_CALL_NUMBER = re.compile(r'\d+\s*(?=<\|tool_call_argument_begin\|>)|index="\d+"(?=<\|sep\|>)')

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
