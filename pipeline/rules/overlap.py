"""Find the prompts that overlap with an evaluation set.

Texts are compared as lists of words, so case, spacing and punctuation do not count. A message overlaps if
- it is the first user message of its conversation, and equals a user message of the evaluation set;
- it contains a whole user message of that set which has at least MIN_WORDS (MIN_FOLLOW_UP_WORDS for a later turn); or
- it shares NGRAM words in a row with a user message of that set. Such a run of words does not count if BOILERPLATE or
  more of the set's messages have it, because it is then an instruction that the whole benchmark repeats.

OUT stores an `Index`, so the way in which words are hashed must never change.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.core.records import Message
from pipeline.core.sameness import words_of

MIN_WORDS = 6
MIN_FOLLOW_UP_WORDS = 8  # follow-ups are often stock phrases
NGRAM = 13
BOILERPLATE = 5
_FILTER_BITS = 24
_WEIGHTS = np.array([xxhash.xxh3_64_intdigest(bytes([position])) | 1 for position in range(NGRAM)], np.uint64)

Hashes = NDArray[np.uint64]


@dataclass(frozen=True, eq=False)
class Index:
    """The hashes of one evaluation set. It holds none of the set's text."""

    places: list[str]  # where each message is in its file, such as "line 3"
    wholes: Hashes  # for each message, the hash of all its words
    openings: Hashes  # for each message, the hash of its first MIN_WORDS words
    lengths: Hashes  # for each message, its number of words, or 0 if it is too short to look for inside a prompt
    ngrams: Hashes  # sorted: the runs of NGRAM words that are not boilerplate
    owners: Hashes  # for each of `ngrams`, the number of a message that has it

    @classmethod
    def of(cls, conversations: Iterable[tuple[str, Sequence[str]]]) -> "Index":
        """Index the user messages of each conversation, which comes with its place in the file."""
        places: list[str] = []
        wholes, openings, lengths = [], [], []
        ngrams: dict[int, Hashes] = {}  # keyed by the message's number; a repeated message is left out
        seen = set()
        for place, texts in conversations:
            for turn, words in enumerate(filter(None, map(words_of, texts))):
                hashes = _hashed(words)
                if _whole(hashes) not in seen:
                    seen.add(_whole(hashes))
                    ngrams[len(places)] = np.unique(_runs(hashes, NGRAM))
                is_long_enough = len(words) >= (MIN_FOLLOW_UP_WORDS if turn else MIN_WORDS)
                places.append(place)
                wholes.append(_whole(hashes))
                openings.append(int(_runs(hashes[:MIN_WORDS], MIN_WORDS)[0]) if is_long_enough else 0)
                lengths.append(len(words) if is_long_enough else 0)
        every = np.concatenate([np.empty(0, np.uint64), *ngrams.values()])
        owners = np.repeat(np.array(list(ngrams), np.uint64), [len(part) for part in ngrams.values()])
        distinct, first, counts = np.unique(every, return_index=True, return_counts=True)
        is_rare = counts < BOILERPLATE
        by_message = (np.array(column, np.uint64) for column in (wholes, openings, lengths))
        return cls(places, *by_message, ngrams=distinct[is_rare], owners=owners[first[is_rare]])  # type: ignore[misc]


@dataclass(frozen=True, slots=True)
class Overlap:
    index: int  # which of the matcher's indexes
    place: str  # where the evaluation message is in its file
    words: str  # what the prompt and the evaluation message have in common


class Matcher:
    """Looks for the messages of several evaluation sets at once."""

    def __init__(self, indexes: Sequence[Index]) -> None:
        self._indexes = indexes
        self._wholes: dict[int, tuple[int, int]] = {}  # the index and the number of the message with this hash
        self._findable: set[int] = set()  # the hashes of the messages that are long enough to look for in a prompt
        self._lengths: dict[int, set[int]] = defaultdict(set)  # the findable messages' lengths, by opening
        for number, index in enumerate(indexes):
            columns = (index.wholes.tolist(), index.openings.tolist(), index.lengths.tolist())
            for message, (whole, opening, length) in enumerate(zip(*columns, strict=True)):
                self._wholes.setdefault(whole, (number, message))
                if length:
                    self._findable.add(whole)
                    self._lengths[opening].add(length)
        self._opening_filter = _Filter(index.openings for index in indexes)
        self._ngram_filter = _Filter(index.ngrams for index in indexes)

    def find(self, messages: Iterable[Message]) -> Overlap | None:
        """Return the first overlap in a conversation's messages, which must be given from its start."""
        has_user_spoken = False
        for message in messages:
            words = words_of(message.get("content") or "")
            hashes = _hashed(words)
            if message["role"] == "user" and not has_user_spoken:
                has_user_spoken = True
                if equal := self._wholes.get(_whole(hashes)):
                    return self._overlap(*equal, words)
            if len(words) >= MIN_WORDS and (found := self._contained(words, hashes) or self._shared(words, hashes)):
                return found
        return None

    def _contained(self, words: list[bytes], hashes: Hashes) -> Overlap | None:
        openings = _runs(hashes, MIN_WORDS)
        for start in self._opening_filter.candidates(openings):
            for length in self._lengths.get(int(openings[start]), ()):
                if (whole := _whole(hashes[start : start + length])) in self._findable:
                    return self._overlap(*self._wholes[whole], words[start : start + length])
        return None

    def _shared(self, words: list[bytes], hashes: Hashes) -> Overlap | None:
        runs = _runs(hashes, NGRAM)
        starts = self._ngram_filter.candidates(runs)
        for number, index in enumerate(self._indexes if starts else ()):
            if len(index.ngrams):
                nearest = np.searchsorted(index.ngrams, runs[starts]) % len(index.ngrams)
                for hit in np.flatnonzero(index.ngrams[nearest] == runs[starts])[:1]:
                    return self._overlap(number, int(index.owners[nearest[hit]]), words[starts[hit] :])
        return None

    def _overlap(self, index: int, message: int, words: list[bytes]) -> Overlap:
        return Overlap(index, self._indexes[index].places[message], b" ".join(words[:NGRAM]).decode()[:120])


class _Filter:
    """A table of the top bits of some hashes. It rules out most other hashes far faster than a search would."""

    def __init__(self, parts: Iterable[Hashes]) -> None:
        self._table = np.zeros(1 << _FILTER_BITS, bool)
        for part in parts:
            self._table[part >> (64 - _FILTER_BITS)] = True

    def candidates(self, hashes: Hashes) -> list[int]:
        """Return the positions of the hashes that may be in the table."""
        return self._table[hashes >> (64 - _FILTER_BITS)].nonzero()[0].tolist()


def _hashed(words: list[bytes]) -> Hashes:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, words), "<u8", len(words))


def _whole(hashes: Hashes) -> int:
    return xxhash.xxh3_64_intdigest(hashes.data)


def _runs(hashes: Hashes, length: int) -> Hashes:
    """Return a hash for each `length` words in a row."""
    return np.correlate(hashes, _WEIGHTS[:length]) if len(hashes) >= length else hashes[:0]
