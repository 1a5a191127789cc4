"""Generate one conversation, from its first pending turn to its ending.

Each turn is stored on disk before the next turn is requested.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field, replace

import orjson

from pipeline.client.request import Request
from pipeline.core.clock import now
from pipeline.core.conversation import Conversation
from pipeline.core.records import Completion, Ending, Failure, Reject, Row, Unfinished
from pipeline.rules.copies import CopiedReplies
from pipeline.run.backlog import Backlog, PendingConversation
from pipeline.run.job import RunStats
from pipeline.run.samples import SampleWatch
from pipeline.scheduling.blame import History, meaning_of
from pipeline.scheduling.evidence import FirstSuccess
from pipeline.scheduling.limits import Budget
from pipeline.scheduling.pool import Pool, Stopped
from pipeline.scheduling.reject_limit import Failed
from pipeline.scheduling.server import InFlight, Server
from pipeline.scheduling.turn import Rejected, Reporter, SetAside, Turn, TurnFailed

LOGGED = 3  # how many failed prompts are logged for each reason
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """The state that all workers of a run share."""

    stats: RunStats
    budget: Budget
    first_success: FirstSuccess
    set_aside: dict[tuple[str, str], str] = field(default_factory=dict)  # the reason, by dataset and conversation
    unresolved: dict[tuple[str, str], Failed] = field(default_factory=dict)  # failed turns that stay pending
    logged: Counter[tuple[str, str]] = field(default_factory=Counter)
    replies: CopiedReplies = field(default_factory=CopiedReplies)
    samples: SampleWatch = field(default_factory=SampleWatch)


class Worker:
    def __init__(self, pending: PendingConversation, backlog: Backlog, pool: Pool, state: RunState) -> None:
        self._pending = pending
        self._backlog = backlog
        self._pool = pool
        self._state = state
        self._stats = state.stats
        self._generation = backlog.dataset.generation_for(pending.prompt.id)
        self._conversation = Conversation(pending.prompt, self._generation.max_turns)
        self._key = (backlog.dataset.name, pending.conversation_id)
        self._rows = list(pending.stored)
        self._home: Server | None = None
        # A conversation that is tried again is likely to fail again, so it would distort the failure rate.
        self._counts_for_reject_limit = pending.history is None and not pending.is_rejected
        if self._counts_for_reject_limit:
            backlog.reject_limit.started += 1

    async def run(self) -> None:
        if reason := self._state.set_aside.pop(self._key, None):
            self._stats.set_aside -= Counter([reason])
        self._state.unresolved.pop(self._key, None)
        ending = None
        for row in self._rows:  # The script can end early, if an earlier release gave a call a result that was a guess.
            ending = ending or self._conversation.advance(row.completion)
        ending = Ending.TURN_FAILED if self._pending.is_rejected else ending
        failure = None
        try:
            while ending is None:
                ending = await self._next_turn()
        except Stopped:
            return
        except TurnFailed as failed:
            failure = failed.record
        else:
            await self._finish(ending)
        if self._counts_for_reject_limit:
            await self._apply_reject_limit(failure)
        self._state.samples.stop_if_all_are_copies()

    async def _apply_reject_limit(self, failure: Failed | None) -> None:
        """Count how the conversation ended, and stop the run if too many conversations fail on healthy servers."""
        limit = self._backlog.reject_limit
        limit.on_end(failure)
        if failure and not limit.is_checking_servers and limit.is_exceeded:
            limit.is_checking_servers = True
            await self._pool.check_servers()  # failures on a server that fails this check do not count
            if limit.is_exceeded:
                raise limit.trip()
            limit.is_checking_servers = False

    async def _next_turn(self) -> Ending | None:
        conversation = self._conversation
        turn, new_messages = conversation.turn, orjson.dumps(conversation.new_messages).decode()
        completion, sent = await self._generate()
        self._stats.inexact_results += conversation.inexact_results
        ending = conversation.advance(completion)
        self._home = sent.server
        row = Row(
            dataset=self._backlog.dataset.name,
            prompt_id=self._pending.prompt.id,
            turn=turn,
            new_messages=new_messages,
            completion=completion,
            ending=ending,
            model=sent.capabilities.client.model,
            server=sent.server.url,
            created_ms=_now_ms(),
            sample=self._pending.sample,
            sampling=sent.capabilities.client.sampling(self._generation),
        )
        self._rows.append(row)
        self._stats.rows += 1
        self._stats.tokens += completion.completion_tokens
        self._stats.truncated += completion.finish_reason == "length"
        if turn == 0 and self._backlog.dataset.samples > 1 and self._generation.temperature > 0:
            self._state.samples.add(row, self._stats)
        self._state.budget.on_reply(sent.progress.tokens, now() - sent.sent_at)
        await self._backlog.writer.add(row)
        return ending

    async def _generate(self) -> tuple[Completion, InFlight]:
        pending, backlog, number = self._pending, self._backlog, self._conversation.turn
        name, is_first = pending.conversation_id, number == len(pending.stored)
        start, history = (pending.start, pending.history) if is_first else (None, None)
        messages = tuple(self._conversation.history)
        request = Request(
            messages,
            pending.prompt.tools,
            self._generation,
            self._generation.max_tokens,
            start,
            sample=pending.sample,
            earlier_replies=self._state.replies,
        )
        reporter = Reporter(
            on_failure=lambda failure: self._stats.retried.update([failure.reason]),
            on_discard=self._discard,
            save_start=self._save_start,
            save_history=lambda learnt: backlog.remember(name, learnt),
        )
        is_second_round, history = history is not None, history or History(number)
        turn = Turn(self._pool, self._state.first_success, request, name, history, is_second_round, reporter)
        try:
            with backlog.checkpoints.watching(turn):
                try:
                    return await turn.run(self._home)
                except Stopped:
                    backlog.checkpoints.leave(turn)
                    raise
        except TurnFailed as failed:
            await self._after_last_failure(failed, turn)
            raise

    def _discard(self, reason: str, tokens: int) -> None:
        if tokens > 0:
            self._stats.discarded[reason] += tokens
            self._backlog.writer.discard(reason, tokens)

    async def _save_start(self, start: Unfinished | None) -> None:
        writer = self._backlog.writer
        await (writer.keep_unfinished([start]) if start else writer.drop_unfinished(self._pending.conversation_id))

    async def _finish(self, ending: Ending) -> None:
        if self._rows[-1].ending != ending:
            await self._backlog.writer.add(replace(self._rows[-1], ending=ending))
        self._stats.kept += 1
        self._stats.endings[ending] += 1
        self._backlog.settle()

    async def _after_last_failure(self, failed: TurnFailed, turn: Turn) -> None:
        backlog, name, start = self._backlog, self._pending.conversation_id, turn.unfinished()
        if isinstance(failed, Rejected):
            self._discard(failed.failure.reason, len(start.output_ids) if start else 0)
        elif start:
            await backlog.writer.keep_unfinished([start])
        if isinstance(failed, SetAside):
            await backlog.remember(name, turn.history)
            self._state.set_aside[self._key] = failed.failure.reason
            self._stats.set_aside[failed.failure.reason] += 1
            self._log("set aside", failed.failure)
            backlog.set_aside(replace(self._pending, stored=self._rows, start=start, history=turn.history))
            return
        self._stats.retried -= Counter([failed.failure.reason])  # the last failure led to no retry
        if isinstance(failed, Rejected):
            await self._reject(failed)
        else:
            self._state.unresolved[self._key] = failed.record
            backlog.settle()
        if turn.history.strikes and (self._pending.history or not isinstance(failed, Rejected)):
            # Clear the strikes, so that a later run gives the turn all its tries again, but only after the other
            # prompts.
            await backlog.remember(name, replace(turn.history, strikes={}))

    async def _reject(self, failed: TurnFailed) -> None:
        backlog, replaces, reason = self._backlog, self._pending.replaces, failed.failure.reason
        if replaces and self._conversation.turn == replaces.turn:
            log.warning("%s: %s stays truncated, as its redo failed for %s.", *self._key, reason)
            await backlog.writer.drop_unfinished(self._pending.conversation_id)
            self._stats.total -= 1
            backlog.settle()
            return
        await backlog.writer.reject(self._reject_record(failed))
        if not self._rows:
            self._stats.rejected[reason] += 1
            self._log("rejected", failed.failure)
            backlog.settle()
        elif self._counts_for_reject_limit and not meaning_of(failed.failure).is_free:
            # Store the conversation's ending later, because the reject is withdrawn if the reject limit stops the run.
            backlog.set_aside(replace(self._pending, stored=self._rows, is_rejected=True))
        else:
            await self._finish(Ending.TURN_FAILED)

    def _log(self, what: str, failure: Failure) -> None:
        self._state.logged[what, failure.reason] += 1
        if self._state.logged[what, failure.reason] <= LOGGED:
            log.warning("%s: %s %s for %s: %.200s", self._key[0], what, self._key[1], failure.reason, failure.detail)

    def _reject_record(self, failed: TurnFailed) -> Reject:
        reply, so_far = failed.failure.completion, failed.sent.progress.text or None
        return Reject(
            prompt_id=self._pending.prompt.id,
            turn=self._conversation.turn,
            reason=failed.failure.reason,
            detail=failed.failure.full_detail,
            last_message=self._conversation.history[-1]["content"][:2000],
            reasoning=reply.reasoning if reply else so_far,  # an interrupted reply has only its unsplit text
            content=reply.content if reply else None,
            finish_reason=reply.finish_reason if reply else None,
            server=failed.sent.server.url,
            created_ms=_now_ms(),
            sample=self._pending.sample,
        )


def _now_ms() -> int:
    return time.time_ns() // 1_000_000
