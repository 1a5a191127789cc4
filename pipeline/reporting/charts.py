"""Bar charts as inline SVG."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.reporting.markup import Html, tag

HEIGHT = 110
BINS = 32


def _bars(
    title: str, note: str, bars: Sequence[tuple[float, str]], ends: tuple[str, str], width: int, kind: str
) -> Html:
    step, top = width / len(bars), max(value for value, _ in bars) or 1
    heights = [max(HEIGHT * value / top, 1) if value else 0 for value, _ in bars]
    shapes = [
        tag(
            "rect",
            tag("title", label),
            x=f"{n * step:.1f}",
            y=f"{HEIGHT - height:.1f}",
            width=f"{step - 1:.1f}",
            height=f"{height:.1f}",
        )
        for n, (height, (_, label)) in enumerate(zip(heights, bars, strict=True))
    ]
    axis = [
        tag("line", x1=0, x2=width, y1=HEIGHT, y2=HEIGHT),
        tag("text", ends[0], x=0, y=HEIGHT + 15),
        tag("text", ends[1], x=width, y=HEIGHT + 15, text_anchor="end"),
    ]
    picture = tag(
        "svg", *shapes, *axis, viewBox=f"0 0 {width} {HEIGHT + 20}", role="img", aria_label=f"{title}: {note}"
    )
    return tag("figure", tag("figcaption", tag("b", title), tag("span", note)), picture, class_=kind)


def histogram(title: str, lengths: NDArray[Any]) -> Html:
    if not len(lengths):
        return tag("figure", tag("figcaption", tag("b", title), tag("span", "not known")))
    median, p99 = np.percentile(lengths, [50, 99]).round().astype(int)
    step = int(p99) // (BINS - 1) + 1
    counts = np.bincount(np.minimum(lengths // step, BINS - 1), minlength=BINS)
    spans = [*(f"{n * step:,} to {(n + 1) * step - 1:,}" for n in range(BINS - 1)), f"{(BINS - 1) * step:,} or more"]
    bars = [(count, f"{span} tokens: {count:,} rows") for count, span in zip(counts, spans, strict=True)]
    note = f"median {median:,}, p99 {p99:,}, longest {lengths.max():,}"
    return _bars(title, note, bars, ("0", f"{spans[-1]} tokens"), 320, title.lower())


def throughput(times_ms: NDArray[Any], tokens: NDArray[Any]) -> Html:
    start, span = int(times_ms.min()), int(np.ptp(times_ms))
    step = max(span // 120 + 1, 1000)
    rates = np.bincount((times_ms - start) // step, tokens) * 1000 / step

    def clock(ms: int) -> str:
        return datetime.fromtimestamp(ms / 1000, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")

    bars = [(rate, f"{clock(start + n * step)}: {rate:,.0f} tokens/s") for n, rate in enumerate(rates)]
    note = f"peak {rates.max():,.0f}, in steps of {step / 1000:,.0f} s"
    return _bars("Stored tokens per second", note, bars, (clock(start), clock(start + span)), 1000, "prompt")
