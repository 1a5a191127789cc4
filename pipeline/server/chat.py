"""/v1/chat/completions, in each server's dialect."""

import struct
from typing import Any

import numpy as np
import orjson

from pipeline import rules
from pipeline.records import Completion, Failure, Reason, TokenIds
from pipeline.server.connection import Connection
from pipeline.server.request import Request

MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError, struct.error)


class ChatRoute:
    name = "chat"

    def __init__(self, connection: Connection, model: str) -> None:
        self._connection = connection
        self._model = model
        self.claimed_reasoning_tokens = 0  # of the latest reply. It explains a diagnosis, and decides nothing.

    async def send(self, request: Request, deadline: float) -> Completion:
        reply = await self._connection.post("/v1/chat/completions", chat_body(self._model, request), deadline)
        try:
            self.claimed_reasoning_tokens = reply["usage"].get("reasoning_tokens") or 0
            return parse_chat(reply, request)
        except MALFORMED:
            raise Failure(Reason.SERVER_ERROR, "the reply is not a chat completion") from None


def chat_body(model: str, request: Request) -> dict[str, Any]:
    optional = {
        "tools": request.tools and orjson.Fragment(request.tools),
        "seed": request.seed,
        "cache_salt": request.cache_salt,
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


def token_ids(values: list[int] | None) -> TokenIds:
    return np.frombuffer(struct.pack(f"{len(values or ())}i", *(values or ())), np.int32)  # twice as fast as np.array


def finish_of(reason: Any, matched: Any) -> tuple[str, int | None]:
    """The finish reason, and the stop token where the server names one."""
    if matched == "NaN happened":
        return rules.NAN, None
    return str(reason), matched if isinstance(matched, int) and reason != "length" else None


def calls_json(calls: list[tuple[str, str, str]]) -> str | None:
    """From (id, name, arguments)."""
    shaped = [{"id": i, "type": "function", "function": {"name": n, "arguments": a}} for i, n, a in calls]
    return orjson.dumps(shaped).decode() if calls else None


def parse_chat(reply: dict[str, Any], request: Request) -> Completion:
    choice, extension, usage = reply["choices"][0], reply.get("sglext") or {}, reply["usage"]
    message = choice["message"]
    prompt_ids = choice.get("prompt_token_ids") or reply.get("prompt_token_ids") or extension.get("input_ids")
    output_ids = choice.get("response_token_ids") or choice.get("token_ids") or (extension.get("output_ids") or [[]])[0]
    finish_reason, stop_token = finish_of(
        choice["finish_reason"], choice.get("matched_stop", choice.get("stop_reason"))
    )
    calls = [
        (c["id"], c["function"]["name"], c["function"].get("arguments") or "{}")
        for c in message.get("tool_calls") or ()
    ]
    return Completion(
        prompt_ids=token_ids(prompt_ids),
        output_ids=token_ids(output_ids),
        prompt_tokens=int(usage["prompt_tokens"]),
        completion_tokens=int(usage["completion_tokens"]),
        reasoning="" + (message.get("reasoning_content") or message.get("reasoning") or ""),
        content="" + (message.get("content") or ""),
        tool_calls=calls_json(calls),
        finish_reason=finish_reason,
        stop_token=stop_token,
        thinking=request.generation.thinking,
        tools=request.tools,
    )
