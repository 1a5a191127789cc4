import importlib.metadata
import json
import os
import pty
import subprocess
import sys
import termios
from collections import Counter
from contextlib import suppress

import pytest
from simulated import SLOW

from lab.simulator.network import SimulatedServer
from pipeline.__main__ import COMMANDS
from pipeline.run import meter
from support import Project, asked, command, dialogues, last_text, questions, weather

pytestmark = pytest.mark.simulated


def only(text, *faults):
    return lambda body: faults if last_text(body) == text else ()


def test_every_request_asks_for_thinking_in_both_spellings_and_has_max_tokens(project, server):
    project.configure(extra_body={"top_k": 5, "chat_template_kwargs": {"tone": "dry"}}).prompts(questions(3)).run()
    for body in server.bodies:
        assert (body["chat_template_kwargs"]["thinking"], body["chat_template_kwargs"]["enable_thinking"]) == (
            True,
            True,
        )
        assert body["max_tokens"] > 0
    body = server.bodies[-1]
    assert (body["top_k"], body["chat_template_kwargs"]["tone"], body["max_tokens"]) == (5, "dry", 16384)
    assert "seed" not in body


def test_the_summary_says_what_happened_and_what_to_run_next(project, server):
    server.faults_of = only("Question 2", "empty_answer")
    said = project.prompts(questions(5)).run().out
    for line in ("kept         4 prompts", "retried      2 (empty_answer 2)", "rejected     1 (empty_answer 1)"):
        assert line in said
    assert f"Next: python -m pipeline.validate --out {project.out}" in said


@pytest.mark.parametrize(
    ("fault", "reason", "requests"),
    [
        ("skips_thinking", "empty_reasoning", 3),
        ("blank_reasoning", "empty_reasoning", 3),
        ("eos_in_think", "empty_answer", 3),
        ("loop", "loop", 3),
        ("nan", "garbage", 3),
        ("bangs", "garbage", 3),
        ("zeros", "garbage", 3),
        ("replacement_characters", "garbage", 3),
        ("tokens_after_stop", "tokens_after_stop", 3),
        ("miscount", "token_mismatch", 3),
        ("abort", "aborted", 8),
        ("500", "server_error", 8),
        ("400", "bad_request", 3),
        ("bad_id", "bad_token_id", 3),
        ("huge_id", "bad_token_id", 3),
    ],
)
def test_a_prompt_that_always_fails_is_rejected_after_a_bounded_number_of_requests(
    project, server, fault, reason, requests
):
    server.faults_of = only("Question 1", fault)
    project.prompts(questions(4)).run()
    assert asked(server).count("Question 1") == requests
    assert project.status()["reasons"] == {reason: 1}
    project.assert_complete(3)


def test_a_retry_avoids_the_prefix_cache_and_a_deterministic_repeat(project, server):
    server.faults = {"deterministic"}
    server.faults_of = lambda body: {"loop"} if last_text(body) == "Question 0" and "seed" not in body else ()
    project.prompts(questions(1)).run()
    assert server.bodies[-1]["cache_salt"]
    project.assert_complete(1)


def test_a_long_run_of_bad_prompts_does_not_stall_the_job(project, server):
    server.faults_of = lambda body: {"skips_thinking"} if last_text(body).startswith("Bad") else ()
    project.prompts([*({"prompt": f"Bad {n}"} for n in range(60)), *questions(10)]).run(
        "--wait", 0, "--max-reject-rate", 1
    )
    assert (project.status()["rejected"], project.status()["done"]) == (60, 10)


def test_a_run_that_keeps_nothing_exits_1(project, server):
    server.context = 100
    project.source.write_text(json.dumps({"prompt": "long " * 100}))
    assert "Every prompt of d was rejected" in project.run(code=1).err


def test_rejects_stay_rejected_until_retry_rejected(project, server):
    server.faults_of = only("Question 1", "400")
    project.prompts(questions(3)).run()
    server.faults_of = lambda body: ()
    assert "Nothing was pending" in project.run().out
    project.run("--retry-rejected")
    project.assert_complete(3)
    assert project.status()["rejected"] == 0


def test_on_truncation_drop_rejects_at_once(project, server):
    server.faults_of = only("Question 1", "thinks_long")
    project.configure(on_truncation="drop", max_tokens=200).prompts(questions(2)).run()
    assert (project.status()["reasons"], asked(server).count("Question 1")) == ({"truncated": 1}, 1)


def test_a_reply_past_its_deadline_is_a_timeout(project, server):
    server.faults_of = only("Question 1", "hold")
    project.configure(server={"timeout": 60}, attempts=1).prompts(questions(2)).run()
    assert project.status()["reasons"] == {"timeout": 1}


def test_the_history_holds_the_models_own_turns_with_their_reasoning(project, server):
    project.prompts([weather("Oslo", then="Question 1")]).run()
    user, call, result, answer, again = server.bodies[-1]["messages"]
    assert (call["reasoning_content"], call["tool_calls"][0]["id"]) == (
        "Okay. I need the tool.",
        result["tool_call_id"],
    )
    assert (user["role"], answer["content"], again["content"]) == ("user", "The weather is mild.", "Question 1")


