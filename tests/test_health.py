"""Servers that pass the probe and fail the job's own prompts, and prompts that fail on a healthy server."""

import json
import zlib
from collections import Counter

import pytest

from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from pipeline.planning.plan import decode, read_lines
from support import Project, asked, dialogues, last_text, number_of, on_prompts, questions, until

QUICK = ("--silence", 10)  # which shortens ejections too


def in_plan_order(project):
    project.run("--plan-only")
    prompts = map(decode, read_lines(project.out / "d", 10**6))
    return [int(prompt.exchanges[0].messages[0]["content"].split()[1]) for prompt in prompts]


def assert_nothing_lost(project, server, total):
    """Once the server is mended, the same command finishes the job."""
    assert project.status()["rejected"] == 0
    server.faults_of = lambda body: ()
    project.run("--stream", "off")  # which is quicker
    project.assert_complete(total)


@pytest.mark.parametrize("fault", ["skips_thinking", "500"])
@pytest.mark.parametrize("size", [400, 4000])
def test_a_server_that_is_bad_from_the_start_costs_its_requests_in_flight_and_at_most_50_more(
    project, server, size, fault
):
    server.faults_of = on_prompts(lambda number: True, fault)
    said = project.prompts(questions(size)).run("--concurrency", 32, code=1).err
    assert len(asked(server)) <= 32 + 50
    assert all(text in said for text in ("The commonest reason is", "Example:", "Question", "--max-reject-rate"))
    assert (project.status()["rejected"], project.status()["pending"]) == (0, size)


def test_a_server_that_turns_bad_is_ejected_for_longer_each_time_and_costs_at_most_50_generations(project, server):
    server.faults_of = on_prompts(lambda number: len(asked(server)) > 40, "skips_thinking")
    said = project.prompts(questions(400)).run("--concurrency", 8, "--wait", 4, *QUICK, code=3).err
    assert "passes the probe, but fails a prompt that has worked" in said
    assert len(asked(server)) <= 40 + 8 + 50
    assert_nothing_lost(project, server, 400)


def test_a_resumed_run_judges_its_server_by_a_stored_prompt(project, server):
    project.prompts(questions(100)).run("--limit", 5)
    server.faults_of = on_prompts(lambda number: True, "skips_thinking")
    assert "fails a prompt that has worked" in project.run("--wait", 0, code=3).err
    assert_nothing_lost(project, server, 100)


def test_an_ejected_server_comes_back_by_itself_with_a_few_requests_first(tmp_path):
    worked, replays, peaks = set(), [], []

    def spell(body):
        """From the 41st request, until two prompts that had worked have failed."""
        if (number := number_of(body)) is None:
            return ()
        if len(replays) >= 2:
            peaks.append(len(server.engine.running))
        elif len(asked(server)) <= 40:
            worked.add(number)
        else:
            replays.extend(worked & {number})
            return {"skips_thinking"}
        return ()

    with StandIn(Hardware(speed=1000), faults_of=spell) as server:
        project = Project(tmp_path, server.url).prompts(questions(200))
        said = project.run("--concurrency", 16, "--silence", 2).err
    assert "Paused." in said
    assert max(peaks[:5]) < 4 < max(peaks)
    project.assert_complete(200)


def test_when_half_of_the_prompts_fail_the_brake_stops_the_run_and_they_stay_pending(project, server):
    server.faults_of = on_prompts(lambda number: number % 2, "skips_thinking")
    said = project.prompts(questions(400)).run("--concurrency", 8, code=1).err
    assert "more than 25%" in said
    assert "The commonest reason is empty_reasoning" in said
    assert project.status()["pending"] > 200
    assert_nothing_lost(project, server, 400)


def test_rejects_from_the_burst_that_trips_the_brake_are_withdrawn(project, server):
    server.faults_of = on_prompts(lambda number: number % 3 == 0, "thinks_long")
    project.configure(on_truncation="drop", max_tokens=200).prompts(questions(400))
    assert "Raise --max-tokens" in project.run("--concurrency", 8, code=1).err
    assert project.status()["rejected"] == 0


def test_prompts_that_cost_no_generation_do_not_trip_the_brake(project, server):
    server.context = 200
    project.prompts([*({"prompt": f"{number} {'long ' * 50}"} for number in range(100)), *questions(20)]).run()
    assert (project.status()["done"], project.status()["reasons"]) == (20, {"prompt_too_long": 100})


def test_retrying_only_rejects_does_not_trip_the_brake(project, server):
    server.faults_of = on_prompts(lambda number: number < 30, "loop")
    project.configure(attempts=1).prompts(questions(40)).run("--max-reject-rate", 1)
    project.run("--retry-rejected")
    assert project.status()["reasons"] == {"loop": 30}


