"""One column: plain text, a list of messages, or BFCL's list of such lists. `column:` reads any column this way."""

from pipeline.prompts.transcript import SourceRow, Transcript, Turn, lower_keys, text_of, transcript_of, turn_of

KEYS = ("prompt", "question", "problem", "query", "input")
ORDER = 70


def parse(row: SourceRow, key: str) -> Transcript:
    value = row[key]
    first = value[0] if isinstance(value, list) and value else None
    if isinstance(first, dict) and {"role", "from"} & set(lower_keys(first)):
        return transcript_of(row, [turn_of(message) for message in value])
    if isinstance(first, list) and all(isinstance(group, list) for group in value):
        groups = ([*map(turn_of, group), Turn("assistant", "")] for group in value)
        return transcript_of(row, [turn for group in groups for turn in group])
    return transcript_of(row, [Turn("user", text_of(value))])
