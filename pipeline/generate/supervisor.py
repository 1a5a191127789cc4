"""Twice a second: show the progress, tell the job's state, and stop while what is in flight still fits on the disk."""

import asyncio
import shutil
import time
from collections.abc import Sequence

from pipeline.core.errors import PipelineError
from pipeline.core.records import State
from pipeline.generate.backlog import Backlog
from pipeline.generate.events import Announcer
from pipeline.generate.job import Job
from pipeline.generate.progress import Meter
from pipeline.generate.worker import Shared
from pipeline.scheduling.dispatch import Pool
from pipeline.scheduling.monitor import BLIND_SILENCE
from pipeline.scheduling.server import Flight

TICK = 0.5  # seconds
BYTES_PER_TOKEN = 24  # of a journal line and of the shard that follows it, with room to spare
BYTES_PER_CHARACTER = 16  # the same for a prompt, whose ids are not known yet: a token for each character at worst


class Supervisor:
    def __init__(self, job: Job, pool: Pool, backlogs: Sequence[Backlog], shared: Shared, announcer: Announcer) -> None:
        self._job = job
        self._pool = pool
        self._backlogs = backlogs
        self._shared = shared
        self._announcer = announcer
        self._paused: set[str] = set()
        self._tokens, self._tokens_came_at = 0, time.monotonic()

    async def run(self) -> None:
        work, pool = self._shared.work, self._pool
        with Meter() as meter:
            while True:
                note = f", {pool.in_flight:,} in flight" if pool.capacity else ", no server yet" * (not pool.unfit())
                meter.show(work.finished, work.total, work.received, work.rejected.total(), note or ", paused")
                await self._announce()
                await self._check_disk()
                await asyncio.sleep(TICK)

    async def _announce(self) -> None:
        work, unfit = self._shared.work, {diagnosis.url: diagnosis for diagnosis in self._pool.unfit()}
        if work.received != self._tokens or not any(backlog.unsettled for backlog in self._backlogs):
            self._tokens, self._tokens_came_at = work.received, time.monotonic()
        quiet = time.monotonic() - self._tokens_came_at
        if unfit and not self._pool.capacity:
            state, message = State.PAUSED, " ".join(" ".join(map(str, unfit.values())).split())
            self._tokens_came_at = time.monotonic()
        elif quiet > self._allowed_quiet():
            state, message = State.STALLED, f"No token has come for {quiet:,.0f} s."
        else:
            state, message = State.RUNNING, f"{work.finished:,} of {work.total:,} prompts are finished."
        self._announcer.set_state(state, message, work.received)
        if state == State.RUNNING:  # one server of several can be paused while the job runs
            for url in unfit.keys() - self._paused:
                await self._announcer.send("paused", f"{' '.join(str(unfit[url]).split())} The other servers go on.")
            for url in self._paused - unfit.keys():
                await self._announcer.send("resumed", f"{url} is well again.")
            self._paused = set(unfit)

    def _allowed_quiet(self) -> float:
        silence = self._job.requirements.silence
        if all(server.fit.client.route.streams for server in self._pool.servers if server.fit):
            return silence
        return max(BLIND_SILENCE * silence, 2 * self._shared.budget.longest_seconds)

    async def _check_disk(self) -> None:
        owed = sum(map(self._bytes_for, self._pool.flights))
        owed += sum(backlog.writer.unsealed_bytes for backlog in self._backlogs)
        if (await asyncio.to_thread(shutil.disk_usage, self._job.out)).free < owed:
            raise PipelineError(
                f"The disk that holds {self._job.out} is nearly full. What was stored is safe. Free some space, then "
                "run the same command again."
            )

    def _bytes_for(self, flight: Flight) -> int:
        """The most that this request can add to OUT, if it ends within the grace period."""
        request = flight.request
        characters = len(request.tools or "") + sum(len(message.get("content") or "") for message in request.messages)
        characters += sum(len(message.get("reasoning_content", "")) for message in request.messages)
        return BYTES_PER_CHARACTER * characters + BYTES_PER_TOKEN * request.max_tokens
