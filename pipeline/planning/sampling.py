"""Draw a seeded sample in one pass over a source: the `count` prompts whose ids hash lowest.

The sample does not depend on the order of the rows, so it is spread over the whole source, and a higher `count` only
adds prompts. Candidates wait in a scratch file. Memory holds 8 bytes for each row, and 8 to 24 more for each turn of a
logged request.
"""

import re
import tempfile
from array import array
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from pipeline.core.config import Dataset
from pipeline.core.records import Prompt
from pipeline.planning.plan import encode
from pipeline.sources.census import Census
from pipeline.sources.loading import read_source
from pipeline.sources.parsing import Reading
from pipeline.sources.prompt_ids import prompt_id, sampling_key
from pipeline.store.gate import Bar, Barred, Gate

EXAMPLES = 3  # matches that are kept for each file of `exclude`
_UNTOUCHED = 1 << 63  # This is added to the key of a prompt that was never sent, so that it sorts after the others.
_BANDS = 3  # see `_system_hashes`
_NOT_A_REQUEST = (0,) * _BANDS
# A word that holds a digit, or is a short hash: a date, a counter or a version.
_CHANGING_WORD = re.compile(r"\b(?:\w*\d\w*|[a-f]{5,})\b")
_HOLDS_SECRET = "it seems to hold a key or a password, which --keep-secrets would allow"


def read_prompts(dataset: Dataset, census: Census, files: dict[str, int] | None) -> Iterator[tuple[str, Reading]]:
    """Yield the source's usable rows with their places. The dataset's `system`, if set, replaces each row's own."""
    if dataset.system is None:
        return read_source(dataset, census, files)
    readings = read_source(dataset.model_copy(update={"drop_system": True}), census, files)
    return ((place, one._replace(prompt=_with_system(one.prompt, dataset.system))) for place, one in readings)


def _with_system(prompt: Prompt, text: str) -> Prompt:
    """Return the prompt with this system message, and the id that it would have if the source held the message."""
    first, *later = prompt.exchanges
    exchanges = (replace(first, messages=({"role": "system", "content": text}, *first.messages)), *later)
    return replace(prompt, id=prompt_id(exchanges, prompt.tools), exchanges=exchanges)


@lru_cache(maxsize=16)
def _system_hashes(text: str) -> tuple[int, ...]:
    """Return hashes of a system prompt, of which at least one stays the same if a client changes one of its lines.

    The lines are dealt into three bands, and each hash leaves out one band. Words with digits are ignored too, because
    a client's changing header may share its line with the rest of the prompt.
    """
    lines = [line for line in _CHANGING_WORD.sub("0", text).split("\n") if line.strip()]
    if len(lines) < 2:
        return (hash(tuple(lines)),)
    kept = ([line for index, line in enumerate(lines) if index % _BANDS != band] for band in range(_BANDS))
    return tuple(hash((band, *of_band)) for band, of_band in enumerate(kept))


