"""Tell a loop from a table, a matrix or repetitive code.

The text is judged at fixed checkpoints, each of which looks back a bounded distance. The cost is therefore linear
whatever the text, and a growing reply gets the same verdict however it is cut into chunks. There are three kinds:

- An exact loop. The distance back to the previous copy of the last few characters is its period.
- A drifting loop, where a counter or a few words change. It is prose that compresses far better than prose does.
- A loop of token ids that shows as little text or none, such as an emoji or a special token.

docs/rules.md has the measurements behind the limits.
"""

import re
import zlib
from bisect import bisect_left
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np

from pipeline.core.records import TokenIds


class Part(Enum):
    """Which part of a reply a text is."""

    REASONING = auto()
    ANSWER = auto()
    TOOL_CALLS = auto()


@dataclass(frozen=True)
class Search:
    """At every `stride` characters, look for the last `needle` characters within `longest_period`."""

    stride: int
    needle: int
    longest_period: int


# A long needle does not stop at a sentence that occurs twice within one round of a long loop.
SEARCHES = (Search(128, 64, 1024), Search(512, 400, 4096), Search(1024, 2000, 32_000))


@dataclass(frozen=True)
class Limits:
    """The characters and rounds from which an exact repetition is a loop."""

    prose: int
    filler: int  # a few marks, emoji or Chinese characters over and over
    data: int  # tables, code and numbers repeat for good reasons
    rounds: int
    into_third_round: int  # a long period needs only this many characters after its second round


LIMITS = Limits(prose=500, filler=2000, data=16_000, rounds=5, into_third_round=2000)
LIMITS_AT_CUT = Limits(prose=200, filler=1000, data=1000, rounds=3, into_third_round=400)
LONGEST_FILLER = 8

DRIFT_SHARE = 0.125  # of its size, below which compressed prose is a drifting loop
SHORT_WINDOW, LONG_WINDOW = 4096, 16_384  # characters

ID_LOOP, ID_LOOP_AT_CUT = 512, 256  # tokens
LONGEST_ID_PERIOD = 16
TOKENS_PER_CHARACTER = 1.5  # from which a repetition is judged by its ids

_SAMPLE = 2000  # characters that decide whether a stretch is prose
_LETTER = re.compile(r"[^\W\d_]")
_CODE = re.compile(r"""[][(){}<>=;&\t"\\]|,\S|\n  """)
_SENTENCE_END = re.compile(r"\S[.?!]\s|[。？！]")
_THREE_WORDS = re.compile(r"[a-z] [a-z]{2,20} [a-z]")
_RECORD = re.compile(r"""[\n"\[{<;]""")
_FILLER = re.compile(r"[^A-Za-z0-9|]+")


