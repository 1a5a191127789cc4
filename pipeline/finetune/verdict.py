"""The report with which a round ends: the gain with its interval, and which drafter to serve."""

from collections.abc import Iterator, Mapping

from pipeline.core import files
from pipeline.core.text import one_line, table
from pipeline.finetune.plan import Plan
from pipeline.finetune.servers import Servers
from pipeline.finetune.work import Work
from pipeline.measure.acceptance import Acceptance, Difference
from pipeline.measure.printout import decision, speed_comparison
from pipeline.measure.results import Results, read_results


def write_report(plan: Plan, work: Work, servers: Servers) -> str:
    """Write the report on the two measurements into the round's folder, and return it."""
    before, after = (read_results(path, "the measurement") for path in (work.before, work.after))
    assert after.against
    lines = [*_figures(before, after), ""]
    lines += [f"What holds the new drafter back: {cause}" for cause in after.causes.values()]
    if work.states.exists():
        lines.append(f"The hidden states are needed only to train again. To free their disk, delete {work.states}.")
    if after.against.verdict == "better":
        command = servers.command(plan.model, plan.context, work.drafter)
        return _saved(
            work, [*lines, "", "Verdict: the new drafter is better. Serve it with:", f"  {one_line(command)}"]
        )
    found = "is worse" if after.against.verdict == "worse" else "is not clearly better"
    return _saved(work, [*lines, "", *_keep_the_old(plan, servers, found)])


def write_refusal(plan: Plan, work: Work, servers: Servers, problem: str) -> str:
    """Write the report of a round whose drafter cannot be served, and return it. `problem` is what `convert` said."""
    again = (
        f"To train again on the same hidden states, delete {work.checkpoints} and run `finetune` with other "
        "--train-flags."
    )
    return _saved(work, [problem, again, "", *_keep_the_old(plan, servers, "cannot be served")])


def _keep_the_old(plan: Plan, servers: Servers, found: str) -> list[str]:
    advice = "Keep the old drafter" if plan.old_drafter else "Keep serving with no drafter"
    command = servers.command(plan.model, plan.context, plan.old_drafter)
    return [f"Verdict: the new drafter {found}. {advice}:", f"  {one_line(command)}"]


def _saved(work: Work, lines: list[str]) -> str:
    text = "\n".join(lines)
    with files.replacing(work.report) as file:
        file.write(f"{text}\n".encode(errors="replace"))
    return text


def _figures(before: Results, after: Results) -> Iterator[str]:
    found = after.against
    assert found
    yield "Acceptance length on the held-out prompts:"
    rows = [
        *_rows("", {"overall": before}, {"overall": after}, {"overall": found}),
        *_rows("dataset ", before.datasets, after.datasets, found.datasets),
        *_rows("context of ", before.prompt_lengths, after.prompt_lengths, found.prompt_lengths),
    ]
    yield table(["", "prompts", "before", "after", "gain", "95% interval of the gain"], rows)
    yield ""
    yield speed_comparison(after, found).capitalize() + "."
    yield decision(found)


def _rows(
    prefix: str, before: Mapping[str, Acceptance], after: Mapping[str, Acceptance], gains: Mapping[str, Difference]
) -> Iterator[list[object]]:
    for name in filter(gains.__contains__, after):
        old, gain = before[name].accept_length, gains[name]
        interval = "{:+.1%} to {:+.1%}".format(*(end / old for end in gain.interval)) if gain.interval else "-"
        figures = [f"{old:.2f}", f"{after[name].accept_length:.2f}", f"{gain.relative:+.1%}", interval]
        yield [prefix + name, gain.prompts, *figures]
