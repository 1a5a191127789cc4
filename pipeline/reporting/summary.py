"""What a run says when it ends."""

from pipeline.counts import Counts
from pipeline.generate.job import Job, Work
from pipeline.text import command_line, counted, table


def summarise(job: Job, work: Work, counts: dict[str, Counts], seconds: float) -> str:
    lines = _of_this_run(work, seconds) if work.rows or work.finished else []
    if not work.total:
        lines.append("Nothing was pending.")
    rows = [(name, c.planned, c.done, c.rejected, c.pending, c.rows, c.completion_tokens) for name, c in counts.items()]
    lines += ["", table(("dataset", "planned", "done", "rejected", "pending", "rows", "tokens"), rows), ""]
    for name, c in counts.items():
        if c.rejected:
            lines.append(f"Rejected: {counted(c.reasons)}. Read {job.out / name / 'rejects.jsonl'}.")
    if any(c.rejected for c in counts.values()):
        lines.append("To try the rejects again, add --retry-rejected.")
    if any(c.rows for c in counts.values()):
        lines += [f"The data is in {job.out}.", f"Next: {command_line('validate', job.out)}"]
    return "\n".join(lines).strip()


def _of_this_run(work: Work, seconds: float) -> list[str]:
    early = {ending: number for ending, number in work.endings.items() if ending != "complete"}
    return [
        f"This run: {work.tokens:,} tokens in {seconds:,.0f} s ({work.tokens / seconds:,.0f} tokens/s)",
        f"  kept         {work.kept:,} prompts, {work.rows:,} rows",
        f"  truncated    {work.truncated:,} rows",
        f"  ended early  {_by_reason(early)}",
        f"  retried      {_by_reason(work.retried)}",
        f"  rejected     {_by_reason(work.rejected)}",
    ]


def _by_reason(counts: dict[str, int]) -> str:
    return f"{sum(counts.values()):,} ({counted(counts)})" if counts else "0"
