"""The route through /v1/chat/completions, streamed or not. It reads the replies of SGLang, its routers and vLLM."""

from dataclasses import dataclass, replace
from typing import Any

import orjson
from pydantic import BaseModel, Field, JsonValue

from pipeline.client.connection import Connection, parse
from pipeline.client.request import NO_IDS, Progress, Request, token_ids
from pipeline.core.families import TAGGED_CALLS, THINK
from pipeline.core.records import Completion, Failure, Message, Reason, TokenIds
from pipeline.rules import checks

PATH = "/v1/chat/completions"


class _Function(BaseModel):
    name: str | None = None
    arguments: JsonValue = None  # usually JSON text, but some servers send the object itself


class _Call(BaseModel):
    index: int | None = None
    id: str | None = None
    function: _Function = _Function()


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    matched_stop: int | str | None = None
    stop_reason: int | str | None = None  # vLLM
    prompt_token_ids: list[int] | None = None
    response_token_ids: list[int] | None = None
    token_ids: list[int] | None = None  # vLLM and SGLang 0.5.17


class _Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int | None = None


class _Extension(BaseModel):
    input_ids: list[int] | None = None
    output_ids: list[list[int]] | None = None


class _Metadata(BaseModel):
    weight_version: str | None = None


class _Chunk(BaseModel):
    """One event of a stream. A reply that is not streamed is read as a single chunk."""

    choices: list[_Choice] = Field(default_factory=list)
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None  # vLLM
    sglext: _Extension | None = None
    metadata: _Metadata | None = None


@dataclass(frozen=True)
class ChatRoute:
    connection: Connection
    model: str
    is_vllm: bool = False
    streams: bool = False
    name = "chat"
    continues = False

    async def send(self, request: Request, progress: Progress) -> Completion:
        if self.is_vllm:
            request = replace(request, messages=[_with_both_spellings(message) for message in request.messages])
        body = chat_body(self.model, request)
        if not self.streams:
            return parse_chat(await self.connection.post(PATH, body, None, request.headers), request)
        body.update(stream=True, stream_options={"include_usage": True})
        if not self.is_vllm:  # SGLang refuses return_token_ids on a stream, and sends the ids in a last event
            del body["return_token_ids"]
            body.update(return_input_ids_in_sglext=True, return_output_ids_in_sglext=True)
        reply = _ChatReply(progress)
        await self.connection.stream(PATH, body, reply.add, request.headers)
        if not reply.is_finished:
            raise Failure(Reason.UNREACHABLE, "the stream ended before the reply did")
        return reply.completion(request)

    async def render(self, request: Request) -> TokenIds:
        body = chat_body(self.model, replace(request, max_tokens=1))
        return parse_chat(await self.connection.post(PATH, body, None), request).prompt_ids


def _with_both_spellings(message: Message) -> Message:
    """Copy a message's `reasoning_content` to `reasoning`, the only key that some versions of vLLM read."""
    return {**message, "reasoning": message["reasoning_content"]} if "reasoning_content" in message else message


def chat_body(model: str, request: Request) -> dict[str, Any]:
    """Return the JSON body of a chat request that asks for token ids."""
    optional = {
        "tools": request.tools and orjson.Fragment(request.tools),
        "seed": request.seed,
        "cache_salt": request.retry_key,
    }
    return {
        **request.generation.extra_body,
        "model": model,
        "messages": request.messages,
        "max_tokens": request.max_tokens,
        "temperature": request.generation.temperature,
        "top_p": request.generation.top_p,
        "chat_template_kwargs": request.template_kwargs,
        "return_token_ids": True,
        **{key: value for key, value in optional.items() if value is not None},
    }


def parse_chat(body: Any, request: Request) -> Completion:
    """Return the Completion in a chat reply that was not streamed."""
    reply = _ChatReply(None)
    reply.add(body)
    if not reply.is_finished:
        raise Failure(Reason.SERVER_ERROR, "the reply is not a chat completion")
    return reply.completion(request)


def json_text(arguments: JsonValue) -> str:
    return arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


