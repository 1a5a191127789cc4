"""Play one scenario, typing the command again until the job is done, and check what must always hold."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from lab.commands import stored_rows
from lab.simulator.network import SimulatedServer
from lab.simulator.scenario import CONTINUING, Scenario, Stage
from lab.simulator.simulation import KILLED, Outcome, Simulation
from lab.standin import language
from pipeline.core.config import Generation
from pipeline.progress.counts import count, tokens_kept
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_discarded, read_rejects

GRACE = 30
CLOSING_SECONDS = 1.1  # after --grace
LONGEST_FREE_SLOT = 15  # seconds
MOST_RUNS = 40
LONGEST_RUN = 12 * 3600  # seconds


@dataclass(frozen=True)
class Result:
    exits: list[int]
    unlucky: int  # good turns that were rejected while a server failed half of its requests at random


def play(scenario: Scenario, folder: Path, show: Callable[[object], object] = print) -> Result:
    """Raises an AssertionError for the first invariant that is broken."""
    show(scenario)
    (folder / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in scenario.rows()))
    stage, dataset, outcomes = Stage(scenario), Folder(folder / "out", "d"), list[Outcome]()
    with Simulation(dataset.out, *stage.servers) as simulation:
        stage.schedule(simulation)
        for number in range(len(stage.servers)):
            simulation.start(_watch_slots(scenario, stage, simulation, number))
        while not outcomes or outcomes[-1].code or count(dataset).pending:
            assert len(outcomes) < MOST_RUNS, f"the job does not finish:\n{outcomes[-1].err}"
            (folder / "config.json").write_text(json.dumps(scenario.config(len(outcomes))))
            budget = ("--token-budget", scenario.token_budget) if scenario.token_budget and not outcomes else ()
            before, aborted = _tokens_in(dataset), _aborted(stage)
            outcome = simulation.run("--config", folder / "config.json", *scenario.flags, *budget, limit=LONGEST_RUN)
            outcomes.append(outcome)
            show(f"{outcome.err}{outcome.out}Exit {outcome.code}, at {simulation.now:,.0f} s.\n")
            _check_ending(scenario, simulation, outcome)
            if outcome.code != KILLED:
                _check_tokens(outcome, _tokens_in(dataset) - before)
            if not scenario.faults and not scenario.bad_prompts:
                was_stopped = bool(budget) or simulation.signalled_at is not None
                _check_no_harm(scenario, outcome, 0 if was_stopped else _aborted(stage) - aborted)
            simulation.wait(60 if outcome.code in (1, 2, 3) else 1)
    unlucky = _check_result(scenario, dataset)
    return Result([outcome.code for outcome in outcomes], unlucky)


def _aborted(stage: Stage) -> int:
    return sum(n for server in stage.servers for text, n in server.aborted_by_prompt.items() if "Question" in text)


def _tokens_in(dataset: Folder) -> int:
    """Stored, discarded and unfinished."""
    if not dataset.path.exists():
        return 0
    return tokens_kept(dataset) + sum(read_discarded(dataset).values())


def _check_ending(scenario: Scenario, simulation: Simulation, outcome: Outcome) -> None:
    if simulation.signalled_at is not None:
        assert simulation.now - simulation.signalled_at <= GRACE + CLOSING_SECONDS, "the signal was obeyed too late"
    elif outcome.code:
        has_cause = scenario.faults or "crash" in scenario.bad_prompts.values()
        assert has_cause, f"exit {outcome.code} on healthy servers:\n{outcome.err}"


def _check_tokens(outcome: Outcome, accounted_for: int) -> None:
    said = re.search(r"This run: ([\d,]+) tokens", outcome.out)
    received = int(said[1].replace(",", "")) if said else 0
    assert received == accounted_for, f"{received} tokens came, and OUT accounts for {accounted_for}:\n{outcome.out}"


def _check_no_harm(scenario: Scenario, outcome: Outcome, cancelled: int) -> None:
    """Work may move from a server that is silent for --silence to one that has room, since that cannot lose."""
    assert "Paused" not in outcome.err, outcome.err
    assert not cancelled or (len(scenario.hardware) > 1 and "Silent" in outcome.err), f"{cancelled} were cancelled"
    reasons = set(re.findall(r"[a-z_]+(?= \d)", outcome.out.partition("discarded")[2].partition("\n")[0]))
    caused_by_the_user = {"not_continued"} if len(scenario.shares) > 1 else set()
    caused_by_the_user |= set() if scenario.route in CONTINUING else {"stopped"}
    assert reasons <= caused_by_the_user, f"tokens were discarded:\n{outcome.out}"


async def _watch_slots(scenario: Scenario, stage: Stage, simulation: Simulation, number: int) -> None:
    """A server counts from its first whole reply to the job, after the start of a run and after each fault."""
    server, free_for, replies_before = stage.servers[number], 0, 0
    while scenario.concurrency == "auto" and not scenario.token_budget:
        await asyncio.sleep(1)
        is_faulty = not server.is_up or any(fault.server == number for fault in stage.active)
        if is_faulty or not simulation.is_running or simulation.signalled_at is not None:
            replies_before = server.finished + len(server.engine.running) + len(server.engine.waiting)
        # Work certainly waits while a prompt has never been sent. One that met a crash may wait for an empty server.
        is_wasting = server.finished > replies_before and len(stage.asked) < len(scenario.turns) and _has_room(server)
        free_for = free_for + 1 if is_wasting else 0
        assert free_for <= LONGEST_FREE_SLOT, f"server {number} has had a free slot until {simulation.now:.0f} s"


def _has_room(server: SimulatedServer) -> bool:
    engine = server.engine
    return not engine.waiting and len(engine.running) < server.hardware.slots


def _check_result(scenario: Scenario, dataset: Folder) -> int:
    """What is expected depends on the prompts alone, so a job that was stopped ends as an unbroken one does."""
    expected = {turn for row in scenario.rows() for turn in row["turns"]}
    bad = {f"Question {number}.{scenario.turns[number] - 1}" for number in scenario.bad_prompts}
    rejected = Counter(reject.last_message for reject in read_rejects(dataset))
    unlucky = set(rejected) - bad if scenario.has_random_faults else set()
    never_asked = {
        turn
        for row in scenario.rows()
        for first in unlucky & set(row["turns"])
        for turn in row["turns"]
        if turn > first
    }
    expected, bad = expected - never_asked, (bad | unlucky) - never_asked
    assert rejected == Counter(bad), f"wrongly rejected: {set(rejected) - bad}; not rejected: {bad - set(rejected)}"
    rows = list(stored_rows(dataset.out).values())
    texts = [json.loads(row["new_messages"])[-1]["content"] for row in rows]
    assert Counter(texts) == Counter(expected - bad), "a turn is missing, or is stored twice"
    assert count(dataset).rows == len(rows), "a row is stored twice"
    for row, text in zip(rows, texts, strict=True):
        prompt, output = (
            list(ids) for ids in (row["input_ids"][: row["prompt_tokens"]], row["input_ids"][row["prompt_tokens"] :])
        )
        assert (prompt[-1] == language.OPEN) == row["thinking"], f"{text} is in another mode than its row says"
        assert output == healthy_reply(text, scenario.mean_tokens, 0.7, row["thinking"]), f"{text} has other ids"
    return len(unlucky)


def healthy_reply(text: str, mean_tokens: int, spread: float, thinking: bool = True) -> list[int]:
    said = language.reply_to({"messages": [{"role": "user", "content": text}]}, mean_tokens, spread)
    ids = said.ids if said.ids and thinking else [*language.encode(said.text(thinking)), language.END]
    return ids[: Generation().max_tokens]
