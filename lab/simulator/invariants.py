"""Play one scenario, repeating the `run` command until the job is done, and check the invariants."""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lab.simulator import rows, waste
from lab.simulator.network import SimulatedServer
from lab.simulator.scenario import CONTINUING, HANGS, OF_THE_JOB, Scenario, Stage
from lab.simulator.simulation import KILLED, Outcome, Simulation
from lab.standin.engine import PROBE_TOKENS
from pipeline.planning.counts import count, tokens_kept
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_discarded
from pipeline.store.unfinished import read_unfinished

GRACE = 30
CLOSING_SECONDS = 1.1  # how long a run may take to exit once --grace has passed
LONGEST_FREE_SLOT = 15  # seconds for which a server may have a free slot while work is waiting
# Seconds within which the run must report a hang. On routes where a hung server looks the same as a full server, the
# run gets four times --silence more.
LONGEST_UNTOLD_HANG = 150
MOST_RUNS = 40
LONGEST_RUN = 12 * 3600  # seconds


@dataclass(frozen=True)
class Result:
    exits: list[int]
    unlucky: int  # good turns that were rejected while a server failed half of its requests at random
    wasted: int  # tokens that the servers generated for the job's prompts, and that are in no row
    allowed_waste: int


def play(scenario: Scenario, folder: Path, show: Callable[[object], object] = print) -> Result:
    """Run the scenario's job to its end. Raise AssertionError for the first invariant that is broken."""
    show(scenario)
    (folder / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in scenario.rows()))
    stage, dataset, outcomes = Stage(scenario), Folder(folder / "out", "d"), list[Outcome]()
    recent, in_flight, allowed_losses = waste.RecentTokens(stage.servers), [0] * len(stage.servers), list[int]()
    with Simulation(dataset.out, *stage.servers) as simulation:
        stage.schedule(simulation)
        simulation.before_kill = lambda: allowed_losses.append(recent.most_lost_by_kill(scenario))
        simulation.start(_keep_books(stage, recent, in_flight))
        for number in range(len(stage.servers)):
            simulation.start(_watch_slots(scenario, stage, simulation, number))
            simulation.start(_watch_hangs(scenario, stage, simulation, number))
        while not outcomes or outcomes[-1].code or count(dataset).pending:
            assert len(outcomes) < MOST_RUNS, f"the job does not finish:\n{outcomes[-1].err}"
            (folder / "config.json").write_text(json.dumps(scenario.config(len(outcomes))))
            budget = ("--token-budget", scenario.token_budget) if scenario.token_budget and not outcomes else ()
            before, aborted = _tokens_in(dataset), _aborted(stage)
            # When the variants change, earlier runs' unfinished replies become useless. Do not blame a kill for that
            # loss.
            outdated = _unfinished_tokens(dataset) if len(scenario.shares) > 1 else 0
            stage.on_new_run()
            outcome = simulation.run("--config", folder / "config.json", *scenario.flags, *budget, limit=LONGEST_RUN)
            outcomes.append(outcome)
            show(f"{outcome.err}{outcome.out}Exit {outcome.code}, at {simulation.now:,.0f} s.\n")
            _check_exit_code(stage, simulation, outcome, dataset, scenario.token_budget if budget else None)
            _check_tokens(
                outcome, _tokens_in(dataset) - before, allowed_losses.pop() + outdated if allowed_losses else 0
            )
            if not scenario.faults and not scenario.bad_prompts:
                was_stopped = bool(budget) or simulation.signalled_at is not None
                _check_no_harm(scenario, outcome, 0 if was_stopped else _aborted(stage) - aborted)
            simulation.wait(60 if outcome.code in (1, 2, 3) else 1)
    unlucky = rows.check_rejects(scenario, dataset)
    wasted = _generated_for_the_job(stage) - rows.check_rows(scenario, dataset, unlucky)
    rows.check_validate_passes(dataset.out)
    allowed = waste.most_waste(scenario, in_flight, stops=len(outcomes) - 1)
    was_moved = len(stage.servers) > 1 and any("Silent" in outcome.err for outcome in outcomes)
    allowed += waste.INTERRUPTED_REPLY * sum(in_flight) * was_moved
    assert wasted <= allowed, f"{wasted:,} tokens were wasted, and the faults and stops allow {allowed:,}"
    return Result([outcome.code for outcome in outcomes], len(unlucky), wasted, allowed)


async def _keep_books(stage: Stage, recent: waste.RecentTokens, in_flight: list[int]) -> None:
    while True:
        recent.sample()
        in_flight[:] = (max(most, server.engine.peak) for most, server in zip(in_flight, stage.servers, strict=True))
        await asyncio.sleep(1)


def _generated_for_the_job(stage: Stage) -> int:
    return sum(n for server in stage.servers for text, n in server.generated_by_prompt.items() if "Question" in text)


def _aborted(stage: Stage) -> int:
    return sum(n for server in stage.servers for text, n in server.aborted_by_prompt.items() if "Question" in text)


