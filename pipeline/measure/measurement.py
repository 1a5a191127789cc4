"""Send the questions to a server, and keep each reply's counters.

SGLang reports counts only for a whole reply. To get separate figures for reasoning and answer, a second round, which is
not timed, generates each answer again after the reply's own reasoning. The reasoning's counts are then the reply's
counts minus the answer's.
"""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import orjson
import xxhash
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential
from tqdm import tqdm

from pipeline.client.client import Client
from pipeline.client.connection import Connection
from pipeline.client.probe import advice
from pipeline.client.probe.model_identity import list_models
from pipeline.client.request import Progress, Request
from pipeline.client.speculation import Answer, CountedCompletion, CountingRoute, Drafting, drafter_flags, read_drafting
from pipeline.core.config import Generation
from pipeline.core.conversation import Conversation
from pipeline.core.errors import NoServerError, PipelineError, UsageError
from pipeline.core.records import Completion, Failure, Reason
from pipeline.core.text import counted
from pipeline.drafters.checkpoint import open_checkpoint
from pipeline.drafters.history import hashes_seen_by
from pipeline.drafters.interface import Checkpoint
from pipeline.drafters.target import local_folder
from pipeline.measure.prompts import Question
from pipeline.measure.results import Drafter, Prompts, Setup, is_same_model, require_alike
from pipeline.rules import checks

PROBES = ("What is 2 plus 3?", "Write a long story about a river.")
PROBE_TOKENS = 6
HOPELESS_AFTER = 20  # the measurement stops if this many first replies are all left out
QUOTE = 20  # a message that shares this many bytes in a row with a prompt counts as quoting it
_OF_THE_PROMPT = (Reason.PROMPT_TOO_LONG, Reason.BAD_REQUEST)
_PASSING = (Reason.UNREACHABLE, Reason.BUSY, Reason.SERVER_ERROR, Reason.TIMEOUT)
Item = TypeVar("Item")
log = logging.getLogger(__name__)


@dataclass
class Trial:
    """One turn of one question. `reply` is None if the server refused the prompt."""

    question: Question
    turn: int
    request: Request
    reply: CountedCompletion | None
    left_out: Reason | None
    answer: Answer | None = None  # from the second round


@dataclass(frozen=True)
class MeasureOptions:
    url: str
    baseline_url: str | None
    model: str | None
    concurrency: int
    split: bool  # whether to measure reasoning and answer separately
    drafter: Path | None  # a copy of the served drafter
    against: Setup | None


@dataclass(frozen=True)
class Measurement:
    setup: Setup
    checkpoint: Checkpoint | None  # the served drafter, where it is on this machine
    trials: list[Trial]
    baseline: list[Trial] | None


async def measure(questions: Sequence[Question], options: MeasureOptions) -> Measurement:
    """Check the servers, the prompts and the comparison, and then send the questions.

    The server with the drafter and the baseline are measured one after the other, because they may share a machine.
    """
    generation, at_once = questions[0].generation, options.concurrency
    async with AsyncExitStack() as stack:
        route, drafting = await stack.enter_async_context(_connect(options.url, options.model, generation, True))
        baseline = None
        if options.baseline_url:
            baseline, plain = await stack.enter_async_context(
                _connect(options.baseline_url, options.model, generation, False)
            )
            await _require_same_model((route, baseline), (drafting.target, plain.target))
        checkpoint = _served_checkpoint(drafting, options.drafter)
        if checkpoint:
            _require_unseen(questions, checkpoint)
        setup = _setup(questions, route.model, drafting, checkpoint)
        if options.against:
            require_alike(setup, options.against, "This measurement and that of --against")
        trials = await _ask_all(route, questions, at_once, "with the drafter")
        if options.split:
            await _answer_all_again(route, trials, at_once)
        without = await _ask_all(baseline, questions, at_once, "baseline") if baseline else None
    return Measurement(setup, checkpoint, trials, without)


async def _require_same_model(routes: Sequence[CountingRoute], paths: Sequence[str | None]) -> None:
    """Raise an error unless the baseline, which is the second server, has the model of the first."""
    names = []
    for route in routes:  # each server is asked, because SGLang answers to any name that --model gives
        try:
            listed = await list_models(route.connection, route.model)
        except Failure as failure:
            raise _unfit(route.connection.url, failure) from None
        names.append(route.model if route.model in listed else next(iter(listed)))
    if not is_same_model(names, paths):
        ours, theirs = paths if all(paths) else names
        raise UsageError(
            f"The baseline {routes[1].connection.url} serves {theirs}, and the server with the drafter serves {ours}. "
            "A speed-up over another model means nothing. Start the baseline with the same model, or leave out "
            "--baseline."
        )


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
    checkpoint = open_checkpoint(path)
    if checkpoint.needs_converting or not checkpoint.tensors:
        raise UsageError(f"--drafter {path} is not what SGLang serves. Name the folder that `convert` wrote.")
    return checkpoint


