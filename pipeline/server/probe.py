"""Is this server fit for the job? Replies decide, and everything that needs a restart is found in one go.

A server that lacks its reasoning parser is known within eight requests: three for information, up to three questions,
and up to two that offer a tool.
"""

import asyncio
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from pipeline import rules
from pipeline.config import Generation
from pipeline.records import Completion, Failure, Message, Reason
from pipeline.server import advice
from pipeline.server.advice import Facts, Finding, Problem
from pipeline.server.chat import ChatRoute
from pipeline.server.client import Client
from pipeline.server.connection import Connection
from pipeline.server.identity import DEADLINE, Identity, identify
from pipeline.server.native import UNDERSTOOD, NativeRoute
from pipeline.server.rendering import NoTokenizer, Renderer
from pipeline.server.request import Request
from pipeline.server.splitting import Splitter

BUDGET = 512  # tokens. A model that thinks for longer has shown its reasoning by then.
QUESTIONS = ("What is 2 plus 3?", "What is 4 plus 4? Think it through first.", "Which is larger, 17 * 23 or 19 * 21?")
TOOL_QUESTIONS = ("Weather in Oslo?", "Use the tool. Weather in Paris?")
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _CITY}
TOOLS = orjson.dumps([{"type": "function", "function": _WEATHER}]).decode()
_CALL = {
    "id": "functions.get_weather:0",
    "type": "function",
    "function": {"name": "get_weather", "arguments": '{"city":"Oslo"}'},
}
_AFTER_A_CALL: tuple[Message, ...] = (
    {"role": "user", "content": TOOL_QUESTIONS[0]},
    {"role": "assistant", "content": "", "reasoning_content": "I need the tool.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": _CALL["id"], "content": '{"celsius": 4}'},
)
_OF_REASONING = (Reason.UNSPLIT_REASONING, Reason.EMPTY_REASONING, Reason.UNEXPECTED_REASONING, Reason.EMPTY_ANSWER)


@dataclass(frozen=True)
class Needs:
    """What a job asks of its servers."""

    generations: Sequence[Generation]
    tools: bool
    model: str | None = None
    ids_from: str = "auto"
    tokenizer: str | None = None
    trust_remote_code: bool = False
    timeout: float | None = None

    @classmethod
    def of(cls, generations: Sequence[Generation], flags: Namespace, timeout: float | None) -> "Needs":
        """The probe asks once for each thinking mode and `extra_body`, as either may be what a server refuses."""
        distinct = {(g.reasoning, repr(g.extra_body)): g for g in generations}.values()
        ordered = sorted(distinct, key=lambda generation: not generation.thinking)
        return cls(ordered, False, flags.model, flags.ids_from, flags.tokenizer, flags.trust_remote_code, timeout)


@dataclass
class Diagnosis:
    url: str
    facts: Facts = field(default_factory=Facts)
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    client: Client | None = None  # these two only where there are no findings
    identity: Identity | None = None

    def has(self, problem: Problem) -> bool:
        return any(finding.problem == problem for finding in self.findings)

    def __str__(self) -> str:
        return advice.describe(self.url, self.findings, self.facts)


async def examine(connection: Connection, needs: Needs) -> Diagnosis:
    diagnosis = Diagnosis(connection.url)
    try:
        await _examine(connection, needs, diagnosis)
    except Failure as failure:
        diagnosis.findings.append(advice.of_failure(failure))
    return diagnosis


async def is_well(client: Client, needs: Needs, tools: bool) -> bool:
    """The short probe, for a server that has been answering all along."""
    try:
        reason, reply = await _ask(client, needs.generations[0])
        if reason or not len(reply.output_ids):
            return False
        return not tools or await _parses_calls(client, needs.generations[0]) is not False
    except Failure:
        return False


