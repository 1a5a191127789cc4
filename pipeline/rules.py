"""Is this generation good? These pure functions decide what `run` writes and what `validate` passes."""

import re

from pipeline.loops import has_loop
from pipeline.records import Completion, Reason, TokenIds

FINISH_REASONS = ("stop", "tool_calls", "length")
NAN = "nan"  # the finish reason given to a reply that the server ended for NaN logits
REASONING_ENDS = ("</think>", "◁/think▷", "<|end|>")
TOOL_CALL_MARKS = re.compile(
    r"<\|tool_calls?_(section_)?begin\|>|<tool_call>|<｜tool▁calls?▁begin｜>|<｜DSML｜|<\|call\|>"
)
LARGEST_TOKEN_ID = 2**21 - 1  # eight times the largest vocabulary in use, Gemma's 262,144
_ZERO_TOKENS = bytes(4 * 16 + 3)  # sixteen ids of 0, wherever their bytes are aligned

MEANINGS = {
    Reason.ABORTED: "the server aborted the generation",
    Reason.NO_TOKEN_IDS: "the reply has no token ids",
    Reason.TOKEN_MISMATCH: "the token ids disagree with the server's own counts",
    Reason.TOKENS_AFTER_STOP: "the stop token is not the last token",
    Reason.GARBAGE: "NaN logits, or a run of '!', of token 0 or of U+FFFD: the server needs a restart",
    Reason.UNSPLIT_REASONING: "the reasoning is in the content: the server's --reasoning-parser was missing or wrong",
    Reason.EMPTY_REASONING: "no reasoning: thinking was off, or the server had no --reasoning-parser",
    Reason.UNEXPECTED_REASONING: "the model reasoned, though the config says `reasoning: none`",
    Reason.EMPTY_ANSWER: "the model stopped with no answer and no tool call",
    Reason.UNPARSED_TOOL_CALL: "a tool call is in the content: it is malformed, or --tool-call-parser was missing",
    Reason.LOOP: "the model repeats itself",
    Reason.BAD_TOKEN_ID: f"a token id is not between 0 and {LARGEST_TOKEN_ID:,}, so no vocabulary has it",
    Reason.GIBBERISH: "the text is a jumble of unrelated tokens: the temperature is too high, or the server is broken",
    Reason.WHITESPACE_FLOOD: "the model writes nothing but white space",
    Reason.BAD_TOOL_ARGUMENTS: "the arguments of a tool call are not a JSON object",
    Reason.DROPPED_TOOL_CALL: "the token ids show a tool call that the server's parser dropped, since it is malformed",
    Reason.REPEATED_ANSWER: "the model closed its reasoning a second time, and gave its answer again",
}


def check(completion: Completion) -> Reason | None:
    """The first rule that `completion` breaks."""
    c = completion
    return (
        check_finish(c.finish_reason)
        or _check_tokens(c)
        or check_text(
            c.reasoning,
            c.content,
            called=c.tool_calls is not None,
            cut=c.finish_reason == "length",
            thinking=c.thinking,
            has_tools=c.tools is not None,
        )
    )


def check_growing(text: str, output_ids: TokenIds, checked: int) -> Reason | None:
    """The first rule that a reply breaks however it goes on.

    `text` is the raw reply so far, and `checked` was its length at the last call. `output_ids` may be empty.
    """
    recent = text[max(checked - 200, 0) :]
    if "!" * 200 in recent or "\ufffd" * 8 in recent or _ZERO_TOKENS in output_ids.tobytes():
        return Reason.GARBAGE
    return Reason.LOOP if has_loop(text, checked=checked) else None


def check_finish(finish_reason: str) -> Reason | None:
    if finish_reason == NAN:
        return Reason.GARBAGE
    return None if finish_reason in FINISH_REASONS else Reason.ABORTED


def _check_tokens(c: Completion) -> Reason | None:
    if not len(c.prompt_ids) or not len(c.output_ids):
        return Reason.NO_TOKEN_IDS
    if (len(c.prompt_ids), len(c.output_ids)) != (c.prompt_tokens, c.completion_tokens):
        return Reason.TOKEN_MISMATCH
    if any(ids.min() < 0 or ids.max() > LARGEST_TOKEN_ID for ids in (c.prompt_ids, c.output_ids)):
        return Reason.BAD_TOKEN_ID
    if _ZERO_TOKENS in c.output_ids.tobytes():
        return Reason.GARBAGE
    if c.stop_token is not None:
        stops = c.output_ids == c.stop_token
        first = int(stops.argmax())
        if not stops[first]:
            return Reason.TOKEN_MISMATCH
        if first != len(stops) - 1:
            return Reason.TOKENS_AFTER_STOP
    return None


def check_text(
    reasoning: str, content: str, *, called: bool, cut: bool, thinking: bool = True, has_tools: bool = False
) -> Reason | None:
    """The rules that need no token ids, which therefore apply to other tools' data too."""
    if _is_garbage(reasoning) or _is_garbage(content):
        return Reason.GARBAGE
    if thinking and _is_blank(reasoning):
        return Reason.UNSPLIT_REASONING if has_reasoning_end(content) else Reason.EMPTY_REASONING
    if not thinking and not _is_blank(reasoning):
        return Reason.UNEXPECTED_REASONING
    if not cut and not called:
        if _is_blank(content):
            return Reason.EMPTY_ANSWER
        if has_tools and TOOL_CALL_MARKS.search(content):
            return Reason.UNPARSED_TOOL_CALL
    if has_loop(reasoning, cut and not content) or has_loop(content, cut):
        return Reason.LOOP
    return None


def has_reasoning_end(text: str) -> bool:
    return any(end in text for end in REASONING_ENDS)


def _is_blank(text: str) -> bool:
    return not text or text.isspace()


def _is_garbage(text: str) -> bool:
    # A banner of '!' in code is one line long and has something after it.
    shouting = "!!!!" in text and ("!" * 200 in text or text.endswith("!" * 32) or not text.strip("! \n"))
    return shouting or "\ufffd" * 8 in text
