"""Alpaca: an `instruction`, and sometimes an `input` for it to work on."""

from pipeline.prompts.transcript import SourceRow, Transcript, Turn, text_of, transcript_of

KEYS = ("instruction",)
OPTIONAL = ("input", "context")
ORDER = 60


def parse(row: SourceRow, key: str) -> Transcript:
    parts = (text_of(row.get(column)) for column in (key, *OPTIONAL))
    return transcript_of(row, [Turn("user", "\n\n".join(part for part in parts if part.strip()))])
