"""The messages of a logged request: from the chat request if the log has it, and otherwise from the rendered prompt."""

import re
from collections.abc import Sequence
from typing import Any

import orjson

from pipeline.core.families import KIMI_CALLS, THINK, THINK_TAGS
from pipeline.core.histories import arguments_of
from pipeline.core.records import Message, assistant_message
from pipeline.core.reply_text import PLAIN_THINK_TAGS, split_calls, split_reasoning
from pipeline.sources.embedded_markup import rendered_turns, without_think_block, without_turn_end

SAMPLE = 200  # this many characters of a message are looked for in the rendered prompt
_KIMI_RESULT = re.compile(r"## Return of (\S*)\n")


def tidy(message: Message) -> Message:
    """Return a client's message as rows store it: its content is text, and it has only the keys that templates read."""
    kept: Message = {"role": str(message["role"]), "content": _text_of(message.get("content"))}
    kept.update({key: str(message[key]) for key in ("reasoning_content", "tool_call_id", "name") if message.get(key)})
    if calls := message.get("tool_calls"):
        kept["tool_calls"] = [
            _call(call.get("id"), call["function"]["name"], call["function"].get("arguments")) for call in calls
        ]
    return kept


def split_reply(text: str, is_thinking: bool, tools: str | None, earlier_calls: int) -> tuple[str, str, str | None]:
    """Return the reasoning, the answer and the JSON of the calls in a reply's raw text.

    `is_thinking` says that the reply begins inside its reasoning. With `tools` of None, no call is looked for.
    """
    if is_thinking and not opens_reasoning(text):
        text = next((tags for tags in PLAIN_THINK_TAGS if tags.end in text), THINK).start + text
    reasoning, content = split_reasoning(text)
    content, calls = split_calls(content, tools) if tools else (content, [])
    numbered = enumerate(calls, earlier_calls)
    made = [_call(KIMI_CALLS.call_id.format(name=name, number=n), name, arguments) for n, (name, arguments) in numbered]
    return reasoning, content, orjson.dumps(made).decode() if made else None


def opens_reasoning(reply: str) -> bool:
    return reply.lstrip().startswith(tuple(tags.start for tags in THINK_TAGS))


def ends_in_reasoning(prompt: str) -> bool:
    """Say whether the chat template has opened the reasoning, so that the reply begins inside it."""
    return prompt[-64:].rstrip().endswith(tuple(tags.start for tags in THINK_TAGS))


def shown_in(prompt: str, messages: Sequence[Message]) -> int | None:
    """Return how much of the messages the rendered prompt shows, or None if it was not rendered from them.

    Each text must appear in the prompt, in order. A start of the real conversation passes that test too, but gets a
    lower figure than the whole conversation.
    """
    place = shown = 0
    for message in messages:
        text = _text_of(message.get("content"))
        if message.get("role") == "assistant":
            text = without_think_block(text)
        elif message.get("role") == "tool" and text[:SAMPLE].strip() not in prompt:
            continue  # some templates write a result as JSON
        text = text.strip()
        if (found := prompt.find(text, place)) < 0:
            return None
        place, shown = found + len(text), shown + len(text) + 1
        for call in message.get("tool_calls") or ():
            shown += sum(len(value) for value in _texts_in(call) if value in prompt)
    return shown


def ending_of(message: Message) -> str:
    """Return the last few characters of a message's text."""
    return _text_of(message.get("content")).strip()[-SAMPLE:]


def ends_with(prompt: str, ending: str) -> bool:
    """Say whether the ending of a request's last message is near the end of the rendered prompt."""
    return ending in prompt[-3 * SAMPLE :]


def from_rendered(prompt: str) -> list[Message]:
    """Return the messages of a rendered prompt. A prompt in an unknown template becomes one user message."""
    messages: list[Message] = []
    turns, calls = rendered_turns(prompt), 0
    for role, written in turns[:-1]:  # the last turn is the one that the model was to write
        text = without_turn_end(written).removeprefix("\n")
        if role in ("assistant", "model"):
            messages.append(assistant_message(*split_reply(text, False, "[]", calls)))
            calls += len(messages[-1].get("tool_calls", ()))
        elif role == "tool" and (result := _KIMI_RESULT.match(text)):
            messages.append({"role": role, "content": text[result.end() :], "tool_call_id": result[1]})
        else:
            messages.append({"role": "system" if role in ("system", "tool_declare") else "user", "content": text})
    # A prompt that ends within the model's own turn has text that none of the turns above holds.
    return messages if messages and len(turns[-1][1]) < 32 else [{"role": "user", "content": prompt}]


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") for part in content)
    return "" if content is None else str(content)


def _call(call_id: Any, name: Any, arguments: Any) -> Message:
    text = arguments if isinstance(arguments, str) else orjson.dumps(arguments or {}).decode()
    return {"id": str(call_id or ""), "type": "function", "function": {"name": str(name), "arguments": text}}


def _texts_in(call: Message) -> list[str]:
    values = arguments_of(call)
    return [str(value)[:SAMPLE] for value in values.values()] if isinstance(values, dict) else []
