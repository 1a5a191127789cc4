"""Choose the best route to a server's token ids, and test the route by asking a question through it.

The routes, from the best to the worst:

1. /generate, streamed, with the server's tokenizer. A reply is cheap to check, and can be continued.
2. Chat, streamed. Routers and vLLM offer only this.
3. /generate, streamed, with a local tokenizer, for older SGLang.
4. Chat or else /generate, not streamed.

/generate is skipped if the sampling settings that the chat endpoint would add are not known.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.client.chat import ChatRoute
from pipeline.client.client import Client
from pipeline.client.model_defaults import CHAT_DEFAULTS, MODEL_KEYS, read_model_defaults
from pipeline.client.native import UNDERSTOOD, LocalTokenizer, NativeRoute, ServerTokenizer, Tokenizer
from pipeline.client.probe import advice
from pipeline.client.probe.advice import Facts, Finding, Problem
from pipeline.client.probe.questions import QUESTIONS, TOOL_QUESTIONS, TOOLS, Answer, Asker, question
from pipeline.client.rendering import STYLES, NoExactIds, Renderer
from pipeline.client.request import Request
from pipeline.client.splitting import Splitter
from pipeline.core.records import Completion, Failure, Message, Reason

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
_OF_AN_OUTAGE = (Reason.BUSY, Reason.SILENT, Reason.TIMEOUT)


@dataclass(frozen=True)
class RouteChoice:
    client: Client
    stop_token: int | None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class RouteFinder:
    asker: Asker
    facts: Facts
    chat: Client  # a client for the chat endpoint, without streaming
    answer: Answer  # the chat endpoint's answer to one of the probe's questions

    @property
    def _chat_has_ids(self) -> bool:
        return bool(len(self.answer.reply.prompt_ids) and len(self.answer.reply.output_ids))

    async def choose(self) -> RouteChoice | Finding:
        """Return the best route that works, or a finding that says what would make a route work."""
        cure = "Leave out `--ids-from chat`, so that /generate can be used."
        avoided: tuple[str, ...] = ()
        for attempt in self._attempts():
            try:
                choice = await attempt()
                route = choice.client.route
                if isinstance(route, NativeRoute) and route.stream_kind.is_wasteful:
                    avoided = (advice.WASTEFUL_STREAM,)
                    if self.asker.requirements.stream == "auto":
                        continue
                if isinstance(route, ChatRoute):
                    return await self._through_chat(choice, () if route.streams else avoided)
                return replace(choice, warnings=avoided)
            except NoExactIds as error:
                # If a route lacks only the model's defaults, keep that advice, because it is the easiest to follow.
                cure = cure if cure == advice.UNKNOWN_DEFAULTS else str(error)
            except Failure as failure:
                await self._raise_if_down(failure)
                cure = f"The last route that was tried failed too ({failure.detail:.120})."
        return self._finding(cure)

    async def _through_chat(self, choice: RouteChoice, warnings: tuple[str, ...]) -> RouteChoice:
        """Add the model's defaults to a chat route, and a warning if /generate was skipped because they are unknown."""
        # A router does not say whether its workers apply the defaults, so rows from a router record none.
        defaults = await self._model_defaults() if self.facts.sampling_defaults == "model" else {}
        if defaults is None and self.asker.requirements.ids_from == "auto":
            warnings += (advice.CHAT_FOR_UNKNOWN_DEFAULTS,)
        return RouteChoice(replace(choice.client, model_defaults=defaults), choice.stop_token, warnings)

    async def foresee(self) -> Finding | None:
        """Return what else an unfit server will need for token ids, as far as that is known without more requests."""
        if self._chat_has_ids:
            return None
        if self.asker.requirements.ids_from == "chat":
            return self._finding("Leave out `--ids-from chat`, so that /generate can be used.")
        try:
            await self._renderer()
            await self._defaults_for_generate()
        except NoExactIds as error:
            return self._finding(str(error))
        return None

    def _attempts(self) -> list[Callable[[], Awaitable[RouteChoice]]]:
        """Return a function to try each route that the flags and the server allow, with the best route first."""
        wanted = self.asker.requirements
        may_chat = wanted.ids_from != "generate" and self._chat_has_ids
        may_generate = wanted.ids_from != "chat" and self.facts.engine == "SGLang"
        # If only /generate gives ids, the user's --tokenizer is used in place of the server's /tokenize.
        may_ask_server = may_generate and (may_chat or not wanted.tokenizer)
        streamed: list[tuple[bool, Callable[[], Awaitable[RouteChoice]]]] = [
            (may_ask_server, partial(self._generate_with_servers_tokenizer, streams=True)),
            (may_chat, self._streamed_chat),
            (may_generate, partial(self._generate_with_local_tokenizer, streams=True)),
        ]
        whole: list[tuple[bool, Callable[[], Awaitable[RouteChoice]]]] = [
            (may_chat, self._whole_chat),
            (may_ask_server, partial(self._generate_with_servers_tokenizer, streams=False)),
            (may_generate, partial(self._generate_with_local_tokenizer, streams=False)),
        ]
        ways = {"auto": streamed + whole, "on": streamed, "off": whole}[wanted.stream]
        return [attempt for is_possible, attempt in ways if is_possible]

    def _finding(self, cure: str) -> Finding:
        wanted = self.asker.requirements
        if wanted.ids_from == "generate":
            return Finding(Problem.NO_TOKEN_IDS, "cannot be used through /generate.", cure or "Leave out --ids-from.")
        if self._chat_has_ids:
            return Finding(Problem.NO_STREAM, "cannot stream replies with their token ids.", "Leave out `--stream on`.")
        return advice.of_missing_ids(cure, self.facts)

    async def _raise_if_down(self, failure: Failure) -> None:
        """Raise a Failure if the server is down. Mistaking that for a missing feature would choose a worse route."""
        if failure.reason in _OF_AN_OUTAGE or failure.status in (502, 504):
            raise failure
        if failure.status not in (404, 405):
            await self.asker.one_token(self.chat, self._questions()[0])

    async def _whole_chat(self) -> RouteChoice:
        return RouteChoice(self.chat, self.answer.reply.stop_token)

    async def _streamed_chat(self) -> RouteChoice:
        route = ChatRoute(self.asker.connection, self.chat.model, self.facts.engine == "vLLM", streams=True)
        client = replace(self.chat, route=route)
        return RouteChoice(client, (await self._prove(client)).stop_token)

    async def _generate_with_servers_tokenizer(self, streams: bool) -> RouteChoice:
        self._check_extra_body()
        tokenizer = ServerTokenizer(self.asker.connection, self.chat.model)
        ours, _ = await self.asker.wait_for(tokenizer.render(self.answer.request))
        if not _same_prompt(ours.tolist(), self.answer.reply):
            raise NoExactIds("The server's /tokenize renders a prompt differently from its chat endpoint.")
        client = await self._native(tokenizer, streams, self.facts)
        return RouteChoice(client, (await self._prove(client)).stop_token)

    async def _generate_with_local_tokenizer(self, streams: bool) -> RouteChoice:
        renderer = await self._renderer()
        await self._match_rendering(renderer)
        # A router does not forward the parsers' endpoints.
        facts = replace(self.facts, reasoning_parser=None, tool_parser=None) if self.facts.is_router else self.facts
        client = await self._native(LocalTokenizer(renderer), streams, facts)
        reply = await self._prove(client)
        decoded = await asyncio.to_thread(renderer.decode, reply.output_ids.tolist(), False)
        if (reply.reasoning or reply.content).strip()[:100] not in decoded:
            raise NoExactIds(f"The tokenizer reads the server's token ids as other text. {advice.PASS_TOKENIZER}")
        return RouteChoice(client, reply.stop_token)

    async def _native(self, tokenizer: Tokenizer, streams: bool, facts: Facts) -> Client:
        connection, defaults = self.asker.connection, await self._defaults_for_generate()
        as_in_chat = {key: value for key, value in CHAT_DEFAULTS.items() if key in facts.preferred_sampling} | defaults
        splitter = Splitter(connection, facts.reasoning_parser, facts.tool_parser)
        route = NativeRoute(connection, self.chat.model, tokenizer, splitter, as_in_chat, streams)
        return replace(self.chat, route=route, model_defaults=defaults)

    async def _model_defaults(self) -> dict[str, Any] | None:
        """Return the settings that chat takes from the model's generation_config.json, or None if they are unknown."""
        wanted = self.asker.requirements
        config_sets_all = all(key in each.extra_body for each in wanted.generations for key in MODEL_KEYS)
        if config_sets_all or not self.facts.may_use_model_defaults:
            return {}
        return await asyncio.to_thread(read_model_defaults, self.facts.model_path or self.chat.model, wanted.tokenizer)

    async def _defaults_for_generate(self) -> dict[str, Any]:
        if (defaults := await self._model_defaults()) is None:
            raise NoExactIds(advice.UNKNOWN_DEFAULTS)
        return defaults

    async def _prove(self, client: Client) -> Completion:
        """Return a good reply with token ids from this client, or raise NoExactIds."""
        wanted = self.asker.requirements
        answer = await self.asker.ask(client, wanted.generations[0])
        if not len(answer.reply.output_ids) or not len(answer.reply.prompt_ids):
            raise NoExactIds(f"The server returns no token ids from {client.route.name} either.")
        if answer.fault or (wanted.tools and await self.asker.parses_calls(client) is False):
            raise NoExactIds("The pipeline cannot find the reasoning or the tool calls in this model's raw text.")
        return answer.reply

    def _questions(self) -> list[Request]:
        return [question(QUESTIONS[0], generation) for generation in self.asker.requirements.generations]

    def _check_extra_body(self) -> None:
        keys = {key for generation in self.asker.requirements.generations for key in generation.extra_body}
        if unknown := keys - UNDERSTOOD:
            raise NoExactIds(f"/generate could serve, but cannot carry extra_body.{min(unknown)}: remove it.")

    async def _renderer(self) -> Renderer:
        self._check_extra_body()
        wanted = self.asker.requirements
        name = wanted.tokenizer or self.facts.tokenizer or self.chat.model
        renderer = await asyncio.to_thread(Renderer, name, wanted.trust_remote_code)
        if not renderer.has_template:  # SGLang builds this model's prompts with code of its own, so there is no cure.
            raise NoExactIds("")
        return renderer

    async def _match_rendering(self, renderer: Renderer) -> None:
        """Set `renderer` to the style of rewriting tools that gives the server's own prompts."""
        requests, has_tools = self._questions(), self.asker.requirements.tools
        if has_tools:
            requests.append(replace(requests[0], messages=_AFTER_A_CALL, tools=TOOLS))
        theirs = [await self.asker.one_token(self.chat, request) for request in requests]
        renames = has_tools and await self._accepts_python_type_names(requests[0])
        for style in STYLES:
            renderer.tool_style = replace(style, renames_types=renames)
            try:
                ours = [renderer.render(request)[0] for request in requests]
            except Exception as error:  # A chat template may raise any exception.
                raise NoExactIds(f"The tokenizer cannot render a chat ({error!s:.200}). Check --tokenizer.") from None
            if all(map(_same_prompt, ours, theirs)):
                return
        raise NoExactIds(
            f"The tokenizer renders the test prompts as other ids than the server. {advice.PASS_TOKENIZER}"
        )

    async def _accepts_python_type_names(self, request: Request) -> bool:
        """Say whether the server accepts "type": "dict" in a schema. Only a version that renames such types does."""
        try:
            await self.asker.one_token(self.chat, replace(request, tools=TOOLS.replace('"object"', '"dict"')))
        except Failure as failure:
            if failure.reason != Reason.BAD_REQUEST:
                raise
            return False
        return True


def _same_prompt(ours: list[int], theirs: Completion) -> bool:
    """Say whether our prompt ids are the server's. If the chat endpoint gives no ids, only their number is compared."""
    return ours == theirs.prompt_ids.tolist() if len(theirs.prompt_ids) else len(ours) == theirs.prompt_tokens
