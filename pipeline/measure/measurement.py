"""Send the questions to a server, and keep each reply's counters.

SGLang reports counts only for a whole reply. To get separate figures for reasoning and answer, a second round, which is
not timed, generates each answer again after the reply's own reasoning. The reasoning's counts are then the reply's
counts minus the answer's.
"""

import json
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import orjson
import xxhash
from tqdm import tqdm

from pipeline.client.request import Request
from pipeline.core.conversation import Conversation
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.records import Failure, Reason
from pipeline.core.text import counted
from pipeline.core.workers import for_each
from pipeline.drafters.checkpoint import open_checkpoint
from pipeline.drafters.history import hashes_seen_by
from pipeline.drafters.interface import Checkpoint
from pipeline.drafters.target import local_folder
from pipeline.measure.comparison import require_alike
from pipeline.measure.counters import AnswerCounters, CountedCompletion, Counters
from pipeline.measure.prompts import Question
from pipeline.measure.results import Drafter, Prompts, Setup
from pipeline.measure.servers import Drafting, MeasuredServer, connect, require_same_model, unfit
from pipeline.rules import checks

HOPELESS_AFTER = 20  # The measurement stops if this many replies in a row, from the first, are left out.
_PROMPT_REFUSED = (Reason.PROMPT_TOO_LONG, Reason.BAD_REQUEST)
Item = TypeVar("Item")
log = logging.getLogger(__name__)


@dataclass
class MeasuredTurn:
    """One turn of one question. `reply` is None if the server refused the prompt."""

    question: Question
    number: int  # the turn's place in its conversation, from 0
    request: Request
    reply: CountedCompletion | None
    left_out: Reason | None  # why the turn does not count towards the figures
    answer: AnswerCounters | None = None  # from the second round


@dataclass(frozen=True)
class MeasureOptions:
    url: str
    baseline_url: str | None
    model: str | None
    concurrency: int
    split: bool  # whether to measure reasoning and answer separately
    drafter: Path | None  # a copy of the served drafter
    against: Setup | None
    allows_no_drafter: bool  # whether a server with no drafter is measured for its speed, and not refused


@dataclass(frozen=True)
class Measurement:
    setup: Setup
    checkpoint: Checkpoint | None  # the served drafter, where it is on this machine
    turns: list[MeasuredTurn]
    baseline: list[MeasuredTurn] | None


async def measure(questions: Sequence[Question], options: MeasureOptions) -> Measurement:
    """Check the servers, the prompts and the comparison, and then send the questions.

    The server with the drafter and the baseline are measured one after the other, because they may share a machine.
    """
    generation, at_once = questions[0].generation, options.concurrency
    async with AsyncExitStack() as stack:
        connecting = connect(
            options.url, options.model, generation, with_drafter=None if options.allows_no_drafter else True
        )
        server = await stack.enter_async_context(connecting)
        drafting, baseline = server.drafting, None
        if options.baseline_url:
            connecting = connect(options.baseline_url, options.model, generation, with_drafter=False)
            baseline = await stack.enter_async_context(connecting)
            require_same_model(server, baseline)
        checkpoint = _served_checkpoint(drafting, options.drafter) if server.has_drafter else None
        if checkpoint:
            _require_unseen(questions, checkpoint)
        setup = _setup(questions, server, checkpoint, at_once)
        if options.against:
            require_alike(setup, options.against, "This measurement and that of --against")
        turns = await _ask_all(server, questions, at_once, "questions")
        if options.split and server.has_drafter:
            await _answer_all_again(server, turns, at_once)
        without = await _ask_all(baseline, questions, at_once, "baseline") if baseline else None
    return Measurement(setup, checkpoint, turns, without)


def _require_unseen(questions: Sequence[Question], drafter: Checkpoint) -> None:
    """Raise an error if the drafter was trained on any of the questions."""
    exports = {question.export for question in questions if question.export}
    neighbours = (folder for parent in {export.parent for export in exports} for folder in parent.iterdir())
    seen = hashes_seen_by(drafter, neighbours)
    if ids := [question.prompt.id for question in questions if {question.prompt.id, question.key} & seen]:
        raise UsageError(
            f"The drafter {drafter.folder} was trained on {len(ids):,} of these {len(questions):,} prompts, such as "
            f"the prompt with the id {ids[0]}. Its acceptance length on them would be too high.\n"
            "Measure on the holdout.jsonl of the export that it was trained on, or on other prompts that it has not "
            "seen. No question was sent."
        )


def _served_checkpoint(drafting: Drafting, copy: Path | None) -> Checkpoint | None:
    """Open the served drafter, or return None if its path is on another machine and no copy was named."""
    if copy:
        return _readable(copy)
    with suppress(PipelineError, OSError):
        if folder := local_folder(drafting.path):
            return _readable(folder)
    log.warning(
        "The drafter %s cannot be read here, so the prompts cannot be checked against its training set, and the result "
        "will not name the causes of a low figure. Name a copy with --drafter DIR.",
        drafting.path or "of this server",
    )
    return None


def _readable(path: Path) -> Checkpoint:
    """Open a drafter's folder, and raise an error unless SGLang could serve it."""
    checkpoint = open_checkpoint(path)
    if checkpoint.needs_converting or not checkpoint.tensors:
        raise UsageError(f"--drafter {path} is not what SGLang serves. Name the folder that `convert` wrote.")
    return checkpoint


