"""The text that `measure` prints."""

from collections.abc import Mapping

from pipeline.core.text import counted, one_line, table
from pipeline.measure.acceptance import Acceptance
from pipeline.measure.comparison import verdict
from pipeline.measure.results import Comparison, Results

NEAR_ONE = """\
Almost no draft is accepted, so the drafter is probably mis-converted. Check that:
  - the served folder is from `python -m pipeline.convert`, which translates {settings};
  - SGLang is 0.5.23 or later;
  - the server has the model, the chat template and the thinking mode that the drafter was trained for;
  - the trainer's own validation accuracy was well above zero, and the prompts are no longer than its rows."""
VERDICTS = {"better": "better", "worse": "worse", "unclear": "no clear difference"}


def describe(results: Results) -> str:
    """Return the summary of a measurement, for the terminal."""
    if not results.has_drafter:
        return (
            f"This server has no drafter, so only its speed was measured: {_speed(results)}.\n"
            "Give this result to --against when you measure a drafter with the same prompts and --concurrency."
        )
    groups = {"dataset": results.datasets, "context at mid-reply": results.contexts, "part": results.parts}
    paragraphs = [
        _headline(results),
        *(_table(title, group) for title, group in groups.items() if group),
        _positions(results),
        _against(results, results.against) if results.against else "",
        _weakest(results),
        _diagnosis(results),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _diagnosis(results: Results) -> str:
    """Return the causes of a low result, or an empty string if none was found."""
    causes = "".join(f"\n  - {cause}" for cause in results.causes.values())
    near_one = NEAR_ONE.format(settings=results.likely_mistakes or "the layer ids and the other settings of the config")
    paragraphs = [causes and f"What holds this drafter back:{causes}", near_one if results.near_one else ""]
    return "\n\n".join(filter(None, paragraphs))


def _positions(results: Results) -> str:
    rows = [
        [number, f"{position.accepted:.1%}", "-" if position.when_reached is None else f"{position.when_reached:.1%}"]
        for number, position in enumerate(results.positions, start=1)
    ]
    return table(["draft", "accepted", "when reached"], rows) if rows else ""


def _against(results: Results, found: Comparison) -> str:
    other = one_line(found.drafter.path or "the earlier drafter") if found.has_drafter else "no drafter"
    lines = [f"Against {other}, on {found.prompts:,} prompts:", f"  acceptance length: {found}"]
    if len(found.datasets) > 1:
        for name, of_dataset in found.datasets.items():
            by_acceptance = f", {VERDICTS[verdict(of_dataset.interval, 0)]}" if found.decided_by != "speed_up" else ""
            lines.append(f"    {one_line(name)}: {of_dataset}{by_acceptance}")
    return "\n".join([*lines, f"  {speed_comparison(results, found)}", decision(found)])


def speed_comparison(results: Results, found: Comparison) -> str:
    if not found.speed_up:
        return f"tokens a second: not compared, as the other result is not at --concurrency {results.concurrency}"
    interval = " (95% interval {:.2f} to {:.2f})".format(*found.speed_up_interval) if found.speed_up_interval else ""
    return f"tokens a second: {found.speed_up:.2f}x{interval}"


def decision(found: Comparison) -> str:
    outcome = VERDICTS[found.verdict].capitalize()
    if found.decided_by == "accept_length":
        return f"{outcome}. The acceptance length decides, because the two drafters have the same depth and size."
    why = (
        "a deeper or larger drafter accepts more tokens but takes longer"
        if found.has_drafter
        else "drafting takes time"
    )
    if not found.speed_up:
        return f"No verdict. The speed decides, because {why}. Measure both with the same --concurrency."
    return f"{outcome}. The speed decides, because {why}."


def _speed(results: Results) -> str:
    return f"{results.tokens_per_second:,.1f} tokens/s for each request, with up to {results.concurrency:,} in flight"


def _interval(found: Acceptance) -> str:
    return "{:.2f} to {:.2f}".format(*found.interval) if found.interval else "-"


def _headline(results: Results) -> str:
    most = f" of at most {results.draft_tokens}" if results.draft_tokens else ""
    interval = f"95% interval {_interval(results)}, " if results.interval else ""
    replies = f"{results.replies:,} {'reply' if results.replies == 1 else 'replies'}"
    lines = [f"Acceptance length {results.accept_length:.2f}{most} ({interval}{replies})."]
    if results.left_out:
        lines.append(
            f"Left out, because the server refused the prompt or the reply broke a rule: {counted(results.left_out)}."
        )
    speed = _speed(results)
    if results.speed_up:
        without = f"{results.baseline_tokens_per_second:,.1f}"
        lines.append(f"Speed-up {results.speed_up:.2f}x: {speed}, against {without} with no drafter.")
    else:
        lines.append(f"{speed}. For the speed-up, pass --baseline URL, or --against a result with no drafter.")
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
