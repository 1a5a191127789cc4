"""A source's conversation in one shape, and the pieces from which each format builds it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

SourceRow = dict[str, Any]  # keys in lower case, nulls left out
MAX_DEPTH = 64
TOOL_COLUMNS = ("tools", "functions", "function")
COMMON_COLUMNS = ("system", "system_prompt", *TOOL_COLUMNS, "image", "images", "audio", "audios", "video", "videos")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}


class Unusable(Exception):
    """A row is skipped. The message is its reason, and rows are counted by it."""


@dataclass(frozen=True, slots=True)
class Call:
    name: str
    arguments: str | None  # JSON of an object; None where the source's is damaged
    id: str | None = None


@dataclass(frozen=True, slots=True)
class Turn:
    role: str  # system, user, assistant or tool
    text: str
    calls: tuple[Call, ...] = ()
    answers: str | None = None  # of a tool turn: the id or name of its call, where the source gives one


@dataclass(frozen=True, slots=True)
class Transcript:
    turns: Sequence[Turn]
    tools: Sequence[Any] = ()


def lower_keys(value: dict[str, Any]) -> SourceRow:
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def decoded(value: Any, what: str) -> Any:
    """CSV cells, and some Parquet columns, hold JSON as text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise Unusable(f"{what} is not valid JSON") from None


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value := decoded(value, what), list):
        raise Unusable(f"{what} is not a list")
    return value


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        fields = lower_keys(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type", "text")).lower()
        if kind not in ("text", "input_text", "output_text") or not isinstance(fields.get("text"), str):
            raise Unusable("content is not text" + ("" if kind == "text" else f" ({kind:.30})"))
        texts.append(fields["text"])
    return "".join(texts)


def call_of(value: Any) -> Call:
    outer = lower_keys(value) if isinstance(value, dict) else {}
    fields = lower_keys(outer["function"]) if isinstance(outer.get("function"), dict) else outer
    try:
        arguments = decoded(fields.get("arguments") or {}, "arguments")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False) if isinstance(arguments, dict) else None
    except (Unusable, ValueError, TypeError, RecursionError):
        text = None
    return Call(str(fields.get("name", "")), text, str(outer["id"]) if "id" in outer else None)


def turn_of(message: Any) -> Turn:
    """One message, in OpenAI's spelling or ShareGPT's."""
    if not isinstance(message := decoded(message, "a message"), dict):
        raise Unusable("a message is not an object")
    fields = lower_keys(message)
    written = str(fields.get("role", fields.get("from", ""))).strip().lower()
    if (role := _ROLES.get(written)) is None:
        raise Unusable(f"unknown role {written!r:.30}" if written else "a message has no role")
    content = fields.get("content", fields.get("value", fields.get("text")))
    if role == "call":
        return Turn("assistant", "", _calls(content))
    if role == "tool":
        text = json.dumps(content, ensure_ascii=False, default=str) if _is_data(content) else text_of(content)
        answers = fields.get("tool_call_id", fields.get("name"))
        return Turn(role, text, answers=None if answers is None else str(answers))
    calls = fields.get("tool_calls") or fields.get("function_call")
    return Turn(role, text_of(content), _calls(calls) if calls and role == "assistant" else ())


def _is_data(content: Any) -> bool:
    if isinstance(content, list):
        return not all(isinstance(part, dict) and "type" in lower_keys(part) for part in content)
    return isinstance(content, dict | bool)


def _calls(value: Any) -> tuple[Call, ...]:
    try:
        value = decoded(value, "a call")
        return tuple(call_of(decoded(call, "a call")) for call in (value if isinstance(value, list) else [value]))
    except Unusable:
        return (Call("", None),)


def transcript_of(row: SourceRow, turns: Sequence[Turn]) -> Transcript:
    """`turns`, with what the row's other columns add: a system prompt and tools."""
    for column in COMMON_COLUMNS[-6:]:
        if row.get(column):
            raise Unusable(f"content is not text ({column})")
    system = text_of(row.get("system", row.get("system_prompt")))
    if system.strip() and not any(turn.role == "system" for turn in turns):
        turns = [Turn("system", system), *turns]
    tools = decoded(next((row[column] for column in TOOL_COLUMNS if row.get(column)), []), "tools") or []
    return Transcript(turns, tools if isinstance(tools, list) else [tools])


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        nests = [item for item in level if isinstance(item, dict | list)]
        if not (level := [child for item in nests for child in (item.values() if isinstance(item, dict) else item)]):
            return
    raise Unusable(f"nested more than {MAX_DEPTH} levels deep")
