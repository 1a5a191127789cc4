"""Carry out a run: lock and repair the datasets, plan, probe the servers, and generate until nothing is pending.

The run makes one pass over what is pending. It makes another pass only if rows were quarantined meanwhile, either by
`validate --quarantine` or because a server's chat template changed.
"""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from pipeline.client.connection import Connection
from pipeline.core.errors import NoServerError, PipelineError
from pipeline.core.records import Reason, State
from pipeline.planning.planner import Planner, start_planner
from pipeline.run.backlog import Backlog, PendingConversation
from pipeline.run.completeness import check_complete
from pipeline.run.events import Announcer
from pipeline.run.job import Job, RunStats
from pipeline.run.meter import Meter
from pipeline.run.provenance import Provenance
from pipeline.run.supervisor import Supervisor
from pipeline.run.worker import RunState, Worker
from pipeline.scheduling import identity_checks
from pipeline.scheduling.blame import Owner, meaning_of
from pipeline.scheduling.evidence import FirstSuccess
from pipeline.scheduling.limits import Budget, BudgetSpent, Stopper
from pipeline.scheduling.monitor import Monitor
from pipeline.scheduling.pool import Hooks, Pool
from pipeline.scheduling.reject_limit import Failed, explain
from pipeline.scheduling.server import Preempted, Server
from pipeline.sources.locating import is_on_hub
from pipeline.store.layout import Folder
from pipeline.store.opening import claim_out
from pipeline.store.quarantine import quarantine_recent
from pipeline.store.recording import check_modes
from pipeline.store.writer import Writer

SPARE_WORKERS = 48
MOST_PARKED = 1000  # the most extra workers that replace those waiting for evidence or for an empty server
LAST_CHECKS = 1  # second that the identity and template checks get after --grace has passed
LAST_WRITES = 30  # seconds that the workers get to store their results after the last request has ended
log = logging.getLogger(__name__)

Tasks = set[asyncio.Task[None]]


async def run_job(
    job: Job, stats: RunStats, plan_only: bool = False, connect: Callable[[str], Connection] = Connection
) -> None:
    """Generate all that the job has pending. `stats` is filled in as the run goes, even if the run then raises."""
    await asyncio.to_thread(claim_out, job.out, [dataset.name for dataset in job.datasets])
    stopper = Stopper(job.grace)
    with stopper.on_signals():
        async with Announcer(job.out, None if plan_only else job.on_event, job.share) as announcer:
            try:
                await _Run(job, stats, stopper, announcer, plan_only, connect).run()
            except BudgetSpent as spent:
                log.info("%s The rest is pending.", spent)
                announcer.set_state(State.STOPPED, f"{spent} The rest is pending.")
                return
            if not plan_only:
                await asyncio.to_thread(check_complete, job)
            message = f"{stats.kept:,} prompts were kept and {stats.rejected.total():,} rejected."
            announcer.set_state(State.STOPPED if plan_only else State.FINISHED, "Planned." if plan_only else message)


