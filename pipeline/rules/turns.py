"""Find a reply that ends its turn and then writes further turns, because the server did not stop it.

    About two hours.<|im_end|><|im_user|>user<|im_middle|>Thanks. And spelt?<|im_end|> ...

A reply that explains a chat template has the same markers, and must pass. Such a reply quotes the markers, or its
first marker opens a turn.
"""

import re

from pipeline.core.families import TURN_MARKERS, any_of

_TURN_END = any_of(end for markers in TURN_MARKERS for end in markers.ends)
_TURN_START = any_of(start for markers in TURN_MARKERS for start in markers.starts)
_STARTS_TURN = re.compile(_TURN_START)
_ENDS_TURN_AND_GOES_ON = re.compile(rf"(?:{_TURN_END})\s*(?:{_TURN_START}|(?:[Uu]ser|Human|[Aa]ssistant)[:\n])")
_MENTION = re.compile(r"""(?:[ \t]|\s["'“(])\Z""")  # A space or a quotation mark stands before a mere mention.


def runs_past_turn(text: str, prompt: str) -> bool:
    """Say whether `text`, which is the reasoning or the answer, closes the reply's own turn and opens another."""
    found = _ENDS_TURN_AND_GOES_ON.search(text)
    return found is not None and not has_turn_marker(prompt) and not _is_quoted(text[: found.start()])


def quotes_turn_end(text: str) -> bool:
    """Say whether `text` has a marker that ends a turn, and the first such marker is only quoted."""
    found = re.search(_TURN_END, text)
    return found is not None and _is_quoted(text[: found.start()])


def has_turn_marker(text: str) -> bool:
    """Say whether `text` spells out a marker that opens a turn."""
    return bool(_STARTS_TURN.search(text))


def _is_quoted(text_before_marker: str) -> bool:
    before = text_before_marker
    return has_turn_marker(before) or _ends_inside_code(before) or bool(_MENTION.search(before[-2:]))


def _ends_inside_code(text: str) -> bool:
    """Say whether a Markdown code block, or inline code on the last line, is still open."""
    last_line = text.rpartition("\n")[2].replace("```", "")
    return bool(text.count("```") % 2 or last_line.count("`") % 2)
