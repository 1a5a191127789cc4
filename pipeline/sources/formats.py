"""The formats that `format:` names. Each reads a row into a transcript, given the column that identified it."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, repeat
from string import ascii_uppercase
from typing import Any

from pipeline.core.errors import UsageError, suggest
from pipeline.sources import glaive
from pipeline.sources.embedded_markup import json_or_literal
from pipeline.sources.transcript import (
    SourceRow,
    SourceTurn,
    Transcript,
    Unusable,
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
BEFORE_QUESTION, AFTER_QUESTION = ("context", "passage"), ("options", "choices")
# Messages or a request that were written out as text, as JSON or by Python.
_WRITTEN_MESSAGES = re.compile(
    r"""\s*(\{.{,200}?['"]messages['"]: ?)?\[\s*\{.*?['"](role|from)['"]: ?['"](system|user|human)['"]""", re.S
)
_WORDS_AFTER_JSON = re.compile(r"[\]}]\s+\w[^{}\[\]\"]*\Z")  # then a user is asking about those messages


@dataclass(frozen=True)
class Format:
    name: str
    keys: tuple[str, ...]  # any one of these columns identifies it
    parse: Callable[[SourceRow, str], Transcript]
    turns: str = "all"  # its default for `turns:`


def _messages(row: SourceRow, key: str) -> Transcript:
    value = json_or_literal(row[key]) if isinstance(row[key], str) else row[key]
    return transcript_of(row, turns_of(listed(value, key)))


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
        turns += (
            turns_of([item])
            if isinstance(item, dict)
            else [SourceTurn("user", text_of(item)), SourceTurn("assistant", "")]
        )
    return transcript_of(row, turns)


def _alpaca(row: SourceRow, key: str) -> Transcript:
    parts = (text_of(row.get(column)) for column in (key, *_ALPACA_INPUTS))
    return question_of(row, "\n\n".join(part for part in parts if part.strip()), _ALPACA_INPUTS)


def _prompt(row: SourceRow, key: str) -> Transcript:
    """Plain text, a list of messages, or BFCL's list of such lists. `column:` reads any column this way."""
    value = structured(row[key])
    is_written = isinstance(value, str) and _WRITTEN_MESSAGES.match(value) and not _WORDS_AFTER_JSON.search(value)
    if is_written and not are_messages(value := json_or_literal(value)):
        raise Unusable("the text holds messages that are cut off or are not JSON: save the rows as JSONL")
    if isinstance(value, list) and are_messages(value):
        return transcript_of(row, turns_of(value))
    if isinstance(value, list) and all(isinstance(group, list) for group in value) and any(map(are_messages, value)):
        return transcript_of(row, [turn for group in value for turn in (*turns_of(group), SourceTurn("assistant", ""))])
    if key == "question":
        return _exam_question(row, text_of(row[key]))
    return question_of(row, text_of(row[key]))


def _exam_question(row: SourceRow, question: str) -> Transcript:
    """Put a passage before the question and its options after it, unless the question already holds them."""
    before, after, read = [], [], []
    for column in BEFORE_QUESTION:
        if isinstance(passage := row.get(column), str):
            read.append(column)
            before += [passage] * (passage.strip() not in question)
    for column in AFTER_QUESTION:
        options = structured(row.get(column))
        # Answers refer to `choices` by letter. A list of `options` usually has letters of its own.
        labels = [f"{letter}. " * (column == "choices") for letter in ascii_uppercase]
        if isinstance(options, dict):  # {"A": ...}, or ARC's {"label": [...], "text": [...]}
            is_arc = options.keys() == {"label", "text"} and all(isinstance(it, list) for it in options.values())
            labels = [f"{label}. " for label in (options["label"] if is_arc else options)]
            options = options["text"] if is_arc else list(options.values())
        if isinstance(options, list) and all(isinstance(option, str | int | float) for option in options):
            read.append(column)
            lines = [f"{label}{option}" for label, option in zip(chain(labels, repeat("")), options, strict=False)]
            after += ["\n".join(lines)] * (not all(line in question for line in lines))
    return question_of(row, "\n\n".join([*before, question, *after]) if question.strip() else "", read)


# A row that fits several formats is read by the first.
_IN_ORDER = (
    Format("messages", ("messages", "contents"), _messages),
    Format("sharegpt", ("conversations", "conversation", "history"), _messages),
    # Its observations answer the original actions, so one turn is generated, on that history.
    Format("swe_agent", ("trajectory",), _swe_agent, turns="random"),
    Format("glaive", ("chat",), glaive.parse),
    Format("turns", ("turns",), _turns),
    Format("alpaca", ("instruction",), _alpaca),
    Format("prompt", ("prompt", "question", "problem", "query", "input"), _prompt),
)
FORMATS = {found.name: found for found in _IN_ORDER}


def candidates(name: str | None) -> dict[str, Format]:
    """Return the formats that a dataset's rows may have, by their column and in order of preference."""
    if name is not None and name.lower() not in FORMATS:
        raise UsageError(f"There is no format named {name}. {suggest(name, FORMATS)}")
    by_key = {key: found for found in ([FORMATS[name.lower()]] if name else _IN_ORDER) for key in found.keys}
    return {key: by_key[key] for key in sorted(by_key, key=WEAK_KEYS.__contains__)}
