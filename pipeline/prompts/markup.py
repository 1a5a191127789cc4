"""Tools that a source wrote into its text, in another model's markup: Hermes' and Qwen's tags, and Kimi's declaration.

Sent as text, they would declare the tools twice and order the model to write calls that its parser does not read.
"""

import ast
import warnings
from dataclasses import replace
from typing import Any

from pipeline.prompts.transcript import Transcript, Turn, calls_of, result_text, structured

_KIMI = ("<|im_system|>tool_declare<|im_middle|>", "<|im_end|>")
_TOOLS = ("<tools>", "</tools>")
_CALL = ("<tool_call>", "</tool_call>")
_RESPONSE = ("<tool_response>", "</tool_response>")
_LONGEST_LITERAL = 1 << 20  # characters; Python's parser needs several hundred bytes for each


def without_markup(transcript: Transcript, notes: set[str]) -> Transcript:
    """The same conversation, with its tools, calls and results taken out of the text."""
    if not transcript.turns or transcript.turns[0].role != "system":
        return transcript
    system, *rest = transcript.turns
    if _KIMI[0] in system.text:
        kept, blocks = _split(system.text, *_KIMI)
    elif _TOOLS[0] in system.text and _CALL[0] in system.text:
        kept, blocks = _without_tagged_lines(system.text), _split(system.text, *_TOOLS)[1]
    else:
        return transcript
    declared = [tool for block in blocks for tool in _values(block) if isinstance(tool, dict)]
    if not declared and not (transcript.tools and blocks):
        return transcript
    notes.add("tool markup in the system message is left out, and the tools are sent as `tools`")
    turns = [Turn("system", kept.strip()), *(new for turn in rest for new in _untagged(turn))]
    return replace(transcript, turns=turns, tools=transcript.tools or declared)


def _split(text: str, opening: str, closing: str) -> tuple[str, list[str]]:
    """The text outside the tags, and each block inside them."""
    outside, *pieces = text.split(opening)
    parts = [piece.partition(closing) for piece in pieces]
    return "".join([outside, *(after for _, _, after in parts)]), [block for block, _, _ in parts]


def _without_tagged_lines(text: str) -> str:
    """Drop everything from the first line that names a tag to the last. Those lines teach the markup."""
    lines = text.split("\n")
    tagged = [number for number, line in enumerate(lines) if any(tag in line for tag in (*_TOOLS, *_CALL, *_RESPONSE))]
    before = "\n".join(lines[: tagged[0]]).partition("# Tools\n")[0]  # Qwen's heading
    return "\n".join([before, *lines[tagged[-1] + 1 :]])


def _values(block: str) -> list[Any]:
    """A block holds one value, a list of values, or a value on each line."""
    value = _value(block)
    if isinstance(value, str):
        return [_value(line) for line in block.split("\n") if line.strip()]
    return value if isinstance(value, list) else [value]


def _value(text: str) -> Any:
    """JSON, or a Python literal, as Hermes' data sets have it. Anything else stays text, and nothing is run."""
    value = structured(text.strip())
    if not isinstance(value, str) or not value.startswith(("[", "{")) or len(value) > _LONGEST_LITERAL:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):
            literal = ast.literal_eval(value)
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value
    return literal if _has_text_keys(literal) else value


def _has_text_keys(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _has_text_keys(item) for key, item in value.items())
    return all(map(_has_text_keys, value)) if isinstance(value, list | tuple) else True


def _untagged(turn: Turn) -> list[Turn]:
    if turn.role == "assistant" and _CALL[0] in turn.text:
        prose, blocks = _split(turn.text, *_CALL)
        calls = tuple(call for block in blocks for call in calls_of(_value(block)))
        return [Turn("assistant", prose.strip(), turn.calls or calls)]
    if turn.role in ("tool", "user") and turn.text.lstrip().startswith(_RESPONSE[0]):
        prose, blocks = _split(turn.text, *_RESPONSE)
        results = [_result(block, turn.answers) for block in blocks]
        return [*results, replace(turn, text=prose.strip())] if prose.strip() else results
    return [turn]


def _result(block: str, answers: str | None) -> Turn:
    value = _value(block)
    if isinstance(value, dict) and value.keys() == {"name", "content"}:
        return Turn("tool", result_text(value["content"]), answers=str(value["name"]))
    return Turn("tool", block.strip(), answers=answers)
