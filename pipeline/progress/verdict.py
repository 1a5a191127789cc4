"""What `status` says: the state of the job, from the runs' heartbeats, and the table of counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from pipeline.core.records import State
from pipeline.core.text import counted, one_line, table
from pipeline.progress.counts import Counts
from pipeline.store.heartbeat import Beat

HEADER = (
    *("dataset", "planned", "done", "rejected", "pending", "rows"),
    *("tokens", "reasoning", "truncated", "tokens/s", "left"),
)
RESUME = "Run the same `pipeline.run` command again to go on."


@dataclass(frozen=True)
class Verdict:
    state: State
    message: str  # one line

    @property
    def is_healthy(self) -> bool:
        return self.state in (State.RUNNING, State.FINISHED)


def trouble_in(beats: Sequence[Beat]) -> Verdict | None:
    """The first live run that makes no progress. One such rank is enough, since no other takes over its prompts."""
    for beat in beats:
        if beat.is_alive and beat.is_stale:
            silence = f"has given no sign of life for {_duration(beat.age)}"
            return Verdict(State.STALLED, f"{_who(beat)} {silence}. It is frozen, or cannot write to its disk.")
        if beat.is_alive and beat.state in (State.PAUSED, State.STALLED):
            return Verdict(beat.state, f"{_who(beat)} is {beat.state}: {_last_word(beat)}")
    return None


def judge(beats: Sequence[Beat], counts: Mapping[str, Counts], is_all_of_out: bool) -> Verdict:
    """A heartbeat does not say which datasets its run writes, and a run of an earlier release has none. Locks do."""
    is_going = any(c.running for c in counts.values()) or (is_all_of_out and any(beat.is_alive for beat in beats))
    has_work = any(c.pending or c.unsealed or not c.planned for c in counts.values())
    ended = [beat for beat in beats if not beat.is_alive]
    if not is_going:
        if not has_work:
            return Verdict(State.FINISHED, "Nothing is pending.")
        return Verdict(State.STOPPED, " ".join(["No run is going.", *map(_how_it_ended, ended[-1:]), RESUME]))
    if trouble := trouble_in(beats):
        return trouble
    lost_ranks = [beat for beat in ended if beat.share.world_size > 1]
    if lost_ranks and has_work:
        return Verdict(State.STALLED, f"{_how_it_ended(lost_ranks[0])} Its prompts wait until it is started again.")
    return Verdict(State.RUNNING, "A run is going.")


def _who(beat: Beat) -> str:
    name = f"Rank {beat.share.rank} of {beat.share.world_size}" if beat.share.world_size > 1 else "The run"
    return f"{name} (process {beat.pid} on {one_line(beat.host)})"


def _last_word(beat: Beat) -> str:
    return one_line(" ".join(beat.message.split()))


def _how_it_ended(beat: Beat) -> str:
    if beat.state == State.STOPPED:
        return f"{_who(beat)} stopped {_duration(beat.age)} ago: {_last_word(beat)}"
    return f"{_who(beat)} was killed {_duration(beat.age)} ago, or this is a copy of its OUT."


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))


def describe(counts: Mapping[str, Counts]) -> str:
    """The table, and under it what was rejected, cut short or thrown away."""
    rows = [_row(name, [c]) for name, c in counts.items()]
    if len(rows) > 1:
        rows.append(_row("total", list(counts.values())))
    notes = [f"{one_line(name)} {note}" for name, c in counts.items() for note in _notes(c)]
    return "\n".join([table(HEADER, rows), "", *notes]).rstrip()


def _row(name: str, parts: Sequence[Counts]) -> tuple[object, ...]:
    speed = _speed(parts)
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
        _time_left(parts),
    )


def _reasoning_share(parts: Sequence[Counts]) -> str:
    known = [(c.reasoning_share, c.completion_tokens) for c in parts if c.reasoning_share is not None]
    tokens = sum(weight for _, weight in known)
    return f"{sum(share * weight for share, weight in known) / tokens:.0%}" if tokens else "-"


def _speed(parts: Sequence[Counts]) -> float:
    """Datasets are generated side by side, so their speeds add up. Those that are finished no longer count."""
    at_work = [c for c in parts if c.pending or len(parts) == 1]
    return sum(c.tokens_per_second or 0 for c in at_work)


def _time_left(parts: Sequence[Counts]) -> str:
    seconds = [c.seconds_left for c in parts if c.pending]
    known = [value for value in seconds if value is not None]
    return _duration(max(known)) if known and len(known) == len(seconds) else "-"


def _notes(c: Counts) -> list[str]:
    early = {ending: number for ending, number in c.endings.items() if ending != "complete"}
    found = {"rejected": c.reasons, "ended early": early, "tokens discarded": c.tokens_discarded}
    notes = [f"{label}: {one_line(counted(numbers))}" for label, numbers in found.items() if numbers]
    if c.retokenized:
        notes.append(f"retokenized: {c.retokenized:,} rows, whose ids were made from another tool's text")
    return notes
