"""What an export is asked for, and what it turns out to hold."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pipeline.core.records import Origin
from pipeline.exports.target import Target
from pipeline.exports.vocabulary import Vocabulary
from pipeline.store.schema import Record


@dataclass(frozen=True)
class Options:
    to: Path
    format: str
    target: Target
    draft_vocab_size: int
    seed: int
    max_length: int | None
    drop_truncated: bool
    holdout: int | None  # prompts of each dataset
    mix: Mapping[str, float] | None  # by dataset, its share of the loss tokens


class LeftOut(StrEnum):
    """Every reason why a stored row is not in an export, in the order in which they apply."""

    EXCLUDED = "their prompt matches the dataset's `exclude`"
    DUPLICATE = "an earlier --out has the same conversation"
    HELD_OUT = "held out by --holdout"
    LIKE_HELD_OUT = "their first prompt is that of a held-out conversation"
    OVER_SHARE = "beyond their dataset's share of --mix"
    TRUNCATED = "the reply ran out of tokens"
    TOO_LONG = "too long for --max-length"


@dataclass
class Totals:
    """Of one dataset in an export."""

    conversations: int = 0
    rows: int = 0
    loss_tokens: int = 0
    retokenized: int = 0  # rows


@dataclass
class Contents:
    """Each stored row is counted once: in `datasets` or in `left_out`."""

    datasets: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    left_out: dict[LeftOut, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))  # rows by dataset
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    cut_rows: int = 0
    longest_row: int = 0
    highest_token: int = 0
    held_out_prompts: int = 0
    mix_limited_by: str | None = None
    tokens_discarded: Counter[str] = field(default_factory=Counter)  # by reason: generated, and never stored

    @property
    def rows(self) -> int:
        return sum(totals.rows for totals in self.datasets.values())

    @property
    def loss_tokens(self) -> int:
        return sum(totals.loss_tokens for totals in self.datasets.values())

    def leave_out(self, reason: LeftOut, dataset: str, rows: int) -> None:
        self.left_out[reason][dataset] += rows

    def add(self, dataset: str, turns: list[Record]) -> None:
        """Count one conversation as it will be written."""
        totals = self.datasets[dataset]
        totals.conversations += 1
        for record in turns:
            loss_ids = record["input_ids"][record["prompt_tokens"] :]
            totals.rows += 1
            totals.loss_tokens += len(loss_ids)
            totals.retokenized += record["origin"] == Origin.RETOKENIZED
            self.vocabulary.add(loss_ids)
            self.cut_rows += len(loss_ids) < record["completion_tokens"]
            self.longest_row = max(self.longest_row, record["seq_len"])
            self.highest_token = max(self.highest_token, int(record["input_ids"].max()))


def trim(turns: list[Record], options: Options) -> tuple[list[Record], list[LeftOut]]:
    """The rows of a conversation that can be trained on, cut to --max-length, and a reason for each of the others."""
    # Text cannot be cut: a chat template would close the turn, and teach the drafter to stop in mid-sentence.
    # Nor can a turn be skipped, since the later ones are rendered from it.
    as_text = options.format == "messages"
    kept: list[Record] = []
    dropped: list[LeftOut] = []
    for record in turns:
        limit = options.max_length or record["seq_len"]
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
