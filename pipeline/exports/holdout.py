"""Prompts that the drafter never sees, so that `measure` can judge it on them.

The seed picks a dataset's N prompts from the first 2N of its plan that are stored. A plan is in random order and a run
works through it from the start, so the pick is fair, and it stops changing as soon as those 2N are stored.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import orjson
import xxhash

from pipeline.core.config import Generation
from pipeline.core.errors import UsageError
from pipeline.exports.corpus import Entry
from pipeline.exports.training_set import Contents, LeftOut
from pipeline.planning.plan import id_of, read_lines, read_plan
from pipeline.store.layout import Folder
from pipeline.store.schema import Record

FILE = "holdout.jsonl"
_SAMPLING = ("temperature", "top_p", "max_tokens", "extra_body")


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


def without(entries: Iterable[Entry], held_out: Sequence[Entry], contents: Contents) -> list[Entry]:
    """The conversations, of any dataset, whose first prompt is not a held-out one."""
    prompts = {(entry.dataset, entry.prompt_id) for entry in held_out}
    first_prompts = {entry.first_prompt for entry in held_out}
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
