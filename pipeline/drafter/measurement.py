"""Send the questions to a server, and keep each reply's counters.

SGLang counts for a whole reply. To tell reasoning from answer, a second, untimed round generates each answer again
after the reply's own reasoning. The reasoning's counts are then the reply's, less the answer's.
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

from pipeline.core.config import Generation
from pipeline.core.errors import NoServerError, PipelineError, UsageError
from pipeline.core.records import Completion, Failure, Reason
from pipeline.core.text import counted
from pipeline.drafter.checkpoint import Checkpoint, open_checkpoint
from pipeline.drafter.configs import SglangConfig
from pipeline.drafter.questions import Question
from pipeline.drafter.results import Drafter, Prompts, Setup, require_alike
from pipeline.exports.target import local_folder
from pipeline.generate.conversation import Conversation
from pipeline.rules import checks
from pipeline.server.client import Client
from pipeline.server.connection import Connection
from pipeline.server.probe import advice
from pipeline.server.probe.identity import list_models
from pipeline.server.request import Progress, Request
from pipeline.server.speculation import Answer, CountedCompletion, CountingRoute, Drafting, drafter_flags, read_drafting

PROBES = ("What is 2 plus 3?", "Write a long story about a river.")
PROBE_TOKENS = 6
HOPELESS_AFTER = 20  # replies, all of them left out
_OF_THE_PROMPT = (Reason.PROMPT_TOO_LONG, Reason.BAD_REQUEST)
_PASSING = (Reason.UNREACHABLE, Reason.BUSY, Reason.SERVER_ERROR, Reason.TIMEOUT)
Item = TypeVar("Item")
log = logging.getLogger(__name__)


@dataclass
class Trial:
    """One turn of one question. It has no reply if the server refused the prompt."""

    question: Question
    turn: int
    request: Request
    reply: CountedCompletion | None
    left_out: Reason | None
    answer: Answer | None = None  # from the second round


@dataclass(frozen=True)
class Options:
    url: str
    baseline_url: str | None
    model: str | None
    concurrency: int
    split: bool  # into reasoning and answer
    drafter: Path | None  # a copy of the served one
    against: Setup | None


@dataclass(frozen=True)
class Measurement:
    setup: Setup
    checkpoint: Checkpoint | None  # the served drafter, where it is on this machine
    target: str | None  # the model's path
    trials: list[Trial]
    baseline: list[Trial] | None


async def measure(questions: Sequence[Question], options: Options) -> Measurement:
    """Both servers and the comparison are checked first. The servers take turns, since they may share a machine."""
    generation, at_once = questions[0].generation, options.concurrency
    async with AsyncExitStack() as stack:
        route, drafting = await stack.enter_async_context(_connect(options.url, options.model, generation, True))
        baseline = None
        if options.baseline_url:
            baseline, _ = await stack.enter_async_context(
                _connect(options.baseline_url, options.model, generation, False)
            )
            if baseline.model != route.model:
                log.warning("The baseline serves %s, not %s.", baseline.model, route.model)
        checkpoint = _served_checkpoint(drafting, options.drafter)
        setup = _setup(questions, route.model, drafting, checkpoint)
        if options.against:
            require_alike(setup, options.against, "This measurement and that of --against")
        trials = await _ask_all(route, questions, at_once, "with the drafter")
        if options.split:
            await _answer_all_again(route, trials, at_once)
        without = await _ask_all(baseline, questions, at_once, "baseline") if baseline else None
    return Measurement(setup, checkpoint, drafting.target, trials, without)


def _served_checkpoint(drafting: Drafting, copy: Path | None) -> Checkpoint | None:
    """The server's own path is only tried, since it may be of another machine."""
    if copy:
        return _readable(copy)
    with suppress(PipelineError, OSError):
        if folder := local_folder(drafting.path):
            return _readable(folder)
    log.warning(
        "The drafter %s cannot be read here, so the result will not have its training or the causes of a low figure. "
        "Name a copy with --drafter DIR.",
        drafting.path or "of this server",
    )
    return None


def _readable(path: Path) -> Checkpoint:
    checkpoint = open_checkpoint(path)
    if not isinstance(checkpoint.config, SglangConfig) or not checkpoint.tensors:
        raise UsageError(f"--drafter {path} is not what SGLang serves. Name the folder that `convert` wrote.")
    return checkpoint


def _setup(questions: Sequence[Question], model: str, drafting: Drafting, checkpoint: Checkpoint | None) -> Setup:
    drafter = Drafter(path=drafting.path)
    if checkpoint and isinstance(checkpoint.config, SglangConfig):
        drafter.digest, drafter.training = checkpoint.digest, checkpoint.config.eagle3_pipeline.training
        if fc := checkpoint.tensors.get("fc.weight"):  # from the target layers' states to one more, in bfloat16
            drafter.hidden_state_bytes = 2 * sum(fc.shape)
    asked = sorted(orjson.dumps((question.dataset, question.prompt)) for question in questions)
    samplings = sorted({(question.generation.sampling, question.generation.reasoning) for question in questions})
    return Setup(
        model=model,
        draft_tokens=drafting.steps + 1 if drafting.steps else None,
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
    """Whether the same request may succeed a moment later."""
    return isinstance(error, Failure) and error.reason in _PASSING and error.status not in range(400, 429)


@retry(retry=retry_if_exception(_is_passing), stop=stop_after_attempt(3), wait=wait_exponential(0.25), reraise=True)
async def _complete(route: CountingRoute, request: Request) -> CountedCompletion:
    reply = await Client(route, route.model).send(request, Progress())
    assert isinstance(reply, CountedCompletion)
    return reply


async def _gives_counters(route: CountingRoute, generation: Generation) -> bool:
    """This also warms the server up. A reply of one token has no counters on any server, so it decides nothing."""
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
    """The first error stops the others, and is raised as it is."""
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
    """Each turn is asked once: asking again after a bad reply would hide how often that happens."""
    generation = question.generation
    conversation = Conversation(question.prompt, generation.max_turns)
    while True:
        request = Request(list(conversation.history), question.prompt.tools, generation, generation.max_tokens)
        try:
            reply = await _complete(route, request)
        except Failure as failure:
            if failure.reason not in _OF_THE_PROMPT:
                raise
            yield Trial(question, conversation.turn, request, None, failure.reason)
            return
        broken = _broken_rule(reply, checks.prompt_text(request.messages))
        yield Trial(question, conversation.turn, request, reply, broken)
        if broken or conversation.advance(reply):
            return


def _broken_rule(completion: Completion, prompt: str) -> Reason | None:
    """Measuring needs no token ids, so a reply without them is held to the rules for text."""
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
    """A failure here costs only the split into reasoning and answer."""

    async def answer(trial: Trial) -> None:
        assert trial.reply
        text, again = await route.answer_again(trial.request, trial.reply)
        if again.verify_passes and not checks.check_text("", text, called=False, cut=True, thinking=False):
            trial.answer = again

    try:
        await _for_each([trial for trial in trials if _has_both_parts(trial)], answer, at_once, "answers")
    except Failure as failure:
        log.warning("Reasoning is not told from answer, since /generate failed: %s", failure.detail)
        for trial in trials:
            trial.answer = None


def _has_both_parts(trial: Trial) -> bool:
    if trial.left_out or not trial.reply:
        return False
    completion = trial.reply
    reasoning_tokens = completion.reasoning_tokens or 0
    return completion.thinking and 0 < reasoning_tokens < len(completion.output_ids) - 1
