"""Read another tool's file: each row's replies, and the prompt that they answer."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.rules.checks import prompt_text
from pipeline.sources.embedded_markup import split_think_block
from pipeline.sources.loading import refusing_unread_columns
from pipeline.sources.parsing import NOT_OBJECT, Reading, RowParser
from pipeline.sources.readers import read_rows
from pipeline.sources.transcript import (
    COMMON_COLUMNS,
    SourceRow,
    SourceTurn,
    Unusable,
    fields_of,
    listed,
    lower_keys,
    message_fields,
    reasoning_of,
    structured,
    text_of,
    turn_of,
)

ANSWER_KEYS = ("content", "response", "generation")
CONVERSATION_KEYS = ("conversations", "messages", "conversation")
_REASONING_KEYS = ("reasoning_content", "reasoning")
_GATEWAY_KEYS = ("request", "response")
_REPLY_KEYS = {"content", *_REASONING_KEYS}
_NOT_OF_THE_PROMPT = {*ANSWER_KEYS, *_REASONING_KEYS, "tool_calls", "finish_reason", "generated"}
_FINISH_REASONS = {  # other APIs' names for "stop" and "length"
    **dict.fromkeys(("end_turn", "stop_sequence", "eos", "eos_token", "tool_use", "function_call"), "stop"),
    "max_tokens": "length",
}
_EXPORTED_ID = re.compile(r".+-([0-9a-f]{24})(?:\.(\d{1,6}))?")


@dataclass(frozen=True)
class ForeignReply:
    reasoning: str
    content: str
    tool_calls: str | None  # JSON, in the shape that rows store
    finish_reason: str
    question: str | None  # the user message just before the reply, if the row has that message

    @property
    def cut(self) -> bool:
        return self.finish_reason == "length"


@dataclass(frozen=True)
class ForeignRow:
    place: str  # "line 7", or "row 7" of a Parquet file
    unreadable: str | None = None  # why the row cannot be read
    replies: list[ForeignReply] = field(default_factory=list)
    source: SourceRow = field(default_factory=dict)  # the row without its reply, as `run --input` reads it
    turns: str = "all"  # the `turns` setting under which the replies answer `source`
    is_conversation: bool = False  # True if the replies are turns of the messages, and not columns of their own
    exported_as: tuple[str, int] | None = None  # the prompt id and the sample, if `export` wrote the row
    shows_answer: bool = False  # True if the row has a column or a turn for an answer, even an empty answer
    columns: Sequence[str] = ()  # the row's column names, as the file spells them


def check_is_file(path: Path) -> None:
    if not path.is_file():
        cure = f"To check an output folder, use `validate --out {path}`." if path.is_dir() else "Check the path."
        raise UsageError(f"{path} is not a file. {cure}")


def read_foreign(path: Path, turns: str | None) -> Iterator[ForeignRow]:
    """Yield the rows of a file. `turns` says which assistant turns the model wrote; with None, each row decides."""
    for place, raw in read_rows(str(path.absolute()), {*ANSWER_KEYS, *_REASONING_KEYS, *CONVERSATION_KEYS}, None):
        if not isinstance(raw, dict):
            yield ForeignRow(place, str(raw) if isinstance(raw, Unusable) else NOT_OBJECT)
            continue
        try:
            yield replace(_foreign_row(place, raw, turns), columns=list(raw))
        except Unusable as error:
            yield ForeignRow(place, str(error), columns=list(raw))


class PromptReader:
    """Reads a row's prompt as `run` would, so that the prompt gets the same id."""

    def __init__(self, dataset: Dataset) -> None:
        self._parsers = {
            turns: RowParser(dataset.model_copy(update={"turns": turns}), keeps_answers=True)
            for turns in ("all", "first", "last")
        }

    def read(self, row: ForeignRow) -> Reading:
        """Return the row's prompt and transcript, or raise Unusable."""
        return self._parsers[row.turns].read(row.source)

    def text(self, row: ForeignRow) -> str:
        """Return the prompt as one text, which the row's replies are allowed to quote."""
        try:
            turns = self.read(row).transcript.turns
        except Unusable:
            return ""
        return prompt_text({"role": turn.role, "content": turn.text} for turn in turns)


def check_columns(paths: Sequence[Path], dataset: Dataset) -> None:
    """Raise UsageError if a row of these files has an unread column that may be part of its prompt, as `run` does."""
    reader = PromptReader(dataset)

    def readings(path: Path) -> Iterator[tuple[str, Reading]]:
        for row in read_foreign(path, dataset.turns):
            with suppress(Unusable):  # the audit reports such a row
                yield row.place, reader.read(row)

    for path in paths:
        for _ in refusing_unread_columns(str(path), readings(path)):
            pass


