"""Freeze the plans that are missing or stale.

One child process checks the start of every source, so that a wrong source is reported at once. Each source is then read
to its end in a child of its own. A slow source therefore holds up no other, and its memory is freed when it ends.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from pipeline.core.config import Dataset
from pipeline.core.errors import PipelineError
from pipeline.planning.child import ChildDied, in_child
from pipeline.planning.plan import check_samples, current_plan, freeze, planning, prompt_ids, read_plan
from pipeline.planning.sampling import Sample, read_prompts
from pipeline.planning.superseded import describe_new_plan
from pipeline.sources.census import Census
from pipeline.sources.hub import HubUnreachable
from pipeline.sources.loading import read_source
from pipeline.sources.locating import is_on_hub, source_files
from pipeline.store.gate import Gate, gate_for_prompts
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder, all_folders
from pipeline.store.schema import prompt_of

CHECKED_PROMPTS = 50
CHECK_SECONDS = 30  # After this long, the run goes on without waiting for a source that is still being checked.
AT_ONCE = 8  # sources that are read from the Hub at one time
# Reading a local source keeps a core busy, so more processes than cores would only take more memory.
LOCAL_AT_ONCE = min(AT_ONCE, max(2, os.cpu_count() or 1))
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """How the planning of one dataset ended."""

    name: str
    lines: Sequence[str] = ()  # for the log
    error: PipelineError | None = None


@dataclass(frozen=True)
class Check:
    """The result of reading the first prompts of one source."""

    name: str
    files: dict[str, int] = field(default_factory=dict)
    has_tools: bool = False
    error: PipelineError | None = None


class Planner:
    """Plans several datasets in the background, from the moment that it is created."""

    def __init__(self, out: Path, datasets: Sequence[Dataset]) -> None:
        loop = asyncio.get_running_loop()
        self._out = out
        self._checks: dict[str, asyncio.Future[Check]] = {dataset.name: loop.create_future() for dataset in datasets}
        self._slots = {True: asyncio.Semaphore(AT_ONCE), False: asyncio.Semaphore(LOCAL_AT_ONCE)}  # by `on_hub`
        self._checking = asyncio.create_task(self._check_all(datasets))
        self._plans = [asyncio.create_task(self._plan(dataset)) for dataset in datasets]

    async def declares_tools(self) -> bool:
        """Return whether any source's first prompts have tools. Raise for a wrong source, but not for an outage."""
        await asyncio.wait([self._checking], timeout=CHECK_SECONDS)
        checks = [check.result() for check in self._checks.values() if check.done()]
        errors = [check.error for check in checks if check.error]
        if wrong := [error for error in errors if not isinstance(error, HubUnreachable)]:
            raise wrong[0]
        return any(check.has_tools for check in checks)

    async def outcomes(self) -> AsyncIterator[Outcome]:
        """Yield the outcome of each dataset as soon as its planning ends."""
        unreported = set(self._checks)
        for finished in asyncio.as_completed(self._plans):
            outcome = await finished
            if not outcome.error:
                shared = await asyncio.to_thread(_shared_in_out, Folder(self._out, outcome.name), set(unreported))
                outcome = Outcome(outcome.name, [*outcome.lines, *shared])
            unreported.remove(outcome.name)
            yield outcome

    async def close(self) -> None:
        tasks = [self._checking, *self._plans]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _check_all(self, datasets: Sequence[Dataset]) -> None:
        try:
            async with aclosing(in_child(_check_sources, datasets)) as checks:
                async for check in checks:
                    self._checks[check.name].set_result(check)
        except (PipelineError, OSError) as error:
            for name, unchecked in self._checks.items():
                if not unchecked.done():
                    unchecked.set_result(Check(name, error=_explained(error, name)))

    async def _plan(self, dataset: Dataset) -> Outcome:
        check = await self._checks[dataset.name]
        if check.error:
            return Outcome(dataset.name, error=check.error)
        on_hub = is_on_hub(dataset)
        if on_hub:
            log.info("%s: %s.", dataset.name, describe_cost(check.files))
        child = in_child(_make_plan, Folder(self._out, dataset.name), dataset, check.files if on_hub else None)
        try:
            async with self._slots[on_hub], aclosing(child):
                return Outcome(dataset.name, [line async for line in child])
        except (PipelineError, OSError) as error:
            return Outcome(dataset.name, error=_explained(error, dataset.name))


