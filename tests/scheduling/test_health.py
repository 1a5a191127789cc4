"""Servers that pass the probe and fail the job's own prompts, and prompts that fail on a healthy server."""

import zlib
from collections import Counter
from itertools import groupby

import pytest
from simulated import SLOW

from lab.simulator.network import SimulatedServer
from lab.standin.engine import Hardware
from pipeline.scheduling.health import Health
from pipeline.store.heartbeat import read_beats
from support import asked, dialogues, last_text, number_of, on_prompts, questions

pytestmark = pytest.mark.simulated


def assert_nothing_lost(project, server, total):
    """Once the server is mended, the same command finishes the job."""
    assert project.status()["rejected"] == 0
    server.faults_of = lambda body: ()
    project.run()
    project.assert_complete(total)


@pytest.mark.parametrize("fault", ["skips_thinking", "500"])
def test_a_server_that_is_bad_from_the_start_costs_its_requests_in_flight_and_at_most_50_more(project, server, fault):
    server.faults_of = on_prompts(lambda number: True, fault)
    said = project.prompts(questions(400)).run("--concurrency", 32, code=1).err
    assert len(asked(server)) <= 32 + 50
    assert all(text in said for text in ("The commonest reason is", "Example:", "--max-reject-rate"))
    assert (project.status()["rejected"], project.status()["pending"]) == (0, 400)


def test_a_server_that_turns_bad_is_ejected_within_seconds(project, server):
    server.faults_of = on_prompts(lambda number: len(asked(server)) > 40, "skips_thinking")
    said = project.prompts(questions(100)).run("--concurrency", 8, "--wait", 120, code=3).err
    assert "passes the probe, but fails a prompt that has worked" in said
    assert sum(project.status()["tokens_discarded"].values()) < 500
    assert_nothing_lost(project, server, 100)


def test_the_heartbeat_shows_each_phase_of_a_server_that_turns_bad_and_is_mended(project, server):
    server.mean_tokens, server.spread = 200, 0.1
    server.faults_of = on_prompts(lambda number: 15 < project.simulation.now < 100, "gibberish")
    phases = project.sample(
        range(1, 160, 2), lambda: [s.phase for beat in read_beats(project.out) for s in beat.servers]
    )
    project.prompts(questions(60)).run("--concurrency", 8)
    in_order = [phase for phase, _ in groupby(phase for sample in phases for phase in sample)]
    assert in_order[in_order.index("serving") :] == ["serving", "checking", "probing", "ejected", "serving"]


def test_a_good_reply_from_before_a_fault_brings_the_server_no_new_work():
    health = Health()
    for sent_at in range(10, 18):
        health.on_failure(sent_at, is_bad_reply=True)
    health.on_good_reply(sent_at=5)
    assert health.makes_only_bad_replies
    health.on_good_reply(sent_at=20)
    assert not health.makes_only_bad_replies


@pytest.mark.slow
def test_the_queue_leaves_a_server_that_makes_only_bad_replies(simulate):
    bad, good = (SimulatedServer(Hardware(2, 25), mean_tokens=600, spread=0) for _ in range(2))
    bad.faults_of = on_prompts(lambda number: True, "gibberish")
    project = simulate(bad, good).prompts(questions(40))
    project.run("--concurrency", 12)
    assert project.status()["tokens_discarded"]["gibberish"] < 6000  # with its queue, over 10,000
    project.assert_complete(40)


def test_a_server_that_goes_down_during_a_control_request_is_not_said_to_fail_it(project, server):
    def faults_of(body):
        if server.crashes or number_of(body) is None or len(asked(server)) <= 8:
            return ()
        return ["crash"] if last_text(body) in asked(server)[:8] else ["skips_thinking"]

    server.faults_of = faults_of
    said = project.prompts(questions(60)).run("--concurrency", 4).err
    assert (server.crashes, "does not answer" in said, "fails a prompt that has worked" in said) == (1, True, False)
    project.assert_complete(60)


def test_a_resumed_run_judges_its_server_by_a_stored_prompt(project, server):
    project.prompts(questions(100)).run("--limit", 5)
    server.faults_of = on_prompts(lambda number: True, "skips_thinking")
    assert "fails a prompt that has worked" in project.run("--wait", 0, code=3).err
    assert_nothing_lost(project, server, 100)


