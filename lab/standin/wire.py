"""Format a reply as SGLang does on each route, whole or as stream events. The fault "vllm" gives vLLM's format."""

import codecs
from typing import Any

from lab.standin import language
from lab.standin.calls import Json
from lab.standin.language import END
from lab.standin.replies import Question, Reply, message_of

QUEUE_FULL = "The request queue is full."
NAN = "NaN happened"


def error(message: str, status: int) -> Json:
    return {"object": "error", "message": message, "code": status}


class Wire:
    """Formats one reply. To stream it, call `events(n)` with a growing n, until n is the reply's length."""

    def __init__(self, question: Question, reply: Reply, skip_special: bool = False) -> None:
        self.question, self.reply, self.faults = question, reply, question.faults
        self._skip_special = skip_special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")  # holds back an incomplete character
        self._sent = 0  # the number of tokens sent so far
        self._text = ""  # the text of the tokens sent so far

    def whole(self, weight_version: str) -> Json:
        raise NotImplementedError

    def events(self, tokens: int, weight_version: str) -> list[Json]:
        raise NotImplementedError

    def _move_to(self, tokens: int) -> bool:
        """Decode the reply up to this many tokens, and return whether that is the end of the reply."""
        is_last = tokens == len(self.reply.ids)
        new = language.to_bytes(self.reply.spoken[self._sent : tokens], self._skip_special)
        self._text += self._decoder.decode(new, is_last)
        self._sent = tokens
        return is_last

    def _counted(self, tokens: int) -> int:
        return tokens + ("miscount" in self.faults)


class GenerateWire(Wire):
    """The format of /generate. Each event holds all text and ids so far, or only the new ones with "incremental"."""

    def whole(self, weight_version: str) -> Json:
        return self.events(len(self.reply.ids), weight_version)[0]

    def events(self, tokens: int, weight_version: str) -> list[Json]:
        first_id, first_character = (self._sent, len(self._text)) if "incremental" in self.faults else (0, 0)
        is_last = self._move_to(tokens)
        meta = {
            "id": "stand-in",
            "finish_reason": self._finish() if is_last else None,
            "prompt_tokens": len(self.question.prompt) + len(self.question.continued),
            "completion_tokens": self._counted(tokens),
            "weight_version": weight_version,
        }
        has_ids = "no_ids" not in self.faults or "keeps_generate" in self.faults
        ids = {"output_ids": self.reply.ids[first_id:tokens]} if has_ids else {}
        return [{"text": self._text[first_character:], **ids, "meta_info": meta}]

    def _finish(self) -> Json:
        if "nan" in self.faults:
            return {"type": "stop", "matched": NAN}
        details: dict[str, Json] = {
            "stop": {"matched": END},
            "length": {"length": len(self.reply.ids)},
            "abort": {"message": "Aborted", "status_code": None, "err_type": None},
        }
        return {"type": self.reply.finish, **details[self.reply.finish]}


def generate_queue_full() -> Json:
    """Return the event by which a /generate stream reports a full queue: an abort with a status, not an `error`."""
    finish = {"type": "abort", "status_code": 503, "message": QUEUE_FULL}
    return {"text": "", "output_ids": [], "meta_info": {"finish_reason": finish, "completion_tokens": 0}}


