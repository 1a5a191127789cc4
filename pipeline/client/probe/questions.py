"""The short questions that the probe asks, and what the replies show."""

import math
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from typing import TypeVar

import orjson

from pipeline.client.client import Client
from pipeline.client.connection import Connection
from pipeline.client.load import patiently
from pipeline.client.probe.requirements import Requirements
from pipeline.client.request import Progress, Request
from pipeline.core.config import Generation
from pipeline.core.records import Completion, Failure, Reason
from pipeline.rules import calls, checks

BUDGET = 512  # max_tokens of a question. A model that would think for longer has shown its reasoning by then.
PATIENCE = 2.5  # The probe waits this many times --silence for a reply, which may be queued and is not streamed.
QUESTIONS = ("What is 2 plus 3?", "What is 4 plus 4? Think it through first.", "Which is larger, 17 * 23 or 19 * 21?")
TOOL_QUESTIONS = ("Weather in Oslo?", "Use the tool. Weather in Paris?")
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _CITY}
TOOLS = orjson.dumps([{"type": "function", "function": _WEATHER}]).decode()
# A flag or a config key cures a breach of these rules. A rule that points more clearly to its cause stands first.
_ABOUT_REASONING = (Reason.UNSPLIT_REASONING, Reason.EMPTY_REASONING, Reason.UNEXPECTED_REASONING, Reason.EMPTY_ANSWER)

Result = TypeVar("Result")


def question(text: str, generation: Generation, tools: str | None = None) -> Request:
    return Request([{"role": "user", "content": text}], tools, generation, BUDGET)


@dataclass(frozen=True)
class Answer:
    request: Request
    reply: Completion
    fault: Reason | None  # the rule that the reply breaks


@dataclass(frozen=True)
class Asker:
    """Sends the probe's requests to one server, through whichever client is being tried."""

    connection: Connection
    requirements: Requirements

    async def wait_for(self, reply: Awaitable[Result]) -> Result:
        seconds = max(PATIENCE * self.requirements.silence, self.requirements.patience)
        return await patiently(reply, self.connection, seconds)

    async def send(self, client: Client, request: Request) -> Completion:
        client = replace(client, timeout=client.timeout or math.inf)  # `wait_for` decides when to give up.
        return await self.wait_for(client.send(request, Progress(may_cut=False)))

    async def one_token(self, client: Client, request: Request) -> Completion:
        return await self.send(client, replace(request, max_tokens=1))

    async def ask(self, client: Client, generation: Generation) -> Answer:
        """Ask up to three questions, and return the first good answer.

        If no answer is good, return the one that best shows a fault in the reasoning. If the faults are all of another
        kind, raise a Failure.
        """
        answers = []
        for text in QUESTIONS:
            request = question(text, generation)
            reply = await self.send(client, request)
            # A reply without token ids may pass, because another route may give the ids.
            answers.append(Answer(request, reply, checks.check_with_or_without_ids(reply)))
            if answers[-1].fault is None:
                return answers[-1]
        telling = [answer for fault in _ABOUT_REASONING for answer in answers if answer.fault == fault]
        if not telling:
            fault = answers[0].fault or Reason.SERVER_ERROR
            raise Failure(fault, checks.MEANINGS[fault])
        if all(answer.fault == Reason.EMPTY_REASONING and answer.reply.finish_reason == "length" for answer in telling):
            # An answer without reasoning would not use up the budget every time. So these replies were cut off inside
            # reasoning that the server did not separate, before the closing tag that would have shown it.
            return replace(telling[0], fault=Reason.UNSPLIT_REASONING)
        return telling[0]

    async def parses_calls(self, client: Client) -> bool | None:
        """Say whether the server parses tool calls. Return None if the model calls no tool."""
        verdict = None
        for text in TOOL_QUESTIONS:
            try:
                reply = await self.send(client, question(text, self.requirements.generations[0], TOOLS))
            except Failure as failure:
                if "tool-call-parser" in failure.detail:  # vLLM refuses tools if it has no parser.
                    return False
                raise
            if reply.tool_calls:
                return True
            if reply.finish_reason != "length" and calls.MARKS.search(reply.content):
                verdict = False
        return verdict
