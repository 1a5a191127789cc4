"""The forecast, as `status` prints it."""

from collections.abc import Callable, Mapping

from pipeline.core.text import one_line, table
from pipeline.progress.counts import Counts
from pipeline.progress.estimates import Estimate
from pipeline.progress.forecast import Forecast, Needs

HEADER = ("dataset", "conversations", "tokens", "loss share", "hours", "disk")


def describe(forecast: Forecast, counts: Mapping[str, Counts]) -> str:
    """Empty where the whole job is done."""
    total = forecast.total
    if not total:
        return ""
    own = [counts[name] for name in forecast.datasets]
    if total.conversations == sum(c.done + c.rejected for c in own):
        return _left_out(forecast, "Not started")
    rows = [_row(name, needs) for name, needs in forecast.datasets.items()]
    if len(rows) > 1:
        rows.append(_row("total", total))
    lines = [f"Forecast for the whole job, from {total.sampled:,} conversations, with 90% ranges:", table(HEADER, rows)]
    lines.append(_left_out(forecast, "Left out, because too few of their conversations have ended"))
    if total.unfinished:
        lines.append(f"It allows for {total.unfinished:,} unfinished conversations, whose lengths are guessed.")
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


def _row(name: str, needs: Needs) -> tuple[object, ...]:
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
    """Two significant digits, which is as much as a forecast has."""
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
