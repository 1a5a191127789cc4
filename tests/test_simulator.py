"""A few of the seeds that scripts/simulate.py plays, and that the simulator itself can be trusted."""

import re
from dataclasses import replace

import pytest

from lab.simulator.invariants import play
from lab.simulator.network import SimulatedServer
from lab.simulator.scenario import Scenario
from lab.standin.engine import KIMI
from pipeline.scheduling.health import TRANSITIONS
from support import ROOT, questions

SEEDS = (0, 4, 5, 13, 1154, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (9, 1438, 1586)))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_invariant_holds(tmp_path, seed):
    print(f"Replay it: python3 scripts/simulate.py --seed {seed}")
    assert play(Scenario.of(seed), tmp_path).unlucky == 0


def test_a_run_that_leaves_slots_free_breaks_an_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.scheduling.concurrency.Concurrency.limit", 1)
    healthy = replace(Scenario.of(0), concurrency="auto", bad_prompts={}, faults=[], stops=[], token_budget=None)
    with pytest.raises(AssertionError, match="has had a free slot"):
        play(healthy, tmp_path)


def test_a_run_that_miscounts_its_tokens_breaks_an_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.store.writer.Writer.discard", lambda *_: None)
    with pytest.raises(AssertionError, match="tokens came, and OUT accounts for"):
        play(replace(Scenario.of(0), turns=[1] * 8, bad_prompts={3: "late_loop"}, faults=[], stops=[]), tmp_path)


@pytest.mark.parametrize(("batch", "published"), [(8, 407), (32, 963), (64, 1518), (128, 2310)])
def test_the_kimi_shaped_server_has_the_published_throughput(simulate, batch, published):
    server = SimulatedServer(replace(KIMI, kv_tokens=10**7), mean_tokens=4000, spread=0)
    project = simulate(server).prompts(questions(batch))
    tokens = project.sample([10, 20], lambda: server.generated)
    project.at(21, project.simulation.kill)
    project.run("--concurrency", batch, code=-9)
    assert (tokens[1] - tokens[0]) / 10 == pytest.approx(published, rel=0.03)


def test_the_manuals_diagram_is_the_transition_table():
    drawn = re.findall(r"^ +(\w+) --> (\w+): (.+)$", (ROOT / "docs/recovery.md").read_text(), re.M)
    edges = {(before, event): after for before, after, events in drawn for event in events.split(", ")}
    assert edges == TRANSITIONS
