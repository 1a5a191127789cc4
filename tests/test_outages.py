"""Servers that go down, hang, refuse or come back changed."""

import json
import os
import signal
import time

import httpx2
import psutil
import pytest

from lab import real
from lab.processes import free_port
from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from support import Project, asked, command, last_text, meanwhile, on_prompts, questions, until


@pytest.fixture
def server():
    with StandIn(Hardware(speed=3000)) as stand_in:
        yield stand_in


def probes(server):
    return sum(last_text(body) == "What is 2 plus 3?" for body in server.bodies)


@pytest.mark.parametrize(
    ("fault", "route"),
    [
        *((fault, "chat") for fault in ("no_parser", "thinking_off", "no_ids")),
        *((fault, "generate") for fault in ("no_parser", "abort", "bangs", "nan", "503", "500")),
    ],
)
def test_a_sick_server_is_paused_and_no_prompt_is_charged(project, server, fault, route):
    def outage():
        until(lambda: len(asked(server)) > 10)
        server.faults, before = {fault}, probes(server)
        until(lambda: probes(server) > before + 2)
        server.faults = set()

    with meanwhile(outage):
        result = project.configure(attempts=1).prompts(questions(60)).run("--concurrency", 4, "--ids-from", route)
    assert ("Paused." in result.err, "get another try" in result.err) == (True, False)
    assert len(asked(server)) <= 60 + 4 + 50 or fault == "503"  # a refusal costs no generation
    project.assert_complete(60)


def test_work_goes_on_by_itself_after_a_restart(project, server):
    def restart():
        until(lambda: len(asked(server)) > 20)
        server.stop()
        time.sleep(1)
        server.start()

    with meanwhile(restart):
        project.configure(attempts=1).prompts(questions(60)).run("--concurrency", 4)
    project.assert_complete(60)


def test_past_wait_the_run_exits_3_with_the_diagnosis_and_the_rest_pending(project, server):
    server.faults_of = lambda body: {"no_parser"} if len(asked(server)) > 20 else ()
    said = project.prompts(questions(200)).run("--concurrency", 4, "--wait", 0.5, "--ids-from", "chat", code=3).err
    assert "--reasoning-parser kimi_k2" in said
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
    assert said in project.prompts(questions(400)).run("--concurrency", 4, "--wait", 0, "--stream", stream, code=3).err
    stored = {json.loads(row["new_messages"])[0]["content"] for row in project.rows()}
    assert stored
    assert not stored & swapped
    assert project.status()["rejected"] == 0


def test_a_server_that_comes_back_with_another_template_gets_no_work(project, server):
    def swap():
        until(lambda: len(asked(server)) > 20)
        server.stop()
        server.preamble = "You are Kimi."
        server.start()

    with meanwhile(swap):
        said = project.prompts(questions(400)).run("--concurrency", 4, "--wait", 3, code=3).err
    assert "the chat template or the tokenizer differs" in said


def test_wait_covers_a_server_that_has_not_started(tmp_path):
    late = StandIn()
    with meanwhile(lambda: time.sleep(2) or late.start()):
        Project(tmp_path, late.url).prompts(questions(3)).run("--wait", 100)
    late.stop()
    assert len(asked(late)) == 3


def test_a_dead_servers_work_moves_on(project, server):
    doomed = StandIn(Hardware(speed=3000))
    doomed.start()
    with meanwhile(lambda: until(lambda: len(asked(doomed)) > 10) or doomed.stop()):
        project.prompts(questions(200)).run("--base-url", server.url, doomed.url, "--concurrency", 4, "--wait", 0)
    project.assert_complete(200)


def test_a_full_queue_is_no_outage_and_no_prompts_fault(tmp_path):
    with StandIn(Hardware(slots=4, speed=3000, max_queue=2)) as server:
        project = Project(tmp_path, server.url).configure(attempts=1).prompts(questions(80))
        project.run("--concurrency", 64, "--wait", 0)
    project.assert_complete(80)


def test_retry_after_is_obeyed_and_one_refused_prompt_does_not_slow_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.generate.attempts.SERVER_TRIES", 1)
    times, running = [], []

    def refuse(body):
        if len(times) > 1:
            running.append(len(server.engine.running))
        if last_text(body) not in asked(server)[:1]:
            return ()
        times.append(time.monotonic())
        return {"503"}

    with StandIn(Hardware(speed=50), faults_of=refuse, retry_after=1) as server:
        project = Project(tmp_path, server.url).configure(attempts=1).prompts(questions(64))
        said = project.run("--concurrency", 16, code=3).err
    assert "1 prompts are still pending, because the server kept failing them (busy 1)" in said
    assert times[1] - times[0] >= 1
    assert max(running) >= 10
    assert (project.status()["done"], project.status()["rejected"]) == (63, 0)


def test_429_without_end_pauses_the_server_and_ends_with_the_cause(project, server):
    server.faults_of = lambda body: {"429"} if len(asked(server)) > 20 else ()
    said = project.prompts(questions(200)).run("--concurrency", 4, "--wait", 0.5, code=3).err
    assert ("Paused." in said, "HTTP 429" in said) == (True, True)
    assert (project.status()["done"], project.status()["rejected"]) == (20, 0)


