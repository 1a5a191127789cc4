"""`--format messages`: whole conversations as text, for trainers that render a chat template themselves."""

from collections.abc import Iterable
from pathlib import Path

import orjson

from pipeline.core.records import Message, assistant_message
from pipeline.export.training_set import Contents, Options
from pipeline.store.schema import Record, conversation_of

DATA = "train.jsonl"


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    with (folder / DATA).open("wb") as file:
        for turns in conversations:
            file.write(orjson.dumps(as_messages(turns), option=orjson.OPT_APPEND_NEWLINE))


def as_messages(turns: list[Record]) -> dict[str, object]:
    """Return one conversation as a line of the export, with the model's replies among the prompt's messages."""
    messages: list[Message] = []
    generated = []  # the indexes of the model's own messages
    for record in turns:
        messages += orjson.loads(record["new_messages"])
        generated.append(len(messages))
        messages.append(assistant_message(record["reasoning"], record["content"], record["tool_calls"]))
    first = turns[0]
    return {
        "id": f"{first['dataset']}-{conversation_of(first)}",
        "dataset": first["dataset"],
        "messages": messages,
        "generated": generated,
        "tools": orjson.Fragment(first["tools"] or "[]"),
    }


def next_step(options: Options, contents: Contents) -> tuple[str, str]:
    advice = (
        "Some chat templates drop the reasoning when they render these messages, so look at a rendered row first. "
        "Then give your trainer this data set:"
    )
    return advice, f"datasets.load_dataset('json', data_files={str(options.to / DATA)!r})"
