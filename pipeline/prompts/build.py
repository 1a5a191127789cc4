"""From a transcript to the script of a conversation: what is asked, in which order, and which results are at hand."""

import json
from collections.abc import Sequence
from typing import Any

from pipeline.prompts import hashes
from pipeline.prompts.transcript import Call, Transcript, Turn, Unusable, check_depth, decoded
from pipeline.records import Exchange, Message, Prompt, ToolResult


def build_prompt(transcript: Transcript, turns: str, seed: int, drop_system: bool) -> tuple[Prompt, set[str]]:
    """The prompt, and a note for each thing that was left out of it."""
    notes: set[str] = set()
    tools = _tools(transcript.tools, notes)
    kept = _opening_with_the_user(transcript.turns, drop_system, notes)
    if turns == "random":
        exchanges = [_random_turn(kept, seed, notes)]
    elif turns == "first":
        exchanges = [Exchange(_exchanges(kept, set())[0].messages)]
    else:
        exchanges = _exchanges(kept, notes)
    try:
        prompt_id = hashes.prompt_id(exchanges, tools)
    except TypeError:
        raise Unusable("text is not valid Unicode (half an emoji, or a file that is not UTF-8)") from None
    return Prompt(prompt_id, tuple(exchanges), tools, one_turn=turns != "all"), notes


def _tools(declared: Sequence[Any], notes: set[str]) -> str | None:
    tools: dict[str, Any] = {}
    for tool in (decoded(tool, "a tool") for tool in declared):
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise Unusable("a tool has no name")
        if function["name"] in tools:
            notes.add("a tool declared twice is sent once")
            continue
        bare = {key: value for key, value in function.items() if (key, value) != ("type", "function")}
        tools[function["name"]] = {"type": "function", **({"function": bare} if function is tool else tool)}
    if not tools:
        return None
    check_depth(tools)
    try:
        return json.dumps(list(tools.values()), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (ValueError, TypeError):
        raise Unusable("a tool holds a value that JSON cannot (NaN, Infinity or a date)") from None


def _opening_with_the_user(turns: Sequence[Turn], drop_system: bool, notes: set[str]) -> list[Turn]:
    turns = [turn for turn in turns if turn.role != "system" or (turn.text.strip() and not drop_system)]
    first = next((index for index, turn in enumerate(turns) if turn.role == "user" and turn.text.strip()), None)
    if first is None:
        raise Unusable("no user message with text")
    opening = [turn for turn in turns[:first] if turn.role == "system"]
    if len(opening) < first:
        notes.add("turns before the user's first message are left out")
    return [*opening, *turns[first:]]


def _pair(turn: Turn, waiting: list[Call]) -> Call | None:
    """Take the call that a tool turn answers out of `waiting`: by id, else by name, else the oldest."""
    matches = [c for c in waiting if turn.answers and c.id == turn.answers]
    matches += [c for c in waiting if c.name == turn.answers]
    if call := next(iter(matches or waiting), None):
        waiting.remove(call)
    return call


def _exchanges(turns: Sequence[Turn], notes: set[str]) -> list[Exchange]:
    groups: list[tuple[list[Message], list[ToolResult]]] = []
    waiting: list[Call] = []
    answered = True
    for turn in turns:
        if turn.role == "assistant":
            waiting += turn.calls
        elif turn.role != "tool":
            if answered:
                groups.append(([], []))
                waiting = []
            groups[-1][0].append({"role": turn.role, "content": turn.text})
        elif call := _pair(turn, waiting):
            groups[-1][1].append(ToolResult(call.name, call.arguments or "", turn.text))
        else:
            notes.add("a tool result with no call is left out")
        answered = turn.role in ("assistant", "tool")
    asked = [group for group in groups if any(m["role"] == "user" and m["content"].strip() for m in group[0])]
    if len(asked) < len(groups):
        notes.add("a turn with no user text is left out")
    return [Exchange(tuple(messages), tuple(results)) for messages, results in asked]


def _random_turn(turns: Sequence[Turn], seed: int, notes: set[str]) -> Exchange:
    history: list[Message] = []
    places: list[int] = []  # the lengths of history at which the assistant is to speak
    waiting: list[Call] = []
    calls = 0
    for turn in (*turns, None):
        if (turn is None or turn.role == "assistant") and not waiting and history[-1]["role"] in ("user", "tool"):
            places.append(len(history))
        if turn is None:
            break
        message: Message = {"role": turn.role, "content": turn.text}
        if any(call.arguments is None for call in turn.calls) or (turn.role == "tool" and not waiting):
            notes.add("no turn is chosen after a damaged tool call")
            break
        if turn.calls:
            ids = [f"functions.{call.name}:{calls + index}" for index, call in enumerate(turn.calls)]
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call_id, call in zip(ids, turn.calls, strict=True)
            ]
            calls += len(ids)
            waiting, unanswered = list(turn.calls), ids
        elif turn.role == "tool":
            before = list(waiting)
            message["tool_call_id"] = unanswered.pop(before.index(_pair(turn, waiting) or before[0]))
        history.append(message)
    chosen = places[hashes.turn_choice(seed, history, len(places))] if places else len(history)
    return Exchange(tuple(history[:chosen]))
