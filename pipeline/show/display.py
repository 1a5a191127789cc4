"""Turn a stored conversation or a reject into labelled pieces of text for the report, and into lines for `show`."""

import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import orjson

from pipeline.core.histories import POSITION
from pipeline.core.records import Message, Origin, Reject
from pipeline.core.text import one_line, printable
from pipeline.planning.lookup import Found
from pipeline.rules import checks
from pipeline.rules.secrets import masked
from pipeline.store.schema import Record

INDENT = "    "


@dataclass(frozen=True)
class Piece:
    """A text to show, with its label. All text in `show` and the report passes through here, which masks secrets."""

    label: str
    unmasked: str
    in_loss: bool = False

    @property
    def text(self) -> str:
        return masked(self.unmasked)


def tools_of(turns: list[Record]) -> list[Piece]:
    """Return the tools that the model was offered, with one tool on each line."""
    if not turns[0]["tools"]:
        return []
    lines = (orjson.dumps(tool.get("function", tool)).decode() for tool in orjson.loads(turns[0]["tools"]))
    return [Piece("tools", "\n".join(lines))]


def context_of(record: Record) -> list[Piece]:
    """Return the messages that were added to the conversation before this turn."""
    pieces = []
    for message in orjson.loads(record["new_messages"]):
        label = {"tool": "tool result", "assistant": "assistant, from the source"}.get(message["role"], message["role"])
        if POSITION in message:
            label += f", which the client now sent as message {message[POSITION] + 1}"
        lines = [message.get("content"), *map(_call, message.get("tool_calls") or [])]
        pieces.append(Piece(label, "\n".join(filter(None, lines))))
    return pieces


def reply_of(record: Record) -> list[Piece]:
    calls = orjson.loads(record["tool_calls"] or "[]")
    texts = [("reasoning", record["reasoning"]), ("answer", record["content"])]
    texts += [("tool call", _call(call)) for call in calls]
    return [Piece(label, text, in_loss=True) for label, text in texts if text.strip()]


def of_reject(reject: Reject) -> list[Piece]:
    meanings: dict[str, str] = {str(reason): meaning for reason, meaning in checks.MEANINGS.items()}
    why = dict.fromkeys([meanings.get(reject.reason), reject.detail])
    texts = {
        "why": "\n".join(filter(None, why)),
        "last message": reject.last_message,
        "reasoning": reject.reasoning,
        "answer": reject.content,
    }
    return [Piece(label, text) for label, text in texts.items() if text]


def _call(call: Message) -> str:
    return f"{call['function']['name']}({call['function']['arguments']})"


def lines_of(found: Found, width: int | None) -> Iterator[str]:
    """Yield the lines that `show` prints for a conversation. With a `width`, long lines are wrapped.

    Headings start at the margin and all other text is indented, so nothing that a model wrote can pass for a heading.
    """
    yield f"=== {one_line(found.full_id)}: {_state(found)}"
    if found.turns:
        yield from _pieces(tools_of(found.turns), width)
    for record in found.turns:
        yield from _pieces(context_of(record), width)
        yield f"--- turn {record['turn']}: {_figures(record)}"
        yield from _pieces(reply_of(record), width)
    if reject := found.reject:
        yield f"--- turn {reject.turn}: rejected as {one_line(reject.reason)}, on {one_line(reject.server)}"
        yield from _pieces(of_reject(reject), width)
    yield ""


def _state(found: Found) -> str:
    if not found.turns:
        return "rejected"
    ending = found.turns[-1]["ending"] or "not finished"
    return ending if found.is_in_shard else f"{ending}, still in a journal"


def _figures(record: Record) -> str:
    output, reasoning = record["completion_tokens"], record["reasoning_tokens"]
    figures = [f"{record['prompt_tokens']:,} prompt tokens"]
    if record["thinking"] and reasoning is not None:
        figures += [f"{reasoning:,} reasoning", f"{output - reasoning:,} answer"]
    else:
        figures.append(f"{output:,} output")
    if not record["thinking"]:
        figures.append("thinking off")
    if record["finish_reason"] == "length":
        figures.append("truncated")
    if record["origin"] != Origin.GENERATED:
        figures.append(record["origin"])
    return ", ".join(figures)


def _pieces(pieces: Iterable[Piece], width: int | None) -> Iterator[str]:
    for piece in pieces:
        yield f"{one_line(piece.label)}:"
        for line in printable(piece.text.strip("\n")).split("\n"):
            wrapped = textwrap.wrap(line, width - len(INDENT), break_on_hyphens=False) if width else [line]
            yield from (INDENT + part if part else "" for part in wrapped or [""])
