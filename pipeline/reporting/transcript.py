"""A stored conversation, or a reject, as labelled pieces of text. The report and `show` both display these."""

from dataclasses import dataclass

import orjson

from pipeline.core.records import Message, Reject
from pipeline.rules import checks
from pipeline.store.schema import Record


@dataclass(frozen=True)
class Piece:
    label: str
    text: str
    in_loss: bool = False


def tools_of(turns: list[Record]) -> list[Piece]:
    """The tools that were offered, one on each line."""
    if not turns[0]["tools"]:
        return []
    lines = (orjson.dumps(tool.get("function", tool)).decode() for tool in orjson.loads(turns[0]["tools"]))
    return [Piece("tools", "\n".join(lines))]


def context_of(record: Record) -> list[Piece]:
    """The messages that were added to the conversation before this turn."""
    pieces = []
    for message in orjson.loads(record["new_messages"]):
        label = {"tool": "tool result", "assistant": "assistant, from the source"}.get(message["role"], message["role"])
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