async def _examine(connection: Connection, needs: Needs, diagnosis: Diagnosis) -> None:
    served = await _models(connection, needs.model)
    model = needs.model or next(iter(served))
    if model not in served:
        seen = f"serves {', '.join(served)}, not {model}."
        diagnosis.findings.append(Finding(Problem.WRONG_MODEL, seen, "Leave --model out, or check --base-url."))
        return
    facts = diagnosis.facts = await _facts(connection, served[model])
    chat = ChatRoute(connection, model)
    client = Client(chat, model, needs.timeout, served[model].get("max_model_len"), facts.deterministic)
    for generation in needs.generations:
        reason, reply = await _ask(client, generation)
        if reason:
            has_tag = rules.has_reasoning_end(reply.content)
            diagnosis.findings.append(advice.of_reasoning(reason, facts, has_tag, chat.claimed_reasoning_tokens > 0))
            break
    if needs.tools:
        parses = await _parses_calls(client, needs.generations[0])
        if parses is False or (parses is None and diagnosis.findings and facts.model_path and not facts.tool_parser):
            diagnosis.findings.append(advice.of_tools(facts))
        elif parses is None and not facts.tool_parser:
            diagnosis.warnings.append(f"called no tool, so check that it has --tool-call-parser {facts.parsers[1]}.")
    if needs.ids_from == "generate" or not (len(reply.prompt_ids) and len(reply.output_ids)):
        await _switch_to_generate(client, connection, needs, diagnosis)
    if not diagnosis.findings:
        diagnosis.identity = await identify(client, facts.model_path)
        diagnosis.client = client


async def _models(connection: Connection, named: str | None) -> dict[str, dict[str, Any]]:
    try:
        return {str(entry["id"]): entry for entry in (await connection.get("/v1/models"))["data"]} or _no_models()
    except (KeyError, TypeError):
        raise Failure(Reason.SERVER_ERROR, "/v1/models lists no models", status=404) from None
    except Failure as failure:
        if named and failure.status == 404:  # a proxy that passes on only the chat endpoint
            return {named: {"id": named}}
        raise


def _no_models() -> Any:
    raise Failure(Reason.BUSY, "it lists no model yet")


async def _facts(connection: Connection, listed: dict[str, Any]) -> Facts:
    """/get_server_info holds the API key in clear, so only these fields are taken from it."""
    info: dict[str, Any] = {}
    for reply in await asyncio.gather(
        *map(connection.get, ("/get_server_info", "/get_model_info")), return_exceptions=True
    ):
        info.update(reply if isinstance(reply, dict) else {})
    is_vllm = listed.get("owned_by") == "vllm"
    path = info.get("model_path") or (listed.get("root") if is_vllm else None)
    return Facts(
        names=f"{listed['id']} {path} {info.get('model_type')}",
        engine="vLLM" if is_vllm else "SGLang",
        version=info.get("version"),
        reasoning_parser=info.get("reasoning_parser"),
        tool_parser=info.get("tool_call_parser"),
        model_path=path,
        tokenizer=info.get("tokenizer_path") or path,
        deterministic=bool(info.get("enable_deterministic_inference")),
    )


def _question(text: str, generation: Generation, tools: str | None = None) -> Request:
    return Request([{"role": "user", "content": text}], tools, generation, BUDGET)


async def _ask(client: Client, generation: Generation) -> tuple[Reason | None, Completion]:
    """One good reply passes. Otherwise: the rule about reasoning that was broken. Other faults raise."""
    faults: list[tuple[Reason, Completion]] = []
    for question in QUESTIONS:
        reply = await client.send(_question(question, generation), DEADLINE)
        reason = _fault(reply)
        if reason is None:
            client.stop_token = client.stop_token if reply.stop_token is None else reply.stop_token
            return None, reply
        faults.append((reason, reply))
    reasons = Counter(reason for reason, _ in faults)
    reason = Reason.UNSPLIT_REASONING if Reason.UNSPLIT_REASONING in reasons else reasons.most_common(1)[0][0]
    if reason not in _OF_REASONING:
        raise Failure(reason, rules.MEANINGS[reason])
    return reason, max((reply for found, reply in faults if found == reason), key=lambda r: r.finish_reason != "length")


