"""Run a job's ranks as Ray tasks (--ray). Ray places and retries the tasks, and progress is read from OUT."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.client.connection import api_key
from pipeline.core.errors import Interrupted, PipelineError, UsageError
from pipeline.core.records import Share
from pipeline.planning.counts import count
from pipeline.run.job import Job, RunStats
from pipeline.run.meter import Meter
from pipeline.run.runner import run_job
from pipeline.scheduling.limits import Stopper
from pipeline.store.layout import Folder

RETRIES = 20
POLL = 2
log = logging.getLogger(__name__)


async def run_on_ray(job: Job, stats: RunStats, world_size: int | None, start_logging: Callable[[], None]) -> None:
    ray = _connect()
    try:
        job = replace(job, out=job.out.absolute())
        await run_job(job, stats, plan_only=True)  # plan on the driver, because the sources are there
        ranks = world_size or sum(node["Alive"] and node["Resources"].get("CPU", 0) > 0 for node in ray.nodes())
        remote = ray.remote(num_cpus=1, max_retries=RETRIES, scheduling_strategy="SPREAD")(_rank)
        budget = job.token_budget and max(job.token_budget // ranks, 1)
        jobs = [replace(job, retry_rejected=False, token_budget=budget, share=Share(n, ranks)) for n in range(ranks)]
        # The API key is passed as an argument and not in a runtime_env, because Ray writes a runtime_env to its logs.
        tasks = [remote.remote(each, api_key(), start_logging) for each in jobs] if stats.total else []
        stopper = Stopper(job.grace)
        with stopper.on_signals():
            await _follow(ray, job, tasks, stopper)
        for task in tasks:
            _collect(ray, task, stats, stopper)
        if stopper.reason:
            raise stopper.reason
    finally:
        ray.shutdown()


def _connect() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("--ray needs Ray. Install the extra: pip install '.[ray]' in the checkout.") from None
    try:
        ray.init(address=os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.ERROR)
    except ConnectionError:
        raise UsageError("No Ray cluster was found. Start one with `ray start --head`, or set RAY_ADDRESS.") from None
    return ray


def _rank(job: Job, key: str, start_logging: Callable[[], None]) -> tuple[RunStats, BaseException | None]:
    os.environ["OPENAI_API_KEY"] = key
    start_logging()
    logging.getLogger("pipeline").setLevel(logging.WARNING)  # only the driver shows progress
    stats = RunStats()
    if not job.out.is_dir():
        return stats, UsageError(f"A Ray node cannot see {job.out}. Put --out on a file system that all nodes share.")
    try:
        asyncio.run(run_job(job, stats))
    except (PipelineError, OSError) as error:
        return stats, error
    return stats, None


async def _follow(ray: Any, job: Job, tasks: list[Any], stopper: Stopper) -> None:
    cancelled = False
    with Meter() as meter:
        while tasks:
            _, tasks = await asyncio.to_thread(ray.wait, tasks, num_returns=len(tasks), timeout=POLL)
            counts = [await asyncio.to_thread(count, Folder(job.out, dataset.name)) for dataset in job.datasets]
            finished, total = sum(c.done + c.rejected for c in counts), sum(c.planned for c in counts)
            meter.show(finished, total, sum(c.completion_tokens for c in counts), sum(c.rejected for c in counts))
            if stopper.reason and not cancelled:
                cancelled = True
                for task in tasks:
                    ray.cancel(task)  # the rank handles the cancellation like Ctrl-C


def _collect(ray: Any, task: Any, stats: RunStats, stopper: Stopper) -> None:
    try:
        done, error = ray.get(task)
    except ray.exceptions.RayError as lost:
        said = str(lost).strip().splitlines()[-1]
        stopper.stop(PipelineError(f"Ray gave up on a rank ({said}). Run the same command again to go on."))
        return
    stats.absorb([replace(done, total=0)])
    if error and not (stopper.reason and isinstance(error, Interrupted)):
        stopper.stop(error)