@asynccontextmanager
async def start_planner(out: Path, datasets: Sequence[Dataset]) -> AsyncIterator[Planner]:
    planner = Planner(out, datasets)
    try:
        yield planner
    finally:
        await planner.close()


def start_sample(folder: Folder, dataset: Dataset, census: Census, gate: Gate) -> tuple[Sample, set[str]]:
    """Return an empty sample, and the ids of the prompts that are in the present plan or were sent already."""
    inventory = take_inventory(folder)
    touched = set(map(prompt_of, (*inventory.done, *inventory.rejected, *inventory.unfinished)))
    return Sample(dataset, census, touched, gate), touched.union(prompt_ids(folder.path))


def describe_cost(files: dict[str, int]) -> str:
    """Return a sentence that says how much is downloaded to plan a source on the Hub."""
    size, plural = sum(files.values()), "" if len(files) == 1 else "s"
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    part = "the needed columns of " if any(name.endswith(".parquet") for name in files) else ""
    return f"planning streams {part}{amount} in {len(files):,} file{plural} from the Hub, once, whatever --limit is"


def shared_prompts(ids: Collection[str], others: Mapping[str, Iterable[str]]) -> list[str]:
    """Return a warning for each other dataset that has some of these prompts."""
    counts = {name: sum(prompt_id in ids for prompt_id in theirs) for name, theirs in others.items()}
    return [
        f"warning: {count:,} of its prompts are also in {name}, and are generated once for each dataset."
        for name, count in counts.items()
        if count
    ]


def _frozen_ids(folder: Folder) -> Iterator[str]:
    plan = read_plan(folder.path)
    return prompt_ids(folder.path, plan.count if plan else 0)


def _shared_in_out(folder: Folder, left_out: set[str]) -> list[str]:
    others = {other.name: _frozen_ids(other) for other in all_folders(folder.out) if other.name not in left_out}
    return shared_prompts(set(_frozen_ids(folder)), others)


def _explained(error: PipelineError | OSError, name: str) -> PipelineError:
    if isinstance(error, ChildDied):
        return PipelineError(f"Reading {name} ended abruptly, perhaps for lack of memory. Run the command again.")
    if isinstance(error, OSError):
        return PipelineError(f"The process that reads {name} could not start: {error}. Run the command again.")
    return error


def check_source(dataset: Dataset) -> Check:
    census = Census()
    try:
        check_samples(dataset, 1)
        files = source_files(dataset)
        first = [reading.prompt for _, reading in islice(read_source(dataset, census, files), CHECKED_PROMPTS)]
    except PipelineError as error:
        return Check(dataset.name, error=error)
    return Check(dataset.name, files, any(prompt.tools for prompt in first))


def _check_sources(datasets: Sequence[Dataset]) -> Iterator[Check]:
    """Check each source. This runs in a child, where threads let the Hub's sources wait for the network together."""
    with ThreadPoolExecutor(AT_ONCE) as threads:
        local_first = sorted(datasets, key=is_on_hub)
        for checked in as_completed([threads.submit(check_source, dataset) for dataset in local_first]):
            yield checked.result()


def _make_plan(folder: Folder, dataset: Dataset, files: dict[str, int] | None) -> Iterator[str]:
    """Draw and freeze one dataset's plan, and yield the lines to log. This runs in a child."""
    folder.create()
    with planning(folder.path):
        gate = gate_for_prompts(folder.out, dataset.keep_secrets)
        if current_plan(folder.path, dataset, gate):  # Another process has frozen the plan meanwhile.
            return
        census = Census()
        sample, earlier = start_sample(folder, dataset, census, gate)
        lines = sample.lines(read_prompts(dataset, census, files), folder.path)
        plan = freeze(folder.path, dataset, lines, lambda: vars(census), lambda: sample.barred & earlier, gate.digests)
    yield from census.summary(plan.size, dataset.count)
    yield from describe_new_plan(folder, earlier, set(prompt_ids(folder.path)), sample.barred)
