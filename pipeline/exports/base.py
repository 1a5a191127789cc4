"""What every exporter is given, and what it counts."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.exports.vocabulary import Vocabulary
from pipeline.store.schema import Record

Conversations = Iterable[list[Record]]


@dataclass
class Export:
    to: Path
    model: str  # as a trainer can load it: the path or Hub id that the server had
    seed: int
    max_length: int | None
    draft_vocab_size: int
    target_vocab_size: int | None
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    rows: Counter[str] = field(default_factory=Counter)  # this and the next by dataset
    conversations: Counter[str] = field(default_factory=Counter)
    cut: int = 0
    dropped: int = 0
    longest: int = 0

    def take(self, turns: list[Record]) -> None:
        """Count what is written of one conversation."""
        for record in turns:
            self.vocabulary.add(record["input_ids"][record["prompt_tokens"] :])
            self.longest = max(self.longest, record["seq_len"])
        if turns:
            self.rows[turns[0]["dataset"]] += len(turns)
            self.conversations[turns[0]["dataset"]] += 1

    def cut_rows(self, conversations: Conversations) -> Iterator[Record]:
        """Rows cut on the right, less those left with no loss token."""
        for turns in conversations:
            kept = [self._cut(r) for r in turns if not self.max_length or r["prompt_tokens"] < self.max_length]
            self.dropped += len(turns) - len(kept)
            self.take(kept)
            yield from kept

    def _cut(self, record: Record) -> Record:
        if not self.max_length or record["seq_len"] <= self.max_length:
            return record
        self.cut += 1
        return {**record, "input_ids": record["input_ids"][: self.max_length], "seq_len": self.max_length}
