"""Spending a budget on a chosen mix: any moment is a good one to stop."""

import json
import re

import pytest
import yaml
from simulated import SLOW

from lab.simulator.network import SimulatedServer
from lab.standin.language import OPEN
from pipeline.client.client import Client
from support import ROOT, Project, asked, dialogues, last_text, on_prompts, questions, write_jsonl

pytestmark = pytest.mark.simulated
THINKING_OFF = {"share": 0.33, "generation": {"reasoning": "none", "temperature": 0.5}}


@pytest.mark.slow
def test_three_datasets_advance_together(project, server):
    sizes = {"a": 100, "b": 250, "c": 650}
    for start, (name, size) in enumerate(sizes.items()):
        write_jsonl(project.folder / f"{name}.jsonl", questions(size, 1000 * start))
    project.config.write_text(yaml.dump({"datasets": {name: {"source": f"{name}.jsonl"} for name in sizes}}))
    project.run("--plan-only")
    server.mean_tokens, server.spread = 20, 0.01
    for share, budget in ((0.1, 2000), (0.3, 4000), (0.6, 6000)):
        project.run("--token-budget", budget, "--concurrency", 4)
        assert [project.status(name)["done"] / size for name, size in sizes.items()] == pytest.approx(
            [share] * 3, abs=0.05
        )


def test_begun_conversations_are_finished_first(project, server):
    server.faults_of = lambda body: {"lost"} if last_text(body) == "Question 3.1" else ()
    project.at(30, project.simulation.kill)
    project.prompts(dialogues(5)).run(code=-9)
    server.faults_of = lambda body: ()
    server.bodies.clear()
    write_jsonl(project.folder / "a.jsonl", questions(5, 100))
    project.config.write_text("datasets: {a: {source: a.jsonl}, d: {source: d.jsonl}}")
    project.run("--plan-only")
    project.run("--concurrency", 1)
    assert asked(server)[0] == "Question 3.1"


@pytest.mark.parametrize("stream", ["on", "off"])
def test_a_token_budget_ends_the_run_cleanly_and_throws_nothing_away(project, server, stream):
    server.mean_tokens, server.spread = 1000, 0.3
    flags = ("--token-budget", 30_000, "--concurrency", 8, "--stream", stream, "--max-tokens", 3000)
    assert "--token-budget is spent" in project.prompts(questions(60)).run(*flags).err
    assert 30_000 <= sum(server.generated_by_prompt[text] for text in set(asked(server))) < 36_000
    assert project.status()["pending"] > 0
    assert project("status", "--check").code == 1
    project.run()
    project.assert_complete(60)
    assert project.status()["tokens_discarded"] == {}


@pytest.mark.slow
def test_whole_replies_overshoot_a_token_budget_by_little(project, server):
    server.mean_tokens = 300
    project.prompts(questions(400)).run("--token-budget", 60_000, "--stream", "off", "--max-tokens", 3000)
    assert project.status()["completion_tokens"] == pytest.approx(60_000, rel=0.03)


def test_a_signal_after_a_spent_budget_still_ends_the_run_within_grace(simulate):
    project = simulate(SimulatedServer(SLOW, faults={"vllm"}, mean_tokens=8000, spread=0)).prompts(questions(8))
    project.at(110, project.simulation.terminate)
    project.run("--token-budget", 2000, "--grace", 5, code=130)
    assert project.seconds <= 116


def test_a_whole_reply_is_not_started_if_it_cannot_end_within_max_hours(project, server):
    server.mean_tokens, server.spread = 2500, 0  # 100 s
    said = project.prompts(questions(20)).run("--max-hours", 0.1, "--stream", "off", "--concurrency", 2).err
    assert ("No further reply would end" in said, server.aborted, project.status()["done"]) == (True, 0, 6)


def test_max_hours_ends_the_run_with_exit_0_also_while_it_waits_for_a_server(project, server):
    server.faults_of = on_prompts(lambda number: number == 1, "lost")
    assert "--max-hours has passed" in project.prompts(questions(3)).run("--max-hours", 0.1).err
    project.at(project.simulation.now, server.stop)
    project.run("--max-hours", 0.1, "--wait", 2000)
    assert (project.seconds <= 360, project.status()["pending"]) == (True, 1)


def test_a_reply_is_not_continued_in_the_other_thinking_mode(project, server, monkeypatch):
    """Earlier releases stored no mode with an unfinished reply."""
    server.mean_tokens, server.spread = 1500, 0
    with monkeypatch.context() as earlier:
        signature = Client.signature
        earlier.setattr(Client, "signature", lambda *given: signature(*given)[:48])
        project.configure({"variants": [{**THINKING_OFF, "generation": {"reasoning": "none"}}]})
        project.prompts(questions(16)).run("--token-budget", 4000)
    server.bodies.clear()
    project.configure({"variants": [{"share": 0.66, "generation": {"reasoning": "none"}}]}).run()
    assert 0 < sum(bool(body["continued"]) for body in server.bodies) < 16
    assert all(bool(row["reasoning"]) == row["thinking"] and "</think>" not in row["content"] for row in project.rows())


