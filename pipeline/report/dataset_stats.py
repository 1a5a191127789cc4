"""Gather the figures and examples that the report shows for one dataset, reading one shard at a time."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core.records import Origin, Reject
from pipeline.export.merging import merged
from pipeline.planning.counts import Counts, count
from pipeline.rules.calls import count_undeclared
from pipeline.store.gate import read_gate
from pipeline.store.holdout import Holdout, read_holdout
from pipeline.store.layout import Folder
from pipeline.store.quarantine import read_reasons
from pipeline.store.rejects import read_rejects
from pipeline.store.schema import Record
from pipeline.store.verify import Inspector

SAMPLES = 4
REJECTS_PER_REASON = 2
UNKNOWN = -1  # stands for a row's number of reasoning tokens if the server did not report it
ROW = np.dtype(
    [
        ("prompt", "i8"),
        ("output", "i8"),
        ("reasoning", "i8"),
        ("created_ms", "i8"),
        ("undeclared_calls", "i4"),
        ("ingested", "?"),
        ("barred", "?"),
    ]
)


@dataclass(frozen=True)
class DatasetStats:
    name: str
    counts: Counts
    rows: NDArray[Any]  # a ROW for each intact row in a shard
    samples: list[list[Record]]
    rejects: list[Reject]  # a few of each reason
    quarantined: list[dict[str, Any]]
    bad_shards: int
    barred: dict[str, int]  # the rows that exports leave out, by reason
    exported_tokens: int  # the tokens of the other rows, after an export has merged them


def gather(folder: Folder) -> DatasetStats:
    gate = replace(read_gate(folder.out), holdout=read_holdout(folder.out) or Holdout())
    barred = Counter[str]()
    rows = [np.zeros(0, ROW)]
    samples: list[list[Record]] = []
    bad_shards = exported_tokens = 0
    for verdict, conversations in Inspector(folder).walk():
        bad_shards += bool(verdict.problems)
        bars = [(turns, gate.bars_rows(turns)) for turns in conversations]
        barred.update(bar.reason for turns, bar in bars if bar for _ in turns)
        exported_tokens += sum(row["seq_len"] for turns, bar in bars if not bar for row in merged(turns))
        rows.append(np.array([_row(record, bool(bar)) for turns, bar in bars for record in turns], ROW))
        # Prompt ids are hashes, so the conversations with the lowest ids are a fair sample.
        samples = sorted([*samples, *conversations], key=lambda turns: turns[0]["prompt_id"])[:SAMPLES]
        # A row's token ids point into its shard's buffer, and would keep the whole shard in memory.
        samples = [[{**record, "input_ids": None} for record in turns] for turns in samples]
    return DatasetStats(
        name=folder.name,
        counts=count(folder),
        rows=np.concatenate(rows),
        samples=samples,
        rejects=_some_rejects(folder),
        quarantined=list(read_reasons(folder)),
        bad_shards=bad_shards,
        barred=barred,
        exported_tokens=exported_tokens,
    )


def _row(record: Record, is_barred: bool) -> tuple[int, ...]:
    return (
        record["prompt_tokens"],
        record["completion_tokens"],
        UNKNOWN if record["reasoning_tokens"] is None else record["reasoning_tokens"],
        record["created_ms"],
        count_undeclared(record["tool_calls"], record["tools"]),
        record["origin"] != Origin.GENERATED,
        is_barred,
    )


def _some_rejects(folder: Folder) -> list[Reject]:
    seen = Counter[str]()
    rejects = []
    for reject in read_rejects(folder):
        seen[reject.reason] += 1
        if seen[reject.reason] <= REJECTS_PER_REASON:
            rejects.append(reject)
    return rejects
