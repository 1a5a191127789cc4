"""The short questions that the probe asks, and what the replies show."""

from collections import Counter

import orjson

from pipeline import rules
from pipeline.config import Generation
from pipeline.records import Completion, Failure, Reason
from pipeline.server.client import Client
from pipeline.server.identity import DEADLINE
from pipeline.server.request import Request

BUDGET = 512  # tokens. A model that thinks for longer has shown its reasoning by then.
QUESTIONS = ("What is 2 plus 3?", "What is 4 plus 4? Think it through first.", "Which is larger, 17 * 23 or 19 * 21?")
TOOL_QUESTIONS = ("Weather in Oslo?", "Use the tool. Weather in Paris?")
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": _CITY}
TOOLS = orjson.dumps([{"type": "function", "function": _WEATHER}]).decode()
_OF_REASONING = (Reason.UNSPLIT_REASONING, Reason.EMPTY_REASONING, Reason.UNEXPECTED_REASONING, Reason.EMPTY_ANSWER)


def question(text: str, generation: Generation, tools: str | None = None) -> Request:
    return Request([{"role": "user", "content": text}], tools, generation, BUDGET)


async def ask(client: Client, generation: Generation) -> tuple[Reason | None, Completion]:
    """One good reply passes. Otherwise: the rule about reasoning that was broken. Other faults raise."""
    faults: list[tuple[Reason, Completion]] = []
    for text in QUESTIONS:
        reply = await client.send(question(text, generation), DEADLINE)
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


async def parses_calls(client: Client, generation: Generation) -> bool | None:
    """None where the model calls no tool."""
    verdict = None
    for text in TOOL_QUESTIONS:
        try:
            reply = await client.send(question(text, generation, TOOLS), DEADLINE)
        except Failure as failure:
            if "tool-call-parser" in failure.detail:  # vLLM
                return False
            raise
        if reply.tool_calls:
            return True
        if reply.finish_reason != "length" and rules.TOOL_CALL_MARKS.search(reply.content):
            verdict = False
    return verdict
