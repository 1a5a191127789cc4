"""`exclude`: find the prompts that match an evaluation set.

Texts are compared as lists of words, so case, spacing and punctuation do not count. A message matches if
- it is the first user message, and equals a user message of the evaluation set;
- it contains a whole user message of that set which has at least MIN_WORDS (MIN_FOLLOW_UP_WORDS for a later turn); or
- it shares NGRAM words in a row with one, unless BOILERPLATE or more of the set's messages have those words.
"""

import re
import string
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.records import Message
from pipeline.prompts.census import Census, storable
from pipeline.prompts.loading import read_source
from pipeline.prompts.sources import excluded_source

MIN_WORDS = 6
MIN_FOLLOW_UP_WORDS = 8  # follow-ups are often stock phrases
NGRAM = 13
BOILERPLATE = 5
_FILTER_BITS = 24
_WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=NGRAM) * 2 + 1
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese: each character counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_PUNCTUATION_TO_SPACE = str.maketrans(dict.fromkeys([*string.punctuation, *map(chr, [*range(32), 127])], " "))

Hashes = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Match:
    source: str  # the entry of `exclude`
    place: str  # in that source
    words: str = ""  # what the two have in common


def words_of(text: str) -> list[str]:
    if text.isascii():  # the same result, several times faster
        return text.lower().translate(_PUNCTUATION_TO_SPACE).split()
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


class Exclusion:
    """An index of the user messages in a dataset's `exclude`. Its hashes hold only within this process."""

    def __init__(self, dataset: Dataset) -> None:
        self.sources = [storable(source) for source in dataset.exclude]
        self.remarks: list[str] = []
        self._origins: list[Match] = []
        self._equal: dict[int, int] = {}  # this and the next map the hash of a whole message to its origin
        self._contained: dict[int, int] = {}
        openings: list[Hashes] = []
        ngrams: list[Hashes] = []
        for origin, words, is_follow_up in self._messages(dataset):
            whole = hash(tuple(words))
            if whole not in self._equal:
                self._equal[whole] = len(self._origins)
                self._origins.append(origin)
                ngrams.append(np.unique(_runs(_hashed(words), NGRAM)))
            if (MIN_FOLLOW_UP_WORDS if is_follow_up else MIN_WORDS) <= len(words) < NGRAM:
                self._contained[whole] = self._equal[whole]
                openings.append(_runs(_hashed(words[:MIN_WORDS]), MIN_WORDS))
        self._openings = _Filter(openings)
        self._filter = _Filter(ngrams)
        every = np.concatenate([np.empty(0, np.int64), *ngrams])
        owners = np.repeat(np.arange(len(ngrams)), [len(part) for part in ngrams])
        distinct, first, counts = np.unique(every, return_index=True, return_counts=True)
        self._ngrams, self._owners = distinct[counts < BOILERPLATE], owners[first[counts < BOILERPLATE]]

    def match(self, messages: Sequence[Message], opens: bool = True) -> Match | None:
        """`opens` says that the messages are a conversation's from its start."""
        is_first = opens
        for message in messages:
            words = words_of(message.get("content") or "")
            may_equal = len(words) >= NGRAM or (is_first and message["role"] == "user")
            is_first = is_first and message["role"] != "user"
            if may_equal and (origin := self._equal.get(hash(tuple(words)))) is not None:
                return self._matched(origin, words)
            if len(words) >= MIN_WORDS and (found := self._overlap(words)):
                return found
        return None

    def _overlap(self, words: list[str]) -> Match | None:
        hashes = _hashed(words)
        for start in self._openings.candidates(_runs(hashes, MIN_WORDS)).tolist():
            for length in range(MIN_WORDS, NGRAM):
                if (origin := self._contained.get(hash(tuple(words[start : start + length])))) is not None:
                    return self._matched(origin, words[start : start + length])
        runs = _runs(hashes, NGRAM)
        starts = self._filter.candidates(runs)
        if len(starts) and len(self._ngrams):
            nearest = np.searchsorted(self._ngrams, runs[starts]) % len(self._ngrams)
            for hit in np.flatnonzero(self._ngrams[nearest] == runs[starts])[:1]:
                return self._matched(self._owners[nearest[hit]], words[starts[hit] : starts[hit] + NGRAM])
        return None

    def _matched(self, origin: int, words: list[str]) -> Match:
        return Match(self._origins[origin].source, self._origins[origin].place, " ".join(words[:NGRAM])[:120])

    def _messages(self, dataset: Dataset) -> Iterator[tuple[Match, list[str], bool]]:
        for source, name in zip(dataset.exclude, self.sources, strict=True):
            census = Census()
            try:
                for place, reading in read_source(excluded_source(dataset, source), census):
                    texts = [turn.text for turn in reading.transcript.turns if turn.role == "user"]
                    for number, words in enumerate(filter(None, map(words_of, texts))):
                        yield Match(name, place), words, number > 0
            except UsageError as error:
                said = str(error).partition(" Name the prompt's column")[0]
                raise UsageError(
                    f"{said}\nIt is a file of --exclude (`exclude:`), which needs one of the known prompt columns."
                ) from None
            if unread := [line for line in census.lines() if line.startswith("skipped")]:
                self.remarks += [f"warning: rows of {storable(Path(source).name)} exclude nothing: {unread[0]}"]


class _Filter:
    """A table of hashes' top bits. It rules out most hashes far faster than a search would."""

    def __init__(self, parts: list[Hashes]) -> None:
        self._table = np.zeros(1 << _FILTER_BITS, bool)
        for part in parts:
            self._table[part >> (64 - _FILTER_BITS)] = True

    def candidates(self, hashes: Hashes) -> NDArray[np.intp]:
        return self._table[hashes >> (64 - _FILTER_BITS)].nonzero()[0]


def _hashed(words: list[str]) -> Hashes:
    return np.fromiter(map(hash, words), np.int64, len(words))


def _runs(hashes: Hashes, length: int) -> Hashes:
    """A hash for each `length` words in a row."""
    return np.correlate(hashes, _WEIGHTS[:length]) if len(hashes) >= length else hashes[:0]
