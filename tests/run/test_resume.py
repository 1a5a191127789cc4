import errno
import os
import resource
import shutil
import signal
from collections import Counter

import pytest
import soak

from lab.standin.server import StandIn
from support import asked, dialogues, last_text, questions, until, weather


def holding(server, *texts):
    server.faults_of = lambda body: {"hold"} if last_text(body) in texts else ()


def release(server):
    server.faults_of = lambda body: ()


@pytest.mark.slow
def test_a_kill_in_mid_conversation_repeats_only_the_turn_in_flight(project, server):
    holding(server, "Question 0.2")
    child = project.prompts(dialogues(3, 4)).start()
    until(lambda: "Question 0.2" in asked(server) and project.status().get("done") == 2)
    assert project.status()["running"]
    child.kill()
    child.communicate()
    release(server)
    project.run()
    assert [text for text, times in Counter(asked(server)).items() if times > 1] == ["Question 0.2"]
    assert [message["role"] for message in server.bodies[-1]["messages"]] == ["user", "assistant"] * 3 + ["user"]
    project.assert_complete(12)


@pytest.mark.slow
def test_a_resumed_conversation_does_not_use_a_tool_result_twice(project, server):
    holding(server, "Oslo: 4")
    child = project.prompts([weather("Oslo", then="Question 1")]).start()
    until(lambda: server.held)
    child.kill()
    child.communicate()
    release(server)
    project.run()
    assert [message["role"] for message in server.bodies[-1]["messages"]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    project.assert_complete(3)


@pytest.mark.slow
def test_random_kills_lose_and_double_nothing(tmp_path):
    figures = soak.soak(tmp_path, kills=8, seed=1)
    assert (figures.kills, figures.lost, figures.doubled, figures.regenerated, figures.altered) == (8, 0, 0, 0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_waits_for_the_replies_in_flight_and_seals_them(project, server, number):
    server.faults_of = lambda body: {"hold"} if last_text(body).startswith("Question") else ()
    child = project.prompts(questions(20)).start("--concurrency", 4)
    until(lambda: len(asked(server)) == 4)
    child.send_signal(number)
    until(lambda: "Stopping" in child.stdout.readline())
    release(server)
    assert "Run the same command again" in child.communicate()[0]
    assert (child.returncode, len(project.rows()), len(asked(server))) == (130, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("grace", "signals"), [(0.2, 1), (600, 2)])
def test_the_wait_is_bounded_and_a_second_signal_ends_it(project, server, grace, signals):
    holding(server, "Question 0")
    child = project.prompts(questions(3)).start("--grace", grace)
    until(lambda: project.status().get("done") == 2)
    child.terminate()
    until(lambda: "Stopping" in child.stdout.readline())
    if signals == 2:
        child.terminate()
    child.communicate(timeout=100)
    assert child.returncode == 130
    release(server)
    project.run()
    project.assert_complete(3)
    assert len(asked(server)) == 4


@pytest.mark.slow
def test_a_second_run_on_the_same_prompts_is_refused(project, server):
    holding(server, "Question 0")
    child = project.prompts(questions(2)).start()
    until(lambda: server.held)
    assert "Another run is generating d" in project.run(code=2).err
    assert "Another run" in project.run("--rank", 0, "--world-size", 2, code=2).err
    release(server)
    child.communicate()
    project.assert_complete(2)


def test_a_rank_that_is_started_twice_does_not_make_the_job_look_stalled(project, server):
    holding(server, *(f"Question {number}" for number in range(8)))
    child = project.prompts(questions(8)).start("--rank", 0, "--world-size", 2)
    until(lambda: server.held)
    project.run("--rank", 0, "--world-size", 2, code=2)
    assert project("status", "--check").code == 0
    release(server)
    child.communicate()


@pytest.mark.slow
def test_a_write_that_the_disk_refuses_stops_the_run_cleanly(project, server):
    project.prompts(questions(300)).run("--plan-only")
    small = (20_000, 20_000)
    child = project.start(
        "--concurrency", 2, "--shard-rows", 1000, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, small)
    )
    said = child.communicate()[0]
    assert (child.returncode, "Free some space" in said, "Traceback" in said) == (1, True, False), said
    assert 0 < project.status()["done"] < 300
    project.run()
    project.assert_complete(300)
    assert len(asked(server)) <= 300 + 6


@pytest.mark.slow
@pytest.mark.parametrize("after", [0, 5, 20, 60])
def test_a_disk_that_fills_at_any_point_loses_nothing(project, monkeypatch, after):
    calls, fsync = iter(range(10**9)), os.fsync

    def filling(descriptor):
        if next(calls) >= after:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    project.prompts(dialogues(60)).run("--plan-only")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", filling)
        assert "No space left on device" in project.run("--shard-rows", 4, code=1).err
    project.run()
    project.assert_complete(120)


@pytest.mark.simulated
def test_a_disk_that_is_nearly_full_stops_new_work_and_keeps_what_is_in_flight(project, server, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 10}))
    assert "nearly full" in project.prompts(questions(200)).run("--concurrency", 4, code=1).err
    assert 0 < len(project.rows()) == len(asked(server)) < 200


