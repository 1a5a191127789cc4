"""Prometheus metrics. Each scrape reads OUT, so the metrics cover every rank and remain after the runs have ended.

Counts of stored data are gauges and not counters, because `remove`, quarantine and --retry-rejected can lower them.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from pipeline.core.config import Dataset
from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.records import Phase, State
from pipeline.status.state import Status, read_status, servers_of
from pipeline.store.heartbeat import Beat

HOST = "127.0.0.1"
log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Collector:
    out: Path
    names: Sequence[str] | None = None
    config: Mapping[str, Dataset] | None = None

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics. If OUT cannot be read, yield none, which the Eagle3NoMetrics alert reports."""
        try:
            status = read_status(self.out, self.names, self.config)
            yield from _of_the_runs(status.verdict.state, status.beats)
            yield from _of_the_datasets(status)
        except (PipelineError, OSError) as error:
            log.warning("No metrics: %s", error)


@contextmanager
def serving(collector: Collector, port: int) -> Iterator[str]:
    """Serve the collector's metrics on loopback during the block, and give the block their URL."""
    registry = CollectorRegistry()
    registry.register(collector)
    try:
        server, _ = start_http_server(port, HOST, registry)
    except OSError as error:
        raise UsageError(f"Cannot serve on {HOST}:{port}: {error.strerror}. Choose another --metrics-port.") from None
    try:
        yield f"http://{HOST}:{port}/metrics"
    finally:
        server.shutdown()
        server.server_close()


def _of_the_runs(state: State, beats: Sequence[Beat]) -> Iterator[Metric]:
    states: dict[tuple[str, ...], float] = {(each,): each == state for each in State}
    yield _metric("job_state", "1 for the state that the job is in, and 0 for the others.", ["state"], states)
    phases, in_flight = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for server in servers_of(beats):  # runs of different datasets may share a server and a rank
        labels = (server["url"], str(server["rank"]))
        phases.update({(*labels, phase): int(phase == server["phase"]) for phase in Phase})
        in_flight[labels] += server["in_flight"]
    yield _metric("server_phase", "Live runs that see the server in this phase.", ["server", "rank", "phase"], phases)
    yield _metric("server_requests_in_flight", "Requests that the server has open.", ["server", "rank"], in_flight)


def _of_the_datasets(status: Status) -> Iterator[Metric]:
    counts = status.counts.items()
    yield _metric(
        "conversations",
        "Planned conversations, by what has become of them.",
        ["dataset", "state"],
        {(name, state): getattr(c, state) for name, c in counts for state in ("done", "rejected", "pending")},
    )
    yield _metric(
        "superseded_conversations",
        "Stored conversations whose prompt has left the plan.",
        ["dataset"],
        {(name,): c.superseded for name, c in counts},
    )
    yield _metric(
        "rejected_conversations",
        "Conversations whose first turn failed for good.",
        ["dataset", "reason"],
        {(name, reason): number for name, c in counts for reason, number in c.reasons.items()},
    )
    yield _metric(
        "stored_tokens",
        "Tokens in the rows of finished conversations.",
        ["dataset", "part"],
        {(name, part): getattr(c, f"{part}_tokens") for name, c in counts for part in ("prompt", "completion")},
    )
    yield _metric(
        "discarded_tokens_total",
        "Tokens that were received and not kept.",
        ["dataset", "reason"],
        {(name, reason): tokens for name, c in counts for reason, tokens in c.tokens_discarded.items()},
    )
    yield _metric(
        "last_row_timestamp_seconds",
        "When the newest stored row was generated, as Unix time.",
        ["dataset"],
        {(name,): one.last_ms / 1000 for name, one in status.inventories.items() if one.last_ms},
    )


def _metric(name: str, meaning: str, labels: Sequence[str], values: Mapping[tuple[str, ...], float]) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    metric = kind(f"eagle3_{name}", meaning, labels=labels)
    for key, value in values.items():
        metric.add_metric(list(map(str, key)), value)
    return metric