def _setup(questions: Sequence[Question], model: str, drafting: Drafting, checkpoint: Checkpoint | None) -> Setup:
    drafter = Drafter(path=drafting.path)
    if checkpoint:
        drafter.digest, drafter.training = checkpoint.digest, checkpoint.notes.training
        drafter.hidden_state_bytes = checkpoint.hidden_state_bytes
    asked = sorted(orjson.dumps((question.dataset, question.prompt)) for question in questions)
    samplings = sorted({(question.generation.sampling, question.generation.reasoning) for question in questions})
    return Setup(
        model=model,
        model_path=drafting.target,
        draft_tokens=drafting.ceiling,
        draft_steps=None if drafting.adaptive else drafting.steps,
        eagle_topk=drafting.topk,
        prompts=Prompts(count=len(asked), digest=xxhash.xxh3_64_hexdigest(b"".join(asked))),
        sampling=[{**json.loads(sampling), "reasoning": reasoning} for sampling, reasoning in samplings],
        drafter=drafter,
    )


@asynccontextmanager
async def _connect(
    url: str, model: str | None, generation: Generation, with_drafter: bool
) -> AsyncIterator[tuple[CountingRoute, Drafting]]:
    connection = Connection(url)
    try:
        try:
            route = CountingRoute(connection, model or next(iter(await list_models(connection, None))))
            drafting = await read_drafting(connection)
            counts = await _gives_counters(route, generation)
        except Failure as failure:
            raise _unfit(url, failure) from None
        if with_drafter and not counts:
            raise NoServerError(_why_no_counters(url, drafting))
        if not with_drafter and (counts or drafting.algorithm):
            raise NoServerError(f"The baseline {url} has a drafter too. Restart it without the --speculative flags.")
        yield route, drafting
    finally:
        await connection.close()


def _is_passing(error: BaseException) -> bool:
    """Say whether the same request may succeed a moment later."""
    return isinstance(error, Failure) and error.reason in _PASSING and error.status not in range(400, 429)


@retry(retry=retry_if_exception(_is_passing), stop=stop_after_attempt(3), wait=wait_exponential(0.25), reraise=True)
async def _complete(route: CountingRoute, request: Request) -> CountedCompletion:
    reply = await Client(route, route.model).send(request, Progress())
    assert isinstance(reply, CountedCompletion)
    return reply


async def _gives_counters(route: CountingRoute, generation: Generation) -> bool:
    """Say whether the server's replies have counters. The requests also warm the server up.

    A reply of one token has no counters on any server, so the next question is tried after such a reply.
    """
    for text in PROBES:
        reply = await _complete(route, Request([{"role": "user", "content": text}], None, generation, PROBE_TOKENS))
        if reply.completion_tokens > 1:
            break
    return reply.counters.verify_passes > 0


def _unfit(url: str, failure: Failure) -> NoServerError:
    if failure.reason in (Reason.UNREACHABLE, Reason.TIMEOUT, Reason.BUSY):
        return NoServerError(f"{url} does not answer ({failure.detail}). Check the URL, or wait until it is up.")
    finding = advice.of_failure(failure)
    return NoServerError(f"{url} {finding.seen}\n{finding.cure}")


def _why_no_counters(url: str, drafting: Drafting) -> str:
    if drafting.algorithm:
        return f"{url} has a drafter, but its replies have no counters. Use SGLang 0.5.23 or later, with no router."
    return (
        f"{url} has no drafter: its replies have no counters of speculative decoding.\n"
        f"Restart SGLang with: {' '.join(drafter_flags('DIR'))}\n"
        "DIR is from `python -m pipeline.convert`. Name the SGLang server itself: vLLM gives no such counters, and a "
        "router may drop them."
    )


async def _for_each(items: Sequence[Item], work: Callable[[Item], Awaitable[None]], at_once: int, label: str) -> None:
    """Run `work` on every item, `at_once` at a time. The first error cancels the rest and is raised."""
    pending = iter(items)

    async def worker() -> None:
        for item in pending:
            await work(item)
            bar.update()

    with tqdm(total=len(items), desc=label, disable=None, leave=False) as bar:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(at_once, len(items))):
                    group.create_task(worker())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None


