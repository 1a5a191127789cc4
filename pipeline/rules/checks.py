"""The rules that decide whether a reply is good.

The same pure functions judge a reply while it is streamed, a row before it is written, and stored rows in `validate`.
Each check returns the first rule that the reply breaks, or None. Rejecting a good reply biases the data, which is worse
than keeping a bad reply, so a text that could be healthy passes.

Many checks take `prompt`, the text from `prompt_text`. Something that looks like a fault passes if the reply quotes it
from the prompt.
"""

import re
from collections.abc import Callable, Iterable

import orjson

from pipeline.core.families import REPLY_PART_STARTS, THINK_TAGS, any_of
from pipeline.core.records import Completion, Message, Reason, TokenIds
from pipeline.rules import calls, loops, turns
from pipeline.rules.gibberish import has_gibberish
from pipeline.rules.loops import Part

FINISH_REASONS = ("stop", "tool_calls", "length")
NAN = "nan"  # the finish reason given to a reply that the server ended for NaN logits
LARGEST_TOKEN_ID = 2**21 - 1  # This is eight times Gemma's vocabulary of 262,144 tokens. Kimi has 163,840.
FLOOD = 1024  # This many white-space characters in a row are a fault anywhere in a text.
FLOOD_AT_END = 256  # This many are a fault at the end of a text.
REPEATED_OPENING = 64  # An answer is repeated if this many characters after a second closing tag also stand before it.

_REASONING_END = re.compile(any_of(tags.end for tags in THINK_TAGS))
_REASONING_START = re.compile(any_of([*(tags.start for tags in THINK_TAGS), *REPLY_PART_STARTS]))
_CLOSED_AT_ONCE = re.compile(rf"\s*(?:(?:{_REASONING_START.pattern})\s*)?(?:{_REASONING_END.pattern})")
_GARBAGE_RUNS = ("!" * 200, "\ufffd" * 8)
_ZERO_TOKENS = bytes(4 * 16 + 3)  # These bytes cover sixteen ids of 0, however they are aligned.
# Only the newest ids of a growing reply are checked. Checks come more often than this, so no id is skipped.
_RECENT_TOKENS = 4 * loops.SUSPECTED.id_tokens

MEANINGS = {
    Reason.ABORTED: "the server aborted the generation",
    Reason.NO_TOKEN_IDS: "the reply has no token ids",
    Reason.TOKEN_MISMATCH: "the token ids disagree with the server's own counts",
    Reason.BAD_TOKEN_ID: f"a token id is not between 0 and {LARGEST_TOKEN_ID:,}, so no vocabulary has it",
    Reason.TOKENS_AFTER_STOP: "the stop token is not the last token",
    Reason.GARBAGE: "NaN logits, or a run of '!', of token 0 or of U+FFFD: the server needs a restart",
    Reason.UNSPLIT_REASONING: "the reasoning is in the content: the server's --reasoning-parser was missing or wrong",
    Reason.EMPTY_REASONING: "no reasoning: thinking was off, or the server had no --reasoning-parser",
    Reason.UNEXPECTED_REASONING: "the model reasoned, though the config says `reasoning: none`",
    Reason.EMPTY_ANSWER: "the model stopped with no answer and no tool call",
    Reason.REPEATED_ANSWER: "the model closed its reasoning a second time, and gave its answer again",
    Reason.UNPARSED_TOOL_CALL: "a tool call is still in the text: it is malformed, or --tool-call-parser was missing",
    Reason.DROPPED_TOOL_CALL: "the token ids show a tool call that the server's parser dropped, since it is malformed",
    Reason.BAD_TOOL_ARGUMENTS: "the arguments of a tool call are not a JSON object",
    Reason.LOST_TOOL_ARGUMENTS: "the token ids hold a tool call's arguments, but the server's parser returned none",
    Reason.RUNS_PAST_TURN: "the model ended its turn and went on writing: the server missed the stop token",
    Reason.COPIED_REPLY: "a different prompt got the same long reply: the server or a cache mixes up requests",
    Reason.LOOP: "the model repeats itself",
    Reason.GIBBERISH: "the text is a jumble of unrelated tokens: the temperature is too high, or the server is broken",
    Reason.WHITESPACE_FLOOD: "the model wrote a long run of nothing but white space",
}


