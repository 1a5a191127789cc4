"""Lay out what `status` prints: the counts, the forecast and the job's state."""

from collections.abc import Callable, Mapping, Sequence

from pipeline.core.text import counted, one_line, table
from pipeline.planning.counts import Counts
from pipeline.status.forecast import Estimate, Forecast, Needs
from pipeline.status.rates import Rates, rates_of
from pipeline.status.state import Status

COUNTS = ("dataset", "planned", "done", "rejected", "pending", "rows", "tokens", "reasoning", "truncated", "tokens/s")
NEEDS = ("dataset", "conversations", "tokens", "loss share", "hours", "disk")


def describe(status: Status) -> str:
    forecast, counts = status.forecast(), status.counts
    parts = (_progress(counts, rates_of(counts, forecast)), _outlook(forecast, counts), status.verdict.message)
    return "\n\n".join(filter(None, parts))


def _progress(counts: Mapping[str, Counts], rates: Mapping[str, Rates]) -> str:
    """Return the table of counts, followed by notes on what was rejected, cut short or discarded."""
    speeds = {name: own.tokens_per_second or 0 for name, own in rates.items()}
    rows = [_counts_row(name, [c], speeds[name]) for name, c in counts.items()]
    if len(rows) > 1:
        rows.append(_counts_row("total", list(counts.values()), sum(speeds.values())))
    notes = [f"{one_line(name)} {note}" for name, c in counts.items() for note in _notes(c)]
    return "\n".join([table(COUNTS, rows), "", *notes]).rstrip()


def _counts_row(name: str, parts: Sequence[Counts], speed: float) -> tuple[object, ...]:
    return (
        name,
        sum(c.planned for c in parts),
        sum(c.done for c in parts),
        sum(c.rejected for c in parts),
        sum(c.pending for c in parts),
        sum(c.rows for c in parts),
        sum(c.completion_tokens for c in parts),
        _reasoning_share(parts),
        sum(c.truncated for c in parts),
        round(speed) if speed else "-",
    )


def _reasoning_share(parts: Sequence[Counts]) -> str:
    known = [(c.reasoning_share, c.completion_tokens) for c in parts if c.reasoning_share is not None]
    tokens = sum(weight for _, weight in known)
    return f"{sum(share * weight for share, weight in known) / tokens:.0%}" if tokens else "-"


def _notes(c: Counts) -> list[str]:
    early = {ending: number for ending, number in c.endings.items() if ending != "complete"}
    found = {"rejected": c.reasons, "ended early": early, "tokens discarded": c.tokens_discarded}
    notes = [f"{label}: {one_line(counted(numbers))}" for label, numbers in found.items() if numbers]
    if c.retokenized:
        notes.append(f"retokenized: {c.retokenized:,} rows, whose ids were made from another tool's text")
    if c.logged:
        notes.append(f"logged: {c.logged:,} rows, which were taken from a server's request log")
    if c.superseded:
        notes.append(f"superseded: {c.superseded:,} stored conversations, whose prompts have left the plan")
    if c.withheld:
        notes.append(withheld_note(c))
    return notes


def withheld_note(counts: Counts) -> str:
    return (
        f"withheld: {counts.withheld:,} stored conversations, which are excluded or hold a secret, so a trainer does "
        "not load them"
    )


def _outlook(forecast: Forecast, counts: Mapping[str, Counts]) -> str:
    """Return the forecast as text, or an empty string if the whole job is done or there is no forecast yet."""
    total = forecast.total
    if not total:
        return ""
    own = [counts[name] for name in forecast.datasets]
    if total.conversations == sum(c.done + c.rejected for c in own):
        return _left_out(forecast, "Not started")
    rows = [_needs_row(name, needs) for name, needs in forecast.datasets.items()]
    if len(rows) > 1:
        rows.append(_needs_row("total", total))
    lines = [f"Forecast for the whole job, from {total.sampled:,} conversations, with 90% ranges:", table(NEEDS, rows)]
    lines.append(_left_out(forecast, "Left out, because too few of their conversations have ended"))
    if total.unfinished:
        lines.append(f"The sample includes {total.unfinished:,} unfinished conversations, whose lengths are estimated.")
    if total.hours_left and forecast.tokens_per_second:
        speed = f"{forecast.tokens_per_second:,.0f} tokens/s"
        lines.append(f"Hours left: {_with_range(total.hours_left, _plain)}, at the last run's best speed of {speed}.")
        if sum(c.planned for c in own) < total.conversations:
            lines.append(
                "A trial with --limit may not fill the server. The whole job then takes fewer hours than this."
            )
    return "\n".join(filter(None, lines))


def _left_out(forecast: Forecast, label: str) -> str:
    return f"{label}: {', '.join(map(one_line, forecast.not_sampled))}." if forecast.not_sampled else ""


def _needs_row(name: str, needs: Needs) -> tuple[object, ...]:
    return (
        name,
        needs.conversations,
        _with_range(needs.tokens, _tokens),
        f"{needs.loss_share:.0%}",
        _with_range(needs.hours, _plain) if needs.hours else "-",
        _with_range(needs.disk_bytes, _bytes),
    )


def _with_range(estimate: Estimate, shown: Callable[[float], str]) -> str:
    expected, low, high = shown(estimate.expected), shown(estimate.low), shown(estimate.high)
    return expected if low == high else f"{expected} ({low} to {high})"


def _plain(value: float) -> str:
    """Format a number with two significant digits, because a forecast is no more precise than that."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.0f}" if rounded >= 10 else f"{rounded:.4f}".rstrip("0").rstrip(".")


def _tokens(value: float) -> str:
    return _in_thousands(value, ("", "K", "M", "B"))


def _bytes(value: float) -> str:
    return _in_thousands(value, (" B", " kB", " MB", " GB", " TB"))


def _in_thousands(value: float, units: tuple[str, ...]) -> str:
    for unit in units[:-1]:
        if value < 995:
            return _plain(value) + unit
        value /= 1000
    return _plain(value) + units[-1]
