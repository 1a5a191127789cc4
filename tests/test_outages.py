import threading
import time
from contextlib import contextmanager

import pytest

from lab import real
from lab.processes import free_port
from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from pipeline.generate import attempts
from pipeline.server import member
from support import Project, asked, last_text, questions, until


@contextmanager
def meanwhile(action):
    thread = threading.Thread(target=action)
    thread.start()
    yield
    thread.join()


@pytest.fixture
def server():
    with StandIn(Hardware(speed=3000)) as stand_in:
        yield stand_in


def probes(server):
    return sum(last_text(body) == "What is 2 plus 3?" for body in server.bodies)


@pytest.mark.parametrize("fault", ["no_parser", "thinking_off", "abort", "bangs", "nan", "503", "500", "no_ids"])
def test_a_sick_server_is_paused_and_no_prompt_is_charged(project, server, fault):
    def outage():
        until(lambda: len(asked(server)) > 20)
        server.faults, before = {fault}, probes(server)
        until(lambda: probes(server) > before + 3)
        server.faults = set()

    with meanwhile(outage):
        result = project.configure(attempts=1).prompts(questions(200)).run("--concurrency", 4, "--ids-from", "chat")
    assert "Paused." in result.err
    assert len(asked(server)) < 260
    project.assert_complete(200)


def test_work_goes_on_by_itself_after_a_restart(project, server):
    def restart():
        until(lambda: len(asked(server)) > 20)
        server.stop()
        time.sleep(1)
        server.start()

    with meanwhile(restart):
        project.configure(attempts=1).prompts(questions(200)).run("--concurrency", 4)
    project.assert_complete(200)


def test_past_wait_the_run_exits_3_with_the_diagnosis_and_the_rest_pending(project, server):
    server.faults_of = lambda body: {"no_parser"} if len(asked(server)) > 20 else ()
    said = project.prompts(questions(200)).run("--concurrency", 4, "--wait", 0.5, code=3).err
    assert "--reasoning-parser kimi_k2" in said
    status = project.status()
    assert (status["done"], status["rejected"], status["pending"]) == (20, 0, 180)


def test_a_server_that_comes_back_with_another_model_gets_no_work(project, server):
    def swap():
        until(lambda: len(asked(server)) > 20)
        server.stop()
        server.model = "other"
        server.start()

    with meanwhile(swap):
        said = project.prompts(questions(400)).run("--concurrency", 4, "--wait", 2, code=3).err
    assert "the model is other" in said
    assert {row["model"] for row in project.rows()} == {"stand-in"}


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
        project = Project(tmp_path, server.url).configure(attempts=1).prompts(questions(200))
        project.run("--concurrency", 64, "--wait", 0)
    project.assert_complete(200)


def test_a_server_that_goes_silent_is_noticed(project, server, monkeypatch):
    monkeypatch.setattr(member, "SILENCE", 0.2)
    monkeypatch.setattr("pipeline.server.questions.DEADLINE", 2)
    server.faults_of = lambda body: {"hold"} if len(asked(server)) > 5 else ()
    assert "no reply in 2 s" in project.prompts(questions(50)).run("--wait", 0, "--grace", 0, code=3).err


def test_a_prompt_that_crashes_the_server_is_set_aside(project, server, monkeypatch):
    monkeypatch.setattr(attempts, "CRASHES", 2)
    down = []

    def crash(body):
        if last_text(body) == "Question 0":
            down.extend([1, 2])
        return {"500"} if down and down.pop() else ()

    server.faults_of = crash
    assert "went down each time" in project.prompts(questions(1)).run("--wait", 100, code=3).err
    assert (project.status()["pending"], project.status()["rejected"]) == (1, 0)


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
