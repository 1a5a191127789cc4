"""The formats that `format:` names. Each reads a row into a transcript, given the column that identified it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import UsageError, suggest
from pipeline.prompts import glaive
from pipeline.prompts.transcript import (
    SourceRow,
    Transcript,
    Turn,
    are_messages,
    listed,
    lower_keys,
    question_of,
    structured,
    text_of,
    transcript_of,
    turn_of,
    turns_of,
)

# These names have other uses too. They count only in a row that has no other known column, and if they hold messages.
WEAK_KEYS = ("contents", "history")
_ALPACA_INPUTS = ("input", "context")


@dataclass(frozen=True)
class Format:
    name: str
    keys: tuple[str, ...]  # any one of these columns identifies it
    parse: Callable[[SourceRow, str], Transcript]
    optional: tuple[str, ...] = ()  # further columns that it reads
    turns: str = "all"  # its default for `turns:`


def _messages(row: SourceRow, key: str) -> Transcript:
    return transcript_of(row, turns_of(listed(row[key], key)))


def _swe_agent(row: SourceRow, key: str) -> Transcript:
    return transcript_of(row, [turn_of(_with_text(step)) for step in listed(row[key], key)])


def _with_text(step: Any) -> Any:
    if isinstance(step, dict) and not (step := lower_keys(step)).get("text"):
        step["text"] = step.get("system_prompt")
    return step


def _turns(row: SourceRow, key: str) -> Transcript:
    """A list of user messages, as in MT-Bench."""
    turns = []
    for item in listed(row[key], key):
        turns += turns_of([item]) if isinstance(item, dict) else [Turn("user", text_of(item)), Turn("assistant", "")]
    return transcript_of(row, turns)


def _alpaca(row: SourceRow, key: str) -> Transcript:
    parts = (text_of(row.get(column)) for column in (key, *_ALPACA_INPUTS))
    return question_of(row, "\n\n".join(part for part in parts if part.strip()), _ALPACA_INPUTS)


def _prompt(row: SourceRow, key: str) -> Transcript:
    """Plain text, a list of messages, or BFCL's list of such lists. `column:` reads any column this way."""
    value = structured(row[key])
    if are_messages(value):
        return transcript_of(row, turns_of(value))
    if isinstance(value, list) and all(isinstance(group, list) for group in value) and any(map(are_messages, value)):
        return transcript_of(row, [turn for group in value for turn in (*turns_of(group), Turn("assistant", ""))])
    if key == "question":
        return _exam_question(row, text_of(row[key]))
    return question_of(row, text_of(row[key]))


def _exam_question(row: SourceRow, question: str) -> Transcript:
    """The `passage` goes before the question and the `options` after it, unless the question already holds them."""
    passage, options = row.get("passage"), structured(row.get("options"))
    text, read = question, []
    if isinstance(passage, str):
        read.append("passage")
        if question.strip() and passage.strip() not in question:
            text = f"{passage}\n\n{text}"
    if isinstance(options, list) and all(isinstance(option, str) for option in options):
        read.append("options")
        if question.strip() and not all(option in question for option in options):
            text += "\n\n" + "\n".join(options)
    return question_of(row, text, read)


# A row that fits several formats is read by the first.
_IN_ORDER = (
    Format("messages", ("messages", "contents"), _messages),
    Format("sharegpt", ("conversations", "conversation", "history"), _messages),
    # Its observations answer the original actions, so one turn is generated, on that history.
    Format("swe_agent", ("trajectory",), _swe_agent, turns="random"),
    Format("glaive", ("chat",), glaive.parse),
    Format("turns", ("turns",), _turns),
    Format("alpaca", ("instruction",), _alpaca, _ALPACA_INPUTS),
    Format("prompt", ("prompt", "question", "problem", "query", "input"), _prompt, ("passage", "options")),
)
FORMATS = {found.name: found for found in _IN_ORDER}


def candidates(name: str | None, column: str | None) -> dict[str, Format]:
    """By column, in order of preference, the formats that a dataset's rows may have."""
    if name is not None and name.lower() not in FORMATS:
        raise UsageError(f"There is no format named {name}. {suggest(name, FORMATS)}")
    if column is not None:
        return {column.strip().lower(): FORMATS[(name or "prompt").lower()]}
    by_key = {key: found for found in ([FORMATS[name.lower()]] if name else _IN_ORDER) for key in found.keys}
    return {key: by_key[key] for key in sorted(by_key, key=WEAK_KEYS.__contains__)}
