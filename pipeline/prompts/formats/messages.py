"""`messages`, as in OpenAI's and Anthropic's APIs."""

from pipeline.prompts.transcript import SourceRow, Transcript, listed, transcript_of, turns_of

KEYS = ("messages",)


def parse(row: SourceRow, key: str) -> Transcript:
    return transcript_of(row, turns_of(listed(row[key], key)))
