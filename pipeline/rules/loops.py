"""Find loops: a model that repeats itself without end.

Worked steps, tables and a song's refrain repeat too, but they end by themselves. So most repetition is only a suspected
loop, which is a fault only in a part of the reply that is still growing or that ran out of tokens. In a part that has
ended, only a repetition that nobody could have asked for is a fault. There are three kinds of repetition:

- Exact repetition. The distance back to the previous copy of the last few characters is its period.
- Drift, where a counter or a few words change. Such prose compresses far better than normal prose.
- Repetition of token ids that shows as little text or none, such as an emoji or a special token.

The text is judged at fixed checkpoints. Each checkpoint looks back a bounded distance, so the cost is linear in the
length of the text. After changing a limit, run scripts/evaluate_rules.py.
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
    """Every `stride` characters, look up to `longest_period` back for a copy of the last `needle` characters."""

    stride: int
    needle: int
    longest_period: int


# Long loops need a long needle, because a short needle may match a sentence that occurs twice within one round.
SEARCHES = (Search(128, 64, 1024), Search(512, 400, 4096), Search(1024, 2000, 32_000))


@dataclass(frozen=True)
class Limits:
    """How long an exact repetition must be to count as a loop. Lengths are in characters, unless a name says tokens."""

    prose: int
    filler: int  # for a few punctuation marks, emoji or Chinese characters over and over
    data: int  # for tables, code and numbers, which repeat for good reasons
    rounds: int = 5  # how many times the repeated text must occur
    into_third_round: int = 2000  # A long text need not occur `rounds` times: twice and this much more is enough.
    id_tokens: int = 512  # for a repetition that is judged by its token ids
    tokens_per_character: float = 1.5  # A repetition with more tokens for each character is judged by its ids.


# For a repetition that is a loop even if it ends. The limit for prose is high, because a letter grid, DNA and a refrain
# all look like prose. A character takes at most four tokens, so ids count here only if some of them have no text.
CERTAIN = Limits(prose=16_000, filler=2000, data=16_000, tokens_per_character=5)
# For a repetition in a part of the reply that has not ended.
SUSPECTED = Limits(prose=500, filler=2000, data=16_000)
# For a repetition that was still going when the tokens ran out.
AT_CUT = Limits(prose=200, filler=1000, data=2000, rounds=3, into_third_round=400, id_tokens=256)
# Repeated whole sentences that are not from the prompt are a loop from this length, even if the repetition ends.
# An answer gets more room, because it may hold a song's chorus.
OWN_SENTENCES = {Part.REASONING: 500, Part.ANSWER: 4096}
LONGEST_FILLER = 8  # the longest period, in characters, that counts as filler
LONGEST_ID_PERIOD = 16  # tokens

DRIFT_SHARE = 0.125  # Prose that compresses to less than this share of its size is drift.
SHORT_WINDOW, LONG_WINDOW = 4096, 16_384  # characters

_SAMPLE = 2000  # characters that decide whether a stretch is prose
_LETTER = re.compile(r"[^\W\d_]")
_NUMBER = re.compile(r"[0-9]+")
_CODE = re.compile(r"""[][(){}<>=;&\t"\\]|,\S|\n  """)
_SENTENCE_END = re.compile(r"\S[.?!]\s|[。？！]")
_END_AFTER_WORD = re.compile(r"(?<=[^\W\d_A-Z]{2})(?:[.?!]\s|[。？！])")  # does not match the dots of a grid
_THREE_WORDS = re.compile(r"[a-z] [a-z]{2,20} [a-z]")
_RECORD = re.compile(r"""[\n"\[{<;]""")
_FILLER = re.compile(r"[^A-Za-z0-9|]+")


