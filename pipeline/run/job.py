"""What a run is asked to do, and what it has done."""

from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pipeline.client.connection import Connection
from pipeline.client.probe.requirements import Requirements
from pipeline.core.config import Dataset
from pipeline.core.event_loop import run_coroutine
from pipeline.core.records import Share


@dataclass(frozen=True)
class Runtime:
    """The parts of a run that the simulator replaces: the event loop with its clock, and the server connections."""

    run: Callable[[Coroutine[Any, Any, None]], None] = run_coroutine
    connect: Callable[[str], Connection] = Connection


@dataclass(frozen=True)
class Job:
    datasets: tuple[Dataset, ...]
    out: Path
    urls: tuple[str, ...]
    requirements: Requirements
    limit: int | None = None
    concurrency: int | None = None  # None is `--concurrency auto`
    shard_rows: int | None = None
    wait: float | None = None
    grace: float = 30
    retry_rejected: bool = False
    redo_truncated: bool = False
    accept_changes: bool = False
    max_reject_rate: float = 0.25
    on_event: str | None = None
    deadline: float | None = None  # the Unix time by which the run must have ended
    token_budget: int | None = None
    share: Share = field(default_factory=Share)


@dataclass
class RunStats:
    """The figures of this run alone. Counts of what OUT holds are always read from the disk."""

    total: int = 0  # conversations that were pending
    kept: int = 0
    rows: int = 0
    tokens: int = 0  # output tokens in those rows
    received: int = 0  # output tokens that the servers sent, kept or not
    truncated: int = 0
    inexact_results: int = 0  # recorded tool results that were given to a call with other arguments
    compared_samples: int = 0  # long first replies that were compared with another sample of their prompt
    identical_samples: int = 0  # how many of the compared replies had the same token ids as the other sample
    retried: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    endings: Counter[str] = field(default_factory=Counter)
    discarded: Counter[str] = field(default_factory=Counter)  # tokens, by reason
    set_aside: Counter[str] = field(default_factory=Counter)  # conversations that wait for their last try, by reason
    bottlenecks: Counter[str] = field(default_factory=Counter)  # how many ticks each bottleneck limited the speed

    @property
    def finished(self) -> int:
        return self.kept + self.rejected.total()

    def absorb(self, others: Iterable["RunStats"]) -> None:
        for other in others:
            for name in (member.name for member in fields(self)):
                setattr(self, name, getattr(self, name) + getattr(other, name))
