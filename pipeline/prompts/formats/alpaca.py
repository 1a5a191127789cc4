"""Alpaca: an `instruction`, and sometimes an `input` for it to work on."""

from pipeline.prompts.transcript import SourceRow, Transcript, question_of, text_of

KEYS = ("instruction",)
OPTIONAL = ("input", "context")


def parse(row: SourceRow, key: str) -> Transcript:
    parts = (text_of(row.get(column)) for column in (key, *OPTIONAL))
    return question_of(row, "\n\n".join(part for part in parts if part.strip()), OPTIONAL)
