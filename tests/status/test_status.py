"""`status`: the state of the job, `--check`, and the table."""

import json
import re
import shutil
import signal
import time
from contextlib import ExitStack

import pytest
import yaml
from storing import plan_of, row, store

from pipeline.core import files
from pipeline.core.config import Config
from pipeline.core.records import Phase, ServerStatus, Share, State
from pipeline.planning import plan
from pipeline.store import heartbeat
from pipeline.store.heartbeat import Heartbeat, read_beats
from pipeline.store.layout import Folder
from pipeline.store.speed import write_speed
from support import Project, command, questions, snapshot, until, write_jsonl


def checked(project, *more):
    result = project("status", "--check", *more)
    assert result.out.count("\n") == 1, result.text
    assert result.out.startswith(json.loads(project("status", "--json", *more).out)["state"] + ": ")
    return result.code, result.out


@pytest.fixture
def half_done(tmp_path):
    project = Project(tmp_path)
    store(Folder(project.out, "d"), map(row, range(4)))
    plan_of(Folder(project.out, "d"), range(8))
    return project


@pytest.fixture
def beat(half_done):
    """Starts a heartbeat as a run would."""
    with ExitStack() as stack:

        def start(state, message="", rank=0, world_size=1):
            own = Heartbeat(half_done.out, Share(rank, world_size))
            stack.callback(own.close, State.FINISHED, "")
            own.write(state, message)
            return own

        yield start


def test_a_finished_job_passes_the_check_and_a_stopped_one_fails_it(half_done):
    code, line = checked(half_done)
    assert (code, line.startswith("stopped: No run is going.")) == (1, True)
    store(Folder(half_done.out, "d"), map(row, range(4, 8)))
    assert checked(half_done) == (0, "finished: Nothing is pending.\n")


@pytest.mark.slow
def test_a_real_run_is_seen_running_then_frozen_then_killed(project, server, monkeypatch, tmp_path):
    server.faults_of = lambda body: ["hold"] * (body["messages"][-1]["content"] == "Question 3")
    with project.prompts(questions(6)).start() as run:
        try:
            until(lambda: project.status().get("done") == 5)
            assert checked(project) == (0, "running: A run is going.\n")
            shutil.copytree(project.out, tmp_path / "copy")
            run.send_signal(signal.SIGSTOP)
            monkeypatch.setattr(heartbeat, "STALE_SECONDS", 0.1)
            until(lambda: read_beats(project.out)[0].is_stale)
            frozen = project("status", "--check")
            assert (frozen.code, frozen.out.startswith(f"stalled: The run (process {run.pid} on")) == (1, True)
        finally:
            run.kill()
    code, line = checked(project)
    assert (code, line.startswith("stopped"), "was killed" in line) == (1, True, True)
    before = snapshot(tmp_path / "copy")
    assert command("status", "--check", "--out", tmp_path / "copy").out.startswith("stopped")
    assert snapshot(tmp_path / "copy") == before
    server.faults_of = lambda _: ()
    project.run()
    assert not list(project.out.glob(".run-*"))


@pytest.mark.parametrize("state", [State.PAUSED, State.STALLED])
def test_one_rank_in_trouble_fails_the_check_in_one_line_of_text(half_done, beat, state):
    beat(State.RUNNING, rank=0, world_size=2)
    assert checked(half_done)[0] == 0
    beat(state, "No parser.\nRestart it.\x1b[2J", rank=1, world_size=2)
    code, line = checked(half_done)
    assert (code, line.startswith(f"{state}: Rank 1 of 2")) == (1, True)
    assert line.endswith("No parser. Restart it.\\x1b[2J\n")


def test_a_rank_that_stopped_early_is_missed_until_it_is_back(half_done, beat):
    beat(State.RUNNING, rank=0, world_size=2)
    Heartbeat(half_done.out, Share(1, 2)).close(State.STOPPED, "No fit server.")
    code, line = checked(half_done)
    assert (code, line.startswith("stalled: Rank 1 of 2"), "No fit server." in line) == (1, True, True)
    beat(State.RUNNING, rank=1, world_size=2)
    assert checked(half_done)[0] == 0


