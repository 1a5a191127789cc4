"""What the report shows of one dataset, gathered a shard at a time."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.counts import Counts, count
from pipeline.records import Reject
from pipeline.store.layout import Folder
from pipeline.store.quarantine import read_reasons
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record
from pipeline.store.verify import Inspector

SAMPLES = 4
REJECTS = 2  # for each reason
ROW = np.dtype([("prompt", "i8"), ("output", "i8"), ("reasoning", "i8"), ("created_ms", "i8")])  # reasoning may be -1


@dataclass(frozen=True)
class Survey:
    name: str
    counts: Counts
    rows: NDArray[Any]
    samples: list[list[Record]]
    rejects: list[Reject]
    quarantined: list[dict[str, Any]]
    bad_shards: int


def survey(folder: Folder) -> Survey:
    inspector, bad_shards = Inspector(folder), 0
    rows, samples = [np.zeros(0, ROW)], list[list[Record]]()
    for path in inspector.paths():
        verdict, conversations = inspector.check_rows(path)
        bad_shards += bool(verdict.problems)
        rows.append(np.array([_figures(record) for turns in conversations for record in turns], ROW))
        # Prompt ids are hashes, so the lowest are a fair sample.
        samples = sorted([*samples, *conversations], key=lambda turns: turns[0]["prompt_id"])[:SAMPLES]
        samples = [[{**record, "input_ids": None} for record in turns] for turns in samples]
    seen, rejects = Counter[str](), []
    for reject in read_rejects(folder):
        seen[reject.reason] += 1
        if seen[reject.reason] <= REJECTS:
            rejects.append(reject)
    quarantined = list(read_reasons(folder))
    return Survey(folder.name, count(folder), np.concatenate(rows), samples, rejects, quarantined, bad_shards)


def _figures(record: Record) -> tuple[int, int, int, int]:
    reasoning = -1 if record["reasoning_tokens"] is None else record["reasoning_tokens"]
    return record["prompt_tokens"], record["completion_tokens"], reasoning, record["created_ms"]
