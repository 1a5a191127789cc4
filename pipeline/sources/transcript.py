"""The one shape of a source's conversation, and the functions that read the messages of each known API into it."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

SourceRow = dict[str, Any]  # keys in lower case, nulls left out
MAX_DEPTH = 64
SYSTEM_COLUMNS = "system", "system_prompt", "system_message", "instructions", "systeminstruction", "system_instruction"
TOOL_COLUMNS = ("tools", "functions", "function", "available_tools")
COMMON_COLUMNS = (*SYSTEM_COLUMNS, *TOOL_COLUMNS, "history")
_MEDIA = re.compile(
    r"(input_)?(image|img|picture|photo|screenshot|audio|video|attachment)s?([_ ]?(ur[li]|path|file|id|base64|\d+)s?)?"
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "ai", "bot", "model", "bing", "bard"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
# The keys of an object that holds one question and its answer.
_QUESTION_KEYS = ("user", "human", "question", "query", "input")
_ANSWER_KEYS = ("assistant", "bot", "gpt", "answer", "response", "output")
_NOT_OF_A_PAIR = ("role", "from", "content", "text", "prompt", "instruction", "context")
_TEXT_PARTS = ("text", "input_text", "output_text")
REASONING_PARTS = ("reasoning", "thinking", "redacted_thinking")
_CALL_PARTS = ("tool_use", "tool_call")


class Unusable(Exception):
    """The row must be skipped. The message gives the reason, and skipped rows are counted by that reason."""


class Call(NamedTuple):
    name: str
    arguments: str | None  # a JSON object, or None if the source's arguments are damaged
    id: str | None = None


class SourceTurn(NamedTuple):
    role: str  # system, user, assistant or tool
    text: str
    calls: tuple[Call, ...] = ()
    answers: str | None = None  # the id or name of the call that a tool result answers, if the source says
    reasoning: str = ""  # of an assistant's turn


class Transcript(NamedTuple):
    turns: Sequence[SourceTurn]
    tools: Sequence[Any] = ()
    columns: Sequence[str] = ()  # the columns that were read, besides the one that identified the format
    is_text: bool = False  # whether the source has the prompt as text, and not as messages


def lower_keys(value: dict[str, Any]) -> SourceRow:
    return {key.strip().lower(): item for key, item in value.items() if item is not None}


def decoded(value: Any, what: str) -> Any:
    """Parse `value` if it is text, as in a CSV cell. `what` names the value in the reason for skipping the row."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise Unusable(f"{what} is not valid JSON") from None


def structured(value: Any) -> Any:
    """Return the list or object that `value` holds as JSON text, or else `value` itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def fields_of(value: Any) -> SourceRow:
    """Return the fields of an object, which may be JSON text. Any other value has no fields."""
    return lower_keys(value) if isinstance(value := structured(value), dict) else {}


def listed(value: Any, what: str) -> list[Any]:
    if not isinstance(value := decoded(value, what), list):
        raise Unusable(f"{what} is not a list")
    return value


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if isinstance(content, dict):
        content = lower_keys(content).get("parts", content)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        fields = lower_keys(part) if isinstance(part, dict) else {"text": part}
        kind, text = _kind(fields) or "text", fields.get("text", fields.get("value"))
        if kind not in _TEXT_PARTS or not isinstance(text, str):
            raise Unusable("content is not text" + ("" if kind == "text" else f" ({kind:.30})"))
        texts.append(text)
    return "".join(texts)


@lru_cache(maxsize=4096)
def is_media(name: str) -> bool:
    """Return whether a column or a message's field of this name holds media, or points at it."""
    return bool(_MEDIA.fullmatch(name))


def check_no_media(fields: SourceRow) -> None:
    for name in filter(is_media, fields):
        if str(fields[name]).lower() not in ("", "[]", "{}", "0", "false", "nan", "none"):
            raise Unusable(f"content is not text ({name:.30})")


def result_text(content: Any) -> str:
    """Return a tool's result as text. Structured data becomes JSON."""
    are_parts = isinstance(content, list) and all(map(_kind, content))
    is_data = isinstance(content, dict | bool | list) and not are_parts
    return json.dumps(content, ensure_ascii=False, default=str) if is_data else text_of(content)


def calls_of(value: Any) -> tuple[Call, ...]:
    """Read one tool call or a list of calls, which may be JSON text. Text that is not JSON gives a damaged call."""
    with suppress(Unusable):
        value = decoded(value, "a call")
        return tuple(call_of(decoded(call, "a call")) for call in (value if isinstance(value, list) else [value]))
    return (Call("", None),)


