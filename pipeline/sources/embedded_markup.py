"""Take another model's markup out of a source's text: a chat template, a think block, or tools in tags.

Otherwise the server would wrap one chat template in another, or ask the model for calls that its parser cannot read.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from pipeline.core.families import TAGGED_CALLS, THINK, any_of, family_of
from pipeline.sources.transcript import SourceTurn, Transcript, Unusable, calls_of, result_text, structured, turn_of

_KIMI = ("<|im_system|>tool_declare<|im_middle|>", "<|im_end|>")
_TOOLS = ("<tools>", "</tools>")
_CALL = (str(TAGGED_CALLS.call_start), str(TAGGED_CALLS.call_end))
_RESPONSE = ("<tool_response>", "</tool_response>")
_LONGEST_LITERAL = 1 << 20  # characters; Python's parser needs several hundred bytes for each

# The text that opens a turn in each kind of chat template. The pattern's group names the role.
_HEADERS = (
    r"<\|im_start\|>(\w+)(?:<\|im_sep\|>)?",  # ChatML
    r"<\|im_[a-z]+\|>(\w+)<\|im_middle\|>",  # Kimi
    r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
    r"<start_of_turn>(\w+)",  # Gemma
    r"<｜(begin▁of▁sentence|User|Assistant)｜>",  # DeepSeek
    r"<\|(system|user|assistant)\|>",  # GLM, Phi and Zephyr
    r"<\|start\|>(\w+)(?:<\|message\|>)?",  # gpt-oss
    r"(\[/?INST\]|<</?SYS>>)",  # Llama 2 and Mistral
)
_ROLES = {"begin▁of▁sentence": "system", "<<SYS>>": "system", "<</SYS>>": "user", "[INST]": "user", "[/INST]": "model"}
_TEXT_START = re.compile(r"\s*(?:<s>|<bos>|<\|begin_of_text\|>|\[gMASK\]<sop>)?\s*")
_TURN_END = re.compile(r"(<\|(im_end|eot_id|end|endoftext)\|>|<end_of_turn>|<｜end▁of▁sentence｜>|</s>(<s>)?)\s*\Z")
_CONTROL_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>")
# Prompt ids depend on the headers above and on these tags, so a family that joins the table is not added by itself.
_THINK_TAGS = [family.think_tags for family in map(family_of, ("Qwen3", "Kimi-VL")) if family]
_THINK_START, _THINK_END = any_of(tags.start for tags in _THINK_TAGS), any_of(tags.end for tags in _THINK_TAGS)
_THINK_BLOCK = re.compile(rf"\s*(?:{_THINK_START})(.*?)(?:{_THINK_END}|\Z)", re.S)


def without_template(transcript: Transcript, notes: set[str]) -> Transcript:
    """Return the transcript with its only user message split into turns, if that message is a whole rendered chat."""
    asked = [index for index, turn in enumerate(transcript.turns) if turn.role == "user"]
    if len(asked) != 1 or not (chat := _rendered_chat(transcript.turns[asked[0]].text)):
        return transcript
    notes.add("text that already holds a chat template is read as its messages")
    earlier = [turn for turn in transcript.turns[: asked[0]] if turn not in chat]  # a `system` column may be a copy
    return transcript._replace(turns=[*earlier, *chat, *transcript.turns[asked[0] + 1 :]])


def rendered_turns(text: str) -> list[tuple[str, str]]:
    """Return the role and the text of each turn of a rendered chat, or nothing if its template is not known."""
    text = _TEXT_START.split(text, maxsplit=1)[1]
    if not (header := next((header for header in _HEADERS if re.match(header, text)), None)):
        return []
    _, *pieces = re.split(header, text)
    return [(_ROLES.get(name, name).lower(), said) for name, said in zip(pieces[::2], pieces[1::2], strict=True)]


def without_turn_end(text: str) -> str:
    """Return the text of a rendered turn without the marker that ends it."""
    return text[:-64] + _TURN_END.sub("", text[-64:])


def _rendered_chat(text: str) -> list[SourceTurn]:
    """Return the turns of a rendered chat. A text that only mentions a template's tags has none."""
    if not text.lstrip().startswith(("<", "[")) or not (turns := rendered_turns(text)):
        return []
    roles, written = zip(*turns, strict=True)
    is_rendered = written[-1].strip() in ("", THINK.start) or any(_TURN_END.search(each) for each in written)
    if not is_rendered or "user" not in roles:
        return []
    said = [_TURN_END.sub("", each).strip() for each in written]
    with suppress(Unusable):
        if not any(map(_CONTROL_TOKEN.search, said)):
            return [turn_of({"role": role, "content": words}) for role, words in zip(roles, said, strict=True) if words]
    raise Unusable("the text already holds a chat template, with markup that cannot be read: save it as `messages`")


