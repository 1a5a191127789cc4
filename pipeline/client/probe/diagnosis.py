"""Probe a server, and say whether it is fit for the job.

The probe judges a server by its replies, and not by the settings that it reports. A restart can take ten minutes, so
the probe looks for everything that needs a restart at once. A missing reasoning parser is found within eight requests:
three for information, up to three questions, and up to two questions that offer a tool.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from pipeline.client.chat import ChatRoute
from pipeline.client.client import Client
from pipeline.client.connection import Connection
from pipeline.client.load import Load, LoadReader
from pipeline.client.probe import advice, model_identity
from pipeline.client.probe.advice import Facts, Finding, Problem
from pipeline.client.probe.model_identity import Fingerprint, ListedModel
from pipeline.client.probe.questions import Asker
from pipeline.client.probe.requirements import Requirements
from pipeline.client.probe.routes import RouteFinder
from pipeline.client.probe.turn_markers import find_markup
from pipeline.core.clock import now
from pipeline.core.identity import Identity
from pipeline.core.records import Failure

SLOW_SECONDS = 5  # After this long, the probe logs what it is waiting for.
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capabilities:
    """What the probe has learnt about a server that is fit."""

    client: Client
    identity: Identity
    fingerprint: Fingerprint
    info_path: str | None  # the endpoint that describes the model, if the server has one

    @property
    def keeps_interrupted_replies(self) -> bool:
        return self.client.route.streams and self.client.route.continues


@dataclass(frozen=True)
class Diagnosis:
    """The result of probing one server. The server is fit if there are no findings."""

    url: str
    facts: Facts
    findings: tuple[Finding, ...] = ()
    warnings: tuple[str, ...] = ()
    capabilities: Capabilities | None = None  # None if there are findings
    load: Load | None = None  # set only by `examine_all`

    @property
    def problems(self) -> list[Problem]:
        return [finding.problem for finding in self.findings]

    def has(self, problem: Problem) -> bool:
        return problem in self.problems

    def with_finding(self, finding: Finding) -> "Diagnosis":
        return replace(self, findings=(*self.findings, finding), capabilities=None)

    def __str__(self) -> str:
        return advice.describe(self.url, self.findings, self.facts)


async def examine(connection: Connection, requirements: Requirements, is_quiet: bool = False) -> Diagnosis:
    """Probe one server. Unless `is_quiet`, a slow probe logs what it is waiting for."""
    probe = _Probe(Asker(connection, requirements))
    notice = asyncio.create_task(probe.say_what_it_waits_for(is_quiet))
    try:
        capabilities = await probe.run()
    except Failure as failure:
        probe.findings.append(advice.of_failure(failure))
        capabilities = None
    finally:
        notice.cancel()
    return Diagnosis(connection.url, probe.facts, tuple(probe.findings), tuple(probe.warnings), capabilities)


class _Probe:
    def __init__(self, asker: Asker) -> None:
        self._asker = asker
        self._awaited = "its list of models"
        self.facts = Facts()
        self.findings: list[Finding] = []
        self.warnings: list[str] = []

    async def say_what_it_waits_for(self, is_quiet: bool) -> None:
        await asyncio.sleep(SLOW_SECONDS)
        while not is_quiet:
            log.info("Checking %s: waiting for %s.", self._asker.connection.url, self._awaited)
            await asyncio.sleep(6 * SLOW_SECONDS)

    async def run(self) -> Capabilities | None:
        connection, wanted = self._asker.connection, self._asker.requirements
        served = await model_identity.list_models(connection, wanted.model)
        model = wanted.model or next(iter(served))
        if model not in served:
            seen = f"serves {', '.join(served)}, not {model}."
            self.findings.append(Finding(Problem.WRONG_MODEL, seen, "Leave --model out, or check --base-url."))
            return None
        info_path, model_info, server_info = await model_identity.read_infos(connection)
        fingerprint = Fingerprint.of(served[model], model_info)
        self.facts = facts = _facts(served[model], {**server_info, **model_info})
        chat = Client(
            ChatRoute(connection, model, is_vllm=facts.engine == "vLLM"),
            model,
            timeout=wanted.timeout,
            context=served[model].max_model_len,
            deterministic=facts.deterministic,
            weights=f"{facts.model_path} {fingerprint.weight_version}",
        )
        finder = await self._check_parsers(chat)
        self._awaited = "a reply with token ids"
        choice = await (finder.foresee() if self.findings else finder.choose())
        if isinstance(choice, Finding):
            self.findings.append(choice)
        if choice is None or isinstance(choice, Finding):
            return None
        self.warnings += choice.warnings
        self._awaited = "its chat template's token ids"
        route = choice.client.route
        template = await self._asker.wait_for(model_identity.render_template(route))
        special = await self._asker.wait_for(model_identity.find_special_tokens(route, template, choice.stop_token))
        markup = await self._asker.wait_for(find_markup(route, template, special, wanted.tools))
        found = Identity(model, facts.model_path, template, fingerprint.weight_version)
        return Capabilities(replace(choice.client, special=special, markup=markup), found, fingerprint, info_path)

    async def _check_parsers(self, chat: Client) -> RouteFinder:
        """Check the reasoning parser and the tool parser. Only the chat endpoint applies them, so it is asked."""
        wanted, facts = self._asker.requirements, self.facts
        self._awaited = "the answer to a short question"
        for generation in wanted.generations:
            answer = await self._asker.ask(chat, generation)
            if answer.fault:
                self.findings.append(advice.of_reasoning(answer.fault, answer.reply, facts))
                break
        if wanted.tools:
            self._awaited = "a tool call"
            parses = await self._asker.parses_calls(chat)
            # If the model called no tool, only the server's settings can show a missing parser. They are believed when
            # the server must be restarted anyway, so that one restart fixes everything.
            says_it_has_none = self.findings and facts.model_path and not facts.tool_parser
            if parses is False or (parses is None and says_it_has_none):
                self.findings.append(advice.of_tools(facts))
            elif parses is None and not facts.tool_parser:
                self.warnings.append(f"called no tool, so check that it has --tool-call-parser {facts.parsers[1]}.")
        return RouteFinder(self._asker, facts, chat, answer)


def _facts(listed: ListedModel, info: dict[str, Any]) -> Facts:
    """Pick the facts out of the info endpoints' replies. The rest is not kept, because it includes the API key."""
    path = Fingerprint.of(listed, info).model_path
    preferred = info.get("preferred_sampling_params")
    return Facts(
        names=f"{listed.id} {path} {info.get('model_type')}",
        engine="vLLM" if listed.owned_by == "vllm" else "SGLang",
        version=info.get("version"),
        reasoning_parser=info.get("reasoning_parser"),
        tool_parser=info.get("tool_call_parser"),
        model_path=path,
        tokenizer=info.get("tokenizer_path") or path,
        deterministic=bool(info.get("enable_deterministic_inference")),
        sampling_defaults=info.get("sampling_defaults"),
        preferred_sampling=tuple(preferred) if isinstance(preferred, dict) else (),
    )