def checkpoints(checked: int, length: int, stride: int) -> range:
    """The multiples of `stride` after `checked`, up to `length`."""
    return range((checked // stride + 1) * stride, length + 1, stride)


def has_loop(text: str, part: Part, checked: int = 0) -> bool:
    """Whether there is a loop at a checkpoint after the first `checked` characters."""
    passage = _Passage(text, part)
    for search in SEARCHES:
        if any(passage.repeats_at(end, search, LIMITS) for end in checkpoints(checked, len(text), search.stride)):
            return True
    # A user may ask for an answer that follows one pattern, such as a counting song, so an answer gets more room.
    windows = (SHORT_WINDOW, LONG_WINDOW) if part is Part.REASONING else (LONG_WINDOW,)
    return any(
        passage.drifts_at(end, window) for window in windows for end in checkpoints(checked, len(text), window // 4)
    )


def ends_in_loop(text: str, part: Part) -> bool:
    """For a text whose tokens ran out. A repetition that never ended needs less evidence."""
    passage = _Passage(text, part)
    end = len(text.rstrip("\ufffd"))  # the cut may fall inside a character
    repeats = any(passage.repeats_at(end, search, LIMITS_AT_CUT) for search in SEARCHES)
    return repeats or passage.drifts_at(end, SHORT_WINDOW)


def has_id_loop(ids: TokenIds, text: str, *, cut: bool) -> bool:
    """Whether `ids` repeat for many more tokens than `text` repeats for characters.

    Any other repetition is judged in the text, where a table can be told from a loop.
    """
    tokens = _longest_repetition(ids, ID_LOOP)
    if cut and not tokens:
        tokens = _longest_repetition(ids[-ID_LOOP_AT_CUT:], ID_LOOP_AT_CUT)
    return tokens > 0 and not _Passage(text, Part.ANSWER).repeats_for(int(tokens / TOKENS_PER_CHARACTER))


def _longest_repetition(ids: TokenIds, shortest: int) -> int:
    """The length of the longest stretch with a short period, or 0 if that is below `shortest`."""
    if len(ids) < shortest:
        return 0
    longest = 0
    for period in range(1, LONGEST_ID_PERIOD + 1):
        repeated = ids[period:] == ids[:-period]
        # This quick search for enough repeats in a row rules out most periods.
        if b"\x01" * (shortest - period) in repeated.tobytes():
            gaps = np.diff(np.flatnonzero(~repeated), prepend=-1, append=len(repeated))
            longest = max(longest, int(gaps.max()) - 1 + period)
    return longest


class _Passage:
    """One part of a reply. Each method looks back from the offset `end`."""

    def __init__(self, text: str, part: Part) -> None:
        self.text = text
        self.part = part

    def repeats_at(self, end: int, search: Search, limits: Limits) -> bool:
        period = self._period_at(end, search)
        if period is None:
            return False
        rounds_length = min(limits.rounds * period, 2 * period + limits.into_third_round)
        if not self._is_periodic(end, period, max(rounds_length, limits.prose)):
            return False
        if self._is_prose(end, 2 * period):
            return True
        is_filler = period <= LONGEST_FILLER and _FILLER.fullmatch(self.text, end - period, end)
        return self._is_periodic(end, period, limits.filler if is_filler else limits.data)

    def repeats_for(self, length: int) -> bool:
        """Whether a repetition of about `length` characters ends anywhere. The newest text is tried first."""
        search = Search(stride=16, needle=64, longest_period=1024)
        for end in range(len(self.text), 0, -search.stride):
            period = self._period_at(end, search)
            if period and self._is_periodic(end, period, max(length - search.stride, 2 * period)):
                return True
        return False

    def drifts_at(self, end: int, window: int) -> bool:
        if end < window:
            return False
        encoded = self.text[end - window : end].encode(errors="replace")
        if len(zlib.compress(encoded, level=4)) > DRIFT_SHARE * len(encoded):
            return False
        return all(self._is_sentences(sample_end) for sample_end in range(end, end - window, -SHORT_WINDOW // 2))

    def _period_at(self, end: int, search: Search) -> int | None:
        # The text is reversed because `find` takes linear time, whereas `rfind` can take quadratic time.
        start = max(end - search.needle - search.longest_period, 0)
        backwards = self.text[start:end][::-1]
        distance = backwards.find(backwards[: search.needle], 1)
        return distance if distance > 0 else None

    def _is_periodic(self, end: int, period: int, length: int) -> bool:
        start = end - length
        return start >= 0 and self.text[start : end - period] == self.text[start + period : end]

    def _is_prose(self, end: int, length: int) -> bool:
        if self.part is Part.TOOL_CALLS or bisect_left(self._fences, end) % 2:
            return False
        sample = self.text[max(end - min(length, _SAMPLE), 0) : end]
        if "|" in sample or len(set(sample)) == 1 or not _LETTER.search(sample):
            return False
        is_run_on_sentence = _THREE_WORDS.search(sample) and not _RECORD.search(sample)
        return bool(not _CODE.search(sample) or _SENTENCE_END.search(sample) or is_run_on_sentence)

    def _is_sentences(self, end: int) -> bool:
        """Stricter than `_is_prose`, because logs and records compress as well as a drifting loop does."""
        sample = self.text[max(end - _SAMPLE, 0) : end]
        letters = len(_LETTER.findall(sample))
        sentences = len(_SENTENCE_END.findall(sample))
        return self._is_prose(end, _SAMPLE) and letters > len(sample) / 2 and sentences >= 4

    @cached_property
    def _fences(self) -> list[int]:
        """Where code blocks open and close."""
        return [fence.start() for fence in re.finditer("```", self.text)]