def split_think_block(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer of a text. Without a think block at its start, the text is all answer."""
    block = _THINK_BLOCK.match(text)
    return (block[1], text[block.end() :]) if block else ("", text)


def without_think_block(text: str) -> str:
    """Return an answer without its reasoning, also if the chat template wrote the opening tag and the text lacks it."""
    if (answer := split_think_block(text)[1]) != text:
        return answer.lstrip()
    before, tag, after = text.partition(THINK.end)
    is_quoted = before.endswith((" ", "`", "'", '"')) or THINK.start in before or before.count("```") % 2
    return after.lstrip() if tag and not is_quoted else text


def without_tool_markup(transcript: Transcript, notes: set[str]) -> Transcript:
    """Return the transcript with Hermes', Qwen's or Kimi's tools, calls and results taken out of the text."""
    system = transcript.turns[0].text if transcript.turns and transcript.turns[0].role == "system" else ""
    if _KIMI[0] in system:
        kept, blocks = _split(system, *_KIMI)
    elif _TOOLS[0] in system and _CALL[0] in system:
        kept, blocks = _without_tagged_lines(system), _split(system, *_TOOLS)[1]
    else:
        return transcript
    declared = [tool for block in blocks for tool in _values(block) if isinstance(tool, dict)]
    if not declared and not (transcript.tools and blocks):
        return transcript
    notes.add("tool markup in the system message is left out, and the tools are sent as `tools`")
    turns = [SourceTurn("system", kept.strip()), *(new for turn in transcript.turns[1:] for new in _untagged(turn))]
    return transcript._replace(turns=turns, tools=transcript.tools or declared)


def _split(text: str, opening: str, closing: str) -> tuple[str, list[str]]:
    """Return the text that is outside the tags, and each block that is inside them."""
    outside, *pieces = text.split(opening)
    parts = [piece.partition(closing) for piece in pieces]
    return "".join([outside, *(after for _, _, after in parts)]), [block for block, _, _ in parts]


def _without_tagged_lines(text: str) -> str:
    """Return a system message without the lines that teach the markup, from the first tag to the last."""
    lines = text.split("\n")
    tagged = [number for number, line in enumerate(lines) if any(tag in line for tag in (*_TOOLS, *_CALL, *_RESPONSE))]
    before = "\n".join(lines[: tagged[0]]).partition("# Tools\n")[0]  # Qwen's heading
    return "\n".join([before, *lines[tagged[-1] + 1 :]])


def _values(block: str) -> list[Any]:
    """Return the values in a block, which holds one value, a list of values, or a value on each line."""
    value = json_or_literal(block)
    if isinstance(value, str):
        return [json_or_literal(line) for line in block.split("\n") if line.strip()]
    return value if isinstance(value, list) else [value]


def json_or_literal(text: str) -> Any:
    """Parse JSON, or a Python literal as Hermes and pandas write it. Anything else stays text, and nothing is run."""
    value = structured(text.strip())
    if not isinstance(value, str) or not value.startswith(("[", "{")) or len(value) > _LONGEST_LITERAL:
        return value
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(value)))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return value


def _untagged(turn: SourceTurn) -> list[SourceTurn]:
    if turn.role == "assistant" and _CALL[0] in turn.text:
        prose, blocks = _split(turn.text, *_CALL)
        calls = tuple(call for block in blocks for call in calls_of(json_or_literal(block)))
        return [turn._replace(text=prose.strip(), calls=turn.calls or calls)]
    if turn.role in ("tool", "user") and turn.text.lstrip().startswith(_RESPONSE[0]):
        prose, blocks = _split(turn.text, *_RESPONSE)
        results = [_result(block, turn.answers) for block in blocks]
        return [*results, turn._replace(text=prose.strip())] if prose.strip() else results
    return [turn]


def _result(block: str, answers: str | None) -> SourceTurn:
    value = json_or_literal(block)
    if isinstance(value, dict) and value.keys() == {"name", "content"}:
        return SourceTurn("tool", result_text(value["content"]), answers=str(value["name"]))
    return SourceTurn("tool", block.strip(), answers=answers)