def _foreign_row(place: str, raw: dict[str, Any], turns: str | None) -> ForeignRow:
    raw = _of_gateway(lower_keys(raw)) or raw
    row = lower_keys(raw)
    source = {name: value for name, value in row.items() if name not in _NOT_OF_THE_PROMPT}
    key = next((name for name in CONVERSATION_KEYS if name in row), "messages")
    answer_key = next((name for name in ANSWER_KEYS if name in row), None)
    turns_of_request = _turns_of_request(row, key)
    if _REPLY_KEYS.isdisjoint(row):
        conversation = _conversation(place, row, source, key, turns)
        if answer_key is None or (conversation.replies and turns_of_request != "last"):
            return conversation
    answer = row[answer_key] if answer_key else None
    if answer_key != "content" and isinstance(answer, dict | list):  # a raw API reply, or several samples
        raise Unusable(f"{answer_key} is not text")
    message = {"role": "assistant", "content": answer, "tool_calls": row.get("tool_calls")}
    reply = _reply(row, turn_of(message), None)
    shows_answer = bool(reply.tool_calls) or any(name.strip().lower() in ANSWER_KEYS for name in raw)
    replies = [reply] if shows_answer or reply.cut else []
    return ForeignRow(place, None, replies, source, turns or turns_of_request, shows_answer=shows_answer)


def _of_gateway(row: SourceRow) -> dict[str, Any] | None:
    """Return a gateway's record, {request, response}, as one row that has the request's fields and the reply's.

    The response is a chat completion of OpenAI's API or a message of Anthropic's. Any other row gives None.
    """
    request, response = (fields_of(part.get("body", part)) for part in map(fields_of, map(row.get, _GATEWAY_KEYS)))
    if "messages" not in request or not response:
        return None
    choices = response.get("choices")
    choice = fields_of(choices[0]) if isinstance(choices, list) and choices else response
    if (message := fields_of(choice.get("message")) or response).get("role") != "assistant":
        raise Unusable("the response holds no reply")
    reply = {name: message.get(name) for name in ("content", "tool_calls", *_REASONING_KEYS)}
    reply["finish_reason"] = choice.get("finish_reason", choice.get("stop_reason"))
    asked = {name: request[name] for name in ("messages", *COMMON_COLUMNS) if name in request}
    return {**asked, **reply, "content": reply["content"] or "", "model": response.get("model", request.get("model"))}


def _turns_of_request(row: SourceRow, key: str) -> str:
    """Return the `turns` setting for a reply in a column of its own: "last" if the row has a history, else "all"."""
    try:
        roles = [turn_of(message).role for message in listed(row.get(key, []), key)]
    except Unusable:
        return "all"
    has_history = structured(row.get("history")) or ("assistant" in roles and roles[-1] != "assistant")
    return "last" if has_history else "all"


def _conversation(place: str, row: SourceRow, source: SourceRow, key: str, turns: str | None) -> ForeignRow:
    """Read a row whose replies are the assistant turns in its column `key`."""
    messages = [structured(message) for message in listed(row.get(key, []), key)]
    said = [turn_of(message) for message in messages]
    assistant = [index for index, turn in enumerate(said) if turn.role == "assistant"]
    if not assistant:
        return ForeignRow(place, source=source)
    is_export = isinstance(row.get("generated"), list)
    if turns is None:
        turns = "last" if len(assistant) > 1 and row.get("generated") == assistant[-1:] else "all"
    own = {"all": assistant, "first": assistant[:1], "last": assistant[-1:]}[turns]

    replies = []
    for index in own:
        fields = lower_keys(messages[index])
        if index == assistant[-1] and "finish_reason" in row:
            fields.setdefault("finish_reason", row["finish_reason"])
        question = said[index - 1].text if index and said[index - 1].role == "user" else None
        replies.append(_reply(fields, said[index], question))

    source = {**source, key: messages[: own[0]] if turns == "last" else list(map(_without_reasoning, messages))}
    exported = _EXPORTED_ID.fullmatch(str(row.get("id"))) if is_export else None
    exported_as = (exported[1], int(exported[2] or 0)) if exported else None
    return ForeignRow(place, None, replies, source, turns, True, exported_as, shows_answer=True)


def _without_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name.strip().lower() not in _REASONING_KEYS}


def _reply(fields: SourceRow, turn: SourceTurn, question: str | None) -> ForeignReply:
    separate = text_of(fields.get("reasoning_content") or fields.get("reasoning")) or reasoning_of(
        message_fields(fields)
    )
    reasoning, content = split_think_block(turn.text)
    if separate.strip() not in ("", reasoning.strip()):  # some tools keep the reasoning in both places
        reasoning, content = separate, turn.text
    return ForeignReply(reasoning, content, _tool_calls(fields, turn), _finish_reason(fields), question)


def _finish_reason(fields: SourceRow) -> str:
    written = fields.get("finish_reason", "stop")
    if isinstance(written, dict):  # SGLang's /generate returns {"type": "stop", ...}
        written = written.get("type")
    name = str(written).strip().lower()
    return _FINISH_REASONS.get(name, name)


def _tool_calls(fields: SourceRow, turn: SourceTurn) -> str | None:
    """Return a turn's tool calls as JSON. Arguments that the row holds as text stay exactly as the model wrote them."""
    declared = structured(fields.get("tool_calls"))
    is_declared = isinstance(declared, list) and len(declared) == len(turn.calls)
    calls = []
    for index, call in enumerate(turn.calls):
        written = _written_arguments(declared[index]) if is_declared else None
        function = {"name": call.name, "arguments": written or call.arguments or ""}
        calls.append({"id": call.id, "type": "function", "function": function})
    return json.dumps(calls) if calls else None


def _written_arguments(call: Any) -> str | None:
    function = call.get("function", call) if isinstance(call, dict) else None
    arguments = function.get("arguments") if isinstance(function, dict) else None
    return arguments if isinstance(arguments, str) else None
