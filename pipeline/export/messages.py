"""`--format messages`: whole conversations as text, for trainers that render a chat template themselves."""

from collections.abc import Iterable
from pathlib import Path

import orjson

from pipeline.core.histories import gist
from pipeline.core.records import Message
from pipeline.export.training_set import Contents, Options
from pipeline.store.schema import Record, conversation_of, histories, reply_of

DATA = "train.jsonl"


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    with (folder / DATA).open("wb") as file:
        for turns in conversations:
            file.writelines(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE) for line in as_messages(turns))


def as_messages(turns: list[Record]) -> list[dict[str, object]]:
    """Return a conversation as lines of the export, with the model's replies among the prompt's messages.

    A conversation is one line, unless a logged client went back in it. Each branch is then a line of its own, and every
    reply counts as generated in only one of them.
    """
    lines: list[dict[str, object]] = []
    replies: dict[int, Message] = {}  # the model's own messages in the current line, by index
    name = f"{turns[0]['dataset']}-{conversation_of(turns[0])}"
    for record, history in zip(turns, histories(turns), strict=True):
        if not lines or not _continues(history, replies):
            replies = {}
            lines.append({"id": f"{name}/{len(lines)}" if lines else name, "dataset": record["dataset"]})
        replies[len(history)] = reply_of(record)
        # A client may send a reply back without its reasoning, so the model's own message takes that place.
        messages = [replies.get(index) or history[index] for index in range(len(history) + 1)]
        lines[-1].update(messages=messages, generated=list(replies), tools=orjson.Fragment(record["tools"] or "[]"))
    return lines


def _continues(history: list[Message], replies: dict[int, Message]) -> bool:
    """Say whether the history still has each of these replies in its place, in whatever form."""
    return all(
        index < len(history) and (history[index] == reply or gist(history[index]) == gist(reply))
        for index, reply in replies.items()
    )


def next_step(options: Options, contents: Contents) -> tuple[str, list[str]]:
    advice = (
        "Some chat templates drop the reasoning when they render these messages, so look at a rendered row first. "
        "Then give your trainer this data set:"
    )
    return advice, [f"datasets.load_dataset('json', data_files={str(options.to / DATA)!r})"]
