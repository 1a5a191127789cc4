"""Prompts that the drafter never sees, so that `measure` can judge it on them.

The seed picks a dataset's N prompts from the first 2N of its plan that are stored. A plan is in random order and a run
works through it from the start, so the pick is fair, and it stops changing as soon as those 2N are stored.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import xxhash
from pydantic import BaseModel, Field, ValidationError, field_validator

from pipeline.core.config import Generation
from pipeline.core.errors import UsageError
from pipeline.core.records import Message
from pipeline.exports.corpus import Entry, first_prompt_hash
from pipeline.exports.training_set import Contents, LeftOut
from pipeline.planning.plan import id_of, read_lines, read_plan
from pipeline.prompts.readers import read_rows
from pipeline.store.layout import Folder
from pipeline.store.schema import Record

FILE = "holdout.jsonl"
_SAMPLING = ("temperature", "top_p", "max_tokens", "extra_body")


class HeldOut(BaseModel):
    """A line of holdout.jsonl. `measure` sends its messages as they are, since the job sent them so."""

    id: str
    dataset: str
    messages: list[Message] = Field(min_length=1)
    tools: list[Any] | None = None
    generation: Generation

    @field_validator("messages")
    @classmethod
    def _are_text(cls, messages: list[Message]) -> list[Message]:
        if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
            raise ValueError("each has a role and a content")
        return messages


def read(name: str) -> list[HeldOut]:
    """Empty where the file is not a holdout."""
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
    """The holdout of --holdout-from, which names an export or that file."""
    file = path / FILE if path.is_dir() else path
    if file.suffix.lower() != ".jsonl" or not file.is_file() or not read(str(file)):
        raise UsageError(f"--holdout-from {path} has no {FILE}. Name an export that was made with --holdout.")
    return file


def unlike_neighbours(export: Path) -> list[Path]:
    """The exports beside this one that lack one of its held-out prompts, in a dataset of which they hold others out."""
    ours = {(held.dataset, held.id) for held in read(str(export / FILE))}
    unlike = []
    for file in sorted(export.parent.glob(f"[!.]*/{FILE}")):
        with suppress(UsageError):  # not a file of ours
            theirs = {(held.dataset, held.id) for held in read(str(file))}
            if {dataset for dataset, _ in ours - theirs} & {dataset for dataset, _ in theirs}:
                unlike.append(file.parent)
    return unlike


def choose(entries: Sequence[Entry], count: int, seed: int) -> list[Entry]:
    """One conversation for each held-out prompt, `count` of each dataset. No two of a dataset start alike."""
    by_dataset: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        by_dataset[entry.dataset].append(entry)
    chosen = []
    for name, of_dataset in sorted(by_dataset.items()):
        distinct: dict[int, Entry] = {}
        for entry in _in_plan_order(of_dataset):
            distinct.setdefault(entry.first_prompt, entry)
        if len(distinct) <= count:
            raise UsageError(
                f"--holdout {count} would leave nothing of {name} to train on: it has {len(distinct):,} different "
                "first prompts. Lower --holdout, or choose the other datasets with --dataset."
            )
        candidates = list(distinct.values())[: 2 * count]
        candidates.sort(key=lambda entry: xxhash.xxh3_64_intdigest(f"holdout {seed} {entry.prompt_id}".encode()))
        chosen += candidates[:count]
    return chosen


def without(entries: Iterable[Entry], held_out: Sequence[HeldOut], contents: Contents) -> list[Entry]:
    """The conversations, of any dataset, whose first prompt is not a held-out one."""
    prompts = {(held.dataset, held.id) for held in held_out}
    first_prompts = {first_prompt_hash(held.messages) for held in held_out}
    rest = []
    for entry in entries:
        if (entry.dataset, entry.prompt_id) in prompts:
            contents.leave_out(LeftOut.HELD_OUT, entry.dataset, entry.rows)
        elif entry.first_prompt in first_prompts:
            contents.leave_out(LeftOut.LIKE_HELD_OUT, entry.dataset, entry.rows)
        else:
            rest.append(entry)
    return rest


def line(dataset: str, first_turn: Record, generations: Sequence[dict[str, Any]]) -> bytes:
    """A line of holdout.jsonl. `generations` are the settings that the dataset has been generated with."""
    row = {"id": first_turn["prompt_id"], "dataset": dataset, "messages": orjson.Fragment(first_turn["new_messages"])}
    if first_turn["tools"]:
        row["tools"] = orjson.Fragment(first_turn["tools"])
    row["generation"] = _generation(first_turn, generations)
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def _generation(record: Record, generations: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The row's own sampling. A row that has none gets its dataset's latest in the same thinking mode."""
    reasoning = "required" if record["thinking"] else "none"
    if record["sampling"]:
        used = orjson.loads(record["sampling"])
    else:
        in_this_mode = [generation for generation in generations if generation["reasoning"] == reasoning]
        used = in_this_mode[-1] if in_this_mode else Generation().model_dump()
    return {**{key: used[key] for key in _SAMPLING}, "reasoning": reasoning}


def _in_plan_order(entries: Sequence[Entry]) -> list[Entry]:
    """Prompts that are in no plan, such as ingested ones, come last."""
    positions: dict[str, int] = {}
    for folder in dict.fromkeys(entry.folder for entry in entries):
        for prompt_id in _planned_prompts(folder):
            positions.setdefault(prompt_id, len(positions))
    return sorted(entries, key=lambda e: (positions.get(e.prompt_id, len(positions)), e.prompt_id, e.sample))


def _planned_prompts(folder: Folder) -> Iterable[str]:
    plan = read_plan(folder.path)
    return map(id_of, read_lines(folder.path, plan.size if plan else 0))
