"""Servers that go down, hang, refuse or come back changed."""

import asyncio
import json
import os
import signal

import psutil
import pytest
from simulated import SLOW

from lab import real
from lab.processes import free_port
from lab.simulator.network import SimulatedServer
from lab.standin.engine import Hardware
from support import Project, asked, last_text, number_of, on_prompts, questions, until

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize(
    ("fault", "route"),
    [
        ("no_parser", "chat"),
        *((fault, "generate") for fault in ("no_parser", "bangs", "503")),
        *(pytest.param(fault, "chat", marks=pytest.mark.slow) for fault in ("thinking_off", "no_ids")),
        *(pytest.param(fault, "generate", marks=pytest.mark.slow) for fault in ("abort", "nan", "500")),
    ],
)
def test_a_sick_server_is_paused_and_no_prompt_is_charged(project, server, fault, route):
    project.during(10, 600, server, fault)
    result = project.configure(attempts=1).prompts(questions(40)).run("--concurrency", 4, "--ids-from", route)
    assert "Paused." in result.err
    assert len(asked(server)) <= 40 + 4 + 50 or fault == "503"  # a refusal costs no generation
    project.assert_complete(40)


def test_failures_from_before_a_pause_are_not_charged_to_the_prompt(project, server):
    """Each of ten outages takes the same request with it, before it has a token."""
    server.restart_seconds = 20
    project.prompts(questions(2)).run("--limit", 1)
    server.bodies.clear()

    def hold_and_swap(body):
        if number_of(body) is None or len(asked(server)) > 10:
            return ()
        server.model_path = "models/other"
        project.at(project.simulation.now + 30, lambda: setattr(server, "model_path", "models/stand-in"))
        return {"lost"}

    server.faults_of = hold_and_swap
    assert "set aside" not in project.run().err
    assert len(asked(server)) == 11
    project.assert_complete(2)


def test_work_goes_on_by_itself_after_a_restart_of_ten_minutes(project, server):
    server.mean_tokens = 500
    project.at(30, server.crash)
    project.configure(attempts=1).prompts(questions(40)).run()
    assert project.status()["tokens_discarded"].keys() <= {"replay"}
    project.assert_complete(40)


def test_past_wait_the_run_exits_3_with_the_diagnosis_and_the_rest_pending(project, server):
    server.faults_of = lambda body: {"no_parser"} if len(asked(server)) > 20 else ()
    said = project.prompts(questions(200)).run("--concurrency", 4, "--ids-from", "chat", code=3).err
    assert "--reasoning-parser kimi_k2" in said
    assert 1800 < project.seconds < 1900
    status = project.status()
    assert (status["done"], status["rejected"], status["pending"]) == (20, 0, 180)


@pytest.mark.parametrize("stream", ["on", "off"])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model": "other"}, "the model is other"),
        ({"model_path": "models/other"}, "the weights are at models/other"),
        ({"weight_version": "2"}, "the weights have version 2, not default"),
    ],
)
def test_no_row_is_stored_from_a_model_that_is_swapped_in_between_two_requests(project, server, change, said, stream):
    """No connection breaks, so nothing but the identity shows it."""
    swapped = set()

    def swap(body):
        if len(asked(server)) > 20:
            vars(server).update(change)
            swapped.add(last_text(body))
        return ()

    server.faults_of = swap
    assert said in project.prompts(questions(100)).run("--concurrency", 4, "--wait", 0, "--stream", stream, code=3).err
    stored = {json.loads(row["new_messages"])[0]["content"] for row in project.rows()}
    assert stored
    assert not stored & swapped
    assert project.status()["rejected"] == 0