async def _ask_all(route: CountingRoute, questions: Sequence[Question], at_once: int, label: str) -> list[Trial]:
    url = route.connection.url
    trials: list[Trial] = []

    async def ask(question: Question) -> None:
        async with aclosing(_converse(route, question)) as turns:
            async for trial in turns:
                trials.append(trial)
                if len(trials) == HOPELESS_AFTER:
                    _require_a_good_reply(url, trials)

    log.info("Sending %s prompts to %s, %s at a time.", f"{len(questions):,}", url, at_once)
    try:
        await _for_each(questions, ask, at_once, label)
    except Failure as failure:
        raise _unfit(url, failure) from None
    _require_a_good_reply(url, trials)
    return sorted(trials, key=lambda trial: (trial.question.dataset, trial.question.prompt.id, trial.turn))


async def _converse(route: CountingRoute, question: Question) -> AsyncGenerator[Trial, None]:
    """Yield each turn of the conversation. A bad reply is not retried, since that would hide how often it happens."""
    generation = question.generation
    conversation = Conversation(question.prompt, generation.max_turns)
    while True:
        request = Request(list(conversation.history), question.prompt.tools, generation, generation.max_tokens)
        try:
            reply = await _complete(route, request)
        except Failure as failure:
            if failure.reason not in _OF_THE_PROMPT:
                raise _without_prompt_text(failure, request) from None
            yield Trial(question, conversation.turn, request, None, failure.reason)
            return
        broken = _broken_rule(reply, checks.prompt_text(request.messages))
        yield Trial(question, conversation.turn, request, reply, broken)
        if broken or conversation.advance(reply):
            return


def _without_prompt_text(failure: Failure, request: Request) -> Failure:
    """Return the failure without the server's message if that message quotes the prompt, since it may be logged."""
    said = failure.detail.encode()
    texts = (message["content"].encode() for message in request.messages if message.get("content"))
    if any(text[at : at + QUOTE] in said for text in texts for at in range(max(len(text) - QUOTE, 0) + 1)):
        detail = f"HTTP {failure.status}, with a message that quotes the prompt and is not shown"
        return Failure(failure.reason, detail, status=failure.status)
    return failure


def _broken_rule(completion: Completion, prompt: str) -> Reason | None:
    """Return the rule that the reply breaks. A reply without token ids is checked by the rules for text alone."""
    if len(completion.prompt_ids) and len(completion.output_ids):
        return checks.check(completion, prompt)
    return checks.check_finish(completion.finish_reason) or checks.check_text(
        completion.reasoning,
        completion.content,
        called=completion.tool_calls is not None,
        cut=completion.finish_reason == "length",
        thinking=completion.thinking,
        has_tools=completion.tools is not None,
        prompt=prompt,
    )


def _require_a_good_reply(url: str, trials: Sequence[Trial]) -> None:
    reasons = Counter(trial.left_out for trial in trials if trial.left_out)
    if reasons.total() < len(trials):
        return
    ((commonest, _),) = reasons.most_common(1)
    meaning = checks.MEANINGS.get(commonest, "the server refuses the prompts")
    raise PipelineError(
        f"Nothing to measure: every reply from {url} was left out ({counted({str(r): n for r, n in reasons.items()})})."
        f"\n{commonest}: {meaning}.\nCheck --reasoning and --max-tokens, and run `python -m pipeline.doctor` on it."
    )


async def _answer_all_again(route: CountingRoute, trials: Sequence[Trial], at_once: int) -> None:
    """Run the second round. If it fails, only the separate figures for reasoning and answer are lost."""

    async def answer(trial: Trial) -> None:
        assert trial.reply
        text, again = await route.answer_again(trial.request, trial.reply)
        if again.verify_passes and not checks.check_text("", text, called=False, cut=True, thinking=False):
            trial.answer = again

    try:
        await _for_each([trial for trial in trials if _has_both_parts(trial)], answer, at_once, "answers")
    except Failure as failure:
        log.warning("Reasoning and answer are not measured separately, since /generate failed (%s).", failure.reason)
        for trial in trials:
            trial.answer = None


def _has_both_parts(trial: Trial) -> bool:
    if trial.left_out or not trial.reply:
        return False
    completion = trial.reply
    reasoning_tokens = completion.reasoning_tokens or 0
    return completion.thinking and 0 < reasoning_tokens < len(completion.output_ids) - 1