def test_a_hung_servers_work_moves_to_another_and_is_continued_there(tmp_path):
    hardware, settings = Hardware(speed=400), {"mean_tokens": 800, "spread": 0.01}
    with StandIn(hardware, **settings) as hung, StandIn(hardware, **settings) as well:
        project = Project(tmp_path).prompts(questions(8))
        with meanwhile(
            lambda: until(lambda: len(asked(hung)) == 4 and hung.generated > 1500) or hung.faults.add("hang")
        ):
            said = project.run("--base-url", hung.url, well.url, "--concurrency", 4, "--silence", 3).err
    assert f"Paused. {hung.url} is silent" in said
    assert sum(bool(body["continued"]) for body in well.bodies) == 4
    project.assert_complete(8)


@pytest.mark.slow
def test_a_hung_servers_work_moves_before_any_reply_of_the_job_has_ended(tmp_path):
    hardware, settings = Hardware(speed=100), {"mean_tokens": 800, "spread": 0.01}
    with StandIn(hardware, **settings) as hung, StandIn(hardware, **settings) as well:

        def hang():
            until(lambda: len(asked(hung)) == 2 and hung.generated > 300)
            hung.faults.add("hang")
            until(lambda: len(well.engine.running) == 4, seconds=20)

        project = Project(tmp_path).prompts(questions(4))
        with meanwhile(hang):
            project.run("--base-url", hung.url, well.url, "--concurrency", 4, "--silence", 2)
    project.assert_complete(4)


@pytest.mark.parametrize("stream", ["on", "off"])
def test_a_lone_server_that_hangs_ends_the_run_with_the_cause(project, server, stream):
    server.faults_of = lambda body: {"hold"} if len(asked(server)) > 5 else ()
    flags = ("--wait", 0, "--grace", 0, "--silence", 2, "--stream", stream)
    assert "is silent (it has sent nothing for 2 s)" in project.prompts(questions(50)).run(*flags, code=3).err
    assert project.status()["rejected"] == 0


def test_a_request_that_a_healthy_server_loses_is_sent_again(project, server):
    server.faults_of = lambda body: (
        {"lost"} if asked(server).count("Question 1") == 1 == (last_text(body) == "Question 1") else ()
    )
    result = project.prompts(questions(3)).run("--silence", 2)
    assert ("(silent 1)" in result.out, "Paused" in result.err) == (True, False)
    project.assert_complete(3)


def test_waiting_in_the_queue_of_a_working_server_is_not_silence(tmp_path):
    with StandIn(Hardware(slots=1, speed=400), mean_tokens=400, spread=0.01, has_loads=False) as server:
        project = Project(tmp_path, server.url).prompts(questions(5))
        project.run("--silence", 2, "--concurrency", 5)
    assert len(asked(server)) == 5
    project.assert_complete(5)


def test_a_server_that_hangs_at_the_start_does_not_idle_the_others(project, server, monkeypatch):
    monkeypatch.setattr("pipeline.scheduling.dispatch.STRAGGLERS", 0.1)
    with StandIn(faults={"hold"}) as hung:
        project.prompts(questions(20)).run("--base-url", hung.url, server.url)
        assert hung.bodies
    project.assert_complete(20)


def test_a_probe_behind_a_long_queue_waits_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.server.probe.diagnosis.SLOW_SECONDS", 0.5)
    with StandIn(Hardware(slots=1, speed=1000, kv_tokens=50_000), mean_tokens=4000, spread=0.01) as server:
        body = {"model": "m", "messages": [{"role": "user", "content": "Another client's."}], "max_tokens": 9999}
        with meanwhile(
            lambda: httpx2.post(f"{server.url}/v1/chat/completions", json=body, timeout=60, trust_env=False)
        ):
            until(lambda: server.engine.running)
            result = command("doctor", "--base-url", server.url, "--silence", 0.8)
    assert (result.code, "waiting for the answer to a short question" in result.err) == (0, True), result.text


@pytest.mark.parametrize("stream", ["on", "off"])
def test_a_prompt_that_crashes_the_server_is_found_alone_and_no_other_is_blamed(project, server, stream):
    server.faults_of, server.restart_seconds = on_prompts(lambda number: number == 7, "crash"), 0.3
    project.prompts(questions(60)).run("--concurrency", 20, "--wait", 100, "--stream", stream, "--silence", 10)
    assert [(reject["reason"], reject["last_message"]) for reject in project.rejects()] == [
        ("crashes_server", "Question 7")
    ]
    assert 2 <= server.crashes <= 4
    project.assert_complete(59)
    assert "Nothing was pending" in project.run().out


def test_a_crash_blames_no_prompt_while_none_has_ever_worked(project, server):
    server.faults_of, server.restart_seconds = on_prompts(lambda number: True, "crash"), 0.2
    assert "went down each time" in project.prompts(questions(1)).run("--wait", 100, "--silence", 2, code=3).err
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
            until(lambda: events.exists() and '"paused"' in events.read_text())
            until(lambda: project("status", "--check").code == 1)
            os.kill(scheduler.pid, signal.SIGCONT)
            said = child.communicate(timeout=600)[0]
        finally:
            child.kill()
    assert child.returncode == 0, said
    assert [json.loads(line)["event"] for line in events.read_text().splitlines()][-3:] == [
        "paused",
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
