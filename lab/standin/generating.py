"""Handle one generation request, to chat or to /generate, from its arrival until its connection closes."""

import asyncio
from typing import TYPE_CHECKING

from lab.standin import language, replies, wire
from lab.standin.calls import Call, Cut, EndOfStream, Json, Response
from lab.standin.engine import PROBE_TOKENS, Job
from lab.standin.language import CLOSE
from lab.standin.replies import Question

if TYPE_CHECKING:
    from lab.standin.server import StandIn

STATUSES = {"400", "429", "500", "502", "503", "504"}
_RENAMED = {"max_new_tokens": "max_tokens", "sampling_seed": "seed", "min_new_tokens": "min_tokens"}
# The chat request that /tokenize received, keyed by the prompt ids that it returned. All stand-ins of a process share
# this table. It lets a /generate request be shown as the original chat request, which the ids alone cannot restore
# because the template drops reasoning and tool schemas.
TOKENIZED: dict[tuple[int, ...], Json] = {}


def is_thinking(body: Json, faults: set[str]) -> bool:
    return "thinking_off" not in faults and bool((body.get("chat_template_kwargs") or {}).get("thinking", True))


def as_chat_body(given: Json, preamble: str, tokenized: dict[tuple[int, ...], Json]) -> Json:
    """Return a /generate request in the shape of a chat request."""
    ids = given["input_ids"]
    length = language.prompt_length(ids)
    # A </think> straight after the prompt is part of the prompt (thinking is off). The exception is a prompt that
    # /tokenize has only produced without that tag: there the tag is the start of the output to continue.
    only_open_is_known = tuple(ids[:length]) in tokenized and tuple(ids[: length + 1]) not in tokenized
    is_closed = ids[length : length + 1] == [CLOSE] and not only_open_is_known
    prompt = ids[: length + is_closed]
    chat = tokenized.get(tuple(prompt)) or {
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
    def __init__(self, server: "StandIn", call: Call) -> None:
        self._server, self._call = server, call
        self._is_chat = call.path != "/generate"
        # A server that keeps no bodies adds nothing to TOKENIZED, and would find only other servers' entries there.
        tokenized = TOKENIZED if server.keeps_bodies else {}
        body = {**call.body, "continued": []} if self._is_chat else as_chat_body(call.body, server.preamble, tokenized)
        self._body: Json = {**body, "path": call.path, "headers": call.headers}
        self._has_sent = False
        self._idle = asyncio.timeout(server.idle_timeout)

    async def answer(self) -> Response | EndOfStream:
        if self._server.keeps_bodies:
            self._server.bodies.append(self._body)
        try:
            async with self._idle:
                return await self._answer(await self._faults())
        except TimeoutError:  # like nginx, answer 504 if nothing was sent yet, and otherwise cut the connection
            if self._has_sent:
                raise Cut from None
            return Response("504 Gateway Time-out", 504)

    async def _faults(self) -> set[str]:
        server = self._server
        while "hold" in (faults := {*server.faults, *server.faults_of(self._body)}):
            server.held += 1
            try:
                await asyncio.sleep(server.poll)
            finally:
                server.held -= 1
        return faults

    async def _answer(self, faults: set[str]) -> Response | EndOfStream:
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

    async def _refusal(self, question: Question) -> Response | EndOfStream | None:
        server, faults, streams = self._server, question.faults, self._body.get("stream")
        for status in map(int, faults & STATUSES):
            headers = {} if server.retry_after is None else {"Retry-After": f"{server.retry_after:g}"}
            message = f"It failed for {self._call.headers.get('Authorization')}."
            if "echo" in faults:
                message = f"Cannot handle {self._body['messages'][-1]['content']}"
            return Response(wire.error(message, status), status, headers)
        if streams and self._body.get("return_token_ids") and not faults & {"vllm", "no_ids", "no_stream_ids"}:
            message = "return_token_ids is not supported with streaming on /v1/chat/completions."
            return Response(wire.error(message, 400), 400)
        if too_long := self._too_long(len(question.prompt) + len(question.continued), question.max_tokens):
            if self._is_chat:
                return Response(wire.error(too_long, 400), 400)
            error = {"error": {"message": too_long, "type": "invalid_request_error", "code": 400}}
            return await self._end(error) if streams else Response(error, 400)
        if "queue_full" in faults or server.engine.is_full():
            error = wire.error(wire.QUEUE_FULL, 503)
            if not streams:
                return Response(error, 503)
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

    async def _generate(self, wording: wire.Wire) -> Response | EndOfStream:
        """Generate and send the reply. The request leaves the engine when the reply ends or the connection closes."""
        server, engine, question = self._server, self._server.engine, wording.question
        tokens = len(wording.reply.ids)
        if question.faults & {"stream_error", "stream_ends"}:
            tokens = min(server.fault_at, tokens // 2)
        is_first_turn = not any(message["role"] == "assistant" for message in self._body["messages"])
        job = Job(len(question.prompt) + len(question.continued), tokens, question.max_tokens, is_first_turn)
        engine.submit(job)
        try:
            if self._body.get("stream") and "html" not in question.faults:
                return await self._send_stream(job, wording)
            return await self._send_whole(job, wording)
        finally:
            prompt = self._body["messages"][-1]["content"]
            server.aborted_by_prompt[prompt] += not job.has_ended
            server.finished += job.has_ended and job.tokens > PROBE_TOKENS
            engine.abort(job)
            server.generated_by_prompt[prompt] += engine.made(job)

    async def _send_whole(self, job: Job, wording: wire.Wire) -> Response:
        await self._server.engine.reach(job, job.tokens)
        if "html" in wording.faults:
            return Response("<html>")
        if "stream_error" in wording.faults:
            return Response(wire.error("The scheduler failed.", 500), 500)
        if "stream_ends" in wording.faults:
            raise Cut
        return Response(wording.whole(self._server.weight_version))

    async def _send_stream(self, job: Job, wording: wire.Wire) -> EndOfStream:
        server = self._server
        interval = server.stream_interval
        if not self._is_chat:
            interval = ("drops_interval" not in server.faults and self._body.get("stream_interval")) or interval
            await self._send()  # /generate sends its headers at once, whereas chat sends them with the first token
        for tokens in [*range(server.hardware.head_start or 1, job.tokens, interval), job.tokens]:
            await server.engine.reach(job, tokens)
            await self._send(*wording.events(tokens, server.weight_version))
        if "stream_error" in wording.faults:
            return await self._end({"error": wire.error("The scheduler failed.", 500)})
        return EndOfStream(is_marked="stream_ends" not in wording.faults)

    async def _send(self, *events: Json) -> None:
        self._has_sent = True
        await self._call.send(events)
        if (seconds := self._server.idle_timeout) is not None:
            self._idle.reschedule(asyncio.get_running_loop().time() + seconds)

    async def _end(self, event: Json) -> EndOfStream:
        await self._send(event)
        return EndOfStream()
