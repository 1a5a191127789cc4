"""holdout.jsonl: the prompts of an export that the drafter never sees, so that `measure` can judge it on them."""

from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, Field, ValidationError, field_validator

from pipeline.core import files
from pipeline.core.config import Generation
from pipeline.core.errors import UsageError
from pipeline.core.histories import POSITION, changed_places, next_history
from pipeline.core.records import Exchange, Message, Prompt
from pipeline.rules.redaction import without_credentials
from pipeline.sources.readers import read_rows
from pipeline.store.gate import Gate
from pipeline.store.schema import Record, histories

FILE = "holdout.jsonl"
_SAMPLING = ("temperature", "top_p", "max_tokens", "extra_body")


class Step(BaseModel):
    """One request of a held-out conversation. `measure` sends the messages unchanged, as the job or the client did."""

    messages: list[Message] = Field(min_length=1)
    tools: list[Any] | None = None
    generation: Generation

    @field_validator("messages")
    @classmethod
    def _are_text(cls, messages: list[Message]) -> list[Message]:
        if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
            raise ValueError("each message needs a role and a content")
        if not all(isinstance(position := message.get(POSITION, 0), int) and position >= 0 for message in messages):
            raise ValueError("a position must be a whole number")
        return messages


class HeldOut(Step):
    """A line of holdout.jsonl: a conversation's first request, and its later requests."""

    id: str
    dataset: str
    conversation_key: str | None = None  # covers the later user turns too; earlier releases did not write it
    # Each later step holds only what differs from the step before it, as core/histories.py describes. The recorded
    # reply to the step before is among those messages. A step without `tools` has the tools of the step before.
    later_steps: list[Step] | None = None

    def steps(self) -> Iterator[Step]:
        """Yield every request of the conversation, each with its whole history and its tools."""
        step: Step = self
        yield step
        for later in self.later_steps or ():
            tools = step.tools if later.tools is None else later.tools
            step = later.model_copy(update={"messages": next_history(step.messages, later.messages), "tools": tools})
            yield step


def read(name: str) -> list[HeldOut]:
    """Return the lines of a holdout.jsonl, or an empty list if the file is not a holdout."""
    held_out: list[HeldOut] = []
    for place, row in read_rows(name, ("messages",), None):
        if not held_out and not (isinstance(row, dict) and row.keys() >= {"dataset", "messages", "generation"}):
            break
        try:
            held_out.append(HeldOut.model_validate(row))
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"])) or "the line"
            raise UsageError(
                f"{name}, {place}: {key} is not as `export --holdout` writes it. Fix that line, or export again."
            ) from None
    return held_out


def of_export(path: Path) -> Path:
    """Return the holdout.jsonl that --holdout-from names. `path` is an export or the file itself."""
    file = path / FILE if path.is_dir() else path
    if file.suffix.lower() != ".jsonl" or not file.is_file() or not read(str(file)):
        raise UsageError(f"--holdout-from {path} has no {FILE}. Name an export that was made with --holdout.")
    return file


def copy_allowed(source: Path, target: Path, gate: Gate, stored_ids: Container[str]) -> int:
    """Copy an earlier holdout.jsonl without the prompts that are barred now, and return how many are left."""
    lines = read(str(source))
    allowed = [_without_credentials(line) for line in lines if not _is_barred(line, gate, line.id in stored_ids)]
    if allowed == lines:
        files.copy(source, target)
    elif allowed:
        target.write_text("".join(line.model_dump_json(exclude_none=True) + "\n" for line in allowed), "utf-8")
    return len(allowed)


def _is_barred(line: HeldOut, gate: Gate, is_stored: bool) -> bool:
    steps = [line, *(line.later_steps or ())]
    tools = orjson.dumps([tool for step in steps for tool in step.tools or ()]).decode()
    prompt = Prompt(line.id, tuple(Exchange(tuple(step.messages)) for step in steps), tools)
    return bool(gate.bars_prompt(line.dataset, prompt, is_stored))


def _without_credentials(line: HeldOut) -> HeldOut:
    generation = line.generation.model_copy(update={"extra_body": without_credentials(line.generation.extra_body)})
    return line.model_copy(update={"generation": generation})


def line(dataset: str, turns: Sequence[Record], key: str, generations: Sequence[dict[str, Any]]) -> bytes:
    """Return a line of holdout.jsonl. `generations` lists the settings that the dataset has been generated with."""
    steps: list[dict[str, Any]] = []
    before: list[Message] = []
    tools = None
    for record, history in zip(turns, histories(turns), strict=True):
        step: dict[str, Any] = {
            "messages": [history[at] | position for at, position in changed_places(before, history)]
        }
        if record["tools"] != tools:
            step["tools"] = orjson.Fragment(record["tools"] or "[]")
        steps.append(step | {"generation": without_credentials(_generation(record, generations))})
        before, tools = history, record["tools"]
    first, *later = steps
    row = {"id": turns[0]["prompt_id"], "dataset": dataset, **first, "conversation_key": key}
    return orjson.dumps(row | ({"later_steps": later} if later else {}), option=orjson.OPT_APPEND_NEWLINE)


def _generation(record: Record, generations: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the sampling that a row records, or else its dataset's latest sampling in the same thinking mode."""
    reasoning = "required" if record["thinking"] else "none"
    if record["sampling"]:
        used = orjson.loads(record["sampling"])
    else:
        in_this_mode = [generation for generation in generations if generation["reasoning"] == reasoning]
        used = in_this_mode[-1] if in_this_mode else Generation().model_dump()
    return {**{key: used[key] for key in _SAMPLING if used[key] is not None}, "reasoning": reasoning}