class _Run:
    def __init__(
        self,
        job: Job,
        stats: RunStats,
        stopper: Stopper,
        announcer: Announcer,
        plan_only: bool,
        connect: Callable[[str], Connection],
    ) -> None:
        self._job = job
        self._stats = stats
        self._stopper = stopper
        self._announcer = announcer
        self._plan_only = plan_only
        max_tokens = max(each.max_tokens for dataset in job.datasets for each in dataset.generations)
        self._budget = Budget(job.token_budget, job.deadline and job.deadline - time.time(), max_tokens)
        self._provenance = Provenance(job)
        self._meter = Meter()
        self._backlogs: list[Backlog] = []  # one for each dataset, rebuilt in every pass
        self._introduced: set[Backlog] = set()
        self._planning_errors: list[PipelineError] = []
        self._planning: Tasks = set()
        self._workers: Tasks = set()
        self._of_pass: Tasks = set()
        self._of_run: Tasks = set()
        hooks = Hooks(
            connect=connect,
            spawn=lambda coroutine: self._start(coroutine, self._of_run),
            admit=self._provenance.admit,
            may_start=self._may_start,
            on_tokens=self._count_tokens,
            on_discard=self._discard,
            on_bottleneck=lambda limit: stats.bottlenecks.update([limit]),
        )
        self._pool = Pool(job.urls, job.concurrency, job.wait, job.requirements, hooks)
        first_success = FirstSuccess(self._pool, job.max_reject_rate, lambda: self._planning or self._next_backlog())
        self._state = RunState(stats, self._budget, first_success)

    async def run(self) -> None:
        await asyncio.to_thread(check_modes, self._job.out, self._job.datasets, self._job.accept_changes)
        if self._budget.ends_at < math.inf:
            self._start(self._watch_time(), self._of_run)
        try:
            while await self._one_pass():
                log.info("Rows were quarantined during this run, and are generated again.")
                self._job = replace(self._job, retry_rejected=False)
        except OSError as error:
            self._stopper.stop(error)
        finally:
            await _cancel(self._of_run)
            await self._pool.close()
        if self._planning_errors and isinstance(self._stopper.reason, BudgetSpent | None):
            raise type(self._planning_errors[0])("\n".join(map(str, self._planning_errors)))
        if self._stopper.reason:
            raise self._stopper.reason
        if self._state.unresolved:
            raise _still_pending(list(self._state.unresolved.values()))

    async def _one_pass(self) -> bool:
        """Generate what is pending, and return whether another pass is needed."""
        pool = self._pool
        async with AsyncExitStack() as exits:
            exits.push_async_callback(self._quarantine_changed_templates)  # this runs once the writers have closed
            self._backlogs.clear()
            self._stats.total = self._stats.finished
            pool.is_stopped = False
            for dataset in self._job.datasets:
                writer = await Writer.open(Folder(self._job.out, dataset.name), self._job.share)
                exits.push_async_callback(writer.close)
                self._backlogs.append(Backlog(self._job, dataset, writer))
            await self._announcer.start_heartbeat(self._meter.best_speed)
            feeding = self._start(self._feed(exits), self._of_pass)
            self._start(_wait_for(self._stopper.asked), self._of_pass)
            await pool.until(lambda: feeding.done() or self._stopper.reason or self._wrong_templates())
            feeding.cancel()
            await self._wind_down()
            may_go_on = not (self._stopper.reason or self._planning_errors or self._plan_only)
            lost_rows = (backlog.lost_rows_meanwhile() for backlog in self._backlogs)
            goes_on = may_go_on and (bool(self._wrong_templates()) or any(lost_rows))
            if not goes_on:
                await _cancel(self._of_run)
        return goes_on

    def _wrong_templates(self) -> dict[Server, int]:
        """Return the servers whose chat template has changed, with the Unix time in ms of their last good check."""
        return {server: since for server in self._pool.servers if (since := server.wrong_template_since_ms)}

    async def _quarantine_changed_templates(self) -> None:
        """Move aside what each server generated since its last good template check, if its template has changed."""
        for server, since_ms in self._wrong_templates().items():
            url, server.wrong_template_since_ms = server.url, None
            rows = await asyncio.to_thread(_quarantine_recent, self._job, url, since_ms)
            seen = (
                f"{url} has changed its chat template during this run. Its {rows:,} rows since the last good check "
                "went to quarantine, and their prompts are pending again."
            )
            if isinstance(self._stopper.reason, BudgetSpent):  # a spent budget would otherwise end the run with exit 0
                cure = "Restart the server with the template that it had before, then run the same command again."
                self._stopper.stop(NoServerError(f"{seen}\n{cure}"))
            else:
                log.warning("%s", seen)

    def _start(self, coroutine: Coroutine[Any, Any, None], group: Tasks) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        group.add(task)
        task.add_done_callback(self._stopper.watch)
        task.add_done_callback(group.discard)
        if group is not self._of_run:
            task.add_done_callback(lambda _: self._pool.notify())
        return task

    # Planning, and starting workers

    async def _feed(self, exits: AsyncExitStack) -> None:
        for backlog in self._backlogs:
            await asyncio.to_thread(backlog.open)
            self._on_planned(backlog)
        tools = any(backlog.plan.has_tools for backlog in self._backlogs if backlog.plan and backlog.waiting)
        stale = [backlog.dataset for backlog in self._backlogs if backlog.plan is None]
        if stale:
            log.info("Reading %s.", ", ".join(dataset.name for dataset in stale))
            planner = await exits.enter_async_context(start_planner(self._job.out, stale))
            tools |= await planner.declares_tools()
            self._start(self._receive_plans(planner), self._planning)
        if tools:
            self._pool.require_tools()
        # Reading from the Hub takes minutes, so probe the servers now and report an unfit server at once.
        if not self._plan_only and (self._job.accept_changes or any(map(is_on_hub, stale))):
            await self._connect()

        def is_done() -> bool:
            return not self._planning and not self._workers and not self._next_backlog()

        while not is_done():
            await self._pool.until(lambda: self._next_backlog() or is_done())
            if chosen := self._next_backlog():
                await self._connect()
                await self._start_a_worker(chosen)

    async def _receive_plans(self, planner: Planner) -> None:
        backlogs = {backlog.dataset.name: backlog for backlog in self._backlogs}
        async for outcome in planner.outcomes():
            for line in outcome.lines:
                log.info("%s: %s", outcome.name, line)
            if outcome.error:  # the other datasets continue, so that one failed source does not leave the GPUs idle
                self._planning_errors.append(outcome.error)
                if len(backlogs) > 1:
                    log.warning("%s\nThe other datasets go on.", outcome.error)
            else:
                await asyncio.to_thread(backlogs[outcome.name].find_pending)
                self._on_planned(backlogs[outcome.name])

    def _on_planned(self, backlog: Backlog) -> None:
        self._stats.total += backlog.unsettled
        for request in backlog.known_good:
            self._pool.known_good.add(request, backlog.done // len(backlog.known_good))
        self._pool.notify()

    def _next_backlog(self) -> Backlog | None:
        """Return the backlog from which to start a conversation, or None if there is no room or nothing is ready."""
        # Twice the slots, so that a request is ready for each slot while other workers wait for an fsync or a retry.
        most = 2 * self._pool.capacity + SPARE_WORKERS + min(self._pool.parked, MOST_PARKED)
        if self._plan_only or len(self._workers) >= most:
            return None
        ready = (backlog for backlog in self._backlogs if (backlog.plan and backlog.waiting) or backlog.has_due)
        return min(ready, key=lambda backlog: backlog.priority, default=None)

    async def _connect(self) -> None:
        if not self._provenance.started:
            supervisor = Supervisor(self._job, self._pool, self._backlogs, self._state, self._announcer)
            self._start(supervisor.run(self._meter), self._of_run)
            self._start(self._stop_when_no_reply_fits(), self._of_run)
            self._start(self._state.first_success.stop_if_none_comes(), self._of_run)
            for server in self._pool.servers:
                Monitor(server, self._pool).start()
            await self._pool.wait_for_first_server()
            self._provenance.started = True

    async def _start_a_worker(self, backlog: Backlog) -> None:
        if backlog not in self._introduced:
            await self._introduce(backlog)
        pending: PendingConversation | None = backlog.take_set_aside() if backlog.has_due else await backlog.take()
        if pending:
            self._start(Worker(pending, backlog, self._pool, self._state).run(), self._workers)

    async def _introduce(self, backlog: Backlog) -> None:
        """Record the dataset's settings and start saving its partial replies. Call this before its first request."""
        self._introduced.add(backlog)
        await self._provenance.record(backlog.dataset)
        if backlog.plan and backlog.plan.has_tools:
            self._pool.require_tools()
        self._start(backlog.checkpoints.save_regularly(self._job.requirements.silence), self._of_pass)

    # Limits

    def _may_start(self, server: Server) -> bool:
        is_held_back = self._stopper.reason or self._state.first_success.holds_back_work
        return not is_held_back and self._budget.may_start(server, self._pool.servers)

    def _count_tokens(self, tokens: int) -> None:
        self._stats.received += tokens
        self._budget.tokens_left -= tokens
        if self._budget.tokens_left <= 0 and not self._stopper.reason:
            self._stopper.stop(BudgetSpent("--token-budget is spent."), self._budget.ends_at)

    def _discard(self, reason: str, tokens: int) -> None:
        """Count a control request's tokens as discarded. They belong to no dataset, so the first dataset gets them."""
        if tokens:
            self._stats.discarded[reason] += tokens
            for backlog in self._backlogs[:1]:
                backlog.writer.discard(reason, tokens)

    async def _watch_time(self) -> None:
        await asyncio.sleep(self._budget.ends_at - asyncio.get_running_loop().time())
        self._stopper.stop(BudgetSpent("--max-hours has passed."), self._budget.ends_at)

    async def _stop_when_no_reply_fits(self) -> None:
        pool = self._pool

        def fits_nowhere() -> bool:
            servers = pool.serving() if pool.has_waiters and not pool.in_flight else []
            return bool(servers) and not any(self._budget.may_start(server, pool.servers) for server in servers)

        await pool.until(fits_nowhere)
        self._stopper.stop(BudgetSpent("No further reply would end within --max-hours."), self._budget.ends_at)

    # Stopping

    async def _wind_down(self) -> None:
        """End the pass: send no further request, check the servers' chat templates, and store what is in flight."""
        pool, stopper = self._pool, self._stopper
        pool.stop()
        checking = self._start(self._check_templates(), self._of_pass)
        self._start(_wait_for(stopper.overdue), self._of_pass)
        try:
            await self._interrupt_requests_in_time()
            await pool.until(lambda: checking.done() or stopper.overdue.is_set(), self._job.requirements.silence)
            await pool.until(lambda: checking.done() and not self._workers, LAST_CHECKS)
            for server in pool.servers if self._workers else ():
                identity_checks.stop_checking(server)
            await pool.until(lambda: not self._workers, LAST_WRITES)
        finally:
            await _cancel(self._workers, self._planning, self._of_pass)
        for server in pool.servers:
            if server.template.has_unchecked_requests:
                log.info("%s did not answer the last check of its chat template. Its rows are kept.", server.url)
        for backlog in self._backlogs:
            await backlog.checkpoints.save()
            if burst := backlog.reject_limit.burst:
                await backlog.writer.withdraw_rejects({failed.conversation_id for failed in burst})
                self._stats.rejected -= Counter(str(failed.failure.reason) for failed in burst) - self._stats.set_aside

    async def _check_templates(self) -> None:
        await asyncio.gather(*(server.template.check() for server in self._pool.servers))

    async def _interrupt_requests_in_time(self) -> None:
        """Let the requests in flight run until the deadline, and then interrupt those that are left.

        A request whose partial reply can be continued is interrupted at once, unless an error or a signal stopped the
        run.
        """
        pool, stopper, stop = self._pool, self._stopper, Preempted("stopped")
        if isinstance(stopper.reason, BudgetSpent | None):
            for sent in pool.requests:
                if sent.capabilities.keeps_interrupted_replies:
                    sent.interrupt(stop)
        for backlog in self._backlogs:  # save before waiting, in case SIGKILL follows the signal
            await backlog.checkpoints.save()
        seconds = None if stopper.reason else self._job.grace  # after a stop, `stopper.overdue` is the deadline
        await pool.until(lambda: not self._workers or stopper.overdue.is_set(), seconds)
        for sent in pool.requests:
            sent.interrupt(stop)


def _quarantine_recent(job: Job, url: str, since_ms: int) -> int:
    """Quarantine this run's conversations that the server worked on since `since_ms`. Return the number of rows."""
    folders = [Folder(job.out, dataset.name) for dataset in job.datasets]
    return sum(each.bad_rows for folder in folders for each in quarantine_recent(folder, job.share, url, since_ms))


async def _wait_for(event: asyncio.Event) -> None:
    await event.wait()


async def _cancel(*groups: Tasks) -> None:
    """Cancel the tasks and wait for them, along with any task that they start while they are being cancelled."""
    while tasks := [task for group in groups for task in group]:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def _still_pending(failures: list[Failed]) -> PipelineError:
    """Return the error for prompts that used up their tries and stay pending.

    A prompt stays pending if the server is to blame for its failure, or if no prompt of the job has worked yet.
    """
    blamed = (each.failure for each in failures)
    if all(meaning_of(failure).owner == Owner.SERVER or failure.reason == Reason.CRASHES_SERVER for failure in blamed):
        seen = f"{len(failures):,} prompts are still pending, because the server kept failing them."
        return NoServerError(f"{seen}\n{explain(failures)}")
    seen = f"Not one prompt of the job has worked, so the {len(failures):,} that failed stay pending."
    return PipelineError(f"{seen}\n{explain(failures)}")
