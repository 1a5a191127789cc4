"""The summary that a run prints when it ends."""

from pipeline.client.load import MORE_KV
from pipeline.core.records import Reason
from pipeline.core.text import command_line, counted, table
from pipeline.planning.counts import Counts
from pipeline.rules import checks
from pipeline.run import samples
from pipeline.run.job import Job, RunStats
from pipeline.scheduling.concurrency import Bottleneck

ALARMING_SHARE = 0.01  # the summary starts with a warning if a larger share of the prompts was rejected
_CURES = {
    Bottleneck.KV_POOL: MORE_KV,
    Bottleneck.SLOTS: "Raise --max-running-requests.",
    Bottleneck.SERVER: "`doctor` on SGLang's own URL shows its limits.",
    Bottleneck.CLIENT: "Split the job with --rank and --world-size.",
    Bottleneck.CONCURRENCY: "Raise --concurrency, or leave it at auto.",
    Bottleneck.WORK: "",
}


def summarise(job: Job, stats: RunStats, counts: dict[str, Counts], seconds: float) -> str:
    has_worked = stats.received or stats.finished
    lines = [*_alarm(stats), *samples.warning(stats), *_of_this_run(stats, seconds)] if has_worked else []
    if not stats.total and not stats.received and not any(c.pending for c in counts.values()):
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


def _alarm(stats: RunStats) -> list[str]:
    rejected = stats.rejected.total()
    if rejected <= ALARMING_SHARE * stats.finished:
        return []
    reason = stats.rejected.most_common(1)[0][0]
    meaning = f": {checks.MEANINGS[Reason(reason)]}" if reason in checks.MEANINGS else ""
    share = rejected / stats.finished
    return [f"Warning: {share:.1%} of this run's prompts were rejected ({rejected:,}), most for {reason}{meaning}.", ""]


def _of_this_run(stats: RunStats, seconds: float) -> list[str]:
    early = {ending: number for ending, number in stats.endings.items() if ending != "complete"}
    inexact = stats.inexact_results
    return [
        f"This run: {stats.received:,} tokens in {seconds:,.0f} s ({stats.received / seconds:,.0f} tokens/s)",
        f"  kept         {stats.kept:,} prompts, {stats.rows:,} rows",
        f"  truncated    {stats.truncated:,} rows",
        f"  ended early  {_by_reason(early)}",
        f"  retried      {_by_reason(stats.retried)}",
        f"  rejected     {_by_reason(stats.rejected)}",
        f"  discarded    {_by_reason(stats.discarded, ' tokens')}",
        *([f"  set aside    {_by_reason(stats.set_aside)}, for a last try in the next run"] if stats.set_aside else []),
        *([f"  tool results {inexact:,} went to a call with other arguments than the source's"] if inexact else []),
        *_held_by(stats),
    ]


def _held_by(stats: RunStats) -> list[str]:
    if not stats.bottlenecks:
        return []
    ((limit, ticks),) = stats.bottlenecks.most_common(1)
    share = ticks / stats.bottlenecks.total()
    return [f"  held by      {limit}, {share:.0%} of the time. {_CURES[Bottleneck(limit)]}".rstrip()]


def _by_reason(counts: dict[str, int], unit: str = "") -> str:
    return f"{sum(counts.values()):,}{unit} ({counted(counts)})" if counts else f"0{unit}"
