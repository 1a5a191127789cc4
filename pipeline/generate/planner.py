"""Freeze the plans that are missing or stale.

One child process checks the start of every source, so that a wrong one shows at once. Each source is then read through
in a child of its own: a slow one holds up no other, and its memory is freed when it ends.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.config import Dataset
from pipeline.errors import PipelineError
from pipeline.generate.child import in_child
from pipeline.prompts.loading import Census, load_prompts
from pipeline.prompts.plan import current_plan, freeze, planning
from pipeline.prompts.sampling import sample_lines
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder


@dataclass(frozen=True)
class Outcome:
    name: str
    lines: Sequence[str] = ()  # for the log
    error: PipelineError | None = None


class Planner:
    def __init__(self, out: Path, datasets: Sequence[Dataset]) -> None:
        self._check = asyncio.create_task(_result(check_sources, datasets))
        self._plans = [asyncio.create_task(self._plan(out, dataset)) for dataset in datasets]
        self._in_order = iter([self._check, *self._plans])

    async def declares_tools(self) -> bool:
        return await self._check

    async def outcomes(self) -> AsyncIterator[Outcome]:
        for finished in asyncio.as_completed(self._plans):
            yield await finished

    async def next(self) -> Any:
        result = await next(self._in_order)
        if isinstance(result, Outcome) and result.error:
            raise result.error
        return result.lines if isinstance(result, Outcome) else result

    async def close(self) -> None:
        for task in (self._check, *self._plans):
            task.cancel()
        await asyncio.gather(self._check, *self._plans, return_exceptions=True)

    async def _plan(self, out: Path, dataset: Dataset) -> Outcome:
        try:
            await self._check
            return Outcome(dataset.name, await _result(make_plan, Folder(out, dataset.name), dataset))
        except PipelineError as error:
            return Outcome(dataset.name, error=error)


async def _result(*call: Any) -> Any:
    async with aclosing(in_child(*call)) as results:
        return await anext(results)


@asynccontextmanager
async def start_planner(out: Path, datasets: Sequence[Dataset]) -> AsyncIterator[Planner]:
    planner = Planner(out, datasets)
    try:
        yield planner
    finally:
        await planner.close()


def touched_ids(folder: Folder) -> set[str]:
    """The prompts that have cost GPU time."""
    inventory = take_inventory(folder)
    return {name.partition(".")[0] for name in (*inventory.done, *inventory.rejected, *inventory.unfinished)}


def check_sources(datasets: Sequence[Dataset]) -> Iterator[bool]:
    first = [list(islice(load_prompts(dataset, Census()), 50)) for dataset in datasets]
    yield any(prompt.tools for prompts in first for prompt in prompts)


def make_plan(folder: Folder, dataset: Dataset) -> Iterator[list[str]]:
    folder.create()
    with planning(folder.path):
        if current_plan(folder.path, dataset):  # another rank was first
            yield []
            return
        census = Census()
        lines = sample_lines(dataset, census, touched_ids(folder), folder.path)
        yield census.summary(freeze(folder.path, dataset, lines, lambda: vars(census)).size, dataset.count)
