"""Whole conversations as text, for trainers that render a chat template themselves."""

from itertools import takewhile
from pathlib import Path

import orjson

from pipeline.exports.base import Conversations, Export
from pipeline.records import Message, assistant_message
from pipeline.store.schema import Record

DATA = "train.jsonl"


def write(folder: Path, conversations: Conversations, export: Export) -> None:
    def fits(record: Record) -> bool:
        """Text cannot be cut: a template would close the turn, and teach the drafter to stop in mid-sentence."""
        return record["finish_reason"] != "length" and record["seq_len"] <= (export.max_length or record["seq_len"])

    with (folder / DATA).open("wb") as file:
        for turns in conversations:
            kept = list(takewhile(fits, turns))
            export.dropped += len(turns) - len(kept)
            export.take(kept)
            if kept:
                file.write(orjson.dumps(_row(kept), option=orjson.OPT_APPEND_NEWLINE))


def _row(turns: list[Record]) -> dict[str, object]:
    messages: list[Message] = []
    generated = []
    for record in turns:
        messages += orjson.loads(record["new_messages"])
        generated.append(len(messages))
        messages.append(assistant_message(record["reasoning"], record["content"], record["tool_calls"]))
    first = turns[0]
    row = {"id": f"{first['dataset']}-{first['prompt_id']}", "dataset": first["dataset"], "messages": messages}
    return {**row, "generated": generated, "tools": orjson.Fragment(first["tools"] or "[]")}


def advice(export: Export) -> tuple[str, str]:
    lead = (
        "Warning: some chat templates drop the reasoning when they render these messages. Kimi-K2.5's renders a "
        "finished answer as <think></think>ANSWER. Prefer --format speculators or specforge. Otherwise look at a "
        "rendered row first, and give your trainer this data set:"
    )
    return lead, f"datasets.load_dataset('json', data_files={str(export.to / DATA)!r})"
