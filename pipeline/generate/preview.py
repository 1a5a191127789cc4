"""--dry-run: what a run would do. It needs no server and writes nothing."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from pipeline.config import Dataset
from pipeline.generate.job import Job
from pipeline.generate.planner import touched_ids
from pipeline.prompts.loading import Census, load_prompts
from pipeline.prompts.plan import current_plan, decode, id_of, read_lines
from pipeline.prompts.sampling import sample_lines
from pipeline.server.chat import chat_body
from pipeline.server.request import Request
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder

SHOWN = 300  # characters of each text


def preview(job: Job) -> Iterator[str]:
    plans = [current_plan(job.out / dataset.name, dataset) for dataset in job.datasets]
    for dataset in (dataset for dataset, plan in zip(job.datasets, plans, strict=True) if not plan):
        next(load_prompts(dataset, Census()))  # a wrong source shows before the first is read through
    for dataset, plan in zip(job.datasets, plans, strict=True):
        folder = Folder(job.out, dataset.name)
        census = Census(**plan.census) if plan else Census()
        lines = read_lines(folder.path, plan.size) if plan else sample_lines(dataset, census, touched_ids(folder), None)
        first = next(lines)
        ids = [id_of(first), *map(id_of, islice(lines, dataset.count and dataset.count - 1))]
        inventory = take_inventory(folder)
        pending = sum(job.share.owns(one) and not inventory.settled(one) for one in ids[: job.limit])
        headline, *details = census.summary(len(ids), dataset.count)
        yield f"{dataset.name}: {headline}. {pending:,} to generate."
        yield from (f"  {line}" for line in details)
        yield f"  sample request: {_sample(job, dataset, first)}"


def _sample(job: Job, dataset: Dataset, line: bytes) -> str:
    prompt, generation = decode(line), dataset.generation
    request = Request(prompt.exchanges[0].messages, prompt.tools, generation, generation.max_tokens)
    body = json.loads(orjson.dumps(chat_body(job.needs.model or "(the server's)", request)))
    return json.dumps(_shortened(body), ensure_ascii=False)


def _shortened(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shortened(item) for item in value]
    if isinstance(value, str) and len(value) > SHOWN:
        return f"{value[:SHOWN]}... ({len(value):,} characters)"
    return value
