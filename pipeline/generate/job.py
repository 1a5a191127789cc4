"""What a run is asked to do, and what it has done."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path

from pipeline.config import Dataset
from pipeline.records import Share
from pipeline.server.needs import Needs


@dataclass(frozen=True)
class Job:
    datasets: tuple[Dataset, ...]
    out: Path
    urls: tuple[str, ...]
    needs: Needs
    limit: int | None = None
    concurrency: int | None = None  # None tunes itself
    shard_rows: int | None = None
    wait: float | None = None
    grace: float = 30
    retry_rejected: bool = False
    accept_changes: bool = False
    share: Share = field(default_factory=Share)


@dataclass
class Work:
    """This run's own figures. What OUT holds is never taken from here."""

    total: int = 0  # prompts that were pending
    kept: int = 0
    rows: int = 0
    tokens: int = 0
    truncated: int = 0
    set_aside: int = 0
    retried: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)

    @property
    def finished(self) -> int:
        return self.kept + self.rejected.total()

    def absorb(self, others: Iterable["Work"]) -> None:
        for other in others:
            for name in (member.name for member in fields(self)):
                setattr(self, name, getattr(self, name) + getattr(other, name))