@pytest.mark.slow
def test_a_server_that_fails_half_of_the_prompts_stays_out_until_the_prompt_that_it_failed_works(project, server):
    server.mean_tokens, server.spread = 200, 0.1
    server.faults_of = on_prompts(lambda number: number % 2 and 60 < project.simulation.now < 1000, "skips_thinking")
    done = project.sample([300, 990], lambda: server.finished)
    assert project.prompts(questions(200)).run("--concurrency", 8).err.count("fails a prompt that has worked") == 1
    assert done[0] == done[1]
    project.assert_complete(200)


@pytest.mark.slow
def test_an_ejected_server_gets_two_control_requests_a_minute_however_long_one_takes(project, server):
    server.mean_tokens, server.spread, server.fault_at = 1500, 0, 200
    server.faults_of = on_prompts(lambda number: 100 < project.simulation.now < 1000, "gibberish")
    requests = project.sample([390, 990], lambda: len(asked(server)))
    project.prompts(questions(24)).run("--concurrency", 8)
    assert requests[1] - requests[0] == 20


@pytest.mark.slow
def test_a_mended_server_is_back_before_a_long_control_request_would_have_ended(project, server):
    server.mean_tokens, server.spread = 6000, 0
    server.faults_of = on_prompts(lambda number: 100 < project.simulation.now < 700, "gibberish")
    running = project.sample([690, 790], lambda: len(server.engine.running))
    project.prompts(questions(20)).run("--concurrency", 8)
    assert running[0] <= 1 and running[1] == 8


@pytest.mark.parametrize("slow", [0, 1])
def test_the_last_reject_of_a_job_waits_only_for_the_quicker_of_two_control_requests(project, server, slow):
    def faults_of(body):
        is_slow_control = number_of(body) == slow and asked(server).count(last_text(body)) > 1
        return ["400"] if number_of(body) == 2 else ["lost"] * is_slow_control

    server.faults_of = faults_of
    project.prompts(questions(3)).run()
    assert (project.status()["rejected"], project.seconds < 30) == (1, True)


def test_when_half_of_the_prompts_fail_the_reject_limit_stops_the_run_and_they_stay_pending(project, server):
    server.faults_of = on_prompts(lambda number: number % 2, "skips_thinking")
    said = project.prompts(questions(200)).run("--concurrency", 8, code=1).err
    assert "more than 25%" in said
    assert "The commonest reason is empty_reasoning" in said
    assert project.status()["pending"] > 100
    assert_nothing_lost(project, server, 200)


def test_conversations_that_trip_the_reject_limit_at_a_later_turn_stay_pending(project, server):
    server.faults_of = lambda body: {"thinks_long"} if last_text(body).endswith(".1") and number_of(body) % 2 else ()
    project.configure(on_truncation="drop", max_tokens=200).prompts(dialogues(60)).run("--concurrency", 4, code=1)
    assert project.status()["endings"].keys() == {"complete"}
    assert_nothing_lost(project, server, 120)


def test_a_job_with_17_percent_of_bad_prompts_ends_the_same_however_often_it_is_stopped(project, server):
    server.faults_of = on_prompts(lambda number: number % 6 == 0, "skips_thinking")
    project.prompts(questions(180))
    for _ in range(4):
        project.at(project.simulation.now + 12, project.simulation.terminate)
        project.run("--concurrency", 8, code=130)
    project.run("--concurrency", 8)
    assert project.status()["reasons"] == {"empty_reasoning": 30}
    project.assert_complete(150)


def test_a_prompt_is_rejected_in_mid_run_once_enough_others_have_come_between(project, server):
    first = project.prompts(questions(400)).in_plan_order()[0]
    server.faults_of = on_prompts(lambda number: number == first, "skips_thinking")
    project.run("--stream", "off")
    assert 200 < max(place for place, text in enumerate(asked(server)) if text == f"Question {first}") < 390


def test_no_prompt_is_rejected_while_none_has_ever_worked(project, server):
    server.faults_of = on_prompts(lambda number: True, "skips_thinking")
    assert "Not one prompt of the job has worked" in project.prompts(questions(10)).run(code=1).err
    assert_nothing_lost(project, server, 10)


