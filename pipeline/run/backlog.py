"""The pending conversations of one dataset: those that are planned, and are neither stored nor rejected.

A conversation that keeps failing is set aside. It is tried again once a few hundred other conversations have ended (the
reject limit's window), or when no other conversation is left.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Container, Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import islice

import orjson

from pipeline.client.client import made_by
from pipeline.client.request import Request
from pipeline.core import files
from pipeline.core.config import Dataset
from pipeline.core.errors import PipelineError
from pipeline.core.records import Ending, Prompt, Row, Unfinished, conversation_id
from pipeline.planning.plan import (
    Plan,
    ask_for,
    changes,
    current_plan,
    decode,
    describe_screening,
    id_of,
    read_lines,
    read_plan,
    screen,
)
from pipeline.run.checkpoints import Checkpoints
from pipeline.run.job import Job
from pipeline.scheduling.blame import History
from pipeline.scheduling.control import KNOWN_GOOD
from pipeline.scheduling.reject_limit import RejectLimit
from pipeline.store.attempts import add_attempt, read_attempts
from pipeline.store.gate import gate_for_prompts
from pipeline.store.inventory import Inventory, read_ended, take_inventory
from pipeline.store.quarantine import mend
from pipeline.store.rejects import read_rejects, retried_ids, retry_rejects
from pipeline.store.schema import Record
from pipeline.store.shards import SHARD_ROWS
from pipeline.store.unfinished import read_unfinished
from pipeline.store.writer import Writer

BATCH = 64  # conversations that are read from disk at a time
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PendingConversation:
    """A conversation that a worker is to generate, either from its start or from where it was left."""

    prompt: Prompt
    sample: int
    stored: list[Row] = field(default_factory=list)  # the turns that are stored already, and stay as they are
    start: Unfinished | None = None  # the partial reply of the next turn, to be continued
    replaces: Row | None = None  # the truncated turn that --redo continues; it is kept if the redo fails
    is_reopened: bool = False
    history: History | None = None  # the earlier failures of the next turn, if it has any
    is_rejected: bool = False  # the next turn is rejected, so only the conversation's ending is left to store

    @property
    def conversation_id(self) -> str:
        return conversation_id(self.prompt.id, self.sample)


class Backlog:
    def __init__(self, job: Job, dataset: Dataset, writer: Writer) -> None:
        self.dataset = dataset
        self.writer = writer
        self.folder = writer.folder
        self.checkpoints = Checkpoints(writer)
        self.reject_limit = RejectLimit(dataset.name, 0, 0, job.max_reject_rate)
        self.plan: Plan | None = None
        self.done = 0  # conversations that earlier runs have stored
        self.known_good: list[Request] = []  # requests of a few stored conversations, for use as control requests
        self.waiting = 0  # conversations that no worker has taken yet, not counting those that are set aside
        self.unsettled = 0  # conversations that are waiting, set aside or being generated
        self._job = job
        self._size = 0  # conversations in this run's share of the plan
        self._begun = 0  # how many of the waiting conversations an earlier run has begun
        self._tasks: Iterator[PendingConversation] = iter(())
        self._batch: deque[PendingConversation] = deque()
        self._turns: dict[str, list[Record]] = {}
        self._starts: dict[str, Unfinished] = {}
        self._histories: dict[str, History] = {}
        self._retried: set[str] = set()  # conversations that --retry-rejected has made pending
        self._rejected_turns: set[tuple[str, int]] = set()
        # The conversations that are set aside, each with the value of `reject_limit.ended` at which it is due again.
        self._set_aside: deque[tuple[int, PendingConversation]] = deque()
        self._quarantined = 0

    @property
    def priority(self) -> tuple[bool, float]:
        """Return the sort key that decides which dataset starts a conversation next. The lowest key goes first.

        Datasets with a conversation that is already begun, or is due again, come first. Among equals, the dataset that
        is furthest behind comes first.
        """
        return self._begun <= 0 and not self.has_due, 1 - self.waiting / max(self._size, 1)

    @property
    def has_due(self) -> bool:
        if not self._set_aside:
            return False
        due, first = self._set_aside[0]
        return due <= self.reject_limit.ended or not (
            self.waiting or (first.is_rejected and self.reject_limit.may_yet_trip)
        )

    def open(self) -> None:
        """Repair the dataset's folder, and find the pending conversations if the saved plan is still current."""
        for verdict in mend(self.folder, self._job.shard_rows or SHARD_ROWS):
            log.warning(
                "%s: quarantined %s (%s). %d of its %d rows will be generated again.",
                *(self.dataset.name, verdict.path.name, ", ".join(verdict.problems), verdict.bad_rows, verdict.rows),
            )
        self._quarantined = len(files.names_in(self.folder.quarantine))
        if self._job.retry_rejected:
            retry_rejects(self.folder, self._job.share)
        gate = gate_for_prompts(self.folder.out, self.dataset.keep_secrets)
        for change in changes(self.folder.path, self.dataset, gate):
            log.warning("%s: %s", self.dataset.name, change)
        if current_plan(self.folder.path, self.dataset, gate):
            for line in describe_screening(screen(self.folder.path, gate)):
                log.warning("%s: %s", self.dataset.name, line)
            self.find_pending()

    def find_pending(self) -> None:
        ask_for(self.folder.path, self.dataset, self._job.limit)
        if (plan := read_plan(self.folder.path)) is None:
            raise PipelineError(f"The plan in {self.folder.path} has just been removed. Run the same command again.")
        wanted, inventory = plan.wanted(self.dataset, self._job.limit), take_inventory(self.folder)
        prompt_ids = list(filter(self._job.share.owns, map(id_of, read_lines(self.folder.path, wanted))))
        planned = {conversation_id(one, sample) for one in prompt_ids for sample in range(self.dataset.samples)}
        pending = {one for one in planned if not inventory.settled(one)}
        self._turns, self._starts = inventory.unfinished, read_unfinished(self.folder, self._job.share)
        begun = pending & {*self._turns, *self._starts}
        reopened = {rows[0].conversation_id for rows in self._to_reopen(inventory, planned)}
        self._tasks = self._in_order(wanted, begun, reopened, pending - begun, inventory)
        self._size, self._begun = len(planned), len(begun) + len(reopened)
        self.done = len(inventory.done)
        self._retried = retried_ids(self.folder)
        self._histories = {
            name: History(**body) for name, body in read_attempts(self.folder).items() if name in pending
        }
        self._rejected_turns = {(each.conversation_id, each.turn) for each in read_rejects(self.folder) if each.turn}
        self.known_good = self._stored_requests(wanted, inventory.done - reopened)
        self.reject_limit = RejectLimit(self.dataset.name, len(planned), self.done, self._job.max_reject_rate)
        # Aim for twenty shards or more. A trainer validates on the last tenth of OUT, which should hold every dataset.
        self.writer.shard_rows = self._job.shard_rows or min(max(wanted * self.dataset.samples // 20, 16), SHARD_ROWS)
        self.waiting = self.unsettled = len(pending) + len(reopened)
        self.plan = plan

    async def take(self) -> PendingConversation | None:
        """Return the next waiting conversation.

        Return None if that conversation has failed before and is therefore set aside, or if the remaining conversations
        were quarantined.
        """
        if not self._batch:
            self._batch.extend(await asyncio.to_thread(list, islice(self._tasks, min(BATCH, self.waiting))))
        if not self._batch:
            self.unsettled -= self.waiting
            self.waiting = 0
            return None
        task = self._batch.popleft()
        self.waiting -= 1
        self._begun -= 1
        stored = task.stored
        if task.is_reopened:
            self.writer.reopen([*stored, task.replaces] if task.replaces else stored)
        elif turns := self._turns.pop(task.conversation_id, None):
            stored = self.writer.resume(turns)
        name, turn = task.conversation_id, len(stored)
        start, history = self._starts.pop(name, None), self._histories.pop(name, None)
        is_rejected = not task.is_reopened and (name, turn) in self._rejected_turns
        start = start if start and start.turn == turn else task.start
        task = replace(task, stored=stored, start=start, is_rejected=is_rejected)
        if history and history.turn == turn:
            self.set_aside(replace(task, history=history))
            return None
        return replace(task, history=History(turn)) if name in self._retried else task

    def set_aside(self, conversation: PendingConversation) -> None:
        self._set_aside.append((self.reject_limit.ended + self.reject_limit.window, conversation))

    def take_set_aside(self) -> PendingConversation:
        return self._set_aside.popleft()[1]

    async def remember(self, conversation_id: str, history: History) -> None:
        """Store the history of a failing turn, so that a later run knows how the turn has already failed."""
        await asyncio.to_thread(add_attempt, self.folder, conversation_id, asdict(history))

    def settle(self) -> None:
        self.unsettled -= 1
        if not self.unsettled:
            self.writer.seal()

    def lost_rows_meanwhile(self) -> bool:
        """Return whether `validate --quarantine` has moved rows aside since this backlog was opened."""
        return len(files.names_in(self.folder.quarantine)) != self._quarantined

    def _in_order(
        self, wanted: int, begun: set[str], reopened: set[str], fresh: set[str], inventory: Inventory
    ) -> Iterator[PendingConversation]:
        yield from self._from_plan(wanted, begun)
        if reopened:
            prompts = {task.prompt.id: task.prompt for task in self._from_plan(wanted, reopened)}
            for rows in self._to_reopen(inventory, reopened):
                reopened.remove(rows[0].conversation_id)
                yield _reopening(prompts[rows[0].prompt_id], rows)
        yield from self._from_plan(wanted, fresh)

    def _from_plan(self, wanted: int, ids: set[str]) -> Iterator[PendingConversation]:
        """Yield the planned conversations that have these ids.

        Every prompt's first sample comes before any second sample, so that an early stop leaves the most variety.
        """
        for sample in range(self.dataset.samples if ids else 0):
            for line in read_lines(self.folder.path, wanted):
                if conversation_id(id_of(line), sample) in ids:
                    yield PendingConversation(decode(line), sample)

    def _to_reopen(self, inventory: Inventory, among: Container[str]) -> Iterator[list[Row]]:
        """Yield the rows of each stored conversation that is to be continued.

        These are the conversations whose failed turn is no longer rejected and, with --redo, the truncated
        conversations.
        """
        rejected = {reject.conversation_id for reject in read_rejects(self.folder) if reject.turn}
        cut_short = sum(tally.endings.get(Ending.TURN_FAILED, 0) for tally in inventory.tallies)
        if cut_short > len(rejected & inventory.done):
            for rows in read_ended(self.folder, Ending.TURN_FAILED):
                if rows[0].conversation_id in among and rows[0].conversation_id not in rejected:
                    yield rows
        if self._job.redo_truncated:
            for rows in read_ended(self.folder, Ending.TRUNCATED):
                if rows[0].conversation_id in among and self._may_get_further(rows[-1]):
                    yield rows

    def _may_get_further(self, last: Row) -> bool:
        if last.completion.finish_reason != "length":  # an earlier --redo was stopped after this turn
            return True
        allowed_then = orjson.loads(last.sampling)["max_tokens"] if last.sampling else last.completion.completion_tokens
        return self.dataset.generation_for(last.prompt_id).max_tokens > allowed_then

    def _stored_requests(self, wanted: int, done: set[str]) -> list[Request]:
        lines = read_lines(self.folder.path, wanted if done else 0)
        requests = []
        for prompt in map(decode, islice((line for line in lines if id_of(line) in done), KNOWN_GOOD)):
            generation = self.dataset.generation_for(prompt.id)
            requests.append(Request(prompt.exchanges[0].messages, prompt.tools, generation, generation.max_tokens))
        return requests


def _reopening(prompt: Prompt, rows: list[Row]) -> PendingConversation:
    *earlier, last = rows
    if last.completion.finish_reason != "length":
        return PendingConversation(prompt, last.sample, rows, is_reopened=True)
    ids = (last.completion.prompt_ids, last.completion.output_ids)
    start = Unfinished(last.conversation_id, last.turn, *ids, made_by(last.model, last.sampling), last.server)
    return PendingConversation(prompt, last.sample, earlier, start, replaces=last, is_reopened=True)
