"""Find text that repeats itself exactly, and tell a loop from a table, a matrix or repetitive code.

Every STRIDE characters, look back for the last NEEDLE characters: the distance is a candidate period. Most anchors
look back a short way and a few look far, as the marks on a ruler do, so the cost is near linear. A loop that changes
as it goes (a counter) is not found.
"""

import re

STRIDE = 256
NEEDLE = 24
LONGEST_PERIOD = 8192

# (characters, repeats) from which a repetition is a loop. Data repeats for good reasons, so it gets more room. A
# repetition that was still going when the tokens ran out gets less.
PROSE = (500, 5)
PROSE_UNTIL_CUT = (200, 3)
DATA = (16_000, 5)
DATA_UNTIL_CUT = (1000, 3)

_LETTER = re.compile(r"[^\W\d_]")
_CODE = re.compile(r"""[][(){}<>=;&\t"\\]|,\S|\n  """)
_SENTENCE_END = re.compile(r"\S[.?!]\s|[。？！]")


def has_loop(text: str, cut: bool = False, checked: int = 0) -> bool:
    """`cut` says that the text ends because the tokens ran out."""
    if cut and _loops_at(text, len(text.rstrip("\ufffd")), LONGEST_PERIOD, PROSE_UNTIL_CUT, DATA_UNTIL_CUT):
        return True
    for mark in range(checked // STRIDE + 1, len(text) // STRIDE + 1):
        if _loops_at(text, mark * STRIDE, min(STRIDE * (mark & -mark), LONGEST_PERIOD), PROSE, DATA):
            return True
    return False


def _loops_at(text: str, end: int, reach: int, prose: tuple[int, int], data: tuple[int, int]) -> bool:
    start = end - NEEDLE
    if start <= 0:
        return False
    needle, found = text[start:end], start
    for _ in range(8):  # a paragraph may hold the needle more than once
        found = text.rfind(needle, max(start - reach, 0), found + NEEDLE - 1)
        if found < 0:
            return False
        period = start - found
        if end >= 2 * period and text.startswith(text[end - period : end], end - 2 * period):
            length = _run_length(text, end, period)
            if length < prose[0]:
                continue
            characters, repeats = prose if _is_prose(text, end, period) else data
            if length >= max(characters, repeats * period):
                return True
    return False


def _run_length(text: str, end: int, period: int) -> int:
    unit = text[end - period : end]
    left = right = end
    for block in (unit * (64 // period + 1), unit):
        while text.endswith(block, 0, left):
            left -= len(block)
        while text.startswith(block, right):
            right += len(block)
    while left and text[left - 1] == text[left - 1 + period]:
        left -= 1
    while right < len(text) and text[right] == text[right - period]:
        right += 1
    return right - left


def _is_prose(text: str, end: int, period: int) -> bool:
    unit = text[end - 2 * period : end]
    if period == 1 or "|" in unit or not _LETTER.search(unit) or text.count("```", 0, end) % 2:
        return False
    return not _CODE.search(unit) or bool(_SENTENCE_END.search(unit))
