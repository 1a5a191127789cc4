"""From a transcript to a prompt: what is asked, in which order, and which tool results are at hand."""

from collections.abc import Sequence
from itertools import takewhile

from pipeline.core.records import Exchange, Message, Prompt, ToolResult
from pipeline.sources import prompt_ids
from pipeline.sources.embedded_markup import without_think_block, without_tool_markup
from pipeline.sources.tools import as_json, declared_tools, mended
from pipeline.sources.transcript import Call, SourceTurn, Transcript, Unusable


def build_prompt(transcript: Transcript, turns: str, seed: int, drop_system: bool) -> tuple[Prompt, set[str]]:
    """The prompt, and a note for each thing that was left out of it or changed."""
    notes: set[str] = set()
    transcript = without_tool_markup(transcript, notes)
    declared = declared_tools(transcript.tools, notes) if transcript.tools else []
    kept = _from_first_user_message(transcript.turns, drop_system, notes)
    if turns == "random":
        history, places = _history(kept, notes)
        length = places[prompt_ids.turn_choice(seed, history, len(places))] if places else len(history)
        exchanges = [Exchange(_without_reasoning(history[:length], notes))]
    elif turns == "last":
        exchanges = [_last_turn(kept, notes)]
    elif turns == "first":
        asked = takewhile(lambda turn: turn.role in ("system", "user"), kept)
        exchanges = [Exchange(tuple({"role": turn.role, "content": turn.text} for turn in asked))]
    else:
        exchanges = _exchanges(kept, notes)
    tools = as_json(declared)
    try:
        # The id is of the tools as the source wrote them, so a better mend of a schema changes no id.
        prompt_id = prompt_ids.prompt_id(exchanges, tools)
        if declared and (valid := [mended(tool) for tool in declared]) != declared:
            notes.add("a tool's schema is rewritten as valid JSON Schema")
            tools = as_json(valid)
            prompt_ids.prompt_id([], tools)  # a schema that was JSON text may hide invalid Unicode
    except TypeError:
        raise Unusable("text is not valid Unicode (half an emoji, or a file that is not UTF-8)") from None
    return Prompt(prompt_id, tuple(exchanges), tools, one_turn=turns != "all"), notes


def _from_first_user_message(turns: Sequence[SourceTurn], drop_system: bool, notes: set[str]) -> list[SourceTurn]:
    """The system messages, and everything from the user's first message on."""
    turns = [turn for turn in turns if turn.role != "system" or (turn.text.strip() and not drop_system)]
    first = next((index for index, turn in enumerate(turns) if turn.role == "user" and turn.text.strip()), None)
    if first is None:
        raise Unusable("no user message with text")
    opening = [turn for turn in turns[:first] if turn.role == "system"]
    if len(opening) < first:
        notes.add("turns before the user's first message are left out")
    return [*opening, *turns[first:]]


def _answered_call(result: SourceTurn, waiting: Sequence[Call]) -> int:
    """Which of the waiting calls a tool turn answers: by id, else by name, else the oldest."""
    by_id = [index for index, call in enumerate(waiting) if result.answers and call.id == result.answers]
    by_name = [index for index, call in enumerate(waiting) if call.name == result.answers]
    return (by_id or by_name or [0])[0]


def _exchanges(turns: Sequence[SourceTurn], notes: set[str]) -> list[Exchange]:
    """Each run of user and system messages, with the tool results that follow it. The source's answers are dropped."""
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
    """The source's turns as messages, and the lengths of that list at which the assistant is to speak."""
    history: list[Message] = []
    places: list[int] = []
    waiting: list[Call] = []
    waiting_ids: list[str] = []
    calls = 0
    for turn in (*turns, None):
        if (turn is None or turn.role == "assistant") and not waiting and history[-1]["role"] in ("user", "tool"):
            places.append(len(history))
        if turn is None:
            break
        if any(call.arguments is None for call in turn.calls) or (turn.role == "tool" and not waiting):
            notes.add("no turn is chosen after a damaged tool call")
            break
        message: Message = {"role": turn.role, "content": turn.text}
        if turn.calls:
            waiting = list(turn.calls)
            waiting_ids = [f"functions.{call.name}:{number}" for number, call in enumerate(waiting, calls)]
            calls += len(waiting)
            message["tool_calls"] = [
                {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call_id, call in zip(waiting_ids, waiting, strict=True)
            ]
        elif turn.role == "tool":
            index = _answered_call(turn, waiting)
            del waiting[index]
            message["tool_call_id"] = waiting_ids.pop(index)
        history.append(message)
    return history, places


def _last_turn(turns: Sequence[SourceTurn], notes: set[str]) -> Exchange:
    history, places = _history(turns, notes)
    messages = _without_reasoning(history[: places[-1]] if places else history, notes)
    if {"role": "assistant", "content": ""} in messages:
        raise Unusable("an earlier turn has no answer, which `turns: last` needs; use `turns: all` (--turns all)")
    return Exchange(messages)


def _without_reasoning(history: list[Message], notes: set[str]) -> tuple[Message, ...]:
    """The source's reasoning is another model's, wherever it is kept."""
    kept = [{**m, "content": without_think_block(m["content"])} if m["role"] == "assistant" else m for m in history]
    if kept != history:
        notes.add("a think block in an earlier answer is left out")
    return tuple(kept)
