"""A seeded sample in one pass: the `count` prompts whose ids hash lowest.

It depends on no row's position, so it is spread over the source, survives reordering, and only grows with `count`.
Candidates wait in a scratch file. Memory holds 8 bytes for each row, and 8 more for each turn of a logged request.
"""

import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipeline.core.config import Dataset
from pipeline.core.records import Prompt
from pipeline.planning.exclusion import Exclusion, Match
from pipeline.planning.plan import encode
from pipeline.prompts.census import EXAMPLES, SECRETS, Census
from pipeline.prompts.hashes import prompt_id, sampling_key
from pipeline.prompts.loading import read_source
from pipeline.prompts.parsing import Reading
from pipeline.rules.secrets import holds_secret
from pipeline.store.removed import Removed

_UNTOUCHED = 1 << 63  # added to a key, it sorts after every touched prompt's
_NOT_A_REQUEST = 0


def read_prompts(dataset: Dataset, census: Census, files: dict[str, int] | None) -> Iterator[tuple[str, Reading]]:
    """The source's usable rows with their places, and with the dataset's `system` in place of their own."""
    if dataset.system is None:
        return read_source(dataset, census, files)
    readings = read_source(dataset.model_copy(update={"drop_system": True}), census, files)
    return ((place, replace(one, prompt=_with_system(one.prompt, dataset.system))) for place, one in readings)


def _with_system(prompt: Prompt, text: str) -> Prompt:
    """It gets the id that it would have if the source held this system message."""
    first, *later = prompt.exchanges
    exchanges = (replace(first, messages=({"role": "system", "content": text}, *first.messages)), *later)
    return replace(prompt, id=prompt_id(exchanges, prompt.tools), exchanges=exchanges)


class Sample:
    """Prompts in `touched` have cost GPU time, so they come first."""

    def __init__(self, dataset: Dataset, census: Census, touched: Collection[str], removed: Removed) -> None:
        self._dataset = dataset
        self._census = census
        self._touched = touched
        self._removed = removed
        self.exclusion = Exclusion(dataset) if dataset.exclude else None
        self.excluded: set[str] = set()
        self.unseen = set(touched)  # those that the source has not shown
        self._every = array("Q")  # the key of each prompt
        self._prefixes = array("q")  # a hash of each start of each request, short of the whole
        # Of each candidate: its key, its place in the scratch file, and the hash of the whole request.
        self._keys, self._offsets, self._requests = array("Q"), array("Q"), array("q")
        self._lowest: set[int] = set()  # among the keys that cannot collapse
        self._ceiling = 1 << 64  # no higher key can be in the sample
        if self.exclusion:
            census.excluded = dict.fromkeys(self.exclusion.sources, 0)
            census.remarks += self.exclusion.remarks

    def lines(self, readings: Iterable[tuple[str, Reading]], scratch: Path | None) -> Iterator[bytes]:
        """The plan's lines."""
        with tempfile.TemporaryFile(dir=scratch) as spill:
            for place, reading in readings:
                self.unseen.discard(reading.prompt.id)
                request = self._note_prefixes(reading) if reading.may_be_request else _NOT_A_REQUEST
                if self._removed.bars(self._dataset.name, reading.prompt, reading.prompt.id in self._touched):
                    self._census.mark(self._census.skipped, "it was erased with `remove`", place)
                elif not self._is_excluded(place, reading):
                    self._consider(place, reading, request, spill)
            for offset in self._chosen():
                spill.seek(offset)
                place, line = spill.readline().decode().rstrip(), spill.readline()
                if holds_secret(line.decode()):
                    self._census.secrets += 1
                    self._census.add_place(SECRETS, place)
                yield line

    def _note_prefixes(self, reading: Reading) -> int:
        """Returns the hash of the whole request. The source's answers count, so two chats that open alike stay two."""
        digest = hash(reading.prompt.tools)
        for turn in reading.transcript.turns:
            self._prefixes.append(digest)
            digest = hash((digest, turn.role, turn.text, tuple((call.name, call.arguments) for call in turn.calls)))
        return digest

    def _is_excluded(self, place: str, reading: Reading) -> bool:
        if self.exclusion is None:
            return False
        if reading.prompt.id not in self.excluded:
            messages = [message for exchange in reading.prompt.exchanges for message in exchange.messages]
            if match := self.exclusion.match(messages):
                self.exclude(reading.prompt.id, place, match)
        return reading.prompt.id in self.excluded

    def exclude(self, excluded_id: str, place: str, match: Match) -> None:
        self.excluded.add(excluded_id)
        self._census.excluded[match.source] += 1
        self._census.excluded_stored += excluded_id in self._touched
        if len(examples := self._census.examples.setdefault(match.source, [])) < EXAMPLES:
            examples.append(f'{place} and {match.place} of {Path(match.source).name} share "{match.words}"')

    def _consider(self, place: str, reading: Reading, request: int, spill: BinaryIO) -> None:
        key = sampling_key(self._dataset.seed, reading.prompt.id)
        if reading.prompt.id not in self._touched:
            key += _UNTOUCHED
        self._every.append(key)
        if key > self._ceiling:
            return
        self._keys.append(key)
        self._offsets.append(spill.tell())
        self._requests.append(request)
        spill.write(f"{place}\n".encode() + encode(reading.prompt))
        # A request may still collapse into a later one, so only other prompts can lower the ceiling.
        if (count := self._dataset.count) and request == _NOT_A_REQUEST:
            self._lowest.add(key)
            if len(self._lowest) > 2 * count:
                self._lowest = set(sorted(self._lowest)[:count])
                self._ceiling = max(self._lowest)

    def _chosen(self) -> list[int]:
        """The offsets of the sample's prompts, in the plan's order."""
        keys, offsets = np.asarray(self._keys), np.asarray(self._offsets)
        stands = ~np.isin(self._requests, self._prefixes)
        distinct, first = np.unique(keys[stands], return_index=True)
        self._census.duplicates = len(self._every) - len(np.unique(self._every))
        self._census.collapsed = len(np.unique(keys)) - len(distinct)
        return offsets[stands][first[: self._dataset.count]].tolist()
