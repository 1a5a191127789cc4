"""Find the jumble of unrelated tokens that a broken server or too high a temperature produces.

Language repeats its small words and its punctuation. So do lists, tables, code and base64, with their separators and
their few symbols. Gibberish repeats almost nothing. Nor does a list of words with only spaces between them, so a
second sign is needed: the words are fused from unrelated tokens, or they keep changing script.

Only the text is used, because some streams give no ids until the end and other tools' data has none. The limits
separate the replies in tests/small_model_replies.jsonl: sound up to temperature 1, and gibberish from 2.
"""

import re
import unicodedata
from itertools import pairwise

from pipeline.rules.loops import checkpoints

WINDOW = 1536  # characters; the windows overlap by half
FEWEST_PIECES = 100
# The shares are of a window's pieces.
DISTINCT_IF_FUSED = 0.95
FUSED_SHARES = (0.02, 0.25)  # above this range the pieces are camelCase names
DISTINCT_IF_SCRIPTS_CHANGE = 0.75
SCRIPT_CHANGE_SHARE = 0.25
FEWEST_SCRIPTS = 3

# Arabic, general, CJK and full-width punctuation
_WIDE_PUNCTUATION = "\u060c\u2000-\u206f\u3000-\u303f\u30fb\uff00-\uff65"
# A piece is a word or one part of a camelCase word, a word outside ASCII, a run of ASCII punctuation,
# or any other single character.
_PIECE = re.compile(rf"[A-Z]?[a-z]+|[A-Z]+|[^\x00-\x7f{_WIDE_PUNCTUATION}]+|[!-/:-@\[-`{{-~]+|[^ ]")
_FUSED = re.compile("[a-z][A-Z]")
_KANA = ("HIRAGANA", "KATAKANA")


def has_gibberish(text: str, checked: int = 0) -> bool:
    """Whether a window that ends after the first `checked` characters is gibberish."""
    ends = checkpoints(max(checked, WINDOW - 1), len(text), WINDOW // 2)
    return any(_is_gibberish(text[end - WINDOW : end]) for end in ends)


def _is_gibberish(window: str) -> bool:
    pieces = _PIECE.findall(window)
    if len(pieces) < FEWEST_PIECES:
        return False
    distinct = len(set(pieces)) / len(pieces)
    least, most = FUSED_SHARES
    if distinct >= DISTINCT_IF_FUSED and least <= len(_FUSED.findall(window)) / len(pieces) <= most:
        return True
    return distinct >= DISTINCT_IF_SCRIPTS_CHANGE and _keeps_changing_script(pieces)


def _keeps_changing_script(pieces: list[str]) -> bool:
    scripts = [_script(piece[0]) for piece in pieces if piece[0].isalpha()]
    changes = sum(before != after for before, after in pairwise(scripts))
    return len(set(scripts)) >= FEWEST_SCRIPTS and changes >= SCRIPT_CHANGE_SHARE * len(pieces)


def _script(letter: str) -> str:
    """LATIN, CYRILLIC, CJK and so on. Japanese counts as one script."""
    name = unicodedata.name(letter, "CJK")
    return "CJK" if name.startswith(_KANA) else name.partition(" ")[0]