class Sample:
    """Chooses the prompts of one plan.

    The prompts in `touched` have cost GPU time already, so they come first, and they stay even beyond `count`.
    """

    def __init__(self, dataset: Dataset, census: Census, touched: Collection[str], gate: Gate) -> None:
        self._dataset = dataset
        self._census = census
        self._touched = touched
        self._gate = gate
        # Most rows of a large source cannot be in the sample, so they are not searched for secrets. They are still
        # compared with the evaluation sets and the erased prompts, since the log says how many rows match those.
        has_more_to_count = gate.exclusions or gate.removed.prompts
        self._gate_for_the_rest = replace(gate, keep_secrets=True) if has_more_to_count else None
        self._with_secrets: list[tuple[int, str]] = []  # the key and the place of each such prompt
        self.barred: set[str] = set()  # the prompts that are excluded or hold a secret
        self._every = array("Q")  # the key of each prompt
        self._prefixes = array("q")  # for each logged request, a hash of every start that is shorter than the request
        # For each candidate, these hold its key, its offset in the scratch file, and the hashes of its whole request.
        self._keys, self._offsets, self._requests = array("Q"), array("Q"), array("q")
        self._lowest: set[int] = set()  # the lowest keys of the prompts that no longer request can replace
        self._cut_off = 1 << 64  # No higher key can be in the sample.
        census.excluded = {exclusion.source: 0 for exclusion in gate.exclusions}

    def lines(self, readings: Iterable[tuple[str, Reading]], scratch: Path | None) -> Iterator[bytes]:
        """Yield the plan's lines."""
        with tempfile.TemporaryFile(dir=scratch) as candidates:
            for place, reading in readings:
                request = self._note_prefixes(reading) if reading.may_be_request else _NOT_A_REQUEST
                self._consider(place, reading.prompt, request, candidates)
            for offset in self._chosen():
                candidates.seek(offset)
                yield candidates.readline()

    def _note_prefixes(self, reading: Reading) -> tuple[int, ...]:
        """Record hashes of each start of a logged request, and return the hashes of the whole request.

        The source's answers are part of the hashes, so two chats that only open alike are both kept.
        """
        turns = reading.transcript.turns
        opening = [turn.text for turn in takewhile(lambda turn: turn.role == "system", turns)]
        systems, digest = _system_hashes("\n".join(opening)), hash(reading.prompt.tools)
        for turn in turns[len(opening) :]:
            self._prefixes.extend(system ^ digest for system in systems)
            digest = hash((digest, turn.role, turn.text, tuple((call.name, call.arguments) for call in turn.calls)))
        return (tuple(system ^ digest for system in systems) * _BANDS)[:_BANDS]

    def _count_barred(self, place: str, key: int, prompt: Prompt, bar: Bar) -> None:
        census = self._census
        if bar.reason == Barred.SECRET:
            self._with_secrets.append((key, place))
        elif bar.reason == Barred.ERASED:
            census.mark(census.skipped, "it was erased with `remove`", place)
        elif prompt.id not in self.barred:
            census.excluded[bar.source] += 1
            if bar.overlap and len(examples := census.examples.setdefault(bar.source, [])) < EXAMPLES:
                both = f"{place} and {bar.overlap.place} of {Path(bar.source).name}"
                examples.append(f'{both} share "{bar.overlap.words}"')
        self.barred.add(prompt.id)

    def _consider(self, place: str, prompt: Prompt, request: tuple[int, ...], candidates: BinaryIO) -> None:
        """Write the prompt to the scratch file, unless it is barred or its key is already too high for the sample."""
        is_touched = prompt.id in self._touched
        key = sampling_key(self._dataset.seed, prompt.id) + (0 if is_touched else _UNTOUCHED)
        is_candidate = is_touched or key <= self._cut_off
        gate = self._gate if is_candidate else self._gate_for_the_rest
        if gate and (bar := gate.bars_prompt(self._dataset.name, prompt, is_touched)):
            self._count_barred(place, key, prompt, bar)
            return
        self._every.append(key)
        if not is_candidate:
            return
        self._keys.append(key)
        self._offsets.append(candidates.tell())
        self._requests.extend(request)
        candidates.write(encode(prompt))
        # A logged request may turn out to be the start of a later request and be dropped, so it must not lower the
        # sampling cut-off.
        if (count := self._dataset.count) and request == _NOT_A_REQUEST:
            self._lowest.add(key)
            if len(self._lowest) > 2 * count:
                self._lowest = set(sorted(self._lowest)[:count])
                self._cut_off = max(self._lowest)

    def _chosen(self) -> list[int]:
        """Return the offsets of the sample's prompts in the scratch file, in the plan's order."""
        keys, offsets = np.asarray(self._keys), np.asarray(self._offsets)
        stands = ~np.isin(self._requests, self._prefixes).reshape(-1, _BANDS).any(axis=1)
        distinct, first = np.unique(keys[stands], return_index=True)
        self._census.duplicates = len(self._every) - len(np.unique(self._every))
        self._census.collapsed = len(np.unique(keys)) - len(distinct)
        size = max(self._dataset.count or len(distinct), int((distinct < _UNTOUCHED).sum()))
        is_full = self._dataset.count and len(distinct) >= size
        for key, place in self._with_secrets:  # Only those that would have been in the sample are counted.
            if not is_full or key < max(int(distinct[size - 1]), _UNTOUCHED):
                self._census.mark(self._census.skipped, _HOLDS_SECRET, place)
        return offsets[stands][first[:size]].tolist()