def test_parallel_calls_get_the_results_of_their_own_arguments(project, server):
    row = weather("Lima", "Oslo")
    row["messages"][0]["content"] = "Weather in Oslo and Lima?"
    project.prompts([row]).run()
    assert [message["content"] for message in server.bodies[-1]["messages"][-2:]] == ["Oslo: 4", "Lima: 4"]


def test_an_answer_in_words_skips_the_sources_results(project, server):
    row = weather("Oslo", then="Question 2")
    row["messages"][0]["content"] = "Question 1"
    project.prompts([row]).run()
    assert [message["role"] for message in server.bodies[-1]["messages"]] == ["user", "assistant", "user"]


def test_why_each_conversation_ended_early_is_counted(project, server):
    no_result = weather("Oslo", then="never asked")
    del no_result["messages"][2]
    server.faults_of = lambda body: {"Fails": {"loop"}, "Long": {"thinks_long"}}.get(last_text(body), ())
    rows = [
        no_result,
        {"turns": ["a", "Fails", "b"]},
        {"turns": ["Long", "c"]},
        {"turns": list("defg")},
        {"prompt": "h"},
    ]
    project.configure(max_turns=3, max_tokens=2000).prompts(rows).run()
    assert project.status()["endings"] == dict.fromkeys(
        ["no_tool_result", "turn_failed", "truncated", "max_turns", "complete"], 1
    )
    assert (project.status()["rejected"], project.rejects()[0]["turn"]) == (0, 1)
    project.assert_complete(7)


def test_turns_first_stops_at_a_tool_call(project):
    project.configure({"turns": "first"}).prompts([weather("Oslo", then="more")]).run()
    assert [(row["finish_reason"], row["ending"]) for row in project.rows()] == [("tool_calls", "complete")]


def test_tool_schemas_reach_the_server_as_the_source_wrote_them(project, server):
    schema = {"name": "f", "parameters": {"type": "object", "z": {"default": None}, "a": {"default": "2024-01-01"}}}
    project.prompts([{"prompt": "Question", "tools": [schema]}]).run()
    assert json.dumps(server.bodies[-1]["tools"]) == json.dumps([{"type": "function", "function": schema}])


def test_input_is_a_dataset_named_after_its_stem(project):
    (project.folder / "my prompts.v2.csv").write_text("Text\nQuestion 1\n")
    project.run("--input", project.folder / "my prompts.v2.csv", "--column", "text")
    assert project.status("my_prompts.v2")["done"] == 1


@pytest.mark.slow
def test_a_conversation_stays_on_its_server_while_there_is_other_work_for_the_rest(simulate):
    one, two = SimulatedServer(SLOW), SimulatedServer(SLOW)
    project = simulate(one, two).prompts(dialogues(120, 3))
    project.run("--concurrency", 8)
    project.assert_complete(360)
    last_start = max(row["created_ms"] for row in project.rows() if row["turn"] == 0)
    with_other_work = [row for row in project.rows() if row["created_ms"] < last_start]
    assert len(with_other_work) > 300
    assert len({(row["prompt_id"], row["server"]) for row in with_other_work}) == len(
        {row["prompt_id"] for row in with_other_work}
    )
    assert set(Counter(row["server"] for row in project.rows())) == {one.url, two.url}


def test_servers_with_different_models_are_refused_before_any_work(simulate):
    project = simulate(SimulatedServer(), SimulatedServer(model="other")).prompts(questions(5))
    assert "the model is" in project.run(code=2).err
    assert not project.rows()


def test_with_no_terminal_progress_is_a_log_line(caplog, monkeypatch):
    times = iter([0, 0, 1, 10])
    monkeypatch.setattr(meter.clock, "now", lambda: next(times))
    monkeypatch.setattr(meter.log, "handlers", [caplog.handler])
    monkeypatch.setattr(meter.log, "propagate", False)
    with caplog.at_level("INFO", "pipeline"), meter.Meter() as shown:
        for finished in (0, 1, 10):
            shown.show(finished, 70, 500 * finished, 2)
    assert caplog.messages == ["10/70 prompts, 500 tokens/s, 2 rejected, 01:00 left at 500 tokens/s"]


@pytest.mark.slow
def test_on_a_terminal_progress_is_a_bar(tmp_path, dead_url):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    project = Project(tmp_path, dead_url).prompts(questions(5))
    line = [sys.executable, "-m", "pipeline.run", *map(str, project.flags())]
    child, shown = subprocess.Popen(line, stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    with suppress(OSError):
        while block := os.read(ours, 4096):
            shown += block
    os.close(ours)
    assert child.wait() == 3
    assert b"| 0/5 prompts, 0 tokens/s, 0 rejected" in shown


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_imports_nothing_heavy(name):
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", f"pipeline.{name}", "--help"], capture_output=True, text=True
    )
    assert f"example:\n  python -m pipeline.{name}" in shown.stdout
    assert not any(heavy in shown.stderr for heavy in ("numpy", "openai", "pyarrow", "pydantic"))
    assert name in command("--help").out


@pytest.mark.parametrize("words", [["pipeline"], ["pipeline.run"]])
def test_version_is_the_packages(words):
    shown = subprocess.run([sys.executable, "-m", *words, "--version"], capture_output=True, text=True, check=True)
    assert shown.stdout == f"eagle3-pipeline {importlib.metadata.version('eagle3-pipeline')}\n"
