"""The rules that compare a reply's token ids with the markup of the server's chat template.

They find what the server's text hides: special tokens that it leaves out, and arguments that its tool parser loses.
Only `run` can apply them, because the probe has to learn the markup from the server.
"""

from dataclasses import dataclass

import numpy as np

from pipeline.core.records import Completion, Reason, TokenIds
from pipeline.rules import calls, turns

EMPTY_ARGUMENT_TOKENS = 4  # "{}" with white space around it. {"a":1} takes five tokens.
CLOSING_TOKENS = 3  # A good reply may end with three tokens: the end of the turn, a line break and the end of the text.
SPARE_TOKENS = 8  # tokens that are allowed for each call's number, its white space and the stop token


@dataclass(frozen=True)
class Markup:
    """How a model's tokenizer and chat template mark turns and tool calls. Empty or None means not known."""

    next_turn: tuple[int, ...] = ()  # the ids from the end of a user's message to the start of the reply
    turn_end: int | None = None
    arguments_begin: int | None = None  # Kimi has one token before a call's arguments, and `call_end` after them
    call_end: int | None = None
    call_tokens: int | None = None  # the length of a call that has no name and no arguments


def check_markup(completion: Completion, markup: Markup, calls_begin: int | None, prompt: str) -> Reason | None:
    """Judge a finished reply that has passed `checks.check`. `calls_begin` is the id that opens its tool calls."""
    if _runs_past_turn(completion, markup, prompt):
        return Reason.RUNS_PAST_TURN
    return Reason.LOST_TOOL_ARGUMENTS if _has_lost_arguments(completion, markup, calls_begin) else None


def _runs_past_turn(completion: Completion, markup: Markup, prompt: str) -> bool:
    """Say whether the ids go on after the end of the turn, or open another turn, and the text does not quote them."""
    ids = completion.output_ids
    goes_on = markup.turn_end is not None and markup.turn_end in ids[:-CLOSING_TOKENS]
    if not goes_on and not _contains(ids, markup.next_turn):
        return False
    texts = (completion.reasoning, completion.content, completion.tool_calls or "")
    return not any(map(turns.has_turn_marker, (prompt, *texts))) and not any(map(turns.quotes_turn_end, texts))


def _contains(ids: TokenIds, part: tuple[int, ...]) -> bool:
    starts = np.flatnonzero(ids == part[0]) if part else ()
    return any(tuple(ids[start : start + len(part)]) == part for start in starts)


def _has_lost_arguments(completion: Completion, markup: Markup, calls_begin: int | None) -> bool:
    """Say whether a call came with no arguments although the model wrote some.

    Arguments that are lost only in part are not valid JSON, and `checks.check_calls` finds those.
    """
    if completion.tool_calls is None or completion.finish_reason == "length":
        return False
    made = calls.parsed(completion.tool_calls)
    is_empty = ["".join(arguments.split()) == "{}" for _, arguments in made]
    if not any(is_empty):
        return False
    lengths = _argument_lengths(completion.output_ids, markup)[-len(made) :]  # The reasoning may hold earlier calls.
    if len(lengths) == len(made):
        return any(empty and length > EMPTY_ARGUMENT_TOKENS for empty, length in zip(is_empty, lengths, strict=True))
    if markup.call_tokens is None:
        return False
    # The arguments have no markers of their own. A token has at least one byte, so the text that the server returned
    # limits how many tokens the model can have written.
    tokens, other_text = _ending_with_calls(completion, calls_begin)
    returned = other_text + "".join(name + arguments for name, arguments in made)
    return tokens > len(returned.encode(errors="replace")) + len(made) * (markup.call_tokens + SPARE_TOKENS)


def _argument_lengths(ids: TokenIds, markup: Markup) -> list[int]:
    """Return the number of tokens in each call's arguments, or nothing if the model has no markers around them."""
    if markup.arguments_begin is None or markup.call_end is None:
        return []
    begins, ends = np.flatnonzero(ids == markup.arguments_begin), np.flatnonzero(ids == markup.call_end)
    return [int(ends[ends > begin][0] - begin) - 1 for begin in begins if (ends > begin).any()]


def _ending_with_calls(completion: Completion, calls_begin: int | None) -> tuple[int, str]:
    """Return how many tokens at the end of the reply are known to include all its calls, and any other text in them."""
    answer_ids = completion.output_ids[completion.reasoning_tokens or 0 :]
    if completion.reasoning_tokens is None:
        return len(answer_ids), completion.reasoning + completion.content
    if calls_begin is not None and calls_begin in answer_ids and not calls.MARKS.search(completion.content):
        return len(answer_ids) - int(np.argmax(answer_ids == calls_begin)), ""
    return len(answer_ids), completion.content
