"""One column: plain text, a list of messages, or BFCL's list of such lists. `column:` reads any column this way."""

from pipeline.prompts.transcript import (
    SourceRow,
    Transcript,
    Turn,
    are_messages,
    question_of,
    structured,
    text_of,
    transcript_of,
    turns_of,
)

KEYS = ("prompt", "question", "problem", "query", "input")
OPTIONAL = ("passage", "options")


def parse(row: SourceRow, key: str) -> Transcript:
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