def _tokens_in(dataset: Folder) -> int:
    """Return the tokens that OUT accounts for: the stored, the discarded and the unfinished tokens."""
    if not dataset.path.exists():
        return 0
    return tokens_kept(dataset) + sum(read_discarded(dataset).values())


def _unfinished_tokens(dataset: Folder) -> int:
    return sum(len(reply.output_ids) for reply in read_unfinished(dataset).values()) if dataset.path.exists() else 0


def _check_exit_code(
    stage: Stage, simulation: Simulation, outcome: Outcome, dataset: Folder, token_budget: int | None
) -> None:
    """Check that the documented cause of the exit code occurred during this run."""
    is_signalled = simulation.signalled_at is not None
    if simulation.signalled_at is not None:
        assert simulation.now - simulation.signalled_at <= GRACE + CLOSING_SECONDS, "the signal was obeyed too late"
    is_budget_spent = token_budget is not None and _received(outcome) >= token_budget
    has_cause = {
        0: not outcome.code and (is_budget_spent or not count(dataset).pending),
        1: bool(stage.met & set(OF_THE_JOB)),
        2: "other model" in stage.met,
        3: bool(stage.met),
        130: is_signalled,
        KILLED: is_signalled,
    }
    assert has_cause.get(outcome.code), f"exit {outcome.code} has no cause:\n{outcome.err}{outcome.out}"


def _received(outcome: Outcome) -> int:
    said = re.search(r"This run: ([\d,]+) tokens", outcome.out)
    return int(said[1].replace(",", "")) if said else 0


def _check_tokens(outcome: Outcome, accounted_for: int, allowed_loss: int) -> None:
    """Check that OUT accounts for every token that the run received, except for the few that a kill may lose."""
    received = _received(outcome)
    said = f"{received} tokens came, and OUT accounts for {accounted_for}"
    if outcome.code == KILLED:
        assert received - accounted_for <= allowed_loss, f"a kill may lose {allowed_loss} tokens, but {said}"
    else:
        assert received == accounted_for, f"{said}:\n{outcome.out}"


def _check_no_harm(scenario: Scenario, outcome: Outcome, cancelled: int) -> None:
    """Check that a run without faults paused no server, cancelled no request and discarded no tokens needlessly.

    The run may move a request from a server that has been silent for --silence to a server that has room, because that
    move costs nothing.
    """
    assert "Paused" not in outcome.err, outcome.err
    assert not cancelled or (len(scenario.hardware) > 1 and "Silent" in outcome.err), f"{cancelled} were cancelled"
    summary = "" if outcome.code == KILLED else outcome.out
    reasons = set(re.findall(r"[a-z_]+(?= \d)", summary.partition("discarded")[2].partition("\n")[0]))
    caused_by_the_user = {"not_continued"} if len(scenario.shares) > 1 else set()
    caused_by_the_user |= set() if scenario.route in CONTINUING else {"stopped"}
    assert reasons <= caused_by_the_user, f"tokens were discarded:\n{outcome.out}"


async def _watch_slots(scenario: Scenario, stage: Stage, simulation: Simulation, number: int) -> None:
    """Check that the run does not leave a slot of this server free for long while work is waiting.

    After the start of a run, and after each fault, the check begins only once the server has finished a new reply for
    the job.
    """
    server, free_for, replies_before = stage.servers[number], 0, 0
    while scenario.concurrency == "auto" and not scenario.token_budget:
        await asyncio.sleep(1)
        is_faulty = not server.is_up or any(fault.server == number for fault in stage.active)
        if is_faulty or not simulation.is_running or simulation.signalled_at is not None:
            replies_before = server.finished + len(server.engine.running) + len(server.engine.waiting)
        # Work is certainly waiting only if some prompt has never been sent. A prompt that was in flight during a crash
        # does not count, because it may be waiting for an empty server.
        is_wasting = server.finished > replies_before and len(stage.asked) < len(scenario.turns) and _has_room(server)
        free_for = free_for + 1 if is_wasting else 0
        assert free_for <= LONGEST_FREE_SLOT, f"server {number} has had a free slot until {simulation.now:.0f} s"


def _has_room(server: SimulatedServer) -> bool:
    engine = server.engine
    return not engine.waiting and len(engine.running) < server.hardware.slots


async def _watch_hangs(scenario: Scenario, stage: Stage, simulation: Simulation, number: int) -> None:
    """Check that the run reports a hung server that holds the job's requests, whatever its load endpoint says."""
    server, hung_for = stage.servers[number], 0
    is_blind = scenario.route == "whole behind a router" or (scenario.route == "whole" and not scenario.has_loads)
    while True:
        await asyncio.sleep(1)
        is_hung = server.is_up and any(fault.server == number and fault.kind in HANGS for fault in stage.active)
        holds_work = is_hung and any(not job.is_others and job.tokens > PROBE_TOKENS for job in server.engine.jobs)
        hung_for = hung_for + 1 if holds_work else 0
        if hung_for > LONGEST_UNTOLD_HANG + 4 * 120 * is_blind:
            is_told = f"{server.url} is silent" in simulation.said.getvalue()
            assert is_told, f"server {number} has hung for {hung_for} s, and the run has not said so"