def prompt_text(messages: Iterable[Message]) -> str:
    """Return the text that a reply may quote. The model's earlier replies are left out, as they may be faulty too."""
    return "\n".join(str(message.get("content")) for message in messages if message.get("role") != "assistant")


def check(completion: Completion, prompt: str = "") -> Reason | None:
    """Judge a finished generation."""
    cut = completion.finish_reason == "length"
    return (
        check_finish(completion.finish_reason)
        or _check_counts(completion)
        or _check_ids(completion.prompt_ids, completion.output_ids)
        or _check_stop_token(completion.output_ids, completion.stop_token)
        or _check_dropped_call(completion)
        or _check_text_of(completion, prompt)
        or check_calls(completion.tool_calls, cut=cut, prompt=prompt)
        or _check_id_loop(completion, cut=cut)
    )


def check_after(completion: Completion, history: Callable[[], Iterable[Message]]) -> Reason | None:
    """Like `check`, for a long history. A prompt can only excuse a fault, so it is read only after one is found."""
    return check(completion) and check(completion, prompt_text(history()))


def skips_reasoning(text: str) -> bool:
    """Say whether a raw reply closes its reasoning before it has written any."""
    return bool(_CLOSED_AT_ONCE.match(text))


def check_growing(
    text: str, output_ids: TokenIds, checked: int, *, thinking: bool = True, suspect: bool = True, prompt: str = ""
) -> Reason | None:
    """Judge a reply that is still being generated, by the rules that no further text could satisfy.

    `text` is the raw reply so far: the reasoning, its closing tag, the answer and the tool calls. `checked` is the
    length that `text` had at the previous call. `output_ids` is empty if the stream sends its ids only at the end.
    With `suspect`, a repetition that might still end by itself also counts as a loop.
    """
    recent_ids = output_ids[-_RECENT_TOKENS:]
    if reason := _check_ids(recent_ids[:0], recent_ids):
        return reason
    if thinking and skips_reasoning(text):
        return Reason.EMPTY_REASONING
    for part, start, end in _parts(text, thinking):
        if end <= checked:
            continue
        own, passed = text[start:end], max(checked - start, 0)
        if reason := _check_characters(own[max(passed - FLOOD, 0) :], prompt, finished=False):
            return reason
        if part is not Part.TOOL_CALLS and turns.runs_past_turn(own, prompt):
            return Reason.RUNS_PAST_TURN
        if part is Part.ANSWER and _repeats_answer(own, finished=False):
            return Reason.REPEATED_ANSWER
        if part is Part.TOOL_CALLS and calls.keep_repeating(calls.written(own)):
            return Reason.LOOP
        if reason := _check_words(own, part, prompt, passed, suspect=suspect and end == len(text)):
            return reason
    return Reason.LOOP if loops.has_id_loop(recent_ids, text, loops.SUSPECTED if suspect else loops.CERTAIN) else None


def check_with_or_without_ids(completion: Completion, prompt: str = "") -> Reason | None:
    """Judge a finished generation. If the server sent no token ids, apply only the rules that need none."""
    if len(completion.prompt_ids) and len(completion.output_ids):
        return check(completion, prompt)
    return check_finish(completion.finish_reason) or _check_text_of(completion, prompt)


def finish_of(reason: str, matched: object) -> tuple[str, int | None]:
    """Return the finish reason, and the stop token if the server names one. `matched` is what ended the reply."""
    if matched == "NaN happened":
        return NAN, None
    return reason, matched if isinstance(matched, int) and reason != "length" else None


def check_finish(finish_reason: str) -> Reason | None:
    """Judge the reason that the server gives for ending a reply."""
    if finish_reason == NAN:
        return Reason.GARBAGE
    return None if finish_reason in FINISH_REASONS else Reason.ABORTED