@pytest.mark.parametrize("places", [range(20), range(150, 170), range(0, 400, 20)], ids=["first", "in a row", "spread"])
def test_a_healthy_job_with_5_percent_of_bad_prompts_finishes_and_says_so_first(project, server, places):
    order = in_plan_order(project.prompts(questions(400)))
    bad = {order[place] for place in places}
    server.faults_of = on_prompts(bad.__contains__, "skips_thinking")
    said = project.run("--concurrency", 8).out
    assert said.startswith("Warning: 5.0% of this run's prompts were rejected (20), most for empty_reasoning")
    assert {reject["last_message"] for reject in project.rejects()} == {f"Question {number}" for number in bad}
    project.assert_complete(380)


@pytest.mark.parametrize(("fault", "share"), [("500", 1), ("400", 1), ("skips_thinking", 2)])
def test_a_server_that_fails_fast_beside_a_healthy_one_loses_no_prompt(tmp_path, fault, share):
    faults_of = on_prompts(lambda number: number % share == 0, fault)
    with StandIn(faults_of=faults_of) as bad, StandIn(Hardware(speed=2000)) as good:
        project = Project(tmp_path).prompts(questions(160))
        said = project.run("--base-url", bad.url, good.url, "--concurrency", 8).err
    assert f"Paused. {bad.url} passes the probe" in said
    assert sum(bool(faults_of(body)) for body in bad.bodies) <= 8 + 50
    project.assert_complete(160)


def test_a_prompt_that_two_servers_fail_for_different_reasons_is_tried_again_later(tmp_path):
    tries = []

    def three_times(fault):
        return lambda body: {fault} if number_of(body) == 7 and (tries.append(fault) or len(tries) <= 3) else ()

    with StandIn(faults_of=three_times("skips_thinking")) as one, StandIn(faults_of=three_times("bangs")) as other:
        project = Project(tmp_path).prompts(questions(40))
        project.run("--base-url", one.url, other.url, "--concurrency", 2, *QUICK)
    assert set(tries[:3]) == {"skips_thinking", "bangs"}
    project.assert_complete(40)


def test_retries_get_past_a_router_that_keeps_a_prompt_on_one_bad_worker_of_four(project, server):
    def route(body):
        headers = {name.lower(): value for name, value in body["headers"].items()}
        worker = zlib.crc32(headers.get("x-smg-routing-key", last_text(body)).encode()) % 4
        return {"skips_thinking"} if worker == 0 and number_of(body) is not None else ()

    server.faults, server.faults_of = {"router"}, route
    result = project.prompts(questions(400)).run("--concurrency", 8, *QUICK)
    assert "empty_reasoning" in result.out
    project.assert_complete(400)


def test_a_stray_400_is_tried_again(project, server):
    server.faults_of = on_prompts(lambda number: asked(server).count(f"Question {number}") == 1, "400")
    project.configure(attempts=1).prompts(questions(3)).run()
    project.assert_complete(3)


def test_a_504_in_the_middle_of_conversations_leaves_them_pending(project, server, monkeypatch):
    monkeypatch.setattr("pipeline.generate.attempts.SERVER_TRIES", 3)
    server.faults_of = lambda body: {"504"} if last_text(body) in ("Question 1.1", "Question 2.1") else ()
    assert "HTTP 504" in project.prompts(dialogues(10, 3)).run(code=3).err
    assert (project.status()["pending"], project.status()["endings"]) == (2, {"complete": 8})
    assert_nothing_lost(project, server, 30)


def test_retry_rejected_reopens_a_conversation_that_was_cut_short(project, server):
    server.faults_of = lambda body: {"loop"} if last_text(body) == "Question 1.1" else ()
    project.prompts(dialogues(3, 3)).run()
    first = next(row for row in project.rows() if row["ending"] == "turn_failed")
    server.faults_of = lambda body: ()
    server.bodies.clear()
    assert "Nothing was pending" in project.run().out
    project.run("--retry-rejected")
    assert Counter(asked(server)) == {"Question 1.1": 1, "Question 1.2": 1}
    assert project.status()["endings"] == {"complete": 3}
    assert next(row for row in project.rows() if row["id"] == first["id"])["input_ids"] == first["input_ids"]
    project.assert_complete(9)


def test_a_hang_is_told_by_an_event_and_by_status(project, server):
    events = project.folder / "events.jsonl"
    server.faults_of = lambda body: {"hold"} if len(asked(server)) > 5 else ()
    child = project.prompts(questions(30)).start("--silence", 2, "--on-event", f"cat >> {events}")
    try:
        until(lambda: events.exists() and '"paused"' in events.read_text())
        until(lambda: project("status", "--check").code == 1)
        assert json.loads(project("status", "--json").out)["state"] == "paused"
        server.faults_of = lambda body: ()
        assert child.wait(100) == 0
    finally:
        child.kill()
    told = [json.loads(line) for line in events.read_text().splitlines()]
    assert "is silent" in next(event for event in told if event["event"] == "paused")["message"]
    assert (told[-1]["event"], project("status", "--check").code) == ("finished", 0)
    project.assert_complete(30)
