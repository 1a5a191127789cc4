"""Send the questions to a server, and keep each reply's counters.

SGLang counts for a whole reply. To tell reasoning from answer, a second, untimed round generates each answer again
after the reply's own reasoning. The reasoning's counts are then the reply's, less the answer's.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

from pipeline.core.config import Generation
from pipeline.core.errors import NoServerError, PipelineError
from pipeline.core.records import Completion, Failure, Reason
from pipeline.core.text import counted
from pipeline.drafter.questions import Question
from pipeline.generate.conversation import Conversation
from pipeline.rules import checks
from pipeline.server.connection import Connection
from pipeline.server.probe import advice
from pipeline.server.request import Request
from pipeline.server.speculation import Answer, CountingClient, Reply, ServerInfo, drafter_flags, read_info

PROBES = ("What is 2 plus 3?", "Write a long story about a river.")
PROBE_TOKENS = 6
HOPELESS_AFTER = 20  # replies, all of them left out
_OF_THE_PROMPT = (Reason.PROMPT_TOO_LONG, Reason.BAD_REQUEST)
Item = TypeVar("Item")
log = logging.getLogger(__name__)


@dataclass
class Trial:
    """One turn of one question. It has no reply if the server refused the prompt."""

    question: Question
    turn: int
    request: Request
    reply: Reply | None
    left_out: Reason | None
    answer: Answer | None = None  # from the second round


@dataclass(frozen=True)
class Measurement:
    info: ServerInfo
    trials: list[Trial]
    baseline: list[Trial] | None


async def measure(
    questions: Sequence[Question], url: str, baseline_url: str | None, model: str | None, concurrency: int, split: bool
) -> Measurement:
    """Both servers are checked first. They then take turns, since they may share a machine."""
    generation = questions[0].generation
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(_connect(url, model, generation, with_drafter=True))
        baseline = None
        if baseline_url:
            baseline = await stack.enter_async_context(_connect(baseline_url, model, generation, with_drafter=False))
            if baseline.info.model != client.info.model:
                log.warning("The baseline serves %s, not %s.", baseline.info.model, client.info.model)
        trials = await _ask_all(client, questions, concurrency, "with the drafter")
        if split:
            await _answer_all_again(client, trials, concurrency)
        without = await _ask_all(baseline, questions, concurrency, "baseline") if baseline else None
    return Measurement(client.info, trials, without)


@asynccontextmanager
async def _connect(
    url: str, model: str | None, generation: Generation, with_drafter: bool
) -> AsyncIterator[CountingClient]:
    connection = Connection(url)
    try:
        try:
            client = CountingClient(connection, await read_info(connection, model))
            counts = await _gives_counters(client, generation)
        except Failure as failure:
            raise _unfit(url, failure) from None
        if with_drafter and not counts:
            raise NoServerError(_why_no_counters(url, client.info))
        if not with_drafter and (counts or client.info.algorithm):
            raise NoServerError(f"The baseline {url} has a drafter too. Restart it without the --speculative flags.")
        yield client
    finally:
        await connection.close()


async def _gives_counters(client: CountingClient, generation: Generation) -> bool:
    """This also warms the server up. A reply of one token has no counters on any server, so it decides nothing."""
    for text in PROBES:
        reply = await client.complete(Request([{"role": "user", "content": text}], None, generation, PROBE_TOKENS))
        if reply.completion.completion_tokens > 1:
            break
    return reply.counters.verify_passes > 0


def _unfit(url: str, failure: Failure) -> NoServerError:
    if failure.reason in (Reason.UNREACHABLE, Reason.TIMEOUT, Reason.BUSY):
        return NoServerError(f"{url} does not answer ({failure.detail}). Check the URL, or wait until it is up.")
    finding = advice.of_failure(failure)
    return NoServerError(f"{url} {finding.seen}\n{finding.cure}")


def _why_no_counters(url: str, info: ServerInfo) -> str:
    if info.algorithm:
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


async def _ask_all(client: CountingClient, questions: Sequence[Question], at_once: int, label: str) -> list[Trial]:
    url = client.connection.url
    trials: list[Trial] = []

    async def ask(question: Question) -> None:
        async with aclosing(_converse(client, question)) as turns:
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


async def _converse(client: CountingClient, question: Question) -> AsyncGenerator[Trial, None]:
    """Each turn is asked once: asking again after a bad reply would hide how often that happens."""
    generation = question.generation
    conversation = Conversation(question.prompt, generation.max_turns)
    while True:
        request = Request(list(conversation.history), question.prompt.tools, generation, generation.max_tokens)
        try:
            reply = await client.complete(request)
        except Failure as failure:
            if failure.reason not in _OF_THE_PROMPT:
                raise
            yield Trial(question, conversation.turn, request, None, failure.reason)
            return
        broken = _broken_rule(reply.completion)
        yield Trial(question, conversation.turn, request, reply, broken)
        if broken or conversation.advance(reply.completion):
            return


def _broken_rule(completion: Completion) -> Reason | None:
    """Measuring needs no token ids, so a reply without them is held to the rules for text."""
    if len(completion.prompt_ids) and len(completion.output_ids):
        return checks.check(completion)
    return checks.check_finish(completion.finish_reason) or checks.check_text(
        completion.reasoning,
        completion.content,
        called=completion.tool_calls is not None,
        cut=completion.finish_reason == "length",
        thinking=completion.thinking,
        has_tools=completion.tools is not None,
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


async def _answer_all_again(client: CountingClient, trials: Sequence[Trial], at_once: int) -> None:
    """A failure here costs only the split into reasoning and answer."""

    async def answer(trial: Trial) -> None:
        assert trial.reply
        again = await client.answer_again(trial.request, trial.reply.completion)
        if again.counters.verify_passes and not checks.check_text(
            "", again.text, called=False, cut=True, thinking=False
        ):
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
    completion = trial.reply.completion
    reasoning_tokens = completion.reasoning_tokens or 0
    return completion.thinking and 0 < reasoning_tokens < len(completion.output_ids) - 1
