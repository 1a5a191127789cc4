"""The formats that `format:` names. A format's function reads a row into a transcript, given the prompt's column."""

import re
from collections.abc import Callable
from itertools import chain, repeat
from string import ascii_uppercase
from typing import NamedTuple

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
    question_of,
    structured,
    text_of,
    transcript_of,
    turns_of,
)

# These column names have other uses too, so they count only if they hold messages and no other column is known.
WEAK_KEYS = ("contents", "history")
_ALPACA_INPUTS = ("input", "context")
BEFORE_QUESTION, AFTER_QUESTION = ("context", "passage"), ("options", "choices")
# Matches the start of messages, or of a request, that were saved as text, either as JSON or as a Python literal.
_WRITTEN_MESSAGES = re.compile(
    r"""\s*(\{.{,200}?['"]messages['"]: ?)?\[\s*\{.*?['"](role|from)['"]: ?['"](system|user|human)['"]""", re.S
)
_WORDS_AFTER_JSON = re.compile(r"[\]}]\s+\w[^{}\[\]\"]*\Z")  # Such words are a question about the JSON.


class Format(NamedTuple):
    keys: tuple[str, ...]  # A row has this format if it has one of these columns.
    parse: Callable[[SourceRow, str], Transcript]
    turns: str = "all"  # the format's default for `turns:`


def _messages(row: SourceRow, key: str) -> Transcript:
    value = json_or_literal(row[key]) if isinstance(row[key], str) else row[key]
    return transcript_of(row, turns_of(listed(value, key)))


def _turns(row: SourceRow, key: str) -> Transcript:
    """Read a list of user messages, as in MT-Bench."""
    items = (item if isinstance(item, dict) else {"user": text_of(item)} for item in listed(row[key], key))
    return transcript_of(row, turns_of(items))


def _alpaca(row: SourceRow, key: str) -> Transcript:
    parts = (text_of(row.get(column)) for column in (key, *_ALPACA_INPUTS))
    return question_of(row, "\n\n".join(part for part in parts if part.strip()), _ALPACA_INPUTS)


def _prompt(row: SourceRow, key: str) -> Transcript:
    """Read plain text, a list of messages, or BFCL's list of such lists. `column:` reads any column this way."""
    value = structured(row[key])
    is_written = isinstance(value, str) and _WRITTEN_MESSAGES.match(value) and not _WORDS_AFTER_JSON.search(value)
    if is_written and not are_messages(value := json_or_literal(value)):
        raise Unusable("the text holds messages that are cut off or are not JSON: save the rows as JSONL")
    if isinstance(value, list) and are_messages(value):
        return transcript_of(row, turns_of(value))
    if isinstance(value, list) and all(isinstance(group, list) for group in value) and any(map(are_messages, value)):
        return transcript_of(row, [turn for group in value for turn in (*turns_of(group), SourceTurn("assistant", ""))])
    return (_exam_question if key == "question" else question_of)(row, text_of(row[key]))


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
            is_arc = options.keys() == {"label", "text"} and all(isinstance(one, list) for one in options.values())
            labels = [f"{label}. " for label in (options["label"] if is_arc else options)]
            options = options["text"] if is_arc else list(options.values())
        if isinstance(options, list) and all(isinstance(option, str | int | float) for option in options):
            read.append(column)
            lines = [f"{label}{option}" for label, option in zip(chain(labels, repeat("")), options, strict=False)]
            after += ["\n".join(lines)] * (not all(line in question for line in lines))
    return question_of(row, "\n\n".join([*before, question, *after]) if question.strip() else "", read)


# A row that fits several formats is read with the first of them.
FORMATS = {
    "messages": Format(("messages", "contents"), _messages),
    "sharegpt": Format(("conversations", "conversation", "history"), _messages),
    # An agent's observations fit only its original actions, so one turn is generated after the source's own history.
    "swe_agent": Format(("trajectory",), _messages, turns="random"),
    "glaive": Format(("chat",), glaive.parse),
    "turns": Format(("turns",), _turns),
    "alpaca": Format(("instruction",), _alpaca),
    "prompt": Format(("prompt", "question", "problem", "query", "input"), _prompt),
}


def candidates(chosen: str | None) -> dict[str, str]:
    """Return the name of the format that each known column stands for, in order of preference."""
    if chosen is not None and chosen.lower() not in FORMATS:
        raise UsageError(f"There is no format named {chosen}. {suggest(chosen, FORMATS)}")
    by_key = {key: name for name in ([chosen.lower()] if chosen else FORMATS) for key in FORMATS[name].keys}
    return {key: by_key[key] for key in sorted(by_key, key=WEAK_KEYS.__contains__)}