def check_text(
    reasoning: str,
    content: str,
    *,
    called: bool,
    cut: bool,
    thinking: bool = True,
    has_tools: bool = False,
    prompt: str = "",
) -> Reason | None:
    """Judge a finished reply by its text alone. These rules need no token ids, so they apply to other tools' data too.

    `called` says that the reply has tool calls, and `cut` says that the reply reached its limit of tokens.
    """
    for text in (reasoning, content):
        if reason := _check_characters(text, prompt, finished=True):
            return reason
    if thinking and _is_blank(reasoning):
        return Reason.UNSPLIT_REASONING if has_reasoning_end(content) else Reason.EMPTY_REASONING
    if not thinking and not _is_blank(reasoning):
        return Reason.UNEXPECTED_REASONING
    if turns.runs_past_turn(reasoning, prompt) or turns.runs_past_turn(content, prompt):
        return Reason.RUNS_PAST_TURN
    if not cut and has_tools and _has_unparsed_call(reasoning, content, called):
        return Reason.UNPARSED_TOOL_CALL
    if not cut and not called and _is_blank(content):
        return Reason.EMPTY_ANSWER
    if _repeats_answer(content, finished=True):
        return Reason.REPEATED_ANSWER
    ran_out = cut and not called
    return _check_finished(reasoning, Part.REASONING, prompt, cut=ran_out and not content) or _check_finished(
        content, Part.ANSWER, prompt, cut=ran_out
    )


def check_calls(tool_calls: str | None, *, cut: bool, prompt: str = "") -> Reason | None:
    """Judge the JSON list of a finished reply's tool calls. The last call of a `cut` reply may be incomplete."""
    if tool_calls is None:
        return None
    try:
        made = calls.parsed(tool_calls)
        complete = made[:-1] if cut else made
        if not all(isinstance(orjson.loads(arguments), dict) for _, arguments in complete):
            return Reason.BAD_TOOL_ARGUMENTS
        text = "".join(arguments for _, arguments in made)
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return Reason.BAD_TOOL_ARGUMENTS
    if calls.keep_repeating(made):
        return Reason.LOOP
    return _check_characters(text, prompt, finished=False) or _check_finished(text, Part.TOOL_CALLS, prompt, cut=cut)


def has_reasoning_end(text: str) -> bool:
    """Say whether `text` has the tag with which any model closes its reasoning."""
    return bool(_REASONING_END.search(text))


def _check_text_of(completion: Completion, prompt: str) -> Reason | None:
    return check_text(
        completion.reasoning,
        completion.content,
        called=completion.tool_calls is not None,
        cut=completion.finish_reason == "length",
        thinking=completion.thinking,
        has_tools=completion.tools is not None,
        prompt=prompt,
    )


def _check_counts(completion: Completion) -> Reason | None:
    lengths = len(completion.prompt_ids), len(completion.output_ids)
    if 0 in lengths:
        return Reason.NO_TOKEN_IDS
    return None if lengths == (completion.prompt_tokens, completion.completion_tokens) else Reason.TOKEN_MISMATCH


def _check_ids(prompt_ids: TokenIds, output_ids: TokenIds) -> Reason | None:
    for ids in (prompt_ids, output_ids):
        if len(ids) and (ids.min() < 0 or ids.max() > LARGEST_TOKEN_ID):
            return Reason.BAD_TOKEN_ID
    return Reason.GARBAGE if _ZERO_TOKENS in output_ids.tobytes() else None


def _check_stop_token(output_ids: TokenIds, stop_token: int | None) -> Reason | None:
    if stop_token is None:
        return None
    if stop_token in output_ids[:-1]:
        return Reason.TOKENS_AFTER_STOP
    return None if output_ids[-1] == stop_token else Reason.TOKEN_MISMATCH


def _check_dropped_call(completion: Completion) -> Reason | None:
    """Check that each tool call in the token ids was either parsed or left in the text, as a quoted call is."""
    if not completion.calls_in_ids or completion.finish_reason == "length":
        return None
    tool_calls = completion.tool_calls or "[]"
    in_text = len(calls.MARKS.findall(completion.reasoning + completion.content + tool_calls))
    return Reason.DROPPED_TOOL_CALL if completion.calls_in_ids > len(calls.parsed(tool_calls)) + in_text else None


def _has_unparsed_call(reasoning: str, content: str, called: bool) -> bool:
    """Say whether a raw tool call is left in the text. The reasoning may mention a marker, or plan a call it makes."""
    if called:
        return bool(calls.written(content))
    return bool(calls.MARKS.search(content) or calls.written(reasoning))


