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

BUDGET = 512  # tokens. A model that thinks for longer has shown its reasoning by then.
PATIENCE = 2.5  # times --silence for one reply, which comes whole and may wait in a queue first
QUESTIONS = ("What is 2 plus 3?", "What is 4 plus 4? Think it through first.", "Which is larger, 17 * 23 or 19 * 21?")
TOOL_QUESTIONS = ("Weather in Oslo?", "Use the tool. Weather in Paris?")
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _CITY}
TOOLS = orjson.dumps([{"type": "function", "function": _WEATHER}]).decode()
# The rules whose cure is a flag or a config key, the most telling first.
_ABOUT_REASONING = (Reason.UNSPLIT_REASONING, Reason.EMPTY_REASONING, Reason.UNEXPECTED_REASONING, Reason.EMPTY_ANSWER)

Result = TypeVar("Result")


def question(text: str, generation: Generation, tools: str | None = None) -> Request:
    return Request([{"role": "user", "content": text}], tools, generation, BUDGET)


@dataclass(frozen=True)
class Answer:
    request: Request
    reply: Completion
    fault: Reason | None  # the rule about reasoning that the server breaks


@dataclass(frozen=True)
class Asker:
    """Puts the probe's requests to one server, through whichever client is being tried."""

    connection: Connection
    requirements: Requirements

    async def wait_for(self, reply: Awaitable[Result]) -> Result:
        seconds = max(PATIENCE * self.requirements.silence, self.requirements.patience)
        return await patiently(reply, self.connection, seconds)

    async def send(self, client: Client, request: Request) -> Completion:
        client = replace(client, timeout=client.timeout or math.inf)  # `wait_for` decides how long a queue may be
        return await self.wait_for(client.send(request, Progress(may_cut=False)))

    async def one_token(self, client: Client, request: Request) -> Completion:
        return await self.send(client, replace(request, max_tokens=1))

    async def ask(self, client: Client, generation: Generation) -> Answer:
        """One good reply in three passes. Raises for a fault that is not about reasoning."""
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
            # Cut inside the think block, an unsplit reply has no tag. Plain answers are not all that long.
            return replace(telling[0], fault=Reason.UNSPLIT_REASONING)
        return telling[0]

    async def parses_calls(self, client: Client) -> bool | None:
        """None where the model calls no tool."""
        verdict = None
        for text in TOOL_QUESTIONS:
            try:
                reply = await self.send(client, question(text, self.requirements.generations[0], TOOLS))
            except Failure as failure:
                if "tool-call-parser" in failure.detail:  # vLLM refuses the request
                    return False
                raise
            if reply.tool_calls:
                return True
            if reply.finish_reason != "length" and calls.MARKS.search(reply.content):
                verdict = False
        return verdict
