"""A server changes its chat template in mid-run. No row in the other template stays in OUT."""

import pytest
from simulated import SLOW

from lab.simulator.network import SimulatedServer
from lab.standin import language
from pipeline.store.layout import Folder
from pipeline.store.unfinished import read_unfinished
from support import asked, dialogues, questions

pytestmark = pytest.mark.simulated
OTHER = "You are Kimi."


def change_template(server, to=OTHER):
    return lambda: setattr(server, "preamble", to)


def assert_complete_in_the_first_template(project, rows):
    project.assert_complete(rows)
    assert not [row["id"] for row in project.rows() if OTHER in language.decode(row["input_ids"])]


@pytest.mark.parametrize("route", ["generate", "chat"])
def test_a_change_in_the_last_minute_of_a_run_is_found_at_its_end(project, server, route):
    project.at(10, change_template(server))
    said = project.prompts(questions(30)).run("--concurrency", 4, "--wait", 0, "--ids-from", route, code=3).err
    assert (project.seconds < 60, "went to quarantine" in said, project.status()["pending"]) == (True, True, 30)
    server.preamble = ""
    project.run()
    assert_complete_in_the_first_template(project, 30)


def test_a_change_is_seen_within_a_minute_and_the_rows_from_before_the_last_good_check_stay(project, server):
    done = project.sample([55], lambda: len(asked(server)) - 2)
    project.at(70, change_template(server))
    said = project.prompts(questions(200)).run("--concurrency", 2, "--wait", 0, code=3).err
    assert ("the chat template or the tokenizer differs" in said, project.seconds < 135) == (True, True)
    assert len(project.rows()) >= done[0] > 0
    assert not any(OTHER in language.decode(row["input_ids"]) for row in project.rows())


def test_the_template_is_checked_at_once_after_a_lost_connection(project, server):
    """The server is back so soon that no identity check sees it down, so it is not probed again."""

    def restart():
        server.preamble = OTHER
        server.stop()
        server.boot()

    project.at(15, restart)
    said = project.prompts(questions(200)).run("--concurrency", 2, "--wait", 0, code=3).err
    assert ("has changed its chat template" in said, project.seconds < 30) == (True, True)


@pytest.mark.parametrize("stop", ["budget", "signal"])
def test_a_run_that_stops_early_keeps_no_turn_and_no_unfinished_reply_in_the_other_template(project, server, stop):
    server.mean_tokens, server.spread = 300, 0.3
    project.at(5, change_template(server))
    if stop == "signal":
        project.at(20, project.simulation.terminate)
    flags = ("--grace", 0) if stop == "signal" else ("--token-budget", 2000)
    project.prompts(dialogues(8, 3)).run("--concurrency", 4, *flags, code=130 if stop == "signal" else 3)
    assert (project.status()["rows"], read_unfinished(Folder(project.out, "d"))) == (0, {})
    server.preamble = ""
    project.run()
    assert_complete_in_the_first_template(project, 24)


def test_another_server_generates_the_quarantined_rows_again_in_the_same_run(simulate):
    changing, steady = SimulatedServer(SLOW), SimulatedServer(SLOW)
    project = simulate(changing, steady).prompts(questions(120))
    project.at(10, change_template(changing))
    project.run("--concurrency", 2)
    assert len(set(asked(steady))) == 120
    assert_complete_in_the_first_template(project, 120)


def test_the_rows_of_another_rank_stay_although_its_server_has_the_same_url(project, server, monkeypatch):
    """The clock stands still, so every row was made since the last good check."""
    monkeypatch.setattr("time.time_ns", lambda: 1_800_000_000 * 10**9)
    project.prompts(questions(20)).run("--rank", 0, "--world-size", 2)
    of_rank_0 = {row["id"] for row in project.rows()}
    project.at(project.simulation.now + 6, change_template(server))
    project.run("--rank", 1, "--world-size", 2, "--concurrency", 2, "--wait", 0, code=3)
    assert {row["id"] for row in project.rows()} == of_rank_0 != set()


@pytest.mark.parametrize("fault", ["down", "hang"])
def test_a_server_that_does_not_answer_the_last_check_costs_no_row(project, server, fault):
    def fail_the_last_check(body):
        if len(asked(server)) == 4 and not body["messages"][-1]["content"].startswith("Question"):
            return {"crash" if fault == "down" else "lost"}
        return ()

    server.faults_of = fail_the_last_check
    assert "Its rows are kept" in project.prompts(questions(4)).run("--ids-from", "chat").err
    project.assert_complete(4)
