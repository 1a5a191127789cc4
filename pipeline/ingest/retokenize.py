"""Build the token ids of a reply from its text, as the model would have written them.

A finished turn is never rendered, because Kimi's template would leave its reasoning out. The template is only shown
placeholders, to learn what the model writes around its reasoning, how it writes a tool call, and how it ends a turn.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from pipeline.client.rendering import Renderer
from pipeline.client.request import Request
from pipeline.core.config import Generation
from pipeline.core.errors import UsageError
from pipeline.core.families import THINK
from pipeline.core.records import Completion, Message
from pipeline.validate.foreign_rows import ForeignReply

_REASONING, _ANSWER = "REASONING0PLACEHOLDER", "ANSWER0PLACEHOLDER"
_QUESTION: Message = {"role": "user", "content": "Hello."}
_CALL: Message = {"id": "functions.f:0", "type": "function", "function": {"name": "f", "arguments": {}}}
_KIMI_CALL_ID = re.compile(r"functions\..+:\d+")


class Retokenizer:
    def __init__(self, renderer: Renderer, generation: Generation) -> None:
        self._renderer = renderer
        self._generation = generation
        try:
            self._turn_end = self._after_answer({}).strip()
            self._opening, self._closing = self._find_frame() if generation.thinking else ("", "")
        except Exception as error:  # a template may raise anything
            raise UsageError(f"The tokenizer cannot render a chat ({error!s:.200}). Check --tokenizer.") from None
        stop_ids, closing_ids = renderer.encode(self._turn_end), renderer.encode(THINK.end)
        if len(stop_ids) != 1:
            raise UsageError(
                f"This chat template ends a turn with {self._turn_end!r:.60}, which is not one token, so it is not "
                "known how the model stops. Its rows cannot be ingested: generate them with `run`."
            )
        if generation.thinking and (len(closing_ids) != 1 or THINK.end not in self._closing):
            raise UsageError(
                f"This tokenizer has no {THINK.end} token, so it is not known how the model writes its reasoning. "
                "Check --tokenizer. For rows without reasoning, pass --reasoning none."
            )
        self._stop_token, self._closing_token = stop_ids[0], closing_ids[0]

    def completion(self, history: Sequence[Message], tools: str | None, reply: ForeignReply) -> Completion:
        """Return `reply` to `history` with its token ids. The template and the tokenizer may raise any error."""
        prompt_ids, _ = self._renderer.render(self._request(history, tools))
        earlier_calls = sum(len(message.get("tool_calls", ())) for message in history)
        calls = _with_kimi_ids(json.loads(reply.tool_calls), earlier_calls) if reply.tool_calls else []
        output_ids = self._renderer.encode(self._text(reply, calls))
        if not reply.cut:
            output_ids.append(self._stop_token)
        return Completion(
            prompt_ids=np.array(prompt_ids, np.int32),
            output_ids=np.array(output_ids, np.int32),
            prompt_tokens=len(prompt_ids),
            completion_tokens=len(output_ids),
            reasoning=reply.reasoning,
            content=reply.content,
            tool_calls=orjson.dumps(calls).decode() if calls else None,
            finish_reason="length" if reply.cut else "tool_calls" if calls else "stop",
            stop_token=None if reply.cut else self._stop_token,
            thinking=self._generation.thinking,
            tools=tools,
            reasoning_tokens=self._reasoning_tokens(output_ids),
        )

    def _text(self, reply: ForeignReply, calls: list[Message]) -> str:
        """Return the text that the model would have written for this reply, without the stop token."""
        answer = reply.content
        if calls:
            marked = self._marked(calls)
            answer = _joined(answer, marked) if answer.strip() else answer + marked.lstrip()
        if not self._generation.thinking:
            return answer
        # Some tools keep the tags in the reasoning.
        reasoning = _joined(self._opening, reply.reasoning.removeprefix(THINK.start).removesuffix(THINK.end))
        if reply.cut and not answer:
            return reasoning
        return _joined(_joined(reasoning, self._closing), answer)

    def _reasoning_tokens(self, output_ids: list[int]) -> int:
        if not self._generation.thinking:
            return 0
        return output_ids.index(self._closing_token) + 1 if self._closing_token in output_ids else len(output_ids)

    def _find_frame(self) -> tuple[str, str]:
        """Return what the model writes before its reasoning, and what it writes between reasoning and answer."""
        prompt = self._renderer.text(self._request([_QUESTION]))
        is_opened = prompt.rstrip().endswith(THINK.start)
        # Kimi's template shows the reasoning only in a turn that waits for a tool.
        turns: list[Message] = [{}, {"tool_calls": [_CALL]}]
        for turn in turns:
            rendered = self._rendered({"reasoning_content": _REASONING, **turn})
            if found := re.search(rf"({THINK.start}\s*){_REASONING}(.*?){_ANSWER}", rendered, re.S):
                return "" if is_opened else found[1], found[2]
        return "" if is_opened else THINK.start, THINK.end

    def _marked(self, calls: list[Message]) -> str:
        """Return tool calls in the model's markup. Arguments stay as written, unless the template needs objects."""
        functions = [call["function"] for call in calls]
        try:
            marked = self._after_answer({"tool_calls": calls})
        except Exception:  # the template looks inside the arguments
            marked = ""
        if not all(function["arguments"] in marked for function in functions):
            parsed = [{**function, "arguments": json.loads(function["arguments"])} for function in functions]
            calls = [{**call, "function": function} for call, function in zip(calls, parsed, strict=True)]
            marked = self._after_answer({"tool_calls": calls})
        if not all(function["name"] in marked for function in functions):
            raise ValueError("the template does not show tool calls")
        return marked.rstrip().removesuffix(self._turn_end)

    def _after_answer(self, turn: Message) -> str:
        """Return what the template writes after the answer of an assistant turn that has these extra fields."""
        return self._rendered(turn).partition(_ANSWER)[2]

    def _rendered(self, turn: Message) -> str:
        request = self._request([_QUESTION, {"role": "assistant", "content": _ANSWER, **turn}])
        return self._renderer.text(request, add_generation_prompt=False)

    def _request(self, messages: Sequence[Message], tools: str | None = None) -> Request:
        return Request(messages, tools, self._generation, self._generation.max_tokens)


def _joined(left: str, right: str) -> str:
    """Join a row's text and the template's text. If both have white space where they meet, keep that of only one.

    Some servers strip the white space that the model writes around its tags, and others keep it.
    """
    if left[-1:].isspace() and right[:1].isspace():
        return left.rstrip() + right if left.rstrip().endswith((THINK.start, THINK.end)) else left + right.lstrip()
    return left + right


def _with_kimi_ids(calls: list[dict[str, Any]], earlier_calls: int) -> list[Message]:
    """Give each call an id in the form that Kimi writes, functions.NAME:N. Other models' templates ignore the id."""
    named = []
    for number, call in enumerate(calls, earlier_calls):
        is_kimis = _KIMI_CALL_ID.fullmatch(call["id"] or "")
        named.append(call if is_kimis else {**call, "id": f"functions.{call['function']['name']}:{number}"})
    return named
