"""What a 400 says about length. Servers word it in several ways, and give no code for it."""

import re

from pipeline.records import Failure, Reason

LEAST_ROOM = 16  # tokens. SGLang keeps a few for itself, and --allow-auto-truncate cuts a prompt to just below that.
_CONTEXT = re.compile(r"(?:supports at most|maximum context length (?:of|is)|max_model_len\W*)\s*(\d+)")
_PROMPT = re.compile(r"(\d+) tokens from the input|(\d+) input tokens|(\d+) in the messages")
_HOPELESS = re.compile(r"is longer than the m\w+|exceeds the maximum allowed length|prompt is too long")


def context_in(failure: Failure) -> int | None:
    found = _CONTEXT.search(failure.detail)
    return int(found[1]) if found and not _HOPELESS.search(failure.detail) else None


def refit(failure: Failure, asked: int) -> int:
    """A smaller `max_tokens` to send again with. Raises where none can help."""
    if failure.status == 413 or _HOPELESS.search(failure.detail):
        raise Failure(Reason.PROMPT_TOO_LONG, failure.detail)
    if (context := context_in(failure)) is None:
        raise failure
    prompt = int(found[found.lastindex or 0]) if (found := _PROMPT.search(failure.detail)) else 0
    room = context - prompt
    if room >= asked or "at least" in failure.detail:  # vLLM stops counting, and SGLang may reserve more than it says
        room = min(room, asked // 2)
    if room < LEAST_ROOM:
        raise Failure(Reason.PROMPT_TOO_LONG, failure.detail)
    return room
