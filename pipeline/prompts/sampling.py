"""A seeded sample in one pass: the `count` prompts whose ids hash lowest.

It depends on no row's position, so it is spread over the source, survives reordering, and only grows with `count`.
Candidates wait in a scratch file, and memory holds 8 to 24 bytes per row.
"""

import tempfile
from array import array
from collections.abc import Container, Iterator
from pathlib import Path

import numpy as np
import xxhash

from pipeline.config import Dataset
from pipeline.prompts.loading import Census, load_prompts
from pipeline.prompts.plan import encode

_UNTOUCHED = 1 << 63


def sample_lines(dataset: Dataset, census: Census, touched: Container[str], scratch: Path | None) -> Iterator[bytes]:
    """The plan's lines. Prompts in `touched` have cost GPU time, so they come first."""
    every, keys, offsets = array("Q"), array("Q"), array("Q")
    ceiling, size = 1 << 64, 0
    with tempfile.TemporaryFile(dir=scratch) as spill:
        for prompt in load_prompts(dataset, census):
            key = xxhash.xxh3_64_intdigest(f"{dataset.seed} {prompt.id}".encode()) >> 1
            key += 0 if prompt.id in touched else _UNTOUCHED
            every.append(key)
            if key < ceiling:
                keys.append(key)
                offsets.append(size)
                size += spill.write(encode(prompt))
            if dataset.count and len(keys) > 2 * dataset.count:
                keys, offsets = _lowest(keys, offsets, dataset.count)
                ceiling = keys[-1] if len(keys) == dataset.count else ceiling
        census.duplicates = len(every) - len(np.unique(every))
        for offset in _lowest(keys, offsets, dataset.count)[1]:
            spill.seek(offset)
            yield spill.readline()


def _lowest(keys: "array[int]", offsets: "array[int]", count: int | None) -> tuple["array[int]", "array[int]"]:
    distinct, where = np.unique(keys, return_index=True)
    return array("Q", distinct[:count].tobytes()), array("Q", np.asarray(offsets)[where[:count]].tobytes())
