"""How a row's `new_messages` give the history that the model saw for that row.

Usually a turn only adds messages after the previous reply. But a logged client may also go back: it asks again, takes
another branch, or rewrites an earlier message such as its system prompt. A new message then has the key "position".
The message replaces the one at that index of the history, and the messages after it in the list follow from there. In
every case the history ends with the last of the new messages.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson

from pipeline.core.families import THINK
from pipeline.core.records import Message

POSITION = "position"


def next_history(before: Sequence[Message], new_messages: Sequence[Message]) -> list[Message]:
    """Return a turn's history. `before` is the previous turn's history, followed by that turn's reply."""
    history, end = list(before), len(before)
    for message in new_messages:
        if POSITION in message:
            end, message = message[POSITION], {key: value for key, value in message.items() if key != POSITION}
        history[end : end + 1] = [message]
        end += 1
    return history[:end]


def changed_places(before: Sequence[object], history: Sequence[object]) -> Iterator[tuple[int, dict[str, int]]]:
    """Yield the index of each message that `next_history` needs, with the key that the message must be given, if any.

    The two sequences hold anything that is equal for equal messages, such as their hashes.
    """
    end = len(before)
    for index, message in enumerate(history):
        if index >= len(before) or before[index] != message or index == len(history) - 1:
            yield index, {} if index == end else {POSITION: index}
            end = index + 1


def gist(message: Message) -> bytes:
    """Return what is left of a message in whatever form a client sends it back.

    Clients drop a reply's reasoning or put it into the content, trim its white space, give its calls new ids, and write
    their arguments anew.
    """
    content = message["content"].rpartition(THINK.end)[2] if message["role"] == "assistant" else message["content"]
    calls = [(call["function"]["name"], arguments_of(call)) for call in message.get("tool_calls", ())]
    return orjson.dumps([message["role"], content.strip(), calls], option=orjson.OPT_SORT_KEYS)


def arguments_of(call: Message) -> Any:
    """Return a tool call's arguments, parsed if they are JSON text."""
    arguments = call["function"].get("arguments")
    with suppress(ValueError):
        return orjson.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments
