"""Build a prompt from a transcript: the messages to send, their order, and the recorded tool results."""

from collections.abc import Sequence
from itertools import takewhile

from pipeline.core.records import Exchange, Message, Prompt, ToolResult
from pipeline.sources import prompt_ids
from pipeline.sources.embedded_markup import split_think_block, without_think_block, without_tool_markup
from pipeline.sources.tools import as_json, declared_tools, with_valid_schema
from pipeline.sources.transcript import Call, SourceTurn, Transcript, Unusable


def build_prompt(transcript: Transcript, turns: str, seed: int, drop_system: bool) -> tuple[Prompt, set[str]]:
    """Return the prompt, and a note for each thing that was left out of it or changed."""
    notes: set[str] = set()
    transcript = without_tool_markup(transcript, notes)
    declared = declared_tools(transcript.tools, notes) if transcript.tools else []
    kept = _from_first_user_message(transcript.turns, drop_system, notes)
    if turns in ("random", "last"):
        exchanges = [_one_turn(kept, seed if turns == "random" else None, notes)]
    elif turns == "first":
        asked = takewhile(lambda turn: turn.role in ("system", "user"), kept)
        exchanges = [Exchange(tuple({"role": turn.role, "content": turn.text} for turn in asked))]
    else:
        exchanges = _exchanges(kept, notes)
    tools = as_json(declared)
    try:
        # The id covers the tools as the source wrote them, so an improved repair of schemas changes no id.
        prompt_id = prompt_ids.prompt_id(exchanges, tools)
        if declared and (valid := [with_valid_schema(tool) for tool in declared]) != declared:
            notes.add("a tool's schema is rewritten as valid JSON Schema")
            tools = as_json(valid)
            prompt_ids.prompt_id([], tools)  # a schema that was JSON text may hide invalid Unicode
    except TypeError:
        raise Unusable("text is not valid Unicode (half an emoji, or a file that is not UTF-8)") from None
    return Prompt(prompt_id, tuple(exchanges), tools, one_turn=turns != "all"), notes


def _from_first_user_message(turns: Sequence[SourceTurn], drop_system: bool, notes: set[str]) -> list[SourceTurn]:
    """Return the system messages, and every turn from the user's first message on."""
    turns = [turn for turn in turns if turn.role != "system" or (turn.text.strip() and not drop_system)]
    first = next((index for index, turn in enumerate(turns) if turn.role == "user" and turn.text.strip()), None)
    if first is None:
        raise Unusable("no user message with text")
    opening = [turn for turn in turns[:first] if turn.role == "system"]
    if len(opening) < first:
        notes.add("turns before the user's first message are left out")
    return [*opening, *turns[first:]]


def _answered_call(result: SourceTurn, waiting: Sequence[Call]) -> int:
    """Return the index of the waiting call that a tool result answers: by id, else by name, else the oldest call."""
    by_id = [index for index, call in enumerate(waiting) if result.answers and call.id == result.answers]
    by_name = [index for index, call in enumerate(waiting) if call.name == result.answers]
    return (by_id or by_name or [0])[0]


def _exchanges(turns: Sequence[SourceTurn], notes: set[str]) -> list[Exchange]:
    """Return each run of user and system messages with the tool results after it. The answers are dropped."""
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
        elif waiting:
            call = waiting.pop(_answered_call(turn, waiting))
            groups[-1][1].append(ToolResult(call.name, call.arguments or "", turn.text))
        else:
            notes.add("a tool result with no call is left out")
        answered = turn.role in ("assistant", "tool")
    asked = [group for group in groups if any(m["role"] == "user" and m["content"].strip() for m in group[0])]
    if len(asked) < len(groups):
        notes.add("a turn with no user text is left out")
    return [Exchange(tuple(messages), tuple(results)) for messages, results in asked]


def _history(turns: Sequence[SourceTurn], notes: set[str]) -> tuple[list[Message], list[int]]:
    """Return the turns as messages, and each length of that list at which the assistant is next to speak."""
    history: list[Message] = []
    places, calls = list[int](), 0
    waiting, waiting_ids = list[Call](), list[str]()
    for turn in (*turns, None):
        if (turn is None or turn.role == "assistant") and not waiting and history[-1]["role"] in ("user", "tool"):
            places.append(len(history))
        if turn is None:
            break
        if any(call.arguments is None for call in turn.calls) or (turn.role == "tool" and not waiting):
            notes.add("no turn is chosen after a damaged tool call")
            break
        history.append({"role": turn.role, "content": turn.text})
        if turn.calls:
            waiting = list(turn.calls)
            waiting_ids = [f"functions.{call.name}:{number}" for number, call in enumerate(waiting, calls)]
            calls += len(waiting)
            history[-1]["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call_id, call in zip(waiting_ids, waiting, strict=True)
            ]
        elif turn.role == "tool":
            index = _answered_call(turn, waiting)
            del waiting[index]
            history[-1]["tool_call_id"] = waiting_ids.pop(index)
    return history, places


def _one_turn(turns: Sequence[SourceTurn], seed: int | None, notes: set[str]) -> Exchange:
    """Return the source's history before one answer. The seed chooses that answer, and None means the last answer."""
    history, places = _history(turns, notes)
    if places:
        history = history[: places[-1 if seed is None else prompt_ids.turn_choice(seed, history, len(places))]]
    kept = _with_shown_reasoning(history, turns, notes)
    if seed is None and {"role": "assistant", "content": ""} in kept:
        raise Unusable("an earlier turn has no answer, which `turns: last` needs; use `turns: all` (--turns all)")
    return Exchange(tuple(kept))


def _with_shown_reasoning(history: list[Message], turns: Sequence[SourceTurn], notes: set[str]) -> list[Message]:
    """Return the history with reasoning only in the open tool loop. `turns` are the turns that it was made from.

    The open loop is the run of tool calls since the last answer in words. Chat templates such as Kimi's and Qwen3's
    show the model its reasoning there, and leave it out of earlier turns.
    """
    answers = (index for index, m in enumerate(history) if m["role"] == "assistant" and "tool_calls" not in m)
    last_answer, kept = max(answers, default=-1), []
    for index, (message, turn) in enumerate(zip(history, turns, strict=False)):
        if message["role"] == "assistant":
            content = without_think_block(turn.text)
            reasoning = turn.reasoning or split_think_block(turn.text)[0]
            is_shown = index > last_answer and reasoning.strip()
            message = {**message, "content": content, **({"reasoning_content": reasoning} if is_shown else {})}
            if not is_shown and (content != turn.text or reasoning.strip()):
                notes.add("the reasoning or the think block of an earlier answer is left out")
        kept.append(message)
    return kept
