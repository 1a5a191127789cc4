"""Read the records of traffic logs: find where each logger keeps the request, and skip records with no prompt."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pipeline.core.records import Prompt
from pipeline.sources import agent_traces
from pipeline.sources.transcript import (
    SourceRow,
    Unusable,
    are_messages,
    decoded,
    fields_of,
    levels,
    role_of,
    structured,
)

# Logs and batch files keep a request under one of these keys.
WRAPPERS = ("body", "request", "request_body", "params", "responses_create_params", "input", "kwargs", "obj")
HISTORY_ELSEWHERE = ("previous_response_id", "cachedcontent")
NOT_A_CHAT = "not a chat request"
_LANGFUSE_FIELDS = ("traceid", "htmlpath", "bookmarked")
_LANGFUSE_STEPS = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")
_LITELLM_CHAT = re.compile(r"a?(completion|responses|generate_content\w*)|anthropic_messages")
_OTHER_CALL = re.compile(r"embedding|moderation|rerank|tokenize|image|audio|transcription|speech|(v1/|text_)completion")
_OTEL_MESSAGES = "gen_ai.input.messages"
_OTEL_COLUMNS = ("attributes", _OTEL_MESSAGES, f"attributes.{_OTEL_MESSAGES}")
_OTEL_FIELDS = {_OTEL_MESSAGES: "messages", "gen_ai.tool.definitions": "tools", "gen_ai.system_instructions": "system"}
# The columns that tell what kind of record a row is.
MARKERS = {"type", "url", "endpoint", "call_type", *HISTORY_ELSEWHERE, *_LANGFUSE_FIELDS, *_OTEL_COLUMNS}
MARKERS.update(agent_traces.MARKERS)
_LOSS_MARKS = ("(litellm_truncated ", "redacted-by-litellm", "<truncated due to size exceeding", "@@@langfuseMedia:")


class OneMessage(Unusable):
    """The row is one message of a chat, so no row of its file is a whole prompt."""


def check_not_one_message(row: SourceRow) -> None:
    is_session = {"sessionid", "uuid", "message"} <= row.keys() or row.get("type") == "session_meta"
    if is_session or {"assistant", "tool"} & {role_of(row), role_of(row.get("message")), role_of(row.get("payload"))}:
        raise OneMessage(
            "each row is one message, as in an agent's session file. Such a file lacks the system prompt and the "
            "tools. The server's request log has them, so use that log, or write one row of `messages` for each chat."
        )


def as_request(row: SourceRow) -> SourceRow | None:
    """Return an agent's or a logger's record with its request in the usual columns, or None for any other row."""
    if MARKERS.isdisjoint(row):
        return None
    if trajectory := agent_traces.as_trajectory(row):
        return trajectory
    address = str(row.get("url", row.get("endpoint", "")))
    call = str(row.get("call_type", address if address.startswith("/") or "/v1/" in address else ""))
    if (call and _OTHER_CALL.search(call)) or (row.get("type") in _LANGFUSE_STEPS and "input" in row):
        raise Unusable(NOT_A_CHAT)
    if call and _LITELLM_CHAT.fullmatch(call):
        sent = fields_of(row.get("proxy_server_request"))
        request = {**fields_of(row.get("model_parameters")), **fields_of(sent.get("body", sent))}
        return row | {name: value for name, value in request.items() if value}
    if "input" in row and (row.get("type") == "GENERATION" or not row.keys().isdisjoint(_LANGFUSE_FIELDS)):
        value = row["input"]
        if isinstance(value, str) and value.startswith('"'):  # an export encodes even text as JSON
            value = next(iter(listed), value) if isinstance(listed := structured(f"[{value}]"), list) else value
        return row | {"input": [structured(value)] if role_of(structured(value)) else value}
    return _span_as_request(row) if any(map(row.get, _OTEL_COLUMNS)) else None


def _span_as_request(row: SourceRow) -> SourceRow | None:
    """Return an OpenTelemetry span with its request in the usual columns. Its attributes may be nested or flat."""
    attributes = structured(row.get("attributes"))
    if isinstance(attributes, list):
        attributes = _plain_fields(attributes)
    span = {name.removeprefix("attributes."): value for name, value in row.items()} | fields_of(attributes)
    request = {column: structured(span[name]) for name, column in _OTEL_FIELDS.items() if name in span}
    if isinstance(parts := request.get("system"), list):
        request["system"] = [fields_of(part).get("content", part) for part in parts]
    # `column` may name the attribute, so the messages stay under that name too.
    return row | request | {_OTEL_COLUMNS[-1]: request["messages"]} if "messages" in request else None


def with_spans_unpacked(rows: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield the rows with their places. An OpenTelemetry collector writes batches, and each span in them is a row."""
    for place, row in rows:
        if not isinstance(row, dict) or "resourceSpans" not in row:
            yield place, row
            continue
        scopes = (scope for resource in _items(row, "resourcespans") for scope in _items(resource, "scopespans"))
        for number, span in enumerate((span for scope in scopes for span in _items(scope, "spans")), 1):
            is_chat = any(fields_of(pair).get("key") == _OTEL_MESSAGES for pair in _items(span, "attributes"))
            yield f"{place}, span {number}", span if is_chat else Unusable(NOT_A_CHAT)


def _items(parent: Any, name: str) -> list[Any]:
    """Return the list in `parent` under this name. OpenTelemetry's protocol, OTLP, leaves out an empty list."""
    return items if isinstance(items := fields_of(parent).get(name), list) else []


def _plain_fields(pairs: list[Any]) -> dict[str, Any]:
    """Turn OTLP's list of keys and values into an ordinary object."""
    return {str(pair.get("key")): _plain_value(pair.get("value")) for pair in map(fields_of, pairs)}


def _plain_value(typed: Any) -> Any:
    """Turn an OTLP value, which is wrapped in the name of its type as in {"intValue": "3"}, into an ordinary value."""
    kind, value = next(iter(fields_of(typed).items()), (None, None))
    if kind == "kvlistvalue":
        return _plain_fields(_items(value, "values"))
    if kind == "arrayvalue":
        return [_plain_value(item) for item in _items(value, "values")]
    return decoded(value, "an attribute") if kind == "intvalue" else value


def check_is_chat(row: SourceRow, key: str, is_logged: bool) -> None:
    """Raise Unusable for a request whose history the server kept, and for the logged arguments of a function."""
    if any(map(row.get, HISTORY_ELSEWHERE)):
        raise Unusable("it continues a conversation whose earlier turns are not in the row")
    if is_logged and not isinstance(value := structured(row[key]), str) and not are_messages(value):
        raise Unusable(NOT_A_CHAT)


def check_whole(prompt: Prompt, row: SourceRow) -> None:
    """Raise Unusable if a logger has cut or redacted a text that would be sent."""
    texts = [prompt.tools or ""]
    for exchange in prompt.exchanges:
        for message in exchange.messages:
            texts += message["content"], str(message.get("tool_calls", ""))
        texts += [result.content for result in exchange.results]
    sent = "\n".join(texts)
    # SGLang cuts a long text to 1,024 characters, three dots and 1,024 more, wherever in the row that text is.
    values = chain.from_iterable(levels([*map(structured, row.values())])) if len(sent) > 2000 and "..." in sent else ()
    is_cut = any(isinstance(value, str) and len(value) == 2051 and value[1024:1027] == "..." for value in values)
    if is_cut or any(map(sent.__contains__, _LOSS_MARKS)):
        raise Unusable("a logger has cut or redacted its text")