@pytest.mark.parametrize(("goes_down", "reason"), [(False, "other_model"), (True, "unreachable")])
def test_tokens_that_are_not_known_to_be_the_jobs_models_are_not_continued(simulate, goes_down, reason):
    one, other = (SimulatedServer(Hardware(speed=2000), mean_tokens=3000, spread=0) for _ in range(2))

    def swap(body):
        if number_of(body) is not None:
            one.model_path = "models/other"
            if goes_down:  # before anyone has looked at its model
                asyncio.get_running_loop().call_later(0.2, one.crash)
        return ()

    one.faults_of = swap
    project = simulate(one, other).prompts(questions(4))
    project.run()
    assert project.status()["tokens_discarded"][reason] > 0
    assert not any(body["continued"] for body in other.bodies)
    project.assert_complete(4)


@pytest.mark.parametrize("flags", [(), ("--accept-changes",)])
def test_a_server_that_was_paused_for_its_model_stays_out_while_failed_prompts_are_tried_again(simulate, flags):
    one, other = (SimulatedServer(SLOW, mean_tokens=100, spread=0.1) for _ in range(2))
    one.faults_of = other.faults_of = lambda body: on_prompts(
        lambda number: number % 10 == 7 and (asked(one) + asked(other)).count(last_text(body)) <= 7, "504"
    )(body)
    project = simulate(one, other).prompts(questions(40))
    project.at(12, lambda: vars(other).update(model="other"))
    assert "set aside" in project.run("--concurrency", 2, *flags).err
    assert {row["model"] for row in project.rows()} == {"stand-in"}
    project.assert_complete(40)


@pytest.mark.slow
def test_a_server_that_comes_back_with_another_template_gets_no_work(project, server):
    project.at(10, lambda: vars(server).update(preamble="You are Kimi.") or server.crash())
    said = project.prompts(questions(200)).run("--concurrency", 4, code=3).err
    assert "the chat template or the tokenizer differs" in said


def test_a_partial_reply_that_breaks_a_rule_is_not_continued(project, server):
    """The stream breaks before the rules have first read the growing reply."""
    server.mean_tokens, server.spread = 400, 0
    server.faults_of = on_prompts(lambda number: len(asked(server)) == 1, "zeros", "stream_error")
    project.prompts(questions(1)).run()
    assert not any(body["continued"] for body in server.bodies)
    assert project.status()["tokens_discarded"]["server_error"] > 64


def test_a_row_names_each_server_that_generated_a_part_of_it(simulate):
    """The stream breaks, and the reply ends elsewhere, before growing replies are first saved."""
    breaking, well = (SimulatedServer(Hardware(speed=100), mean_tokens=400, spread=0) for _ in range(2))
    breaking.faults_of = on_prompts(lambda number: True, "stream_ends")
    project = simulate(breaking, well).prompts(questions(4))
    project.run()
    continued = [row for row in project.rows() if breaking.url in (row["continued_from"] or "")]
    assert len(continued) == len(asked(breaking)) > 0


def test_wait_does_not_end_while_a_server_that_was_down_is_answering_the_probe(project, server):
    server.restart_seconds = 40
    project.at(5, server.crash)
    project.during(6, 100, server, "hang")
    project.prompts(questions(40)).run("--concurrency", 4, "--wait", 60)
    project.assert_complete(40)


def test_wait_covers_a_server_that_has_not_started(project, server):
    project.at(0, server.crash)
    assert "Nothing was generated" in project.prompts(questions(3)).run(code=3).err
    project.run("--wait", 700)
    assert len(asked(server)) == 3


def test_a_dead_servers_work_moves_on(simulate):
    doomed, well = SimulatedServer(SLOW, mean_tokens=300), SimulatedServer(SLOW, mean_tokens=300)
    project = simulate(doomed, well).prompts(questions(60))
    project.at(10, doomed.stop)
    project.run("--concurrency", 4, "--wait", 0)
    project.assert_complete(60)


def test_retry_after_is_obeyed_and_a_prompt_that_is_always_refused_stays_pending(project, server):
    times = []

    def refuse(body):
        if number_of(body) != 0:
            return ()
        times.append(project.simulation.now)
        return {"503"}

    server.faults_of, server.retry_after = refuse, 5
    said = project.prompts(questions(20)).run(code=3).err
    assert "1 prompts are still pending, because the server kept failing them.\nThe commonest reason is busy" in said
    assert times[1] - times[0] >= 5
    assert (project.status()["done"], project.status()["rejected"]) == (19, 0)


