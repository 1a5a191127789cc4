"""What `measure` prints."""

from collections.abc import Mapping

from pipeline.core.text import counted, one_line, table
from pipeline.drafter.acceptance import Acceptance
from pipeline.drafter.results import Results

NEAR_ONE = """\
Almost no draft is accepted, so the drafter is probably mis-converted. Check that:
  - the served folder is from `python -m pipeline.convert`, which shifts the layer ids and keeps the norm flags;
  - SGLang is 0.5.23 or later: 0.5.9 ignores the norm flags;
  - the server has the model, the chat template and the thinking mode that the drafter was trained for;
  - the trainer's own validation accuracy was well above zero, and the prompts are no longer than its rows."""


def describe(results: Results, concurrency: int) -> str:
    groups = {"dataset": results.datasets, "prompt tokens": results.prompt_lengths, "part": results.parts}
    paragraphs = [
        _headline(results, concurrency),
        *(_table(title, group) for title, group in groups.items() if group),
        NEAR_ONE if results.is_near_one else "",
        _weakest(results),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _interval(found: Acceptance) -> str:
    return "{:.2f} to {:.2f}".format(*found.interval) if found.interval else "-"


def _headline(results: Results, concurrency: int) -> str:
    overall = results.overall
    most = f" of at most {results.draft_tokens}" if results.draft_tokens else ""
    interval = f"95% interval {_interval(overall)}, " if overall.interval else ""
    replies = f"{overall.replies:,} {'reply' if overall.replies == 1 else 'replies'}"
    lines = [f"Acceptance length {overall.accept_length:.2f}{most} ({interval}{replies})."]
    if results.left_out:
        lines.append(f"Left out, as refused or breaking a rule: {counted(results.left_out)}.")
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
    if not results.weakest:
        return "No dataset is weaker than the rest." if len(results.datasets) > 1 else ""
    named = ", ".join(f"{one_line(name)} ({results.datasets[name].accept_length:.2f})" for name in results.weakest)
    interval = results.datasets[results.weakest[0]].interval
    if interval and interval[1] < results.overall.accept_length:
        return f"Weakest: {named}. Start there with the next data."
    return f"Weakest: {named}. The gap may be chance, so measure more prompts before acting on it."
