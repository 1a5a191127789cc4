"""The route through SGLang's /generate, which takes token ids and returns token ids.

That makes a streamed reply cheap to check, and lets an interrupted reply be continued. The server's /tokenize turns the
messages into ids. For a server that lacks /tokenize, a local copy of the tokenizer does so.
"""

import asyncio
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from pydantic import BaseModel

from pipeline.client.chat import ToolCall, calls_json, chat_body
from pipeline.client.connection import Connection, parse
from pipeline.client.rendering import Renderer
from pipeline.client.request import NO_IDS, Progress, Request, token_ids
from pipeline.client.splitting import Splitter
from pipeline.core.families import REPLY_PART_STARTS, TAGGED_CALLS, TOOL_MARKUPS
from pipeline.core.records import Completion, Failure, Reason, TokenIds
from pipeline.core.reply_text import PLAIN_THINK_TAGS, split_reasoning
from pipeline.rules import checks

# At most this many replies are parsed at once. Parsing copies a reply several times, and a thousand may end together.
PARSED_AT_ONCE = 16
STREAM_INTERVAL = 64  # tokens in a chunk. A chunk for each token would cost the server ten times the CPU.
ENDING_TOKENS = 6  # This many tokens at the end of a prompt show whether the prompt opens the reasoning.
_SAMPLING = (
    *("custom_params", "frequency_penalty", "ignore_eos", "logit_bias", "min_p", "no_stop_trim", "presence_penalty"),
    *("repetition_penalty", "skip_special_tokens", "stop", "stop_regex", "stop_token_ids", "top_k"),
)
_RENAMED = {"min_tokens": "min_new_tokens", "seed": "sampling_seed"}
_RENDERED = ("model", "messages", "tools", "chat_template_kwargs", "reasoning_effort")
UNDERSTOOD = {*_SAMPLING, *_RENAMED, *_RENDERED}  # the keys of extra_body that /generate can carry


class _Tokens(BaseModel):
    tokens: list[int]


class _Text(BaseModel):
    text: str


class _Finish(BaseModel):
    type: str
    matched: int | str | None = None
    status_code: int | None = None
    message: str | None = None


class _Meta(BaseModel):
    finish_reason: _Finish | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    weight_version: str | None = None


class _Result(BaseModel):
    text: str = ""
    output_ids: list[int] | None = None
    meta_info: _Meta


class Tokenizer(Protocol):
    async def render(self, request: Request) -> tuple[TokenIds, str]:
        """Return the prompt's token ids, and the last few characters of the prompt's text."""

    async def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str: ...


@dataclass(frozen=True)
class ServerTokenizer:
    connection: Connection
    model: str
    _endings: dict[tuple[int, ...], str] = field(default_factory=dict)  # the text of each ending seen so far

    async def render(self, request: Request) -> tuple[TokenIds, str]:
        body = {key: value for key, value in chat_body(self.model, request).items() if key in _RENDERED}
        ids = parse(_Tokens, await self.connection.post("/tokenize", body, None), "a list of tokens").tokens
        last = tuple(ids[-ENDING_TOKENS:])
        if last not in self._endings:
            self._endings[last] = await self.decode(last, skip_special_tokens=False)
        return token_ids(ids), self._endings[last]

    async def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        body = {"model": self.model, "tokens": ids, "skip_special_tokens": skip_special_tokens}
        return parse(_Text, await self.connection.post("/detokenize", body, None), "a text").text


