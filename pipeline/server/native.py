"""/generate, for servers whose chat endpoint gives no token ids: ids go in and ids come out."""

import asyncio
from typing import Any

from pipeline.records import Completion, Failure, Reason
from pipeline.server.chat import MALFORMED, calls_json, finish_of, token_ids
from pipeline.server.connection import Connection
from pipeline.server.rendering import Renderer
from pipeline.server.request import Request
from pipeline.server.splitting import KIMI_CALLS, OPEN, Splitter, split_reasoning

_SAMPLING = (
    *("custom_params", "frequency_penalty", "ignore_eos", "logit_bias", "min_p", "no_stop_trim", "presence_penalty"),
    *("repetition_penalty", "skip_special_tokens", "stop", "stop_regex", "stop_token_ids", "top_k"),
)
_RENAMED = {"min_tokens": "min_new_tokens", "seed": "sampling_seed"}
UNDERSTOOD = {*_SAMPLING, *_RENAMED, "chat_template_kwargs", "reasoning_effort"}  # the keys of extra_body


class NativeRoute:
    name = "/generate"

    def __init__(self, connection: Connection, model: str, renderer: Renderer, splitter: Splitter) -> None:
        self._connection = connection
        self._model = model
        self._renderer = renderer
        self._splitter = splitter

    async def send(self, request: Request, deadline: float) -> Completion:
        try:
            prompt_ids, ending = await asyncio.to_thread(self._renderer.render, request)
        except Exception as error:  # a template may raise anything
            raise Failure(Reason.BAD_REQUEST, f"the chat template refuses it: {error!s:.300}") from None
        body = {"model": self._model, "input_ids": prompt_ids, "sampling_params": self._sampling(request, ending)}
        salted = {"extra_key": request.cache_salt} if request.cache_salt else {}
        reply = await self._connection.post("/generate", {**body, **salted}, deadline)
        try:
            return await self._completion(reply, request, prompt_ids, OPEN if ending.rstrip().endswith(OPEN) else "")
        except MALFORMED:
            raise Failure(Reason.SERVER_ERROR, "the reply is not a /generate result") from None

    def _sampling(self, request: Request, ending: str) -> dict[str, Any]:
        extra = request.generation.extra_body
        return {
            **self._renderer.sampling_defaults,
            # Tool calls, and gpt-oss's channels, are marked by special tokens.
            "skip_special_tokens": request.tools is None and not ending.endswith("<|start|>assistant"),
            **{_RENAMED.get(key, key): extra[key] for key in (*_SAMPLING, *_RENAMED) if key in extra},
            **({} if request.seed is None else {"sampling_seed": request.seed}),
            "temperature": request.generation.temperature,
            "top_p": request.generation.top_p,
            "max_new_tokens": request.max_tokens,
        }

    async def _completion(self, reply: Any, request: Request, prompt_ids: list[int], opened: str) -> Completion:
        meta, text = reply["meta_info"], opened + reply["text"]  # the prompt holds the opening tag
        finish_reason, stop_token = finish_of(meta["finish_reason"]["type"], meta["finish_reason"].get("matched"))
        reasoning, content = (
            await self._splitter.reasoning(text) if request.generation.thinking else split_reasoning(text)
        )
        calls: list[tuple[str, str]] = []
        if request.tools:
            content, calls = await self._splitter.calls(content, request.tools)
        before = sum(len(message.get("tool_calls", ())) for message in request.messages)
        named = [
            (f"functions.{name}:{number}" if KIMI_CALLS in text else f"call_{number:024}", name, arguments)
            for number, (name, arguments) in enumerate(calls, before)
        ]
        return Completion(
            prompt_ids=token_ids(prompt_ids),
            output_ids=token_ids(reply.get("output_ids")),
            prompt_tokens=int(meta.get("prompt_tokens", 0)),
            completion_tokens=int(meta.get("completion_tokens", 0)),
            reasoning=reasoning,
            content=content,
            tool_calls=calls_json(named),
            finish_reason="tool_calls" if calls and finish_reason == "stop" else finish_reason,
            stop_token=stop_token,
            thinking=request.generation.thinking,
            tools=request.tools,
        )