def checkpoints(checked: int, length: int, stride: int) -> range:
    """Return the multiples of `stride` after `checked`, up to `length`."""
    return range((checked // stride + 1) * stride, length + 1, stride)


def has_loop(text: str, part: Part, checked: int = 0, *, suspect: bool, prompt: str = "") -> bool:
    """Say whether there is a loop at any checkpoint after the first `checked` characters.

    With `suspect`, a suspected loop counts. Without it, only a repetition that is a loop even if it ends counts.
    """
    passage, limits = _Passage(text, part, prompt), SUSPECTED if suspect else CERTAIN
    for search in SEARCHES:
        if any(passage.repeats_at(end, search, limits) for end in checkpoints(checked, len(text), search.stride)):
            return True
    # A user may ask for an answer that follows one pattern, such as a counting song, so an answer gets more room.
    windows = (SHORT_WINDOW, LONG_WINDOW) if part is Part.REASONING else (LONG_WINDOW,)
    return suspect and any(
        passage.drifts_at(end, window) for window in windows for end in checkpoints(checked, len(text), window // 4)
    )


def ends_in_loop(text: str, part: Part) -> bool:
    """Say whether a text was in a loop when its tokens ran out. A shorter repetition is enough there."""
    passage = _Passage(text, part)
    end = len(text.rstrip("\ufffd"))  # the cut may fall inside a character
    repeats = any(passage.repeats_at(end, search, AT_CUT) for search in SEARCHES)
    return repeats or passage.drifts_at(end, SHORT_WINDOW) or _only_counts(text[:end])


def has_id_loop(ids: TokenIds, text: str, limits: Limits) -> bool:
    """Say whether `ids` repeat for many more tokens than `text` repeats for characters.

    Any other repetition is judged in the text, where a table can be told from a loop.
    """
    tokens = _longest_repetition(ids, limits.id_tokens)
    return tokens > 0 and not _Passage(text, Part.ANSWER).repeats_for(int(tokens / limits.tokens_per_character))


def _only_counts(text: str) -> bool:
    """Say whether the last window repeats one text, in which only the numbers change, each by a fixed step."""
    if len(text) < SHORT_WINDOW:
        return False
    window = text[-SHORT_WINDOW:]
    shape = _NUMBER.sub("0", window)
    period = shape.find(shape[: len(shape) // 2], 1)
    if not 0 < period <= len(shape) / SUSPECTED.rounds or shape[period:] != shape[:-period]:
        return False
    per_round = shape.count("0", 0, period)
    numbers = [int(number) for number in _NUMBER.findall(window)[1:-1]]  # The outer two may be incomplete.
    steps = [later - earlier for earlier, later in zip(numbers, numbers[per_round:], strict=False)]
    return per_round > 0 and steps[per_round:] == steps[:-per_round]


def _longest_repetition(ids: TokenIds, shortest: int) -> int:
    """Return the length of the longest run of ids with a short period, or 0 if no run reaches `shortest`."""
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

    def __init__(self, text: str, part: Part, prompt: str = "") -> None:
        self.text = text
        self.part = part
        self.prompt = prompt

    def repeats_at(self, end: int, search: Search, limits: Limits) -> bool:
        """Say whether an exact repetition that is long enough to be a loop ends at `end`."""
        period = self._period_at(end, search)
        if period is None:
            return False
        rounds_length = min(limits.rounds * period, 2 * period + limits.into_third_round)
        if not self._is_periodic(end, period, max(rounds_length, AT_CUT.prose)):
            return False
        is_filler = period <= LONGEST_FILLER and _FILLER.fullmatch(self.text, end - period, end)
        limit = limits.filler if is_filler else limits.data
        if self._is_prose(end, 2 * period):
            limit = min(limit, limits.prose)
            if limit > OWN_SENTENCES[self.part] and self._has_own_sentence(end, rounds_length):
                limit = OWN_SENTENCES[self.part]
        return self._is_periodic(end, period, limit)

    def repeats_for(self, length: int) -> bool:
        """Say whether a repetition of about `length` characters ends anywhere. The newest text is tried first."""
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

    def _has_own_sentence(self, end: int, length: int) -> bool:
        """Say whether the `length` characters before `end` have a whole sentence that the prompt does not have."""
        sentences = _END_AFTER_WORD.split(self.text[end - min(length, _SAMPLE) : end])[1:-1]
        return any(sentence.strip().casefold() not in self._folded_prompt for sentence in sentences)

    def _is_sentences(self, end: int) -> bool:
        """Say whether the text is mostly sentences. `_is_prose` is too lax: logs compress as well as drift does."""
        sample = self.text[max(end - _SAMPLE, 0) : end]
        letters = len(_LETTER.findall(sample))
        sentences = len(_SENTENCE_END.findall(sample))
        return self._is_prose(end, _SAMPLE) and letters > len(sample) / 2 and sentences >= 4

    @cached_property
    def _folded_prompt(self) -> str:
        return self.prompt.casefold()

    @cached_property
    def _fences(self) -> list[int]:
        """Return the offsets at which code blocks open and close."""
        return [fence.start() for fence in re.finditer("```", self.text)]