@dataclass(frozen=True)
class LocalTokenizer:
    renderer: Renderer

    async def render(self, request: Request) -> tuple[TokenIds, str]:
        try:
            ids, ending = await asyncio.to_thread(self.renderer.render, request)
        except Exception as error:  # A chat template may raise any exception.
            raise Failure(Reason.BAD_REQUEST, "the chat template refuses the prompt", quote=f"{error!s:.300}") from None
        return token_ids(ids), ending

    async def decode(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        return await asyncio.to_thread(self.renderer.decode, ids, skip_special_tokens)


@dataclass
class StreamKind:
    """What the chunks of a server's streams hold. This is learnt from the probe's replies."""

    # True if each chunk repeats the whole reply so far, as it does without --incremental-streaming-output.
    is_cumulative: bool | None = None
    smallest_chunk: float = math.inf  # the fewest new tokens in a chunk, not counting a reply's first and last chunks

    @property
    def is_wasteful(self) -> bool:
        """Say whether the whole reply is sent again for each token. sglang-router causes that."""
        return bool(self.is_cumulative) and self.smallest_chunk < STREAM_INTERVAL / 4


@dataclass(frozen=True)
class NativeRoute:
    connection: Connection
    model: str
    tokenizer: Tokenizer
    splitter: Splitter
    sampling_defaults: Mapping[str, Any]  # what the chat endpoint would add by itself; see model_defaults.py
    streams: bool
    _parsing: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(PARSED_AT_ONCE), compare=False)
    stream_kind: StreamKind = field(default_factory=StreamKind, compare=False)
    name = "/generate"
    continues = True

    async def render(self, request: Request) -> TokenIds:
        return (await self.tokenizer.render(request))[0]

    async def send(self, request: Request, progress: Progress) -> Completion:
        prompt_ids, ending = await self.tokenizer.render(request)
        if request.start and not _ends_alike(request.start.prompt_ids, prompt_ids):
            request = replace(request, start=None)  # The partial reply was begun in the other thinking mode.
        sampling = self._sampling(request, ending)
        earlier, text = NO_IDS, ""
        if request.start:  # A partial reply keeps its own prompt, because a template may put today's date in a prompt.
            prompt_ids, earlier = request.start.prompt_ids, request.start.output_ids
            text = await self.tokenizer.decode(earlier.tolist(), sampling["skip_special_tokens"])
        progress.start(prompt_ids, text, earlier)
        reply = await self._generate(np.concatenate([prompt_ids, earlier]), sampling, request, progress)
        assert reply.meta.finish_reason
        finish_reason, stop_token = checks.finish_of(reply.meta.finish_reason.type, reply.meta.finish_reason.matched)
        async with self._parsing:
            output_ids, text = np.concatenate([earlier, reply.ids]), reply.text
            if len(earlier):
                text = await self._whole_text(output_ids, reply.meta.finish_reason, sampling)
            # If the chat template has opened the reasoning, the reply lacks the tag that the splitter looks for.
            opening = next((tags.start for tags in PLAIN_THINK_TAGS if ending.rstrip().endswith(tags.start)), "")
            reasoning, content, calls = await self._split(opening + text, request)
        return Completion(
            prompt_ids=prompt_ids,
            output_ids=output_ids,
            prompt_tokens=reply.meta.prompt_tokens - len(earlier),
            completion_tokens=reply.meta.completion_tokens + len(earlier),
            reasoning=reasoning,
            content=content,
            tool_calls=calls_json(calls),
            finish_reason="tool_calls" if calls and finish_reason == "stop" else finish_reason,
            stop_token=stop_token,
            thinking=request.generation.thinking,
            tools=request.tools,
            weight_version=reply.meta.weight_version,
        )

    def _sampling(self, request: Request, ending: str) -> dict[str, Any]:
        extra = request.generation.extra_body
        return {
            **self.sampling_defaults,
            # Tool calls, and gpt-oss's channels, are marked by special tokens.
            "skip_special_tokens": request.tools is None and not ending.endswith(REPLY_PART_STARTS),
            **{_RENAMED.get(key, key): extra[key] for key in (*_SAMPLING, *_RENAMED) if key in extra},
            **({} if request.seed is None else {"sampling_seed": request.seed}),
            "temperature": request.generation.temperature,
            "top_p": request.generation.top_p,
            "max_new_tokens": request.max_tokens - request.tokens_done,
        }

    async def _generate(
        self, input_ids: TokenIds, sampling: dict[str, Any], request: Request, progress: Progress
    ) -> "_GenerateReply":
        body: dict[str, Any] = {"model": self.model, "input_ids": input_ids, "sampling_params": sampling}
        if request.retry_key:
            body["extra_key"] = request.retry_key
        reply = _GenerateReply(progress, self.stream_kind)
        if self.streams:
            body.update(stream=True, sampling_params={**sampling, "stream_interval": STREAM_INTERVAL})
            await self.connection.stream("/generate", body, reply.add, request.headers)
        else:
            reply.add(await self.connection.post("/generate", body, None, request.headers))
        finish = reply.meta.finish_reason
        if finish is None:
            raise Failure(Reason.UNREACHABLE, "the stream ended before the reply did")
        if finish.status_code:  # This is how a stream reports a full queue or a refused request.
            raise self.connection.refusal(finish.status_code, finish.message)
        return reply

    async def _whole_text(self, ids: TokenIds, finish: _Finish, sampling: dict[str, Any]) -> str:
        """Return the text of a continued reply. Its parts are decoded together, as a character may span two."""
        matched = None if sampling.get("no_stop_trim") or finish.type != "stop" else finish.matched
        shown = ids[:-1] if isinstance(matched, int) else ids
        text = await self.tokenizer.decode(shown.tolist(), sampling["skip_special_tokens"])
        return text.partition(matched)[0] if isinstance(matched, str) and matched else text

    async def _split(self, text: str, request: Request) -> tuple[str, str, list[ToolCall]]:
        """Return the reasoning, the answer and the tool calls in a reply's text."""
        if request.generation.thinking:
            reasoning, content = await self.splitter.reasoning(text)
        else:
            reasoning, content = split_reasoning(text)
        if not request.tools:
            return reasoning, content, []
        content, calls = await self.splitter.calls(content, request.tools)
        # Kimi's chat template shows each call's id to the model, so the id must be what the chat endpoint would give.
        markup = next((each for each in TOOL_MARKUPS if each.opener and each.opener in text), TAGGED_CALLS)
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in request.messages)
        numbered = [
            ToolCall(markup.call_id.format(name=name, number=number), name, arguments)
            for number, (name, arguments) in enumerate(calls, earlier_calls)
        ]
        return reasoning, content, numbered


