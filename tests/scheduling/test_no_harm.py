"""A healthy server is slow, full and often silent. Nothing on it is paused, cancelled or thrown away."""

from dataclasses import replace

import pytest
from simulated import SLOW

from lab import real
from lab.simulator.network import SimulatedServer
from lab.standin.engine import KIMI, Hardware
from support import Project, asked, on_prompts, questions

ROUTES = [(), ("--stream", "off")]


def assert_unharmed(project, server, result, rows):
    assert "Paused" not in result.err
    assert len(asked(server)) == rows
    assert project.status()["tokens_discarded"] == {}
    project.assert_complete(rows)


@pytest.mark.parametrize("route", ROUTES)
def test_kernels_may_compile_for_three_minutes_at_the_first_batch(simulate, route):
    server = SimulatedServer(replace(SLOW, compile_seconds=180), mean_tokens=300)
    project = simulate(server).prompts(questions(20))
    result = project.run(*route)
    assert "is silent" in result.err
    assert_unharmed(project, server, result, 20)


@pytest.mark.parametrize("route", ROUTES)
def test_requests_keep_their_place_in_another_clients_long_queue(simulate, route):
    server = SimulatedServer(Hardware(slots=4, speed=25, others=12), mean_tokens=300, has_loads=False)
    project = simulate(server).prompts(questions(20))
    assert_unharmed(project, server, project.run(*route), 20)


@pytest.mark.slow
def test_the_probe_keeps_its_place_in_a_queue_of_many_minutes(simulate):
    server = SimulatedServer(Hardware(slots=2, speed=25, others=12), has_loads=False)
    project = simulate(server).prompts(questions(2))
    result = project.run()
    assert "waiting for the answer to a short question" in result.err
    assert_unharmed(project, server, result, 2)


def test_retracted_replies_are_waited_for(simulate):
    server = SimulatedServer(replace(KIMI, speed=25, kv_tokens=50_000), mean_tokens=6000, spread=0.4, has_loads=False)
    project = simulate(server).prompts(questions(40))
    result = project.run("--concurrency", 32)
    assert server.engine.retractions >= 3
    assert_unharmed(project, server, result, 40)


@pytest.mark.parametrize("resets", [1, 50])
@pytest.mark.parametrize("route", ROUTES)
def test_an_info_page_that_fails_costs_no_reply(simulate, route, resets):
    server = SimulatedServer(SLOW, mean_tokens=500, spread=0.5)
    project = simulate(server).prompts(questions(60))
    project.at(30, lambda: setattr(server, "resets", resets))
    assert_unharmed(project, server, project.run("--concurrency", 24, *route), 60)


def test_a_run_of_refused_prompts_keeps_no_work_from_the_server(simulate):
    server = SimulatedServer(Hardware(slots=8, speed=25), mean_tokens=1500, spread=0.05)
    project = simulate(server).prompts(questions(48))
    server.faults_of = on_prompts(set(project.in_plan_order()[12:20]).__contains__, "400")
    running = project.sample(range(10, 230, 5), lambda: len(server.engine.running))
    assert "Paused" not in project.run("--concurrency", 8).err
    assert min(running) >= 7
    assert project.status()["reasons"] == {"bad_request": 8}


@pytest.mark.slow
def test_a_server_that_has_begun_nothing_keeps_its_requests_while_the_other_is_full(simulate):
    compiling, other = (SimulatedServer(replace(SLOW, compile_seconds=n), mean_tokens=1000) for n in (180, 0))
    project = simulate(compiling, other).prompts(questions(200))
    project.run()
    assert len(asked(compiling)) + len(asked(other)) == 200
    project.assert_complete(200)


def test_a_full_queue_is_no_outage_even_while_the_server_compiles(simulate):
    server = SimulatedServer(Hardware(slots=4, speed=25, max_queue=2, compile_seconds=300))
    project = simulate(server).configure(attempts=1).prompts(questions(80))
    assert "Paused" not in project.run("--concurrency", 64).err
    assert len(asked(server)) < 300
    project.assert_complete(80)


@pytest.mark.slow
def test_real_sglang_retracts_and_the_run_ends_whole(tmp_path, monkeypatch):
    rows = [{"prompt": f"Note {number}: can you help me?"} for number in range(60)]
    monkeypatch.setenv("LAB_SERVER_LOG", str(tmp_path / "log"))
    # SGLang reserves room for this much of a reply. The toy's replies must outgrow it, as Kimi's outgrow the default.
    monkeypatch.setenv("SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION", "4")
    with real.sglang(*real.PARSERS, "--max-total-tokens", "200") as url:
        project = Project(tmp_path, url).configure(temperature=0, max_tokens=96).prompts(rows)
        said = project.run().text
    assert b"Retract requests" in (tmp_path / "log").read_bytes()
    assert ("Paused" in said, "retried      0" in said, project.status()["tokens_discarded"]) == (False, True, {})
    project.assert_complete(60)