@pytest.mark.parametrize("max_tokens", [16384, 700])
def test_validate_finds_the_rows_that_earlier_releases_continued_in_the_other_mode(project, server, max_tokens):
    server.mean_tokens, server.spread = 1500, 0
    with pytest.MonkeyPatch.context() as earlier:
        signature = Client.signature
        earlier.setattr(Client, "signature", lambda *given: signature(*given)[:48])
        earlier.setattr("pipeline.client.native._ends_alike", lambda *_: True)
        for share, flags in ((0.33, ("--token-budget", 4000)), (0.66, ())):
            variant = {"share": share, "generation": {"reasoning": "none"}}
            project.configure({"variants": [variant]}, max_tokens=max_tokens).prompts(questions(16)).run(*flags)
    wrong = [
        row for row in project.rows() if row["input_ids"][row["prompt_tokens"] - 1] == OPEN and not row["thinking"]
    ]
    shards = json.loads(project("validate", "--json", "--quarantine").out)["shards"]
    assert sum(shard["problems"].get("wrong_mode", 0) for shard in shards) == len(wrong) > 0
    project.run()
    assert (len(project.rows()), project("validate").code) == (16, 0)


def test_variants_give_each_share_its_own_sampling_and_the_probe_checks_both_modes(project, server):
    project.configure({"variants": [THINKING_OFF]}).prompts(questions(150)).run()
    rows = project.rows()
    off = [row for row in rows if not row["thinking"]]
    assert 35 <= len(off) <= 65
    assert all(bool(row["reasoning"]) == row["thinking"] for row in rows)
    sent = {(body["chat_template_kwargs"]["thinking"], body["temperature"]) for body in server.bodies[-150:]}
    assert sent == {(True, 1.0), (False, 0.5)}
    probed = {body["chat_template_kwargs"]["thinking"] for body in server.bodies if "2 plus 3" in last_text(body)}
    assert (probed, project("validate").code) == ({True, False}, 0)


def test_a_variant_with_thinking_off_does_not_excuse_empty_reasoning_in_another(project, server):
    server.faults_of = on_prompts(lambda number: True, "skips_thinking")
    project.configure({"variants": [THINKING_OFF]}, attempts=1).prompts(questions(12)).run("--max-reject-rate", 1)
    assert not any(row["thinking"] for row in project.rows())
    assert project.status()["reasons"] == {"empty_reasoning": 12 - len(project.rows())} != {}


def test_raising_samples_generates_only_the_new_ones(project, server):
    project.prompts(dialogues(4)).run()
    first = {row["id"] for row in project.rows()}
    assert "`samples` was 1 and is now 3" in project.run("--samples", 3).err
    assert (len(asked(server)), project.status()["planned"]) == (24, 12)
    assert first < {row["id"] for row in project.rows()}
    project.assert_complete(24)


def test_a_resume_says_how_its_sampling_differs_from_the_last_runs(project):
    project.prompts(questions(9)).run("--limit", 1, "--max-tokens", 500)
    said = project.run("--limit", 2, "--temperature", 0.6).err
    assert "max_tokens has changed from 500 to 16384; temperature has changed from 1.0 to 0.6" in said
    assert "--redo truncated" in said
    assert "Since the last run" not in project.run("--limit", 3, "--temperature", 0.6).err
    assert "temperature has changed from 0.6 to 1.0" in project.run("--limit", 4).err


def test_reasoning_none_on_the_command_line_turns_thinking_off(project):
    project.prompts(questions(2)).run("--reasoning", "none")
    assert [(row["thinking"], row["reasoning"]) for row in project.rows()] == [(False, "")] * 2


@pytest.mark.slow
def test_the_manuals_budget_example_runs_on_real_sglang(tmp_path, sglang):
    page = (ROOT / "docs/budget.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    for name, dataset in config["datasets"].items():
        rows = [{"prompt": f"Note {number} of {name}: can you help me?"} for number in range(25)]
        write_jsonl(tmp_path / dataset["source"], rows)
    write_jsonl(tmp_path / config["exclude"][0], rows[:5])
    project = Project(tmp_path, sglang)
    project.config.write_text(yaml.dump(config))
    project.run("--limit", 5, "--max-tokens", 96)
    assert json.loads(project("status", "--json").out)["forecast"]
    project.run("--max-hours", 48, "--max-tokens", 96)
    stored = project.rows()
    assert {row["thinking"] for row in stored} == {True, False}
    assert not {json.loads(row["new_messages"])[0]["content"] for row in stored} & {row["prompt"] for row in rows[:5]}
    mix = re.search(r"pipeline.export (.*)", page)[1].partition("#")[0].split()
    assert project("export", *mix).code == 0
