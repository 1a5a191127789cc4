"""The part of the probe that sets up /generate, and proves that it renders as the server does."""

import asyncio
from dataclasses import replace

from pipeline.records import Failure, Message, Reason
from pipeline.server import advice
from pipeline.server.advice import Facts, Finding, Problem
from pipeline.server.client import Client
from pipeline.server.connection import Connection
from pipeline.server.identity import DEADLINE
from pipeline.server.native import UNDERSTOOD, NativeRoute
from pipeline.server.needs import Needs
from pipeline.server.questions import QUESTIONS, TOOL_QUESTIONS, TOOLS, ask, parses_calls, question
from pipeline.server.rendering import STYLES, NoExactIds, Renderer
from pipeline.server.request import Request
from pipeline.server.splitting import Splitter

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


async def switch_to_generate(
    client: Client, connection: Connection, needs: Needs, facts: Facts, sound: bool
) -> Finding | None:
    """Make `client` use /generate, or say why not. Of a server that is not `sound`, nothing more is asked."""
    try:
        renderer = await _renderer(needs, facts, client.model)
        if sound:
            await _match_rendering(client, renderer, needs)
            splitter = Splitter(connection, facts.reasoning_parser, facts.tool_parser)
            client.route = NativeRoute(connection, client.model, renderer, splitter)
            await _try_route(client, needs)
    except NoExactIds as cure:
        if needs.ids_from == "generate":
            return Finding(Problem.NO_TOKEN_IDS, "cannot be used through /generate.", str(cure))
        return advice.of_missing_ids(str(cure))
    except Failure as failure:
        if failure.status not in (404, 405):
            raise
        return advice.of_missing_ids("It has no /generate either.")
    return None


async def _try_route(client: Client, needs: Needs) -> None:
    reason, reply = await ask(client, needs.generations[0])
    if not len(reply.output_ids):
        raise NoExactIds("Its /generate returns none either.")
    if reason or (needs.tools and await parses_calls(client, needs.generations[0]) is False):
        raise NoExactIds("This model's replies to /generate cannot be split: pass the workers' own URLs.")


async def _renderer(needs: Needs, facts: Facts, model: str) -> Renderer:
    if needs.ids_from == "chat":
        raise NoExactIds("Leave out `--ids-from chat`, so that /generate can be used.")
    if unknown := {key for generation in needs.generations for key in generation.extra_body} - UNDERSTOOD:
        raise NoExactIds(f"/generate could serve, but cannot carry extra_body.{min(unknown)}: remove it.")
    return await asyncio.to_thread(Renderer, needs.tokenizer or facts.tokenizer or model, needs.trust_remote_code)


async def _match_rendering(client: Client, renderer: Renderer, needs: Needs) -> None:
    """Find the way of rendering that gives the server's own prompt-token counts."""
    requests = [question(QUESTIONS[0], generation) for generation in needs.generations]
    if needs.tools:
        requests.append(replace(requests[0], messages=_AFTER_A_CALL, tools=TOOLS))
    theirs = [(await client.prompt_of(request, DEADLINE)).prompt_tokens for request in requests]
    renames = needs.tools and await _accepts_other_type_names(client, requests[0])
    for style in STYLES:
        renderer.tool_style = replace(style, renames_types=renames)
        try:
            ours = [len(renderer.render(request)[0]) for request in requests]
        except Exception as error:  # a template may raise anything
            raise NoExactIds(f"The tokenizer cannot render a chat ({error!s:.200}). Check --tokenizer.") from None
        if ours == theirs:
            return
    raise NoExactIds(
        f"The tokenizer renders the test prompts as {ours} tokens, and the server as {theirs}. Pass --tokenizer with "
        "the tokenizer and the chat template that the server has."
    )


async def _accepts_other_type_names(client: Client, request: Request) -> bool:
    """SGLang validates each schema, so it takes "type": "dict" only if it renames it."""
    try:
        await client.prompt_of(replace(request, tools=TOOLS.replace('"object"', '"dict"')), DEADLINE)
    except Failure as failure:
        if failure.reason != Reason.BAD_REQUEST:
            raise
        return False
    return True