@pytest.mark.slow
def test_the_disk_guard_counts_long_prompts_that_are_in_flight(project, server, monkeypatch):
    """There is room for their replies, and not for the prompts' own tokens."""
    server.faults_of = lambda body: {"hold"} if len(last_text(body)) > 1000 else ()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 4 * 20_000 * 5}))
    project.configure(max_tokens=100).prompts([{"prompt": f"{number} " + "long " * 4000} for number in range(4)])
    assert "nearly full" in project.run("--grace", 0, "--max-hours", 0.01, code=1).err


def test_another_url_limit_concurrency_or_max_tokens_carries_on(project, server):
    project.prompts(questions(10)).run("--limit", 4)
    assert (project.status()["planned"], project.status()["done"]) == (4, 4)
    with StandIn() as other:
        project.run("--base-url", other.url, "--concurrency", 2, "--max-tokens", 999)
        assert (len(asked(server)), len(asked(other))) == (4, 6)
    project.assert_complete(10)


def test_a_finished_run_needs_neither_its_server_nor_its_source(project, dead_url):
    project.prompts(questions(3)).run()
    project.source.unlink()
    assert "Nothing was pending" in project.run("--base-url", dead_url).out


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model": "other"}, "the model is other, not stand-in"),
        ({"model_path": "/mnt/copy"}, "the weights are at /mnt/copy, not models/stand-in"),
        ({"preamble": "You are Kimi."}, "the chat template or the tokenizer differs"),
    ],
)
def test_another_model_or_template_is_refused_until_accepted(project, server, change, said):
    project.prompts(questions(6)).run("--limit", 2)
    vars(server).update(change)
    assert said in project.run(code=2).err
    assert len(asked(server)) == 2
    project.run("--limit", 4, "--accept-changes")
    project.run()
    project.assert_complete(6)


@pytest.mark.parametrize("where", [{"reasoning": "none"}, {"dataset": {"generation": {"reasoning": "none"}}}])
def test_another_thinking_mode_is_refused(project, where):
    project.prompts(questions(4)).run("--limit", 2)
    assert "generated with `reasoning: required`" in project.configure(**where).run(code=2).err


def test_todays_date_in_the_prompt_is_no_change(project, server):
    server.preamble = "Reasoning: medium. Current date: 2026-12-31"
    project.prompts(questions(6)).run("--limit", 2)
    server.preamble = "Reasoning: medium. Current date: 2027-01-01"
    project.run("--limit", 4)
    server.preamble = "Reasoning: HIGH. Current date: 2027-01-01"
    project.run(code=2)


def test_an_out_that_holds_nothing_takes_any_model(project, server):
    server.faults_of = lambda body: {"400"} if last_text(body) == "Question 0" else ()
    project.prompts(questions(1)).run(code=1)
    server.model, server.faults_of = "other", lambda body: ()
    project.run("--retry-rejected")
    project.assert_complete(1)


def test_lost_settings_are_written_again_only_on_the_users_word(project):
    project.prompts(questions(4)).run("--limit", 2)
    settings = project.out / "settings.json"
    settings.write_text(settings.read_text().replace("stand-in", "stand-il", 1))  # which must make no shard foreign
    assert project.problems() == {"bad_settings"}
    assert "--accept-changes" in project.run(code=2).err
    project.run("--accept-changes")
    project.assert_complete(4)
