"""Describe what a run would do (--dry-run).

The preview needs no server, writes nothing, and reads only the start of a source on the Hub.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from pipeline.client.chat import chat_body
from pipeline.client.request import Request
from pipeline.core.config import Dataset, Generation
from pipeline.core.errors import UsageError
from pipeline.core.records import Prompt, Share, conversation_id
from pipeline.planning.exclusion import ExclusionChange
from pipeline.planning.plan import (
    Plan,
    barred_lines,
    changes,
    check_samples,
    current_plan,
    decode,
    describe_screening,
    id_of,
    prompt_ids,
    read_lines,
)
from pipeline.planning.planner import check_source, describe_cost, shared_prompts, start_sample
from pipeline.planning.sampling import read_prompts
from pipeline.planning.superseded import describe_new_plan
from pipeline.rules.redaction import without_credentials
from pipeline.rules.secrets import masked
from pipeline.run import lengths
from pipeline.sources.census import Census
from pipeline.sources.hub import HubUnreachable
from pipeline.sources.locating import is_on_hub, source_files
from pipeline.store.gate import Gate
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder
from pipeline.store.removed import read_removed

SHOWN = 300  # characters that are shown of each text in the sample request
HUB_PROMPTS = 200


@dataclass(frozen=True)
class _UnwrittenPlan:
    """A dataset's plan as the preview sees it. It is held in memory and is never written to OUT."""

    census: Census
    ids: list[str]
    within_limit: list[str]
    first_lines: list[bytes]  # a sample of the plan
    news: Sequence[str] = ()
    cost: str | None = None  # what planning would cost, if the source is on the Hub
    is_partial: bool = False


def preview(
    out: Path, datasets: Sequence[Dataset], change: ExclusionChange, limit: int | None, share: Share, model: str | None
) -> Iterator[str]:
    exclusions, removed = change.applied_to(out), read_removed(out)
    gates = {dataset.name: Gate(exclusions, dataset.keep_secrets, removed) for dataset in datasets}
    plans = {dataset.name: current_plan(out / dataset.name, dataset, gates[dataset.name]) for dataset in datasets}
    for dataset in datasets:  # check every local source first, so that a mistake is reported before any long read
        if not plans[dataset.name] and not is_on_hub(dataset) and (error := check_source(dataset).error):
            raise error
    earlier: dict[str, list[str]] = {}
    unreachable = []
    for dataset in datasets:
        folder, gate = Folder(out, dataset.name), gates[dataset.name]
        try:
            unwritten = _unwritten_plan(folder, dataset, plans[dataset.name], gate, limit)
        except HubUnreachable as failure:
            unreachable.append(str(failure))
            continue
        yield f"{dataset.name}: {_headline(folder, dataset, unwritten, limit, share)}"
        details = [*changes(folder.path, dataset, gate), *_details(dataset, unwritten)]
        details += shared_prompts(set(unwritten.ids), earlier)
        yield from (f"  {line}" for line in details)
        if prompts := list(map(decode, unwritten.first_lines)):
            yield from (f"  {line}" for line in lengths.describe_lengths(folder, dataset, prompts))
            yield f"  sample request: {_sample_request(model, dataset, prompts[0])}"
        earlier[dataset.name] = unwritten.ids
    if unreachable:
        raise UsageError("\n".join(unreachable))


def _unwritten_plan(
    folder: Folder, dataset: Dataset, plan: Plan | None, gate: Gate, limit: int | None
) -> _UnwrittenPlan:
    if plan:
        barred = barred_lines(folder.path, plan, gate)
        planned = read_lines(folder.path, plan.wanted(dataset, None))
        ids, first = _ids_and_first(line for line in planned if id_of(line) not in barred)
        within_limit = [one for one in prompt_ids(folder.path, plan.wanted(dataset, limit)) if one not in barred]
        return _UnwrittenPlan(Census.from_json(plan.census), ids, within_limit, first, describe_screening(barred))
    census, files = Census(), source_files(dataset)
    readings = read_prompts(dataset, census, files)
    sample, earlier = start_sample(folder, dataset, census, gate)
    cost, is_partial = None, False
    if is_on_hub(dataset):
        start = list(islice(readings, HUB_PROMPTS))
        readings, cost, is_partial = iter(start), describe_cost(files), len(start) == HUB_PROMPTS
    ids, first = _ids_and_first(sample.lines(readings, None))
    news = [] if is_partial else describe_new_plan(folder, earlier, set(ids), sample.barred)
    ids = ids[: dataset.count]
    return _UnwrittenPlan(census, ids, ids[:limit], first[: dataset.count], news, cost, is_partial)


def _ids_and_first(lines: Iterator[bytes]) -> tuple[list[str], list[bytes]]:
    first = list(islice(lines, lengths.SAMPLE))
    return [*map(id_of, first), *map(id_of, lines)], first


def _headline(folder: Folder, dataset: Dataset, unwritten: _UnwrittenPlan, limit: int | None, share: Share) -> str:
    if unwritten.is_partial:
        most = min(filter(None, (dataset.count, limit)), default=None)
        check_samples(dataset, 1)
        amount = f"Up to {_amount(most * dataset.samples, dataset)}" if most else "All of its prompts are"
        return f"only its first {unwritten.census.rows:,} rows were read. {amount} to generate."
    inventory = take_inventory(folder)
    check_samples(dataset, len(unwritten.within_limit))
    own = filter(share.owns, unwritten.within_limit)
    pending = sum(not inventory.settled(conversation_id(one, n)) for one in own for n in range(dataset.samples))
    return f"{unwritten.census.summary(len(unwritten.ids), dataset.count)[0]}. {_amount(pending, dataset)} to generate."


def _amount(conversations: int, dataset: Dataset) -> str:
    unit = f" conversations ({dataset.samples} for each prompt)" if dataset.samples > 1 else ""
    return f"{conversations:,}{unit}"


def _details(dataset: Dataset, unwritten: _UnwrittenPlan) -> Iterator[str]:
    yield from unwritten.news
    if unwritten.cost:
        yield unwritten.cost
    if unwritten.census.read:  # plans from older versions did not record their columns
        yield unwritten.census.columns()
    yield from unwritten.census.lines()
    for examples in unwritten.census.examples.values():
        yield from (f"excluded, for example: {example}" for example in examples)
    if dataset.variants:
        counts = Counter(id(dataset.generation_for(prompt_id)) for prompt_id in unwritten.ids)
        labels = {id(v.generation): f"variant {n} (share {v.share:g})" for n, v in enumerate(dataset.variants, 1)}
        for generation in dataset.generations:
            amount = "" if unwritten.is_partial else f"{counts[id(generation)]:,} prompts, "
            yield f"{labels.get(id(generation), 'no variant')}: {amount}{_settings(generation)}"


def _settings(generation: Generation) -> str:
    shown = {"reasoning": generation.reasoning, **without_credentials(json.loads(generation.sampling))}
    return ", ".join(f"{key} {value}" for key, value in shown.items() if value != {})


def _sample_request(model: str | None, dataset: Dataset, prompt: Prompt) -> str:
    generation = dataset.generation_for(prompt.id)
    generation = generation.model_copy(update={"extra_body": without_credentials(generation.extra_body)})
    request = Request(prompt.exchanges[0].messages, prompt.tools, generation, generation.max_tokens)
    body = json.loads(orjson.dumps(chat_body(model or "(the server's)", request)))
    return json.dumps(_shortened(body), ensure_ascii=False)


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if not isinstance(value, str):
        return value
    text = masked(value)
    return f"{text[:SHOWN]}... ({len(value):,} characters)" if len(text) > SHOWN else text