def _ends_alike(one: TokenIds, other: TokenIds) -> bool:
    return np.array_equal(one[-ENDING_TOKENS:], other[-ENDING_TOKENS:])


class _GenerateReply:
    """What one request to /generate has returned so far. The Progress holds every chunk but the last."""

    def __init__(self, progress: Progress, kind: StreamKind) -> None:
        self._progress = progress
        self._kind = kind
        self._tokens = self._characters = 0  # how many have arrived
        self._text_start, self._ids_start = len(progress.text), len(progress.output_ids)
        self._last_text, self._last_ids = "", NO_IDS
        self.meta = _Meta()

    @property
    def text(self) -> str:
        return self._progress.text[self._text_start :] + self._last_text

    @property
    def ids(self) -> TokenIds:
        return np.concatenate([self._progress.output_ids[self._ids_start :], self._last_ids])

    def add(self, event: Any) -> None:
        result = parse(_Result, event, "a /generate result")
        self.meta, text, ids = result.meta_info, result.text, result.output_ids or []
        has_begun, is_last = self._tokens > 0, self.meta.finish_reason is not None
        if has_begun and ids and self._kind.is_cumulative is None:
            self._kind.is_cumulative = self._tokens + len(ids) != self.meta.completion_tokens
        if self._kind.is_cumulative:
            text, ids = text[self._characters :], ids[self._tokens :]
        if has_begun and ids and not is_last:
            self._kind.smallest_chunk = min(self._kind.smallest_chunk, len(ids))
        self._tokens += len(ids)
        self._characters += len(text)
        new_ids = token_ids(ids)
        self._progress.weight_version = self.meta.weight_version
        if not is_last:
            self._progress.add(text, new_ids, len(new_ids))
            return
        # The last chunk is kept out of the Progress, so that no reply is ever continued after its stop token.
        self._progress.is_whole = True
        self._last_text += text
        self._last_ids = np.concatenate([self._last_ids, new_ids])
        if len(new_ids):
            self._progress.count(len(new_ids))