def test_429_without_end_pauses_the_server_and_ends_with_the_cause(project, server):
    server.faults_of = lambda body: {"429"} if len(asked(server)) > 20 else ()
    said = project.prompts(questions(200)).run("--concurrency", 4, "--wait", 60, code=3).err
    assert ("Paused." in said, "HTTP 429" in said) == (True, True)
    assert (project.status()["done"], project.status()["rejected"]) == (20, 0)


@pytest.mark.parametrize("has_loads", [True, False])
def test_a_hung_servers_work_is_continued_on_another_within_150_seconds(simulate, has_loads):
    hung, well = (SimulatedServer(SLOW, mean_tokens=6000, spread=0, has_loads=has_loads) for _ in range(2))
    project = simulate(hung, well).prompts(questions(8))
    project.during(30, 10**5, hung, "hang")
    running = project.sample([30 + 150], lambda: len(well.engine.running))
    assert f"Silent. {hung.url} is silent" in project.run().err
    assert (running, sum(bool(body["continued"]) for body in well.bodies)) == ([8], 4)
    project.assert_complete(8)


@pytest.mark.parametrize("stream", ["on", "off"])
def test_work_leaves_a_server_that_sends_nothing_while_its_running_count_rises(simulate, stream):
    mute, well = SimulatedServer(SLOW, reports_all_as_running=True), SimulatedServer(SLOW)
    mute.faults_of = lambda body: (number_of(body) is not None and mute.faults.add("hang")) or ()
    project = simulate(mute, well).prompts(questions(32))
    assert f"Silent. {mute.url} is silent" in project.run("--stream", stream).err
    assert project.seconds < 300
    project.assert_complete(32)


@pytest.mark.slow
@pytest.mark.parametrize("stream", ["on", "off"])
def test_a_lone_server_that_hangs_keeps_its_requests_until_wait_has_passed(project, server, stream):
    project.during(5, 10**5, server, "hang")
    aborted = project.sample([1800], lambda: server.aborted)
    assert "is silent" in project.prompts(questions(80)).run("--stream", stream, code=3).err
    assert (aborted, project.status()["rejected"]) == ([0], 0)


def test_a_request_that_a_healthy_server_loses_is_sent_again(project, server):
    server.faults_of = on_prompts(lambda number: number == 1 and asked(server).count("Question 1") == 1, "lost")
    result = project.prompts(questions(3)).run()
    assert ("(silent 1)" in result.out, "Paused" in result.err, project.seconds < 150) == (True, False, True)
    project.assert_complete(3)


def test_a_server_that_hangs_at_the_start_does_not_idle_the_others(simulate):
    project = simulate(SimulatedServer(SLOW, faults={"hang"}), SimulatedServer(SLOW)).prompts(questions(16))
    project.run()
    assert project.seconds < 30
    project.assert_complete(16)


@pytest.mark.parametrize(("route", "crashes"), [((), 3), (("--ids-from", "chat"), 3), (("--stream", "off"), 4)])
def test_a_prompt_that_crashes_the_server_is_found_alone_and_no_other_is_blamed(project, server, route, crashes):
    server.faults_of, server.restart_seconds = on_prompts(lambda number: number == 7, "crash"), 20
    project.prompts(questions(40)).run("--concurrency", 20, *route)
    assert [(each["reason"], each["last_message"]) for each in project.rejects()] == [("crashes_server", "Question 7")]
    assert server.crashes == crashes
    project.assert_complete(39)
    assert "Nothing was pending" in project.run().out


def test_a_suspect_is_still_one_after_a_stop(project, server):
    server.faults_of = on_prompts(lambda number: number == 7, "crash")
    project.prompts(questions(40)).run("--wait", 60, code=3)
    server.restart_seconds = 20
    project.simulation.wait(600)
    project.run()
    assert (server.crashes, project.status()["reasons"]) == (3, {"crashes_server": 1})