class ChatWire(Wire):
    """The format of /v1/chat/completions. Each event holds only what is new since the previous event."""

    def __init__(self, question: Question, reply: Reply) -> None:
        super().__init__(question, reply)
        self._body = question.body
        self._message = message_of(question, reply)
        self._is_vllm = "vllm" in self.faults
        self._reasoning_key = "reasoning" if self._is_vllm else "reasoning_content"
        self._has_ids = not self.faults & {"no_ids", *(["no_stream_ids"] if self._body.get("stream") else [])}

    def whole(self, weight_version: str) -> Json:
        split, ids = self._message, self.reply.ids
        message: Json = {"role": "assistant", "content": split.content, self._reasoning_key: split.reasoning or None}
        if split.calls:
            message["tool_calls"] = split.calls
        choice = {"index": 0, "message": message, **self._finish()}
        reply = {**self._envelope("chat.completion", choice), "usage": self._usage()}
        if self._is_vllm:
            reply["prompt_token_ids"], choice["token_ids"] = self.question.prompt, ids
            return reply
        if self._body.get("return_token_ids") and self._has_ids:
            choice.update(prompt_token_ids=self.question.prompt, response_token_ids=ids)
        return {**reply, **self._extension(), "metadata": {"weight_version": weight_version}}

    def events(self, tokens: int, weight_version: str) -> list[Json]:
        streams_ids = self._is_vllm and self._has_ids and self._body.get("return_token_ids")
        events = []
        if not self._sent:
            prompt = {"prompt_token_ids": self.question.prompt} if streams_ids else {}
            events.append({**self._chunk({"role": "assistant", "content": ""}), **prompt})
        ids = {"token_ids": self.reply.ids[self._sent : tokens]} if streams_ids else {}
        start = len(self._text)
        is_last = self._move_to(tokens)
        delta = self._delta(start, len(self._text))
        if delta or ids:
            events.append(self._chunk(delta, **ids))
        return events + self._last_events() if is_last else events

    def _delta(self, start: int, end: int) -> Json:
        """Return the reasoning and the content that lie between these offsets of the reply's text."""
        split = self._message
        parts = {
            self._reasoning_key: split.reasoning[start:end],
            "content": split.content[max(start - split.content_start, 0) : max(end - split.content_start, 0)],
        }
        return {key: part for key, part in parts.items() if part}

    def _last_events(self) -> list[Json]:
        events = []
        for index, call in enumerate(self._message.calls):
            named = {**call, "index": index, "function": {"name": call["function"]["name"], "arguments": ""}}
            events.append(self._chunk({"tool_calls": [named]}))
            arguments = "" if "stream_drops_arguments" in self.faults else call["function"]["arguments"]
            for piece in (arguments[:4], arguments[4:]) if isinstance(arguments, str) else (arguments,):
                part = {"id": None, "index": index, "type": "function", "function": {"name": None, "arguments": piece}}
                events.append(self._chunk({"tool_calls": [part]}))
        events.append(self._chunk({}, **self._finish()))
        if extension := self._extension():
            events.append({**self._envelope("chat.completion.chunk"), "usage": None, **extension})
        if (self._body.get("stream_options") or {}).get("include_usage"):
            events.append({**self._envelope("chat.completion.chunk"), "usage": self._usage()})
        return events

    def _chunk(self, delta: Json, **more: Any) -> Json:
        return self._envelope("chat.completion.chunk", {"index": 0, "delta": delta, "finish_reason": None, **more})

    def _envelope(self, kind: str, *choices: Json) -> Json:
        return {"id": "stand-in", "object": kind, "created": 0, "model": self._body.get("model"), "choices": choices}

    def _finish(self) -> Json:
        reason = "tool_calls" if self._message.calls else self.reply.finish
        matched = NAN if "nan" in self.faults else END if reason == "stop" else None
        return {"finish_reason": reason, "stop_reason" if self._is_vllm else "matched_stop": matched}

    def _usage(self) -> Json:
        prompt, tokens = len(self.question.prompt), len(self.reply.ids)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._counted(tokens),
            "total_tokens": prompt + self._counted(tokens),
            "reasoning_tokens": tokens if "wrong_parser" in self.faults else 0,
        }

    def _extension(self) -> Json:
        ids = {"input_ids": self.question.prompt, "output_ids": [self.reply.ids]}
        asked = {key: value for key, value in ids.items() if self._body.get(f"return_{key}_in_sglext")}
        return {"sglext": asked} if asked and self._has_ids and not self._is_vllm else {}
