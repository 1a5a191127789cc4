"""What a run says when it ends."""

from pipeline.core.records import Reason
from pipeline.core.text import command_line, counted, table
from pipeline.generate.job import Job, Work
from pipeline.progress.counts import Counts
from pipeline.rules import checks

ALARMING_SHARE = 0.01  # of rejected prompts


def summarise(job: Job, work: Work, counts: dict[str, Counts], seconds: float) -> str:
    lines = [*_alarm(work), *_of_this_run(work, seconds)] if work.received or work.finished else []
    if not work.total and not work.received and not any(c.pending for c in counts.values()):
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


def _alarm(work: Work) -> list[str]:
    rejected = work.rejected.total()
    if rejected <= ALARMING_SHARE * work.finished:
        return []
    reason = work.rejected.most_common(1)[0][0]
    meaning = f": {checks.MEANINGS[Reason(reason)]}" if reason in checks.MEANINGS else ""
    share = rejected / work.finished
    return [f"Warning: {share:.1%} of this run's prompts were rejected ({rejected:,}), most for {reason}{meaning}.", ""]


def _of_this_run(work: Work, seconds: float) -> list[str]:
    early = {ending: number for ending, number in work.endings.items() if ending != "complete"}
    return [
        f"This run: {work.received:,} tokens in {seconds:,.0f} s ({work.received / seconds:,.0f} tokens/s)",
        f"  kept         {work.kept:,} prompts, {work.rows:,} rows",
        f"  truncated    {work.truncated:,} rows",
        f"  ended early  {_by_reason(early)}",
        f"  retried      {_by_reason(work.retried)}",
        f"  rejected     {_by_reason(work.rejected)}",
        f"  discarded    {_by_reason(work.discarded, ' tokens')}",
    ]


def _by_reason(counts: dict[str, int], unit: str = "") -> str:
    return f"{sum(counts.values()):,}{unit} ({counted(counts)})" if counts else f"0{unit}"