def test_a_crash_is_blamed_once_another_prompt_gets_as_far_as_the_isolation_run_asked(project, server):
    server.faults_of, server.restart_seconds = on_prompts(lambda number: number == 7, "crash"), 20
    server.mean_tokens, server.spread = 2000, 0
    project.prompts(questions(8)).run()
    assert project.status()["reasons"] == {"crashes_server": 1}
    assert project.status()["tokens_discarded"]["replay"] < 500


def test_streams_that_had_begun_are_no_suspects_after_a_crash(project, server):
    server.mean_tokens, server.spread = 700, 0
    project.at(20, server.crash)
    project.prompts(questions(16)).run("--ids-from", "chat")
    assert not [body for body in server.bodies if number_of(body) is not None and body["max_tokens"] == 1]


def test_two_unrelated_crashes_reject_no_prompt(simulate):
    server = SimulatedServer(Hardware(slots=4, speed=25), mean_tokens=200, spread=0.3, restart_seconds=10)
    server.faults_of = on_prompts(lambda number: server.crashes == 1, "crash")
    project = simulate(server).prompts(questions(24))
    project.at(25, server.crash)
    project.run("--concurrency", 8)
    assert server.crashes == 2
    project.assert_complete(24)


def test_a_crash_blames_no_prompt_while_none_has_ever_worked(project, server):
    server.faults_of, server.restart_seconds = on_prompts(lambda number: True, "crash"), 20
    assert "even as the only request" in project.prompts(questions(1)).run(code=3).err
    assert (project.status()["pending"], project.status()["rejected"]) == (1, 0)


@pytest.mark.slow
def test_a_frozen_scheduler_on_real_sglang_is_told_and_the_run_then_finishes_whole(tmp_path):
    rows = [{"prompt": f"Note {number}: can you help me?"} for number in range(150)]
    events, before = tmp_path / "events.jsonl", set(psutil.Process().children(recursive=True))
    with real.sglang(*real.PARSERS) as url:
        started = set(psutil.Process().children(recursive=True)) - before
        (scheduler,) = (process for process in started if "scheduler" in " ".join(process.cmdline()))
        project = Project(tmp_path, url).configure(max_tokens=96, attempts=6).prompts(rows)
        child = project.start("--concurrency", 2, "--silence", 10, "--on-event", f"cat >> {events}")
        try:
            until(lambda: project.status().get("done", 0) >= 10)
            assert project("status", "--check").code == 0
            os.kill(scheduler.pid, signal.SIGSTOP)
            until(lambda: events.exists() and '"stalled"' in events.read_text())
            until(lambda: project("status", "--check").code == 1)
            os.kill(scheduler.pid, signal.SIGCONT)
            said = child.communicate(timeout=600)[0]
        finally:
            child.kill()
    assert child.returncode == 0, said
    assert [json.loads(line)["event"] for line in events.read_text().splitlines()][-3:] == [
        "stalled",
        "resumed",
        "finished",
    ]
    project.assert_complete(150)


@pytest.mark.slow
def test_the_incident_on_real_sglang(tmp_path):
    """In mid-run the server comes back without its parser, and later with it."""
    port = free_port()
    rows = [{"prompt": f"Note {number}: can you help me?"} for number in range(150)]
    project = Project(tmp_path, f"http://127.0.0.1:{port}").configure(max_tokens=96, attempts=6).prompts(rows)
    child = None
    try:
        with real.sglang(*real.PARSERS, port=port):
            child = project.start("--concurrency", 2)
            until(lambda: project.status().get("done", 0) >= 10)
        with real.sglang(port=port):
            stored = project.status()["done"]
            until(lambda: "has no reasoning parser" in child.stdout.readline())
            assert project.status()["done"] == stored < 150
        with real.sglang(*real.PARSERS, port=port):
            said = child.communicate(timeout=600)[0]
    finally:
        if child:
            child.kill()
    assert child.returncode == 0, said
    project.assert_complete(150)
