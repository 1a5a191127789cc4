"""Find the jumble of unrelated tokens that a broken server or too high a temperature produces.

Language repeats its small words and its punctuation. Lists, tables, code and base64 repeat their separators and their
few symbols. Gibberish repeats almost nothing. But a plain list of words repeats nothing either, so a second sign is
needed: the words are fused from unrelated tokens, as in "tableRiver", or the text keeps changing its script.

Only the text is judged, because some streams send their token ids last, and other tools' data has no ids. The limits
were set on a small model's replies in the tests' fixtures, which are sound up to temperature 1 and gibberish from 2.
"""

import re
import unicodedata
from itertools import pairwise

from pipeline.rules.loops import checkpoints

WINDOW = 1536  # characters; the windows overlap by half
FEWEST_PIECES = 100  # A window with fewer pieces is not judged. `_PIECE` below defines a piece.
# A window is gibberish if this share of its pieces are distinct, and the share of fused words is in this range.
DISTINCT_IF_FUSED = 0.95
FUSED_SHARES = (0.02, 0.25)  # Above this range, the pieces are camelCase names in code.
# A window is also gibberish if this share of its pieces are distinct, and it changes this often between enough scripts.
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
    """Say whether any window that ends after the first `checked` characters is gibberish."""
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
    """Return a letter's script, such as LATIN, CYRILLIC or CJK. All Japanese letters count as CJK."""
    name = unicodedata.name(letter, "CJK")
    return "CJK" if name.startswith(_KANA) else name.partition(" ")[0]
