"""`turns`: a list of user messages, as in MT-Bench."""

from pipeline.prompts.transcript import SourceRow, Transcript, Turn, listed, text_of, transcript_of, turn_of

KEYS = ("turns",)


def parse(row: SourceRow, key: str) -> Transcript:
    turns = []
    for item in listed(row[key], key):
        turns += [turn_of(item)] if isinstance(item, dict) else [Turn("user", text_of(item)), Turn("assistant", "")]
    return transcript_of(row, turns)
