"""Watch over a run: show its progress and publish its state twice a second, and check the free disk space.

The run is stopped while the disk still has room for the replies in flight.
"""

import asyncio
import itertools
import shutil
from collections.abc import Sequence

from pipeline.core.clock import now
from pipeline.core.errors import PipelineError
from pipeline.core.records import ServerStatus, State
from pipeline.run.backlog import Backlog
from pipeline.run.events import Announcer
from pipeline.run.job import Job
from pipeline.run.meter import Meter
from pipeline.run.worker import RunState
from pipeline.scheduling.pool import Pool
from pipeline.scheduling.server import InFlight
from pipeline.scheduling.silence import BLIND_SILENCE

TICK = 0.5  # seconds
DISK_EVERY = 10  # ticks between checks of the free disk space
BYTES_PER_TOKEN = 24  # in the journal and in the shard together, with room to spare
BYTES_PER_CHARACTER = 16  # of a prompt, whose ids are not known yet; at worst each character is a token


class Supervisor:
    def __init__(
        self, job: Job, pool: Pool, backlogs: Sequence[Backlog], state: RunState, announcer: Announcer
    ) -> None:
        self._job = job
        self._pool = pool
        self._backlogs = backlogs
        self._state = state
        self._announcer = announcer
        self._paused: set[str] = set()
        self._tokens, self._tokens_came_at = 0, now()

    async def run(self, meter: Meter) -> None:
        stats, pool = self._state.stats, self._pool
        with meter:
            for tick in itertools.count():
                idle = ", paused" if pool.troubles() else ", no server yet"
                note = f", {pool.in_flight:,} in flight" if pool.working() else idle
                meter.show(stats.finished, stats.total, stats.received, stats.rejected.total(), note)
                self._announce()
                if tick % DISK_EVERY == 0:
                    await self._check_disk()
                await asyncio.sleep(TICK)

    def _announce(self) -> None:
        stats, pool = self._state.stats, self._pool
        troubles = {url: " ".join(trouble.split()) for url, trouble in pool.troubles().items()}
        if stats.received != self._tokens or not any(backlog.unsettled for backlog in self._backlogs):
            self._tokens, self._tokens_came_at = stats.received, now()
        quiet = now() - self._tokens_came_at
        if troubles and not pool.serving():
            state, message = State.STALLED if pool.working() else State.PAUSED, " ".join(troubles.values())
            self._tokens_came_at = now()
        elif quiet > self._allowed_quiet():
            state, message = State.STALLED, f"No token has come for {quiet:,.0f} s."
        else:
            state, message = State.RUNNING, f"{stats.finished:,} of {stats.total:,} prompts are finished."
        servers = [ServerStatus(server.url, server.phase, len(server.requests)) for server in pool.servers]
        self._announcer.set_state(state, message, servers)
        if state == State.RUNNING:  # one server of several can be paused while the job runs
            for url in troubles.keys() - self._paused:
                self._announcer.send("paused", f"{troubles[url]} The other servers go on.")
            for url in self._paused - troubles.keys():
                self._announcer.send("resumed", f"{url} is well again.")
            self._paused = set(troubles)

    def _allowed_quiet(self) -> float:
        silence = self._job.requirements.silence
        if all(server.capabilities.client.route.streams for server in self._pool.servers if server.capabilities):
            return silence
        return max(BLIND_SILENCE * silence, 2 * self._state.budget.longest_seconds)

    async def _check_disk(self) -> None:
        owed = sum(map(_bytes_for, self._pool.requests))
        owed += sum(backlog.writer.unsealed_bytes for backlog in self._backlogs)
        if (await asyncio.to_thread(shutil.disk_usage, self._job.out)).free < owed:
            raise PipelineError(
                f"The disk that holds {self._job.out} is nearly full. What was stored is safe. Free some space, then "
                "run the same command again."
            )


def _bytes_for(sent: InFlight) -> int:
    """Return the most bytes that this request can add to OUT, if it ends within the grace period."""
    request = sent.request
    tokens = min(request.max_tokens, sent.capabilities.client.context or request.max_tokens)
    characters = len(request.tools or "") + sum(len(message.get("content") or "") for message in request.messages)
    characters += sum(len(message.get("reasoning_content", "")) for message in request.messages)
    return BYTES_PER_CHARACTER * characters + BYTES_PER_TOKEN * tokens