def test_the_check_does_not_wait_for_a_lock_that_a_frozen_run_holds(half_done, beat, monkeypatch):
    beat(State.RUNNING)
    later = time.time() + heartbeat.STALE_SECONDS + 1
    monkeypatch.setattr(heartbeat.time, "time", lambda: later)
    with files.locked(half_done.out / ".lock"):
        result = half_done("status", "--check")
    assert (result.code, "no sign of life" in result.out) == (1, True)


def test_a_run_of_other_datasets_does_not_hide_that_this_one_has_stopped(half_done, beat):
    beat(State.RUNNING)
    assert checked(half_done, "--dataset", "d")[0] == 1


@pytest.mark.parametrize("text", ["", "{", "[]", '{"state": "dancing"}'])
def test_a_damaged_heartbeat_is_passed_over(half_done, text):
    (half_done.out / ".run-x.json").write_text(text)
    (half_done.out / ".run-x.lock").touch()
    assert checked(half_done)[1].startswith("stopped")


@pytest.mark.slow
def test_what_a_config_adds_fails_the_check_and_one_time_left_is_told(project):
    project.configure({"count": 10}).prompts(questions(30)).run()
    assert checked(project, "--config", project.config) == (0, "finished: Nothing is pending.\n")
    datasets = {"d": {"source": "d.jsonl", "count": 25, "samples": 2}, "e": {"source": "e.jsonl"}}
    project.config.write_text(yaml.dump({"datasets": datasets}))
    code, line = checked(project, "--config", project.config)
    assert (code, "The config adds 40 conversations of d, the dataset e." in line) == (1, True)
    write_speed(project.out, Share(), 1)
    screen = project("status", "--config", project.config).out
    assert (re.findall(r"\w+ +left\b", screen), "Nothing is pending" in screen) == (["Hours left"], False)
    assert checked(project)[0] == 0
    project.configure({"count": 10, "system": "Be brief."})
    assert "adds a new plan of d (`system` has changed)" in checked(project, "--config", project.config)[1]


def test_a_finished_trial_passes_the_check_and_says_that_the_job_is_larger(half_done):
    plan.ask_for(half_done.out / "d", Config().for_input("d.jsonl").model_copy(update={"count": 4}), None)
    plan.ask_for(half_done.out / "d", Config().for_input("d.jsonl"), 4)
    said = "finished: What runs have asked for is done. The whole job adds 4 conversations of d.\n"
    assert checked(half_done) == (0, said)


def test_json_has_the_servers_of_every_live_rank(half_done, beat):
    for rank, phase in enumerate([Phase.SERVING, Phase.SILENT]):
        beat(State.RUNNING, rank=rank, world_size=3).write(State.RUNNING, "", [ServerStatus("http://a", phase, 7)])
    dead = Heartbeat(half_done.out, Share(2, 3))
    dead.write(State.RUNNING, "", [ServerStatus("http://b", Phase.SERVING, 1)])
    dead._lock.close()
    servers = json.loads(half_done("status", "--json").out)["servers"]
    found = sorted((one["rank"], one["url"], one["phase"], one["in_flight"]) for one in servers)
    assert found == [(0, "http://a", "serving", 7), (1, "http://a", "silent", 7)]


@pytest.mark.slow
def test_the_table_of_a_real_run_has_a_total_and_says_what_was_thrown_away(project, server):
    write_jsonl(project.folder / "e.jsonl", questions(3, start=10))
    project.config.write_text(yaml.dump({"datasets": {name: {"source": f"{name}.jsonl"} for name in "de"}}))
    server.faults_of = lambda body: ["empty_answer"] * (body["messages"][-1]["content"] == "Question 0")
    project.prompts(questions(30)).run()
    lines = project("status").out.splitlines()
    tokens = sum(row["completion_tokens"] for row in project.rows())
    assert lines[3].split()[:7] == ["total", "33", "32", "1", "0", "32", f"{tokens:,}"]
    discarded = project.status()["tokens_discarded"]["empty_answer"]
    assert discarded > 0
    assert any(line.startswith("d tokens discarded:") and f"empty_answer {discarded:,}" in line for line in lines)
