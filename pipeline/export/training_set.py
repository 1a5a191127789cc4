"""The options that an export is given, and the counts of what it holds."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pipeline.core.records import TokenIds
from pipeline.drafters.interface import Recipe
from pipeline.drafters.target import TargetModel
from pipeline.drafters.warm_start import WarmStart
from pipeline.export.merging import merged
from pipeline.export.windows import windows_of
from pipeline.export_files.manifest import CONTEXT_IDS
from pipeline.store.attribution import Source
from pipeline.store.gate import Barred
from pipeline.store.schema import Record

_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Options:
    to: Path
    format: str
    target: TargetModel
    weight_versions: Sequence[str]  # of the model that made the rows
    target_vocab_size: int | None  # None if neither the user nor the model's config.json gives it
    draft_vocab_size: int | None  # None if the drafter uses the model's whole vocabulary
    recipe: Recipe  # how speculators is to train the drafter
    seed: int
    max_length: int | None
    windows: bool  # whether a row that is longer than `max_length` becomes windows, and is not cut
    drop_truncated: bool
    merge: bool  # whether a generation is merged into an earlier row that it continues
    holdout: int | None  # how many prompts of each dataset to hold out
    holdout_from: Path | None  # an earlier holdout.jsonl
    mix: Mapping[str, float] | None  # each dataset's share of the loss tokens
    loss_tokens: int | None
    keep_superseded: bool | None  # None if the user has not said
    warm_start: WarmStart | None
    new_holdout: bool
    exclude: Sequence[str]  # the paths of evaluation sets, in addition to those that OUT remembers
    keep_secrets: Collection[str]  # the datasets whose conversations may hold secrets
    force: bool


class LeftOut(StrEnum):
    """Why a row that the gate allows is not in an export, in the order in which the reasons apply."""

    DUPLICATE = "an earlier --out has the same conversation"
    COPY = "another sample of their prompt has exactly the same tokens"
    OVER_SHARE = "beyond their dataset's share of --mix"
    OVER_SIZE = "beyond --loss-tokens"
    TRUNCATED = "the reply ran out of tokens"
    TOO_LONG = "too long for --max-length"


class Vocabulary:
    """Counts how often each token is trained on, and derives the draft vocabulary from the counts."""

    def __init__(self) -> None:
        self.counts = np.zeros(0, np.int64)  # by token id
        self._first_row = np.zeros(0, np.int64)  # by token id, the first row that has it
        self._rows = 0

    def add(self, tokens: TokenIds) -> None:
        ids, counts = np.unique(tokens, return_counts=True)
        if (missing := ids[-1] + 1 - len(self.counts)) > 0:
            self.counts = np.pad(self.counts, (0, missing))
            self._first_row = np.pad(self._first_row, (0, missing), constant_values=_NEVER)
        self.counts[ids] += counts
        self._first_row[ids] = np.minimum(self._first_row[ids], self._rows)
        self._rows += 1

    def frequencies(self) -> dict[int, int]:
        return {int(token): int(self.counts[token]) for token in np.flatnonzero(self.counts)}

    def coverage(self, ids: NDArray[np.int64]) -> float:
        """Return the share of the loss tokens that have one of these ids."""
        return float(self.counts[ids[ids < len(self.counts)]].sum() / self.counts.sum())

    def most_common(self, size: int) -> NDArray[np.int64]:
        """Return the ids of the `size` most common tokens, in rising order.

        As in SpecForge, a tie goes to the token that was seen first. If too few tokens were seen, the lowest unseen ids
        fill the rest.
        """
        seen = np.flatnonzero(self.counts)
        ranking = np.lexsort((seen, self._first_row[seen], -self.counts[seen]))
        chosen = seen[ranking][:size]
        padding = np.setdiff1d(np.arange(size), seen)[: size - len(chosen)]
        return np.sort(np.concatenate([chosen, padding]))


@dataclass
class Totals:
    """The counts of one dataset in an export."""

    conversations: int = 0
    generations: int = 0  # which are the stored rows
    rows: int = 0  # after merging
    tokens: int = 0  # after merging, with the prompts' tokens
    loss_tokens: int = 0
    origins: Counter[str] = field(default_factory=Counter)  # generations by origin
    superseded: int = 0  # counted in conversations
    samplings: Counter[tuple[bool, str | None]] = field(default_factory=Counter)  # rows by thinking mode and sampling


@dataclass
class Contents:
    """The counts of an export. Each stored row is counted once, either in `datasets` or in `left_out`."""

    datasets: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    # Conversations, rows and loss tokens, by dataset and source.
    sources: dict[tuple[str, Source], Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    left_out: dict[Barred | LeftOut, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # by dataset
    lost_tokens: Counter[str] = field(default_factory=Counter)  # the loss tokens that --max-length takes, by dataset
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    models: Counter[str] = field(default_factory=Counter)  # rows by model
    unmerged_tokens: int = 0  # what `merged_tokens` would be with a row for each generation
    merged_rows: int = 0  # This and the next two count the rows before any is made into windows.
    merged_tokens: int = 0
    longest_merged_row: int = 0
    windowed_rows: int = 0  # how many of those rows are too long for one window
    cut_rows: int = 0
    longest_row: int = 0
    longest_stored_row: int = 0
    highest_token: int = 0
    held_out_prompts: int = 0
    longest_held_out: int = 0  # in tokens; only `survey` fills this in
    mix_limited_by: str | None = None
    # Tokens that were generated and never stored, by reason.
    tokens_discarded: Counter[str] = field(default_factory=Counter)

    @property
    def rows(self) -> int:
        return sum(totals.rows for totals in self.datasets.values())

    @property
    def tokens(self) -> int:
        return sum(totals.tokens for totals in self.datasets.values())

    @property
    def loss_tokens(self) -> int:
        return sum(totals.loss_tokens for totals in self.datasets.values())

    @property
    def superseded(self) -> Counter[str]:
        return +Counter({name: totals.superseded for name, totals in self.datasets.items()})

    def leave_out(self, reason: Barred | LeftOut, dataset: str, rows: int) -> None:
        self.left_out[reason][dataset] += rows

    def add(self, dataset: str, source: Source, turns: list[Record], rows: list[Record], is_superseded: bool) -> None:
        """Count one conversation as it will be written. `rows` are what `rows_of` has made of its `turns`."""
        totals = self.datasets[dataset]
        totals.conversations += 1
        totals.superseded += is_superseded
        totals.rows += len(rows)
        totals.tokens += sum(row["seq_len"] for row in rows)
        # The windows of a long row share its id, and the last window ends where the long row ends.
        lengths = {row["id"]: len(row.get(CONTEXT_IDS, ())) + row["seq_len"] for row in rows}
        self.merged_rows += len(lengths)
        self.merged_tokens += sum(lengths.values())
        self.longest_merged_row = max(self.longest_merged_row, *lengths.values())
        self.windowed_rows += len({row["id"] for row in rows if len(row.get(CONTEXT_IDS, ()))})
        self.longest_row = max(self.longest_row, *(row["seq_len"] for row in rows))
        loss_tokens = sum(record["seq_len"] - record["prompt_tokens"] for record in turns)
        self.sources[dataset, source].update(conversations=1, rows=len(rows), loss_tokens=loss_tokens)
        for record in turns:
            loss_ids = record["input_ids"][record["prompt_tokens"] :]
            totals.generations += 1
            totals.loss_tokens += len(loss_ids)
            totals.origins[record["origin"]] += 1
            totals.samplings[record["thinking"], record["sampling"]] += 1
            self.models[record["model"]] += 1
            self.unmerged_tokens += record["seq_len"]
            self.vocabulary.add(loss_ids)
            self.cut_rows += len(loss_ids) < record["completion_tokens"]
            stored = record["prompt_tokens"] + record["completion_tokens"]
            self.longest_stored_row = max(self.longest_stored_row, stored)
            self.highest_token = max(self.highest_token, int(record["input_ids"].max()))


def rows_of(turns: list[Record], options: Options) -> list[Record]:
    """Return the rows that are written for the turns that `trim` has kept."""
    rows = merged(turns) if options.merge else turns
    if options.windows and options.max_length:
        return [window for row in rows for window in windows_of(row, options.max_length)]
    return rows


def trim(turns: list[Record], options: Options) -> tuple[list[Record], list[LeftOut]]:
    """Return a conversation's trainable rows, cut to --max-length, and the reason why each other row is dropped."""
    # A row of text cannot be cut: the chat template would close the turn, and the drafter would learn to stop in
    # mid-sentence.
    # A turn of text cannot be skipped either, because the later turns are rendered from it.
    as_text = options.format == "messages"
    kept: list[Record] = []
    dropped: list[LeftOut] = []
    for record in turns:
        limit = options.max_length if options.max_length and not options.windows else record["seq_len"]
        if as_text and dropped:
            dropped.append(dropped[-1])
        elif record["finish_reason"] == "length" and (as_text or options.drop_truncated):
            dropped.append(LeftOut.TRUNCATED)
        elif record["seq_len"] <= limit:
            kept.append(record)
        elif as_text or record["prompt_tokens"] >= limit:
            dropped.append(LeftOut.TOO_LONG)
        else:
            kept.append({**record, "input_ids": record["input_ids"][:limit], "seq_len": limit})
    return kept, dropped
