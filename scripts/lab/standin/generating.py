"""One request for a generation, on either route, from its arrival until its connection closes."""

import asyncio
from typing import TYPE_CHECKING, Any

import orjson
from aiohttp import web

from lab.standin import language, replies, wire
from lab.standin.engine import Job
from lab.standin.language import CLOSE
from lab.standin.replies import Question
from lab.standin.wire import Json

if TYPE_CHECKING:
    from lab.standin.server import StandIn

STATUSES = {"400", "429", "500", "502", "503", "504"}
POLL = 0.02
_RENAMED = {"max_new_tokens": "max_tokens", "sampling_seed": "seed", "min_new_tokens": "min_tokens"}
# The template drops reasoning and tool schemas. So that a /generate request can be shown as the chat request it came
# from, the stand-ins of one process share what /tokenize was asked, by prompt.
TOKENIZED: dict[tuple[int, ...], Json] = {}


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, headers=headers, content_type="application/json")


def is_thinking(body: Json, faults: set[str]) -> bool:
    return "thinking_off" not in faults and bool((body.get("chat_template_kwargs") or {}).get("thinking", True))


def as_chat_body(given: Json, preamble: str) -> Json:
    """A /generate request in the shape of a chat request."""
    ids = given["input_ids"]
    length = language.prompt_length(ids)
    # A </think> straight after the prompt belongs to it, unless only the prompt with an open block was asked for.
    only_open_is_known = tuple(ids[:length]) in TOKENIZED and tuple(ids[: length + 1]) not in TOKENIZED
    is_closed = ids[length : length + 1] == [CLOSE] and not only_open_is_known
    prompt = ids[: length + is_closed]
    chat = TOKENIZED.get(tuple(prompt)) or {
        **language.unrender(prompt, preamble),
        "chat_template_kwargs": {"thinking": not is_closed},
    }
    return {
        **chat,
        "max_tokens": 128,  # SGLang's default on this route
        **{_RENAMED.get(key, key): value for key, value in (given.get("sampling_params") or {}).items()},
        **({"cache_salt": given["extra_key"]} if given.get("extra_key") else {}),
        "stream": given.get("stream", False),
        "input_ids": ids,
        "continued": ids[len(prompt) :],
    }


