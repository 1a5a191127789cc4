"""`run --input` on a server's log and on agents' trajectories."""

import json
import re
import shutil
from random import Random

import pytest

from lab.traffic import Log, prose
from support import FIXTURES, weather, write_jsonl

INPUTS = FIXTURES / "inputs/traces"
pytestmark = pytest.mark.simulated


def sent(project, server, name, *flags):
    """Run a file, and return the requests for its prompts."""
    project.run("--input", INPUTS / name, *flags)
    opening = ("How long should rye", "Make the date parser")
    return [body for body in server.bodies if any(m["content"].startswith(opening) for m in body["messages"])]


@pytest.mark.parametrize("name", ["requests.log", "host_0.log.2026-12-01_09", "requests.txt"])
def test_sglangs_log_gives_its_chat_requests(project, name):
    log = shutil.copy(INPUTS / "23_sglang_requests.log", project.folder / name)
    project.run("--input", log)
    first_turns = [row for row in project.rows() if row["turn"] == 0]
    assert sorted(bool(row["tools"]) for row in first_turns) == [False, True]


def test_requests_collapse_although_a_line_of_the_system_prompt_changes(project, server):
    assert len(sent(project, server, "27_changing_header.jsonl")) == 4
    assert len({row["prompt_id"] for row in project.rows()}) == 1


def test_requests_with_other_system_prompts_do_not_collapse(project):
    opening = [{"role": "user", "content": "Hello"}]
    later = [*opening, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Go on"}]
    rows = [
        {"messages": [{"role": "system", "content": system}, *messages]}
        for system, messages in {"You are a baker.": opening, "You are a poet.": later}.items()
    ]
    assert "2 prompts from 2 rows" in project.prompts(rows).run("--dry-run").out


@pytest.mark.parametrize("turns", [(), ("--turns", "all"), ("--turns", "last")])
def test_a_commands_output_is_sent_only_after_the_recorded_action(project, server, turns):
    recorded = json.loads((INPUTS / "28_observations_as_user_turns.json").read_text())["messages"]
    (body,) = sent(project, server, "28_observations_as_user_turns.json", *turns)
    assert body["messages"] == recorded[: len(body["messages"])]


@pytest.mark.parametrize(("name", "has_tools"), [("31_swe_agent.traj", False), ("32_atif_trajectory.json", True)])
def test_a_trajectory_gives_one_conversation_with_its_call_and_its_result(project, server, name, has_tools):
    (body,) = sent(project, server, name, "--turns", "last")
    *_, action, result = body["messages"]
    assert action["tool_calls"][0]["function"] == {"name": "shell", "arguments": '{"command": "cat dates.py"}'}
    assert (result["role"], result["content"]) == ("tool", "def parse(day): return None")
    assert (result["tool_call_id"], "tools" in body) == (action["tool_calls"][0]["id"], has_tools)


def test_a_history_keeps_its_reasoning_in_the_open_tool_loop_only(project, server):
    row = json.loads((INPUTS / "35_reasoning_in_open_tool_loop.jsonl").read_text())
    closed = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi", "reasoning_content": "Hm."}]
    source = write_jsonl(project.folder / "loop.jsonl", [{**row, "messages": closed + row["messages"]}])
    (body,) = sent(project, server, source, "--turns", "last")
    kept = [message.get("reasoning_content") for message in body["messages"] if message["role"] == "assistant"]
    assert kept == [None, "The recipe index should settle this."]


def test_a_dry_run_says_what_a_length_cut_would_drop(project):
    log, random = Log(), Random(0)
    requests = [loop for _ in range(3) for loop in list(log.tool_loop(random, 30, prose(random, 99), 100))[-1:]]
    (source := project.folder / "agents.log").write_text("".join(log.lines(*requests)))
    said = project.run("--input", source, "--dry-run", "--turns", "last").out
    assert "100% at 8,192, 100% at 16,384, 0% at 32,768" in said
    assert float(re.search(r"about ([\d.]+) tokens for each loss token", said)[1]) > 5


def test_a_result_goes_to_a_call_with_other_arguments_only_if_the_source_called_that_tool_once(project):
    rows = [weather("Bergen"), weather("Quito", "Accra")]
    for row, city in zip(rows, ["Oslo", "Lima"], strict=True):  # the stand-in calls the tool for the question's city
        row["messages"][0]["content"] = f"Weather in {city}?"
    result = project.prompts(rows).run()
    results = [m["content"] for row in project.rows() for m in json.loads(row["new_messages"]) if m["role"] == "tool"]
    assert results == ["Bergen: 4"]
    assert project.status()["endings"] == {"complete": 1, "no_tool_result": 1}
    assert "tool results 1 went to a call with other arguments" in result.out