def _check_id_loop(completion: Completion, *, cut: bool) -> Reason | None:
    ids, text = completion.output_ids, completion.reasoning + completion.content + (completion.tool_calls or "")
    limits = loops.SUSPECTED if cut else loops.CERTAIN
    ends_in_loop = cut and loops.has_id_loop(ids[-loops.AT_CUT.id_tokens :], text, loops.AT_CUT)
    return Reason.LOOP if ends_in_loop or loops.has_id_loop(ids, text, limits) else None


def _parts(text: str, thinking: bool) -> list[tuple[Part, int, int]]:
    """Return the offsets at which the reasoning, the answer and the tool calls of a raw reply start and end."""
    closing = _REASONING_END.search(text) if thinking else None
    if thinking and not closing:
        calls_start = _first_call(text, 0)  # Kimi may call a tool without closing its reasoning
        return [(Part.REASONING, 0, calls_start), (Part.TOOL_CALLS, calls_start, len(text))]
    reasoning_end, answer_start = closing.span() if closing else (0, 0)
    calls_start = _first_call(text, answer_start)
    return [
        (Part.REASONING, 0, reasoning_end),
        (Part.ANSWER, answer_start, calls_start),
        (Part.TOOL_CALLS, calls_start, len(text)),
    ]


def _first_call(text: str, start: int) -> int:
    mark = calls.MARKS.search(text, start)
    return mark.start() if mark else len(text)


def _check_characters(text: str, prompt: str, *, finished: bool) -> Reason | None:
    """Find a long run of '!', of U+FFFD or of white space. The run passes if the prompt has such a run too."""
    # Code may have a banner of a few dozen '!', so a shorter run is a fault only at the very end of the text.
    ends_in_bangs = finished and "!!!!" in text and (text.endswith("!" * 32) or not text.strip("! \n"))
    if (ends_in_bangs and "!" * 32 not in prompt) or any(run in text and run not in prompt for run in _GARBAGE_RUNS):
        return Reason.GARBAGE
    ends_in_space = finished and len(text) - len(text.rstrip()) >= FLOOD_AT_END
    return Reason.WHITESPACE_FLOOD if ends_in_space or (_has_flood(text) and not _has_flood(prompt)) else None


def _has_flood(text: str) -> bool:
    # A run of FLOOD characters covers at least one whole block, so only blank blocks need a closer look.
    block = FLOOD // 2
    for start in range(0, len(text), block):
        if text[start : start + block].isspace():
            before, after = text[max(start - FLOOD, 0) : start], text[start : start + FLOOD]
            if len(before) - len(before.rstrip()) + len(after) - len(after.lstrip()) >= FLOOD:
                return True
    return False


def _check_finished(text: str, part: Part, prompt: str, *, cut: bool) -> Reason | None:
    """Find loops and gibberish in one part of a finished reply. `cut` says that the tokens ran out in this part."""
    if reason := _check_words(text, part, prompt, 0, suspect=cut):
        return reason
    return Reason.LOOP if cut and loops.ends_in_loop(text, part) else None


def _check_words(text: str, part: Part, prompt: str, checked: int, *, suspect: bool) -> Reason | None:
    if loops.has_loop(text, part, checked, suspect=suspect, prompt=prompt):
        return Reason.LOOP
    return Reason.GIBBERISH if has_gibberish(text, checked) and not has_gibberish(prompt) else None


def _repeats_answer(content: str, *, finished: bool) -> bool:
    """Say whether the answer is followed by another closing tag and then by the same answer again."""
    closing = _REASONING_END.search(content)
    if not closing:
        return False
    first, second = content[: closing.start()].strip(), content[closing.end() :].strip()
    is_quoted = _REASONING_START.search(first) or turns.has_turn_marker(first) or first.count("```") % 2
    if is_quoted or not any(character.isalnum() for character in second[:REPEATED_OPENING]):
        return False
    if len(second) >= REPEATED_OPENING:
        return second[:REPEATED_OPENING] in first
    return finished and second in (first, first.rpartition("\n")[2])


def _is_blank(text: str) -> bool:
    return not text or text.isspace()
