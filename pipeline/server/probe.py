"""Is this server fit for the job? Replies decide, and everything that needs a restart is found in one go.

A server that lacks its reasoning parser is known within eight requests: three for information, up to three questions,
and up to two that offer a tool.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from pipeline import rules
from pipeline.records import Failure, Reason
from pipeline.server import advice
from pipeline.server.advice import Facts, Finding, Problem
from pipeline.server.chat import ChatRoute
from pipeline.server.client import Client
from pipeline.server.connection import Connection
from pipeline.server.identity import Identity, identify
from pipeline.server.native_probe import switch_to_generate
from pipeline.server.needs import Needs
from pipeline.server.questions import ask, parses_calls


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
        reason, reply = await ask(client, needs.generations[0])
        if reason or not len(reply.output_ids):
            return False
        return not tools or await parses_calls(client, needs.generations[0]) is not False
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
        reason, reply = await ask(client, generation)
        if reason:
            has_tag = rules.has_reasoning_end(reply.content)
            diagnosis.findings.append(advice.of_reasoning(reason, facts, has_tag, chat.claimed_reasoning_tokens > 0))
            break
    if needs.tools:
        parses = await parses_calls(client, needs.generations[0])
        if parses is False or (parses is None and diagnosis.findings and facts.model_path and not facts.tool_parser):
            diagnosis.findings.append(advice.of_tools(facts))
        elif parses is None and not facts.tool_parser:
            diagnosis.warnings.append(f"called no tool, so check that it has --tool-call-parser {facts.parsers[1]}.")
    if needs.ids_from == "generate" or not (len(reply.prompt_ids) and len(reply.output_ids)):
        finding = await switch_to_generate(client, connection, needs, facts, sound=not diagnosis.findings)
        diagnosis.findings += [finding] if finding else []
    if not diagnosis.findings:
        diagnosis.identity = await identify(client, facts.model_path)
        diagnosis.client = client


async def _models(connection: Connection, named: str | None) -> dict[str, dict[str, Any]]:
    try:
        served = {str(entry["id"]): entry for entry in (await connection.get("/v1/models"))["data"]}
    except (KeyError, TypeError):
        raise Failure(Reason.SERVER_ERROR, "/v1/models lists no models", status=404) from None
    except Failure as failure:
        if named and failure.status == 404:  # a proxy that passes on only the chat endpoint
            return {named: {"id": named}}
        raise
    if not served:
        raise Failure(Reason.BUSY, "it lists no model yet")
    return served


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
