"""The text that `measure` prints."""

from collections.abc import Mapping

from pipeline.core.text import counted, one_line, table
from pipeline.measure.acceptance import Acceptance, Difference
from pipeline.measure.results import Comparison, Results

NEAR_ONE = """\
Almost no draft is accepted, so the drafter is probably mis-converted. Check that:
  - the served folder is from `python -m pipeline.convert`, which shifts the layer ids and keeps the norm flags;
  - SGLang is 0.5.23 or later: 0.5.9 ignores the norm flags;
  - the server has the model, the chat template and the thinking mode that the drafter was trained for;
  - the trainer's own validation accuracy was well above zero, and the prompts are no longer than its rows."""


def describe(results: Results, concurrency: int) -> str:
    """Return the summary of a measurement, for the terminal."""
    groups = {"dataset": results.datasets, "context at mid-reply": results.contexts, "part": results.parts}
    paragraphs = [
        _headline(results, concurrency),
        *(_table(title, group) for title, group in groups.items() if group),
        _positions(results),
        _against(results.against) if results.against else "",
        _weakest(results),
        _diagnosis(results),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _diagnosis(results: Results) -> str:
    """Return the causes of a low result, or an empty string if none was found."""
    causes = "".join(f"\n  - {cause}" for cause in results.causes.values())
    paragraphs = [causes and f"What holds this drafter back:{causes}", NEAR_ONE if results.near_one else ""]
    return "\n\n".join(filter(None, paragraphs))


def _positions(results: Results) -> str:
    rows = [
        [number, f"{position.accepted:.1%}", "-" if position.when_reached is None else f"{position.when_reached:.1%}"]
        for number, position in enumerate(results.positions, start=1)
    ]
    return table(["draft", "accepted", "when reached"], rows) if rows else ""


def _against(comparison: Comparison) -> str:
    other = one_line(comparison.drafter.path or "the earlier drafter")
    lines = [f"Against {other}, on {comparison.prompts:,} prompts: {comparison}. {_verdict(comparison).capitalize()}."]
    if len(comparison.datasets) > 1:
        lines += [f"  {one_line(name)}: {found}, {_verdict(found)}" for name, found in comparison.datasets.items()]
    return "\n".join(lines)


def _verdict(found: Difference) -> str:
    if not found.interval or found.interval[0] <= 0 <= found.interval[1]:
        return "no clear difference"
    return "better" if found.difference > 0 else "worse"


def _interval(found: Acceptance) -> str:
    return "{:.2f} to {:.2f}".format(*found.interval) if found.interval else "-"


def _headline(results: Results, concurrency: int) -> str:
    most = f" of at most {results.draft_tokens}" if results.draft_tokens else ""
    interval = f"95% interval {_interval(results)}, " if results.interval else ""
    replies = f"{results.replies:,} {'reply' if results.replies == 1 else 'replies'}"
    lines = [f"Acceptance length {results.accept_length:.2f}{most} ({interval}{replies})."]
    if results.left_out:
        lines.append(
            f"Left out, because the server refused the prompt or the reply broke a rule: {counted(results.left_out)}."
        )
    speed = f"{results.tokens_per_second:,.1f} tokens/s for each request, with up to {concurrency:,} in flight"
    if results.speed_up:
        without = f"{results.baseline_tokens_per_second:,.1f}"
        lines.append(f"Speed-up {results.speed_up:.2f}x: {speed}, against {without} with no drafter.")
    else:
        lines.append(f"{speed}. For the speed-up, pass --baseline URL.")
    return "\n".join(lines)


def _table(title: str, group: Mapping[str, Acceptance]) -> str:
    rows = [[name, found.replies, f"{found.accept_length:.2f}", _interval(found)] for name, found in group.items()]
    return table([title, "replies", "acceptance", "95% interval"], rows)


def _weakest(results: Results) -> str:
    if results.causes or results.near_one:  # more data would not help until those faults are fixed
        return ""
    if not results.weakest:
        return "No dataset is weaker than the rest." if len(results.datasets) > 1 else ""
    named = ", ".join(f"{one_line(name)} ({results.datasets[name].accept_length:.2f})" for name in results.weakest)
    interval = results.datasets[results.weakest[0]].interval
    if interval and interval[1] < results.accept_length:
        return f"Weakest: {named}. Generate more data of that kind first."
    return f"Weakest: {named}. The gap may be chance, so measure more prompts before acting on it."