async def examine_all(urls: Sequence[str], requirements: Requirements, wait: float) -> list[Diagnosis]:
    """Probe several servers once, outside any run, and compare their models."""
    async with AsyncExitStack() as exits:
        connections = [Connection(url) for url in urls]
        for connection in connections:
            exits.push_async_callback(connection.close)
        diagnoses = await asyncio.gather(*(_once_up(connection, requirements, wait) for connection in connections))
        first = next((diagnosis for diagnosis in diagnoses if diagnosis.capabilities), None)
        return [await _compared(diagnosis, first or diagnosis) for diagnosis in diagnoses]


async def _compared(diagnosis: Diagnosis, first: Diagnosis) -> Diagnosis:
    """Add a finding to `diagnosis` if its server has another model than the server of `first`."""
    if not diagnosis.capabilities or not first.capabilities:
        return diagnosis
    try:
        found = await model_identity.differences_at(
            diagnosis.capabilities.client.route, first.capabilities.identity, diagnosis.capabilities.identity
        )
    except Failure as failure:
        return diagnosis.with_finding(advice.of_failure(failure))
    if not found:
        return diagnosis
    seen = f"does not serve what {first.url} has: {'; '.join(found)}."
    return diagnosis.with_finding(Finding(Problem.OTHER_MODEL, seen, "All servers must have the same model."))


async def _once_up(connection: Connection, requirements: Requirements, wait: float) -> Diagnosis:
    """Probe a server. While the server is down or busy, probe it again for up to `wait` seconds."""
    deadline = now() + wait
    while True:
        diagnosis = await examine(connection, requirements)
        if now() >= deadline or not (diagnosis.has(Problem.NO_SERVER) or diagnosis.has(Problem.BUSY)):
            return replace(diagnosis, load=await LoadReader(connection).read())
        await asyncio.sleep(1)