def calls_json(calls: list[ToolCall]) -> str | None:
    """Return the calls as the JSON that a row stores, or None if there are none."""
    shaped = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments or "{}"}}
        for call in calls
    ]
    return orjson.dumps(shaped).decode() if calls else None


class _ChatReply:
    """Puts a reply together from its chunks. With a `progress`, the reply is checked while it is streamed."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[int, ToolCall] = {}
        self._prompt_ids = NO_IDS
        self._output_ids = NO_IDS
        self._finish: tuple[str, int | None] | None = None
        self._usage: _Usage | None = None
        self._weight_version: str | None = None

    @property
    def is_finished(self) -> bool:
        return self._finish is not None and self._usage is not None

    def add(self, event: Any) -> None:
        chunk = parse(_Chunk, event, "a chat completion")
        extension = chunk.sglext or _Extension()
        choice = chunk.choices[0] if chunk.choices else _Choice()
        self._usage = chunk.usage or self._usage
        if chunk.metadata:
            self._weight_version = chunk.metadata.weight_version
        if choice.finish_reason:
            matched = choice.stop_reason if choice.matched_stop is None else choice.matched_stop
            self._finish = checks.finish_of(choice.finish_reason, matched)
            if self._progress:
                self._progress.is_whole = True
        if prompt_ids := choice.prompt_token_ids or chunk.prompt_token_ids or extension.input_ids:
            self._prompt_ids = token_ids(prompt_ids)
        if extension.output_ids:
            self._output_ids = token_ids(extension.output_ids[0])
        message = choice.message or choice.delta or _Message()
        text = self._add_message(message)
        ids = choice.response_token_ids or choice.token_ids
        if self._progress is None:
            self._output_ids = token_ids(ids) if ids else self._output_ids
        elif text or ids or message.tool_calls:  # A chunk with no ids counts as one token, as it is in SGLang.
            self._progress.add(text, token_ids(ids), len(ids or ()) or 1)

    def _add_message(self, message: _Message) -> str:
        """Add a message or a delta to the reply, and return its text as a model would have written it.

        The server has removed the model's own tags. The usual ones are put back, so that the rules can find the parts.
        """
        reasoning, content = message.reasoning_content or message.reasoning or "", message.content or ""
        self._reasoning += filter(None, [reasoning])
        closes_reasoning = content and self._reasoning and not self._content
        self._content += filter(None, [content])
        text = reasoning + (THINK.end if closes_reasoning else "") + content
        for position, piece in enumerate(message.tool_calls or ()):
            # In a reply that is not streamed, older SGLang sets `index` to the tool's place in the request. Two calls
            # of one tool then have the same index, so their position is used instead.
            is_streamed = self._progress is not None and piece.index is not None
            index = (piece.index or 0) if is_streamed else position
            if index not in self._calls:
                text += f"{TAGGED_CALLS.call_end if self._calls else ''}{TAGGED_CALLS.call_start}"
            call = self._calls.setdefault(index, ToolCall())
            arguments = "" if piece.function.arguments is None else json_text(piece.function.arguments)
            call.id = call.id or piece.id or ""
            call.name += piece.function.name or ""
            call.arguments += arguments
            text += (piece.function.name or "") + arguments
        return text

    def completion(self, request: Request) -> Completion:
        assert self._finish and self._usage
        streamed_ids = self._progress.output_ids if self._progress else NO_IDS
        return Completion(
            prompt_ids=self._prompt_ids,
            output_ids=self._output_ids if len(self._output_ids) else streamed_ids,
            prompt_tokens=self._usage.prompt_tokens,
            completion_tokens=self._usage.completion_tokens,
            reasoning="".join(self._reasoning),
            content="".join(self._content),
            tool_calls=calls_json(list(self._calls.values())),
            finish_reason=self._finish[0],
            stop_token=self._finish[1],
            thinking=request.generation.thinking,
            tools=request.tools,
            weight_version=self._weight_version,
            claims_reasoning=bool(self._usage.reasoning_tokens),
        )