def _fault(c: Completion) -> Reason | None:
    cut = c.finish_reason == "length"
    reason = rules.check(c)
    if reason == Reason.NO_TOKEN_IDS:
        reason = rules.check_text(c.reasoning, c.content, called=c.tool_calls is not None, cut=cut, thinking=c.thinking)
    # Cut inside the block, an unsplit reply has no tag. No plain answer to these questions is that long.
    return Reason.UNSPLIT_REASONING if reason == Reason.EMPTY_REASONING and cut else reason


async def _parses_calls(client: Client, generation: Generation) -> bool | None:
    """None where the model calls no tool."""
    verdict = None
    for question in TOOL_QUESTIONS:
        try:
            reply = await client.send(_question(question, generation, TOOLS), DEADLINE)
        except Failure as failure:
            if "tool-call-parser" in failure.detail:  # vLLM
                return False
            raise
        if reply.tool_calls:
            return True
        if reply.finish_reason != "length" and rules.TOOL_CALL_MARKS.search(reply.content):
            verdict = False
    return verdict


async def _switch_to_generate(client: Client, connection: Connection, needs: Needs, diagnosis: Diagnosis) -> None:
    try:
        renderer = await _renderer(needs, diagnosis.facts, client.model)
        if diagnosis.findings:
            return
        await _match_rendering(client, renderer, needs)
        splitter = Splitter(connection, diagnosis.facts.reasoning_parser, diagnosis.facts.tool_parser)
        client.route = NativeRoute(connection, client.model, renderer, splitter)
        reason, reply = await _ask(client, needs.generations[0])
        if not len(reply.output_ids):
            raise NoTokenizer("Its /generate returns none either.")
        if reason or (needs.tools and await _parses_calls(client, needs.generations[0]) is False):
            raise NoTokenizer("This model's replies to /generate cannot be split: pass the workers' own URLs.")
    except NoTokenizer as cure:
        finding = advice.of_missing_ids(str(cure))
        if needs.ids_from == "generate":
            finding = replace(finding, seen="cannot be used through /generate.", cure=str(cure))
        diagnosis.findings.append(finding)
    except Failure as failure:
        if failure.status not in (404, 405):
            raise
        diagnosis.findings.append(advice.of_missing_ids("It has no /generate either."))


async def _renderer(needs: Needs, facts: Facts, model: str) -> Renderer:
    if needs.ids_from == "chat":
        raise NoTokenizer("Leave out `--ids-from chat`, so that /generate can be used.")
    if unknown := {key for generation in needs.generations for key in generation.extra_body} - UNDERSTOOD:
        raise NoTokenizer(f"/generate could serve, but cannot carry extra_body.{min(unknown)}: remove it.")
    return await asyncio.to_thread(Renderer, needs.tokenizer or facts.tokenizer or model, needs.trust_remote_code)


async def _match_rendering(client: Client, renderer: Renderer, needs: Needs) -> None:
    """Find the way of rendering that gives the server's own prompt-token counts."""
    requests = [_question(QUESTIONS[0], generation) for generation in needs.generations]
    if needs.tools:
        requests.append(replace(requests[0], messages=_AFTER_A_CALL, tools=TOOLS))
    theirs = [(await client.prompt_of(request, DEADLINE)).prompt_tokens for request in requests]
    for renderer.fills_in_tools in (False, True):
        try:
            ours = [len(renderer.render(request)[0]) for request in requests]
        except Exception as error:  # a template may raise anything
            raise NoTokenizer(f"The tokenizer cannot render a chat ({error!s:.200}). Check --tokenizer.") from None
        if ours == theirs:
            return
    raise NoTokenizer(
        f"The tokenizer renders the test prompts as {ours} tokens, and the server as {theirs}. Pass --tokenizer with "
        "the tokenizer and the chat template that the server has."
    )