def call_of(value: Any) -> Call:
    outer = lower_keys(value) if isinstance(value, dict) else {}
    fields = lower_keys(outer["function"]) if isinstance(outer.get("function"), dict) else outer
    written = fields.get("input" if _kind(fields) == "tool_use" else "arguments")
    try:
        arguments = decoded(written or {}, "arguments")
        text = json.dumps(arguments, ensure_ascii=False, allow_nan=False) if isinstance(arguments, dict) else None
    except (Unusable, ValueError, TypeError, RecursionError):
        text = None
    call_id = outer.get("call_id" if _kind(outer) == "function_call" else "id")
    return Call(str(fields.get("name", "")), text, None if call_id is None else str(call_id))


def are_messages(value: Any) -> bool:
    fields = lower_keys(value[0]) if isinstance(value, list) and value and isinstance(value[0], dict) else {}
    return "role" in fields or "from" in fields or isinstance(fields.get("parts"), list) or bool(_pair(fields))


def role_of(message: Any) -> str | None:
    """Return a message's role, or None if the value is not a message or its role is unknown."""
    return _ROLES.get(_written_role(message_fields(message))) if isinstance(message, dict) else None


def turn_of(message: Any) -> SourceTurn:
    """Read one message as OpenAI, ShareGPT or Gemini writes it."""
    return _turn(message_fields(message))


def turns_of(messages: Iterable[Any]) -> list[SourceTurn]:
    """Read a list of messages, which may also hold pairs of question and answer, and Responses API items."""
    turns: list[SourceTurn] = []
    for message in messages:
        if plain := _plain_turn(message):
            turns.append(plain)
            continue
        fields = message_fields(message)
        if isinstance(content := fields.get("content"), list) and "tool_result" in map(_kind, content):
            results = (lower_keys(part) for part in content if _kind(part) == "tool_result")  # Anthropic's API
            turns += [_result(part.get("content"), part.get("tool_use_id")) for part in results]
            if rest := [part for part in content if _kind(part) != "tool_result"]:
                turns.append(_turn({**fields, "content": rest}))
        elif "role" in fields or "from" in fields:
            turns.append(_turn(fields))
        elif (item := _kind(fields)) == "function_call":  # Consecutive calls belong to one assistant turn.
            said = turns.pop() if turns and turns[-1].role == "assistant" else SourceTurn("assistant", "")
            turns.append(said._replace(calls=(*said.calls, call_of(fields))))
        elif item == "function_call_output":
            turns.append(_result(fields.get("output"), fields.get("call_id")))
        elif item != "reasoning":
            turns += _pair(fields) or [_turn(fields)]
    return turns


def _plain_turn(message: Any) -> SourceTurn | None:
    """Read a message that has only a role and a text. Most messages are such, and this way is much faster."""
    if not isinstance(message, dict) or len(message) != 2:
        return None
    role, text = _ROLES.get(str(message.get("role", message.get("from")))), message.get("content", message.get("value"))
    return SourceTurn(role, text) if role in ("system", "user", "assistant") and isinstance(text, str) else None


def _written_role(fields: SourceRow) -> str:
    return str(fields.get("role", fields.get("from", ""))).strip().lower()


def transcript_of(row: SourceRow, turns: list[SourceTurn], columns: Sequence[str] = ()) -> Transcript:
    """Return `turns`, which came from `columns`, with the system prompt and the tools in the row's other columns."""
    read = list(columns)
    for column in filter(row.__contains__, SYSTEM_COLUMNS):
        if not any(turn.role == "system" for turn in turns):
            if (system := text_of(row[column])).strip():
                turns = [SourceTurn("system", system), *turns]
            read.append(column)
    tools: Any = []
    for column in filter(row.get, TOOL_COLUMNS):
        if not tools:
            tools = decoded(row[column], "tools") or []
            read.append(column)
    return Transcript(turns, tools if isinstance(tools, list) else [tools], read)


def question_of(row: SourceRow, text: str, columns: Sequence[str] = ()) -> Transcript:
    """Return a transcript of one user message, after the row's `history` of messages or of [question, answer] pairs."""
    turns, history = [SourceTurn("user", text)], structured(row.get("history"))
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        history = [{"user": text_of(question), "assistant": text_of(answer)} for question, answer in history]
    if history == [] or are_messages(history):
        turns, columns = [*turns_of(history), *turns], [*columns, "history"]
    return transcript_of(row, turns, columns)._replace(is_text=True)


def levels(value: Any) -> Iterator[list[Any]]:
    """Yield a list of the values at each depth of a nested value, from the outside in."""
    level = [value]
    while level:
        yield level
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))]
        level = [child for nest in nests for child in nest]


