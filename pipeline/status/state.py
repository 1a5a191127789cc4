"""Read the state of a job from its files and its runs' heartbeats, for `status`, the metrics and the Python API."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from pipeline.core.config import Dataset
from pipeline.core.errors import PipelineError
from pipeline.core.records import State
from pipeline.core.text import command_line, one_line
from pipeline.planning.counts import Counts, count, count_to_generate, has_bad_plan
from pipeline.planning.plan import differences, read_plan
from pipeline.status.forecast import Forecast, forecast
from pipeline.status.rates import rates_of
from pipeline.store.heartbeat import Beat, read_beats
from pipeline.store.inventory import Inventory, take_inventory
from pipeline.store.layout import Folder
from pipeline.store.opening import chosen_folders

RESUME = "Run the same `pipeline.run` command again to go on."


@dataclass(frozen=True)
class JobState:
    state: State
    message: str  # one line

    @property
    def is_healthy(self) -> bool:
        return self.state in (State.RUNNING, State.FINISHED)


@dataclass(frozen=True)
class Status:
    out: Path
    verdict: JobState
    beats: list[Beat]
    inventories: dict[str, Inventory]
    counts: dict[str, Counts]
    beyond: dict[str, int]  # how many conversations no run has asked for yet; 0 for a dataset that was never run

    def forecast(self) -> Forecast:
        return forecast(self.out, self.inventories, self.counts, self.beyond)

    def as_json(self) -> dict[str, Any]:
        outlook = self.forecast()
        rates = rates_of(self.counts, outlook)
        return {
            "state": str(self.verdict.state),
            "message": self.verdict.message,
            "datasets": {name: asdict(counts) | asdict(rates[name]) for name, counts in self.counts.items()},
            "forecast": asdict(outlook),
            "servers": servers_of(self.beats),
        }


def read_status(
    out: Path, names: Sequence[str] | None = None, config: Mapping[str, Dataset] | None = None, more: Sequence[str] = ()
) -> Status:
    """Read the status of the datasets that `names` chooses, or of all datasets in OUT.

    Everything that `config` asks for counts as work that is left. Datasets in `more` that OUT does not have yet are
    only mentioned, and do not keep the job from being finished.
    """
    folders, configured = chosen_folders(out, names), config or {}
    inventories = {folder.name: take_inventory(folder) for folder in folders}
    counts, beyond, additions = {}, {}, []
    for folder in folders:
        name, dataset = folder.name, configured.get(folder.name)
        if has_bad_plan(folder, inventories[name]):
            raise PipelineError(
                f"The plan in {one_line(folder.path)} is damaged or missing, so it is not known how many prompts are "
                "pending. Repeat your `run` command, which draws the plan again and keeps the stored rows."
            )
        counts[name] = count(folder, inventories[name])
        beyond[name] = max(count_to_generate(folder, inventories[name], dataset) - counts[name].pending, 0)
        if dataset and (changed := _changes_to_plan(folder, dataset)):
            additions.append(f"a new plan of {name} ({changed})")
        elif beyond[name]:
            additions.append(f"{beyond[name]:,} conversations of {name}")
    for name in (*configured, *more):
        if name not in counts:
            beyond[name] = 0
            additions.append(f"the dataset {name}")
    beats = read_beats(out)
    # A dataset's locks show whether a run is writing it. A heartbeat does not name its run's datasets, so it counts
    # only when the question is about all of OUT.
    is_going = any(c.running for c in counts.values()) or (not names and any(beat.is_alive for beat in beats))
    has_work = any(_has_work(folder, counts[folder.name]) for folder in folders)
    added = one_line(", ".join(additions))
    verdict = _while_going(beats, has_work) if is_going else _at_rest(beats, has_work, added, config is not None)
    lost = [shard for inventory in inventories.values() for shard in inventory.lost]
    if lost and not is_going:
        found = f"{len(lost):,} shards are missing or damaged, such as {one_line(lost[0])}."
        verdict = JobState(State.STOPPED, f"{found} Run `{one_line(command_line('validate', out))}`.")
    return Status(out, verdict, beats, inventories, counts, beyond)


def servers_of(beats: Sequence[Beat]) -> list[dict[str, Any]]:
    """Return an entry for each server of each live run. Ranks on different nodes may use the same URL."""
    return [
        {
            "url": one.url,
            "phase": str(one.phase),
            "in_flight": one.in_flight,
            "rank": beat.share.rank,
            "host": beat.host,
        }
        for beat in beats
        if beat.is_alive
        for one in beat.servers
    ]


def _changes_to_plan(folder: Folder, dataset: Dataset) -> str:
    if not (plan := read_plan(folder.path)):
        return "it has none yet"
    return "; ".join(differences(plan, dataset))


def _has_work(folder: Folder, counts: Counts) -> bool:
    """Return whether a dataset has conversations to generate or to seal, or has not been planned yet."""
    plan = read_plan(folder.path)
    return bool(counts.pending or counts.unsealed or not (counts.planned or (plan and plan.planned)))


def trouble_in(beats: Sequence[Beat]) -> JobState | None:
    """Return the state of the first live run that makes no progress, or None if there is no such run.

    One stuck rank holds up the whole job, because no other rank takes over its prompts.
    """
    for beat in beats:
        if beat.is_alive and beat.is_stale:
            silence = f"has given no sign of life for {_duration(beat.age)}"
            return JobState(State.STALLED, f"{_who(beat)} {silence}. It is frozen, or cannot write to its disk.")
        if beat.is_alive and beat.state in (State.PAUSED, State.STALLED):
            return JobState(beat.state, f"{_who(beat)} is {beat.state}: {_last_message(beat)}")
    return None


def _at_rest(beats: Sequence[Beat], has_work: bool, added: str, is_configured: bool) -> JobState:
    """Return the state when no run is going. `added` describes the work that no run has asked for yet."""
    adds = [f"The config adds {added}."] if added and is_configured else []
    if has_work:
        ended = [_how_it_ended(beat) for beat in beats if not beat.is_alive]
        return JobState(State.STOPPED, " ".join(["No run is going.", *ended[-1:], *adds, RESUME]))
    if adds:
        return JobState(State.STOPPED, f"No run is going. {adds[0]} Run `pipeline.run` with it.")
    if added:
        return JobState(State.FINISHED, f"What runs have asked for is done. The whole job adds {added}.")
    return JobState(State.FINISHED, "Nothing is pending.")


def _while_going(beats: Sequence[Beat], has_work: bool) -> JobState:
    if trouble := trouble_in(beats):
        return trouble
    lost_ranks = [beat for beat in beats if not beat.is_alive and beat.share.world_size > 1]
    if lost_ranks and has_work:
        return JobState(State.STALLED, f"{_how_it_ended(lost_ranks[0])} Its prompts wait until it is started again.")
    return JobState(State.RUNNING, "A run is going.")


def _who(beat: Beat) -> str:
    name = f"Rank {beat.share.rank} of {beat.share.world_size}" if beat.share.world_size > 1 else "The run"
    return f"{name} (process {beat.pid} on {one_line(beat.host)})"


def _last_message(beat: Beat) -> str:
    return one_line(" ".join(beat.message.split()))


def _how_it_ended(beat: Beat) -> str:
    if beat.state == State.STOPPED:
        return f"{_who(beat)} stopped {_duration(beat.age)} ago: {_last_message(beat)}"
    return f"{_who(beat)} was killed {_duration(beat.age)} ago, or this is a copy of its OUT."


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=max(round(seconds), 0)))
