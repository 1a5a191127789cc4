"""The numbers behind the report's bar charts. The template draws them."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

LENGTH_BINS = 32
TIME_BINS = 120


@dataclass(frozen=True)
class ChartBar:
    value: float
    label: str


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    bars: list[ChartBar]
    left: str = ""  # `left` and `right` are the labels at the two ends of the x axis
    right: str = ""


def histogram(title: str, lengths: NDArray[Any]) -> Chart:
    """Return a histogram of lengths.

    The last bin takes everything past the 99th percentile, so that one very long row does not squeeze the other bins.
    """
    if not len(lengths):
        return Chart(title, "not known", [])
    median, p99 = np.percentile(lengths, [50, 99]).round().astype(int)
    last = LENGTH_BINS - 1
    step = int(p99) // last + 1
    counts = np.bincount(np.minimum(lengths // step, last), minlength=LENGTH_BINS)
    spans = [f"{n * step:,} to {(n + 1) * step - 1:,}" for n in range(last)] + [f"{last * step:,} or more"]
    bars = [ChartBar(count, f"{span} tokens: {count:,} rows") for count, span in zip(counts, spans, strict=True)]
    return Chart(title, f"median {median:,}, p99 {p99:,}, longest {lengths.max():,}", bars, "0", f"{spans[-1]} tokens")


def throughput(times_ms: NDArray[Any], tokens: NDArray[Any]) -> Chart:
    """Return a chart of stored tokens per second over time, from each row's time and output tokens."""
    start, end = int(times_ms.min()), int(times_ms.max())
    step_ms = max((end - start) // TIME_BINS + 1, 1000)
    rates = np.bincount((times_ms - start) // step_ms, tokens) * 1000 / step_ms
    bars = [ChartBar(rate, f"{_clock(start + n * step_ms)}: {rate:,.0f} tokens/s") for n, rate in enumerate(rates)]
    note = f"peak {rates.max():,.0f}, in steps of {step_ms / 1000:,.0f} s"
    return Chart("Stored tokens per second", note, bars, _clock(start), _clock(end))


def _clock(ms: int) -> str:
    return datetime.fromtimestamp(ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