def check_depth(value: Any) -> None:
    if any(islice(levels(value), MAX_DEPTH, None)):
        raise Unusable(f"nested more than {MAX_DEPTH} levels deep")


def _kind(part: Any) -> str | None:
    """Return the `type` of a content part or of a Responses API item."""
    kind = lower_keys(part).get("type") if isinstance(part, dict) else None
    return None if kind is None else str(kind).lower()


def message_fields(message: Any) -> SourceRow:
    if not isinstance(message, dict) and not isinstance(message := decoded(message, "a message"), dict):
        raise Unusable("a message is not an object")
    fields = lower_keys(message)
    if isinstance(parts := fields.get("parts"), list) and "content" not in fields:  # Gemini's and OpenTelemetry's
        return {"role": "user", **fields, "content": [_typed_part(part) for part in parts]}
    return fields


def _typed_part(part: Any) -> Any:
    """Return a part of Gemini's or OpenTelemetry's `parts` as Anthropic's API writes it."""
    if not isinstance(part, dict):
        return part
    if _kind(part) == "tool_call_response":
        content = part.get("response", part.get("result"))
        return {"type": "tool_result", "content": content, "tool_use_id": part.get("id")}
    if _kind(part):
        return {"text": part.get("content"), **part}
    fields = {key.replace("_", ""): value for key, value in lower_keys(part).items()}
    if isinstance(call := fields.get("functioncall"), dict):
        return {**call, "type": "tool_use", "input": lower_keys(call).get("args")}
    if isinstance(result := fields.get("functionresponse"), dict):
        result = lower_keys(result)
        answers = result.get("id", result.get("name"))
        return {"type": "tool_result", "content": result.get("response"), "tool_use_id": answers}
    return {**fields, "type": "thinking" if fields.get("thought") else "text"}


def _pair(fields: SourceRow) -> list[SourceTurn]:
    """Return the turns of an object such as {"user": ..., "bot": ...}, or none if the question's key is unclear."""
    texts = {key: value for key, value in fields.items() if isinstance(value, str)}
    questions = [key for key in (*_QUESTION_KEYS, *_NOT_OF_A_PAIR) if key in texts]
    answer = next((texts[key] for key in _ANSWER_KEYS if key in texts), None)
    if len(questions) != 1 or questions[0] in _NOT_OF_A_PAIR or (answer is None and len(texts) > 1):
        return []
    system = [SourceTurn("system", texts["system"])] if "system" in texts else []
    return [*system, SourceTurn("user", texts[questions[0]]), SourceTurn("assistant", answer or "")]


def _turn(fields: SourceRow) -> SourceTurn:
    written = _written_role(fields)
    if (role := _ROLES.get(written)) is None:
        raise Unusable(f"unknown role {written!r:.30}" if written else "a message has no role")
    content = fields["content"] if "content" in fields else fields.get("value", fields.get("text"))
    if not content and "system_prompt" in fields:  # SWE-agent keeps the text of its system message there.
        content = fields["system_prompt"]
    if role == "call":
        return SourceTurn("assistant", "", calls_of(content))
    if role == "tool":
        (listed_id, *_) = ids if isinstance(ids := fields.get("tool_call_ids"), list) and ids else [None]  # SWE-agent's
        return _result(content, fields.get("tool_call_id", listed_id or fields.get("name")))
    if role != "assistant":
        check_no_media(fields)
        return SourceTurn(role, text_of(content))
    declared = fields.get("tool_calls") or fields.get("function_call")
    calls = calls_of(declared) if declared else ()
    reasoning = reasoning_of(fields)
    if isinstance(content, list):
        for part in (lower_keys(part) for part in content if _kind(part) in _CALL_PARTS):
            calls += calls_of(part.get("value", part))
        content = [part for part in content if _kind(part) not in (*_CALL_PARTS, *REASONING_PARTS)]
    return SourceTurn(role, text_of(content), calls, reasoning=reasoning)


def reasoning_of(fields: SourceRow) -> str:
    """Return the reasoning that an assistant's message holds in a field of its own, or in parts of its content."""
    content = fields.get("content")
    parts = (
        [lower_keys(part) for part in content if _kind(part) in REASONING_PARTS] if isinstance(content, list) else []
    )
    texts = [part.get("thinking", part.get("text", part.get("value"))) for part in parts]
    separate = fields.get("reasoning_content") or fields.get("reasoning")
    return separate if isinstance(separate, str) else "".join(text for text in texts if isinstance(text, str))


def _result(content: Any, answers: Any) -> SourceTurn:
    return SourceTurn("tool", result_text(content), answers=None if answers is None else str(answers))
