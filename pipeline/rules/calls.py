"""Find tool calls in a model's raw text, and read them from the JSON that a row stores."""

import re
from collections.abc import Sequence

import orjson

from pipeline.core.families import KIMI_CALLS, TOOL_MARKUPS, ToolMarkup, any_of


def _start_pattern(markup: ToolMarkup, *markers: str | None) -> str:
    """Return a regular expression for these start markers of `markup`, where what follows them looks like a call."""
    lookahead = f"(?={markup.followed_by})" if markup.followed_by else ""
    return "|".join(re.escape(marker) + lookahead for marker in markers if marker)


_WITH_BOTH_ENDS = [markup for markup in TOOL_MARKUPS if markup.call_start and markup.call_end]
_CALL_START = re.compile("|".join(_start_pattern(markup, markup.call_start) for markup in _WITH_BOTH_ENDS))
_CALL_END = re.compile(any_of(markup.call_end for markup in _WITH_BOTH_ENDS))
# Matches the sign of a tool call in any model's markup. If a markup has no start marker, its end marker is the sign.
MARKS = re.compile(
    "|".join(
        _start_pattern(markup, markup.call_start, markup.section_start) or any_of([markup.call_end])
        for markup in TOOL_MARKUPS
    )
)
# Kimi-K2 writes a running number before each call's arguments, and Kimi-K3 writes it as an attribute.
_CALL_NUMBER = re.compile(rf'\d+\s*(?={any_of([KIMI_CALLS.arguments_start])})|index="\d+"')

# A reply loops if this many of its calls repeat an earlier call. Fewer repeats may be wanted, as when a die is rolled.
REPEATS = 32


def written(text: str) -> list[str]:
    """Return each complete call in raw text. Running numbers are removed, so that equal calls have equal text."""
    pieces = (_CALL_END.split(piece, maxsplit=1) for piece in _CALL_START.split(text)[1:])
    return [_CALL_NUMBER.sub("", call, count=1) for call, *after_end in pieces if after_end]


def parsed(tool_calls: str) -> list[tuple[str, str]]:
    """Return the name and the arguments of each call in a row's `tool_calls` column."""
    return [(call["function"]["name"], call["function"]["arguments"]) for call in orjson.loads(tool_calls)]


def keep_repeating(calls: Sequence[object]) -> bool:
    """Say whether so many of a reply's calls are duplicates that the reply is a loop."""
    return len(calls) - len(set(calls)) >= REPEATS


def count_undeclared(tool_calls: str | None, tools: str | None) -> int:
    """Count the calls that name a tool which the prompt does not declare. Both arguments are JSON columns of a row."""
    if not tool_calls:
        return 0
    declared = {tool["function"]["name"] for tool in orjson.loads(tools or "[]")}
    return sum(name not in declared for name, _ in parsed(tool_calls))