class Generation:
    def __init__(self, server: "StandIn", request: web.Request, given: Json) -> None:
        self._server, self._request = server, request
        self._is_chat = request.path != "/generate"
        body = {**given, "continued": []} if self._is_chat else as_chat_body(given, server.preamble)
        self._body: Json = {**body, "path": request.path, "headers": dict(request.headers)}
        self._stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        self._idle = asyncio.timeout(server.idle_timeout)

    async def answer(self) -> web.StreamResponse:
        if self._server.keeps_bodies:
            self._server.bodies.append(self._body)
        try:
            async with self._idle:
                return await self._answer(await self._faults())
        except TimeoutError:  # as nginx: a 504 if nothing was sent yet, or else a cut connection
            return self._cut() if self._stream.prepared else web.Response(status=504, text="504 Gateway Time-out")
        except ConnectionError:  # the client has gone
            return self._stream

    async def _faults(self) -> set[str]:
        server = self._server
        while "hold" in (faults := {*server.faults, *server.faults_of(self._body)}):
            server.held += 1
            try:
                await asyncio.sleep(POLL)
            finally:
                server.held -= 1
        return faults

    async def _answer(self, faults: set[str]) -> web.StreamResponse:
        server = self._server
        if "crash" in faults:
            server.crash()
        if faults & {"crash", "lost"}:
            await asyncio.Event().wait()
        question = self._question(faults)
        if (refusal := await self._refusal(question)) is not None:
            return refusal
        said = language.reply_to(self._body, server.mean_tokens, server.spread)
        reply = replies.reply_to(question, said, server.fault_at)
        if self._is_chat:
            return await self._generate(wire.ChatWire(question, reply))
        server.parsers.expect(question.continued + reply.spoken, faults - server.faults)
        return await self._generate(wire.GenerateWire(question, reply, self._body.get("skip_special_tokens", True)))

    def _question(self, faults: set[str]) -> Question:
        body, continued = self._body, self._body["continued"]
        if self._is_chat:
            prompt = language.render(body, self._server.preamble, is_thinking(body, faults))
        else:
            prompt = body["input_ids"][: len(body["input_ids"]) - len(continued)]
        thinking = prompt[-1:] != [CLOSE] and "thinking_off" not in faults
        max_tokens = body.get("max_tokens") or body.get("max_completion_tokens") or self._server.context - len(prompt)
        return Question(body, prompt, continued, thinking, max_tokens, faults)

    async def _refusal(self, question: Question) -> web.StreamResponse | None:
        server, faults, streams = self._server, question.faults, self._body.get("stream")
        for status in map(int, faults & STATUSES):
            headers = None if server.retry_after is None else {"Retry-After": f"{server.retry_after:g}"}
            message = f"It failed for {self._request.headers.get('Authorization')}."
            return json_response(wire.error(message, status), status, headers)
        if streams and self._body.get("return_token_ids") and not faults & {"vllm", "no_ids", "no_stream_ids"}:
            message = "return_token_ids is not supported with streaming on /v1/chat/completions."
            return json_response(wire.error(message, 400), 400)
        if too_long := self._too_long(len(question.prompt) + len(question.continued), question.max_tokens):
            if self._is_chat:
                return json_response(wire.error(too_long, 400), 400)
            error = {"error": {"message": too_long, "type": "invalid_request_error", "code": 400}}
            return await self._end(error) if streams else json_response(error, 400)
        if "queue_full" in faults or server.engine.is_full():
            error = wire.error(wire.QUEUE_FULL, 503)
            if not streams:
                return json_response(error, 503)
            return await self._end({"error": error} if self._is_chat else wire.generate_queue_full())
        return None

    def _too_long(self, prompt: int, wanted: int) -> str | None:
        most = self._server.context
        if wanted > most and self._is_chat:
            return f"max_completion_tokens is too large: {wanted}.This model supports at most {most} completion tokens."
        if prompt >= most:
            return f"The input ({prompt} tokens) is longer than the model's context length ({most} tokens)."
        if prompt + wanted > most:
            return (
                f"Requested token count exceeds the model's maximum context length of {most} tokens. You requested a "
                f"total of {prompt + wanted} tokens: {prompt} tokens from the input messages and {wanted} tokens for "
                "the completion."
            )
        return None

    async def _generate(self, wording: wire.Wire) -> web.StreamResponse:
        """Hold a slot of the engine until the reply ends, or the connection does."""
        server, engine, question = self._server, self._server.engine, wording.question
        tokens = len(wording.reply.ids)
        if question.faults & {"stream_error", "stream_ends"}:
            tokens = min(server.fault_at, tokens // 2)
        is_first_turn = not any(message["role"] == "assistant" for message in self._body["messages"])
        engine.advance()
        job = engine.submit(len(question.prompt) + len(question.continued), tokens, is_first_turn)
        try:
            if self._body.get("stream") and "html" not in question.faults:
                return await self._send_stream(job, wording)
            return await self._send_whole(job, wording)
        finally:
            server.aborted += job.final_count is None
            engine.abort(job)
            server.generated_by_prompt[self._body["messages"][-1]["content"]] += engine.made(job)

    async def _send_whole(self, job: Job, wording: wire.Wire) -> web.StreamResponse:
        await self._server.engine.reach(job, job.tokens)
        if "html" in wording.faults:
            return web.Response(text="<html>")
        if "stream_error" in wording.faults:
            return json_response(wire.error("The scheduler failed.", 500), 500)
        if "stream_ends" in wording.faults:
            return self._cut()
        return json_response(wording.whole(self._server.weight_version))

    async def _send_stream(self, job: Job, wording: wire.Wire) -> web.StreamResponse:
        server = self._server
        interval = server.stream_interval
        if not self._is_chat:
            interval = self._body.get("stream_interval") or interval
            await self._send()  # /generate sends its headers at once, and chat with the first token
        for tokens in [*range(server.hardware.head_start or 1, job.tokens, interval), job.tokens]:
            await server.engine.reach(job, tokens)
            await self._send(*wording.events(tokens, server.weight_version))
        if "stream_error" in wording.faults:
            return await self._end({"error": wire.error("The scheduler failed.", 500)})
        return self._stream if "stream_ends" in wording.faults else await self._end()

    async def _send(self, *events: Json) -> None:
        await self._stream.prepare(self._request)
        await self._stream.write(b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events))
        if (seconds := self._server.idle_timeout) is not None:
            self._idle.reschedule(asyncio.get_running_loop().time() + seconds)

    async def _end(self, *events: Json) -> web.StreamResponse:
        await self._send(*events)
        await self._stream.write(b"data: [DONE]\n\n")
        return self._stream

    def _cut(self) -> web.StreamResponse:
        if self._request.transport:
            self._request.transport.close()
        return self._stream
