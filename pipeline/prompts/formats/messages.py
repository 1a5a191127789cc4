"""OpenAI's `messages`."""

from pipeline.prompts.transcript import SourceRow, Transcript, listed, transcript_of, turn_of

KEYS = ("messages",)
ORDER = 10


def parse(row: SourceRow, key: str) -> Transcript:
    return transcript_of(row, [turn_of(message) for message in listed(row[key], key)])
