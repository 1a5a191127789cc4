"""A few of the seeds that scripts/simulate.py plays, and that the simulator itself can be trusted."""

from dataclasses import replace

import pytest
from simulated import SLOW

from lab.simulator.invariants import play
from lab.simulator.network import SimulatedServer
from lab.simulator.scenario import Fault, Scenario
from lab.standin.engine import KIMI
from pipeline.core.conversation import Conversation
from pipeline.run.backlog import Backlog
from pipeline.store import journal, schema
from support import questions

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


def small_job(**changes):
    """Eight conversations of two turns on one healthy server, whose replies can be continued."""
    healthy = {"bad_prompts": {}, "faults": [], "stops": [], "token_budget": None, "shares": []}
    small = {"hardware": [SLOW], "route": "generate", "concurrency": "4", "mean_tokens": 150, "turns": [2] * 8}
    return replace(Scenario.of(0), **{**healthy, **small, **changes})


def test_a_loss_mask_of_all_ones_breaks_an_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "mask_of", lambda record: b"\1" * record["seq_len"])
    with pytest.raises(AssertionError, match="has another loss mask"):
        play(small_job(), tmp_path)


def test_a_later_turn_that_is_sent_without_its_history_breaks_an_invariant(tmp_path, monkeypatch):
    advance = Conversation.advance

    def advance_and_forget(self, completion):
        ending = advance(self, completion)
        del self.history[:-1]
        return ending

    monkeypatch.setattr(Conversation, "advance", advance_and_forget)
    with pytest.raises(AssertionError, match="has other prompt ids"):
        play(small_job(), tmp_path)


def test_a_run_that_writes_no_journal_breaks_an_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr(journal.Journal, "append", lambda *_, **__: None)
    with pytest.raises(AssertionError, match="a kill may lose"):
        play(small_job(turns=[1] * 40, mean_tokens=400, stops=[(50, "kill")]), tmp_path)


def test_exit_0_with_prompts_pending_breaks_an_invariant(tmp_path, monkeypatch):
    find_pending = Backlog.find_pending

    def overlook_some(self):
        find_pending(self)
        self.waiting = self.unsettled = min(self.waiting, 5)

    monkeypatch.setattr(Backlog, "find_pending", overlook_some)
    monkeypatch.setattr("pipeline.run.runner.check_complete", lambda job: None)
    with pytest.raises(AssertionError, match="exit 0 has no cause"):
        play(small_job(), tmp_path)


def test_a_run_that_keeps_using_a_server_with_only_bad_replies_breaks_an_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.scheduling.health.DOUBT_LIMIT", 10**6)
    faults = [Fault(20, 300, "gibberish", 0)]
    with pytest.raises(AssertionError, match="tokens were wasted"):
        play(small_job(turns=[1] * 80, faults=faults, hardware=[replace(SLOW, speed=100)]), tmp_path)


def test_a_hang_that_the_run_does_not_tell_of_breaks_an_invariant(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.scheduling.silence._shows_progress", lambda before, after, _: before != after)
    with pytest.raises(AssertionError, match="the run has not said so"):
        play(small_job(has_loads=True, faults=[Fault(5, 200, "streams nothing", 0)]), tmp_path)


@pytest.mark.parametrize(("batch", "published"), [(8, 407), (32, 963), (64, 1518), (128, 2310)])
def test_the_kimi_shaped_server_has_the_published_throughput(simulate, batch, published):
    server = SimulatedServer(replace(KIMI, kv_tokens=10**7), mean_tokens=4000, spread=0)
    project = simulate(server).prompts(questions(batch))
    tokens = project.sample([10, 20], lambda: server.generated)
    project.at(21, project.simulation.kill)
    project.run("--concurrency", batch, code=-9)
    assert (tokens[1] - tokens[0]) / 10 == pytest.approx(published, rel=0.03)
