"""`--concurrency auto` keeps a short queue at the server, whatever the server shows of itself."""

import resource
from dataclasses import replace

import pytest

from lab.simulator.network import SimulatedServer
from lab.standin.engine import KIMI, Hardware
from pipeline.client.connection import SPARE_FILES
from pipeline.client.load import Load
from pipeline.scheduling.concurrency import Bottleneck, Concurrency, bottleneck
from support import asked, on_prompts, questions

SIGNALS = {"streams": (False, "on"), "load": (True, "off"), "canary": (False, "off")}


def running_and_waiting(simulate, server, stream, prompts, seconds):
    project = simulate(server).prompts(questions(prompts))
    counts = project.sample(seconds, lambda: (len(server.engine.running), len(server.engine.waiting)))
    project.at(seconds[-1] + 1, project.simulation.kill)
    project.run("--stream", stream, code=-9)
    return zip(*counts, strict=True)


@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize("slots", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_it_fills_the_slots_within_half_a_minute_and_keeps_the_queue_short(simulate, slots, signal):
    has_loads, stream = SIGNALS[signal]
    server = SimulatedServer(Hardware(slots, speed=10), mean_tokens=2000, spread=0.8, has_loads=has_loads)
    running, waiting = running_and_waiting(simulate, server, stream, 600, range(30, 130, 5))
    assert set(running) == {slots}
    assert max(waiting) <= max(slots, 20)


@pytest.mark.parametrize(("hard", "in_flight"), [(4096, 50), (SPARE_FILES + 20, 20)])
def test_the_limit_on_open_files_is_raised_as_far_as_it_can_be(simulate, monkeypatch, hard, in_flight):
    limits = [(SPARE_FILES + 10, hard)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, new: limits.append(new))
    server = SimulatedServer(Hardware(speed=10), mean_tokens=200)
    said = simulate(server).prompts(questions(60)).run("--concurrency", 50).err
    assert (server.engine.peak, "ulimit -Hn" in said) == (in_flight, in_flight < 50)


@pytest.mark.slow
def test_a_full_queue_is_not_hammered(simulate):
    server = SimulatedServer(Hardware(slots=50, speed=10, max_queue=2), mean_tokens=2000, spread=0.5)
    running, _ = running_and_waiting(simulate, server, "on", 300, range(30, 200, 5))
    assert set(running) == {50}
    assert len(asked(server)) < server.engine.started + 150


@pytest.mark.slow
def test_prompts_that_are_always_refused_do_not_hold_back_the_others(simulate):
    faults_of = on_prompts(lambda number: number % 20 == 0, "503")
    server = SimulatedServer(Hardware(slots=100, speed=10), mean_tokens=2000, spread=0.8, faults_of=faults_of)
    running, _ = running_and_waiting(simulate, server, "on", 400, range(60, 160, 5))
    assert min(running) >= 97


def test_the_refusals_of_one_prompt_cost_nothing():
    concurrency = Concurrency(None)
    before = concurrency.limit
    for _ in range(5):
        concurrency.on_refusal(1, prompt=7)
    assert concurrency.limit == before


@pytest.mark.parametrize(
    ("hardware", "flags", "said"),
    [
        (replace(KIMI, kv_tokens=10_000), (), "the server's KV pool, "),
        (Hardware(slots=4, speed=50), (), "the server's slots, "),
        (Hardware(speed=50), ("--concurrency", 4), "--concurrency, "),
    ],
)
def test_the_summary_says_which_limit_held_the_run(simulate, hardware, flags, said):
    project = simulate(SimulatedServer(hardware, mean_tokens=500, spread=0.2)).prompts(questions(40))
    line = project.run(*flags).out.partition("held by")[2].splitlines()[0]
    assert (said in line, "--mem-fraction-static" in line) == (True, "KV" in said)


def test_a_busy_client_is_the_limit_only_where_the_server_has_no_queue():
    assert bottleneck(Load(8, 0, 100, 10**6, 64), True, True, cpu_share=0.95) == Bottleneck.CLIENT
    assert bottleneck(Load(64, 5, 100, 10**6, 64), True, True, cpu_share=0.95) == Bottleneck.SLOTS