def test_a_fault_that_passes_before_it_is_noticed_costs_no_prompt(project, server):
    server.mean_tokens, server.spread = 1000, 0.1
    server.faults_of = on_prompts(lambda number: 40 < project.simulation.now < 60, "skips_thinking")
    project.prompts(questions(8)).run("--concurrency", 2)
    project.assert_complete(8)


def test_rejects_from_the_burst_that_trips_the_reject_limit_are_withdrawn(project, server):
    server.faults_of = on_prompts(lambda number: number % 3 == 0, "thinks_long")
    project.configure(on_truncation="drop", max_tokens=200).prompts(questions(200))
    assert "Raise --max-tokens" in project.run("--concurrency", 8, code=1).err
    assert project.status()["rejected"] == 0


def test_prompts_that_cost_no_generation_do_not_trip_the_reject_limit(project, server):
    server.context = 200
    project.prompts([*({"prompt": f"{number} {'long ' * 50}"} for number in range(100)), *questions(20)]).run()
    assert (project.status()["done"], project.status()["reasons"]) == (20, {"prompt_too_long": 100})


def test_retrying_only_rejects_does_not_trip_the_reject_limit(project, server):
    server.faults_of = on_prompts(lambda number: number < 30, "loop")
    project.configure(attempts=1).prompts(questions(40)).run("--max-reject-rate", 1)
    project.run("--retry-rejected")
    assert project.status()["reasons"] == {"loop": 30}


@pytest.mark.slow
@pytest.mark.parametrize("places", [range(10), range(150, 160), range(0, 200, 20)], ids=["first", "in a row", "spread"])
def test_a_healthy_job_with_5_percent_of_bad_prompts_finishes_and_says_so_first(project, server, places):
    order = project.prompts(questions(200)).in_plan_order()
    bad = {order[place] for place in places}
    server.faults_of = on_prompts(bad.__contains__, "skips_thinking")
    said = project.run("--concurrency", 8).out
    assert said.startswith("Warning: 5.0% of this run's prompts were rejected (10), most for empty_reasoning")
    assert {reject["last_message"] for reject in project.rejects()} == {f"Question {number}" for number in bad}
    project.assert_complete(190)


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "share"), [("500", 1), ("400", 1), ("skips_thinking", 2)])
def test_a_server_that_fails_fast_beside_a_healthy_one_loses_no_prompt(simulate, fault, share):
    faults_of = on_prompts(lambda number: number % share == 0, fault)
    bad, good = SimulatedServer(SLOW, faults_of=faults_of), SimulatedServer(SLOW)
    total = 160 * share  # a check sends three prompts, so a fault of only some may take several checks
    project = simulate(bad, good).prompts(questions(total))
    assert f"Paused. {bad.url} passes the probe" in project.run("--concurrency", 8).err
    project.assert_complete(total)


def test_failures_for_different_reasons_do_not_add_up(project, server):
    faults = ["skips_thinking", "bangs", "skips_thinking"]
    server.faults_of = lambda body: {faults.pop()} if number_of(body) == 7 and faults else ()
    project.prompts(questions(20)).run("--concurrency", 2)
    project.assert_complete(20)


@pytest.mark.slow
def test_retries_get_past_a_router_that_keeps_a_prompt_on_one_bad_worker_of_four(project, server):
    def route(body):
        headers = {name.lower(): value for name, value in body["headers"].items()}
        worker = zlib.crc32(headers.get("x-smg-routing-key", last_text(body)).encode()) % 4
        return {"skips_thinking"} if worker == 0 and number_of(body) is not None else ()

    server.faults, server.faults_of = {"router"}, route
    result = project.prompts(questions(400)).run("--concurrency", 8)
    assert "empty_reasoning" in result.out
    project.assert_complete(400)


def test_a_stray_400_is_tried_again(project, server):
    server.faults_of = on_prompts(lambda number: asked(server).count(f"Question {number}") == 1, "400")
    project.configure(attempts=1).prompts(questions(3)).run()
    project.assert_complete(3)


def test_a_504_in_the_middle_of_conversations_leaves_them_pending(project, server):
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
