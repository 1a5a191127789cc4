"""Write a made-up request log in SGLang's format, with Kimi's chat template. Tests and benchmarks use it.

The text is cut into words, and each word is one token. So a history has the same ids wherever it is repeated.
"""

import json
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import count
from random import Random
from typing import Any

Message = dict[str, Any]
END, STOP_TOKEN = "<|im_end|>", 163586
TOOLS = [{"type": "function", "function": {"name": "shell", "parameters": {"type": "object", "properties": {}}}}]
_TOKEN = re.compile(r"<\|\w+\|>|</?think>| ?\w+|[^<\w]|<")
_SYLLABLES = [first + second for first in "bdklmnrst" for second in "aeiou"]
_VOCABULARY = [first + second for first in _SYLLABLES for second in _SYLLABLES]
_WORDS = Random(0).choices(_VOCABULARY, k=50_000)
# A part of the fields that SGLang logs with every request, all with their defaults.
_OTHER_FIELDS = dict.fromkeys(("image_data", "video_data", "audio_data", "input_embeds", "lora_path", "extra_key"))


def prose(random: Random, words: int) -> str:
    """Return made-up sentences, which pass the rules for a healthy reply."""
    starts = (random.randrange(len(_WORDS) - 12) for _ in range(-(-words // 12)))
    return " ".join(" ".join(_WORDS[start : start + min(words, 12)]).capitalize() + "." for start in starts)


@lru_cache(maxsize=20_000)
def encode(text: str) -> tuple[int, ...]:
    return tuple(
        STOP_TOKEN if word == END else 1 + zlib.crc32(word.encode()) % 160_000 for word in _TOKEN.findall(text)
    )


def raw_text(reply: Message, shows_reasoning: bool = True) -> str:
    """Return an assistant's message as the model writes it, from after <think> to before the end of the turn."""
    calls = "".join(
        f"<|tool_call_begin|>{call['id']}<|tool_call_argument_begin|>{call['function']['arguments']}<|tool_call_end|>"
        for call in reply.get("tool_calls", ())
    )
    section = calls and f"<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>"
    return f"{reply.get('reasoning_content', '') if shows_reasoning else ''}</think>{reply['content']}{section}"


def render(messages: Sequence[Message], tools: Sequence[Any], thinking: bool = True) -> list[str]:
    """Return the pieces of the prompt. As in Kimi's template, only the open tool loop keeps its reasoning."""
    answers = [index for index, one in enumerate(messages) if one["role"] == "assistant" and "tool_calls" not in one]
    pieces = [f"<|im_system|>tool_declare<|im_middle|>{json.dumps(tools)}{END}"] if tools else []
    for index, message in enumerate(messages):
        role, text = message["role"], message["content"]
        if role == "assistant":
            text = f"<think>{raw_text(message, index > max(answers, default=-1))}"
        elif role == "tool":
            text = f"## Return of {message['tool_call_id']}\n{text}"
        pieces.append(f"<|im_{role if role in ('user', 'assistant') else 'system'}|>{role}<|im_middle|>{text}{END}")
    return [*pieces, f"<|im_assistant|>assistant<|im_middle|><think>{'' if thinking else '</think>'}"]


@dataclass
class Exchanged:
    """One request and its reply. `asked` and `given` become the `obj` and the `out` of the finished line."""

    chat: dict[str, Any]
    asked: dict[str, Any]
    given: dict[str, Any]

    @property
    def ids(self) -> list[int]:
        return [*self.asked["input_ids"], *self.given["output_ids"]]


@dataclass
class Log:
    """Makes requests, and turns them into the lines of a log whose clock goes on by a second for each line."""

    vocabulary: int | None = None  # If this is given, the token ids are wrapped around to stay below it.
    numbers: Iterator[int] = field(default_factory=count)

    def exchange(self, messages: Sequence[Message], reply: Message, tools: Sequence[Any] = ()) -> Exchanged:
        thinking = "reasoning_content" in reply
        pieces, text = render(messages, tools, thinking), raw_text(reply).removeprefix("" if thinking else "</think>")
        prompt_ids, output_ids = [token for piece in pieces for token in encode(piece)], list(encode(text + END))
        reasoning_tokens = output_ids.index(encode("</think>")[0]) + 1 if thinking else 0
        if size := self.vocabulary:
            for ids in (prompt_ids, output_ids):
                ids[:] = (size - 1 if token == STOP_TOKEN else token % (size - 1) for token in ids)
        rid = f"{next(self.numbers):032x}"
        sampling = {"temperature": 0.6, "top_p": 0.9, "top_k": -1, "max_new_tokens": None}
        asked = {"rid": rid, "text": "".join(pieces), "input_ids": prompt_ids, **_OTHER_FIELDS}
        counts = {"prompt_tokens": len(prompt_ids), "completion_tokens": len(output_ids), "weight_version": "default"}
        counts["reasoning_tokens"] = reasoning_tokens
        return Exchanged(
            {"messages": list(messages), "model": "m", **({"tools": list(tools)} if tools else {})},
            {**asked, "sampling_params": sampling, "require_reasoning": thinking},
            {
                "text": text,
                "output_ids": output_ids,
                "meta_info": {"finish_reason": {"type": "stop", "matched": output_ids[-1]}, **counts},
            },
        )

    def line(self, event: str, one: Exchanged) -> str:
        """Return the request's line for the event `received.openai`, `received` or `finished`."""
        rid = one.asked["rid"]
        body = {
            "received.openai": {"obj": one.chat},
            "received": {"rid": rid, "obj": {**one.asked, "text": None}},
            "finished": {"rid": rid, "obj": one.asked, "out": one.given},
        }[event]
        time = datetime(2026, 3, 4, microsecond=1) + timedelta(seconds=next(self.numbers))
        record = {"timestamp": time.isoformat(), "event": f"request.{event}", **body}
        return f"[{time:%Y-%m-%d %H:%M:%S}] {json.dumps(record, ensure_ascii=False)}\n"

    def lines(self, *requests: Exchanged) -> list[str]:
        """Return the lines of requests that were served one after the other."""
        return [self.line(event, one) for one in requests for event in ("received.openai", "received", "finished")]

    def tool_loop(self, random: Random, steps: int, system: str, words: int = 40) -> Iterator[Exchanged]:
        """Yield the requests of an agent that calls a tool until its last step. A result has 4 * `words` words."""
        messages = [{"role": "system", "content": system}, {"role": "user", "content": prose(random, words)}]
        for step in range(steps):
            reply: Message = {"role": "assistant", "content": "", "reasoning_content": prose(random, words)}
            function = {"name": "shell", "arguments": json.dumps({"command": prose(random, 6)})}
            call = {"id": f"functions.shell:{step}", "type": "function", "function": function}
            reply |= {"tool_calls": [call]} if step < steps - 1 else {"content": prose(random, words)}
            yield self.exchange(messages, reply, TOOLS)
            messages += [reply, {"role": "tool", "content": prose(random, 4 * words), "tool_call_id": call["id"]}]