def _setup(questions: Sequence[Question], server: MeasuredServer, checkpoint: Checkpoint | None, at_once: int) -> Setup:
    drafting = server.drafting
    drafter = Drafter(path=drafting.path)
    if checkpoint:
        drafter.digest, drafter.training = checkpoint.digest, checkpoint.notes.training
        drafter.hidden_state_bytes, drafter.parameters = checkpoint.hidden_state_bytes, checkpoint.parameters
    asked = sorted(map(_as_asked, questions))
    samplings = sorted({(question.generation.sampling, question.generation.reasoning) for question in questions})
    return Setup(
        model=server.route.model,
        model_path=drafting.target,
        has_drafter=server.has_drafter,
        algorithm=drafting.algorithm,
        concurrency=at_once,
        draft_tokens=drafting.ceiling,
        draft_steps=None if drafting.adaptive else drafting.steps,
        eagle_topk=drafting.topk,
        prompts=Prompts(count=len(asked), digest=xxhash.xxh3_64_hexdigest(b"".join(asked))),
        sampling=[{**json.loads(sampling), "reasoning": reasoning} for sampling, reasoning in samplings],
        drafter=drafter,
    )


def _as_asked(question: Question) -> bytes:
    """Return bytes that are equal for two questions only if they send the same messages."""
    later = (xxhash.xxh3_64_digest(orjson.dumps(request.messages)) for request in question.later_steps.values())
    return b"".join([orjson.dumps((question.dataset, question.prompt)), *later])


async def _with_progress(
    items: Sequence[Item], work: Callable[[Item], Awaitable[None]], at_once: int, label: str
) -> None:
    """Run `work` on every item, `at_once` at a time, under a progress bar with this label."""

    async def work_and_count(item: Item) -> None:
        await work(item)
        bar.update()

    with tqdm(total=len(items), desc=label, disable=None, leave=False) as bar:
        await for_each(items, work_and_count, at_once)


async def _ask_all(
    server: MeasuredServer, questions: Sequence[Question], at_once: int, label: str
) -> list[MeasuredTurn]:
    """Ask every question, and return the turns in an order that does not depend on timing."""
    url = server.url
    turns: list[MeasuredTurn] = []

    async def ask(question: Question) -> None:
        async with aclosing(_converse(server, question)) as conversation:
            async for turn in conversation:
                turns.append(turn)
                if len(turns) == HOPELESS_AFTER:
                    _require_a_good_reply(url, turns)

    log.info("Sending %s prompts to %s, %s at a time.", f"{len(questions):,}", url, at_once)
    try:
        await _with_progress(questions, ask, at_once, label)
    except Failure as failure:
        raise unfit(url, failure) from None
    _require_a_good_reply(url, turns)
    return sorted(turns, key=lambda turn: (turn.question.dataset, turn.question.prompt.id, turn.number))


async def _converse(server: MeasuredServer, question: Question) -> AsyncGenerator[MeasuredTurn, None]:
    """Yield each turn of the conversation. A bad reply is not retried, since that would hide how often it happens."""
    generation = question.generation
    conversation = Conversation(question.prompt, generation.max_turns)
    while True:
        request = Request(list(conversation.history), question.prompt.tools, generation, generation.max_tokens)
        turn = await _ask(server, question, conversation.turn, request)
        yield turn
        if not turn.reply or turn.left_out or conversation.advance(turn.reply):
            break
    for number, request in question.later_steps.items():
        yield await _ask(server, question, number, request)


async def _ask(server: MeasuredServer, question: Question, number: int, request: Request) -> MeasuredTurn:
    try:
        reply = await server.send(request)
    except Failure as failure:
        if failure.reason not in _PROMPT_REFUSED:
            raise
        return MeasuredTurn(question, number, request, None, failure.reason)
    if not server.has_drafter:  # every token but the prefill's took one pass of the model
        reply = replace(reply, counters=Counters.model_construct(verify_passes=max(reply.completion_tokens - 1, 0)))
    broken = checks.check_with_or_without_ids(reply, checks.prompt_text(request.messages))
    return MeasuredTurn(question, number, request, reply, broken)


def _require_a_good_reply(url: str, turns: Sequence[MeasuredTurn]) -> None:
    """Raise an error that names the commonest reason if every turn was left out."""
    reasons = Counter(turn.left_out for turn in turns if turn.left_out)
    if reasons.total() < len(turns):
        return
    ((commonest, _),) = reasons.most_common(1)
    meaning = checks.MEANINGS.get(commonest, "the server refuses the prompts")
    raise PipelineError(
        f"Nothing to measure: every reply from {url} was left out ({counted({str(r): n for r, n in reasons.items()})})."
        f"\n{commonest}: {meaning}.\nCheck --reasoning and --max-tokens, and run `python -m pipeline.doctor`."
    )


async def _answer_all_again(server: MeasuredServer, turns: Sequence[MeasuredTurn], at_once: int) -> None:
    """Run the second round. If it fails, only the separate figures for reasoning and answer are lost."""

    async def answer(turn: MeasuredTurn) -> None:
        assert turn.reply
        text, again = await server.route.answer_again(turn.request, turn.reply)
        if again.verify_passes and not checks.check_text("", text, called=False, cut=True, thinking=False):
            turn.answer = again

    try:
        await _with_progress([turn for turn in turns if _has_both_parts(turn)], answer, at_once, "answers")
    except Failure as failure:
        log.warning("Reasoning and answer are not measured separately, since /generate failed (%s).", failure.reason)
        for turn in turns:
            turn.answer = None


def _has_both_parts(turn: MeasuredTurn) -> bool:
    """Say whether the turn has a good reply with both reasoning and an answer."""
    if turn.left_out or not turn.reply:
        return False
    completion = turn.reply
    reasoning_tokens = completion.reasoning_tokens or 0
    return completion.thinking and 0 < reasoning_tokens < len(completion.output_ids) - 1
