"""The forecast in `status`, against what the whole job really takes."""

import asyncio
import json
import math
from dataclasses import replace
from random import Random
from statistics import fmean
from types import SimpleNamespace

import pytest
import yaml
from storing import plan_of, reject, row, store, write

from lab.standin import language
from lab.standin.engine import Hardware
from pipeline.core.records import Share
from pipeline.run import events, meter
from pipeline.status.forecast import Estimate, mean_length
from pipeline.store.layout import Folder
from pipeline.store.speed import read_speed, write_speed
from support import Project, on_prompts, questions, until, write_jsonl

SIZES = {"a": 1000, "b": 1500, "c": 800}


def forecast_of(project, *more):
    return json.loads(project("status", "--json", *more).out)["forecast"]


def length_of(text, mean_tokens):
    return len(language.reply_to({"messages": [{"role": "user", "content": text}]}, mean_tokens, 1).ids)


def configure(project, sizes, **keys):
    for number, (name, size) in enumerate(sizes.items()):
        write_jsonl(project.folder / f"{name}.jsonl", questions(size, start=10_000 * number))
    project.config.write_text(yaml.dump({"datasets": {name: {"source": f"{name}.jsonl", **keys} for name in sizes}}))


@pytest.mark.slow
def test_fifty_prompts_of_each_dataset_foretell_the_total_within_a_fifth(project, server):
    server.mean_tokens = 500
    texts = [f"Question {10_000 * number + n}" for number, size in enumerate(SIZES.values()) for n in range(size)]
    truth = sum(length_of(text, 500) for text in texts)
    ratios = []
    for seed in range(10):
        configure(project, SIZES, seed=seed)
        project.out = project.folder / f"out{seed}"
        project.run("--limit", 50)
        ratios.append(forecast_of(project)["total"]["tokens"]["expected"] / truth)
    print([round(ratio, 2) for ratio in ratios])
    assert sum(abs(ratio - 1) < 0.2 for ratio in ratios) >= 9


@pytest.mark.slow
def test_a_trial_foretells_the_tokens_and_the_disk_of_the_whole_job(project, server):
    server.mean_tokens, server.spread = 400, 0.3
    configure(project, {"a": 200, "b": 40}, count=120, samples=2)
    project.run("--limit", 20)
    write_speed(project.out, Share(), 10)
    forecast, said = forecast_of(project), project("status").out
    project.run()
    total, tokens = forecast["total"], sum(one["completion_tokens"] for one in project.rows())
    assert {name: needs["conversations"] for name, needs in forecast["datasets"].items()} == {"a": 240, "b": 80}
    assert total["tokens"]["low"] < tokens < total["tokens"]["high"] < 1.3 * tokens
    assert forecast["datasets"]["a"]["loss_share"] == pytest.approx(0.75, abs=0.05)
    assert total["hours"]["expected"] == pytest.approx(tokens / 10 / 3600, rel=0.15)
    assert total["hours_left"]["expected"] == pytest.approx(0.75 * tokens / 10 / 3600, rel=0.15)
    disk = sum(path.stat().st_size for path in project.out.rglob("*") if path.is_file())
    assert total["disk_bytes"]["expected"] == pytest.approx(disk, rel=0.2)
    assert "may not fill the server" in said
    assert forecast_of(project)["total"]["tokens"] == dict.fromkeys(("expected", "low", "high"), tokens)
    assert "Forecast" not in project("status").out


@pytest.mark.slow
def test_a_dataset_that_was_never_run_is_named_and_another_count_can_be_tried(project, monkeypatch):
    configure(project, {"a": 100, "b": 100}, count=50)
    project.run("--dataset", "a", "--limit", 10)
    assert forecast_of(project)["not_sampled"] == []
    monkeypatch.chdir(project.folder)
    assert "too few of their conversations have ended: b." in project("status").out
    for count, conversations in ((80, 240), (500, 300)):
        configure(project, {"a": 100, "b": 100}, count=count, samples=3)
        assert forecast_of(project)["total"]["conversations"] == 50
        assert forecast_of(project, "--config", project.config)["total"]["conversations"] == conversations


@pytest.mark.slow
def test_whole_replies_that_are_still_out_raise_the_forecast(project, server):
    server.mean_tokens = 500
    server.faults_of = on_prompts(lambda number: length_of(f"Question {number}", 500) > 600, "hold")
    lengths = [length_of(f"Question {number}", 500) for number in range(150)]
    short = [length for length in lengths if length <= 600]
    with project.prompts(questions(150)).start("--stream", "off", "--concurrency", 150) as run:
        try:
            until(lambda: project.status().get("done") == len(short))
        finally:
            run.kill()
    write_speed(project.out, Share(), 10)
    assert 150 * fmean(short) < 0.65 * sum(lengths)
    assert forecast_of(project)["total"]["tokens"]["expected"] == pytest.approx(sum(lengths), rel=0.25)


@pytest.mark.slow
def test_samples_that_were_added_later_are_not_taken_for_long_replies(project, server):
    server.mean_tokens = 100
    project.prompts(questions(20)).run()
    project.run("--samples", 3, "--plan-only")
    write_speed(project.out, Share(), 10)
    total = forecast_of(project)["total"]
    assert total["tokens"]["expected"] == pytest.approx(3 * project.status()["completion_tokens"])


@pytest.mark.slow
def test_streams_that_were_stopped_count_with_the_tokens_that_they_have(project, server):
    server.mean_tokens = 500
    server.hardware = server.engine.hardware = Hardware(speed=300)
    project.prompts(questions(150)).run("--concurrency", 150, "--token-budget", 45_000, "--grace", 0)
    truth = sum(length_of(f"Question {number}", 500) for number in range(150))
    status, total = project.status(), forecast_of(project)["total"]
    assert status["completion_tokens"] / status["done"] * 150 < 0.75 * truth
    assert total["unfinished"] > 10
    assert total["tokens"]["expected"] == pytest.approx(truth, rel=0.25)


@pytest.mark.parametrize("cut", [math.inf, 500])
def test_the_mean_is_unbiased_and_in_range_although_long_replies_are_unfinished(cut):
    random, estimates = Random(0), []
    for _ in range(200):
        lengths = [round(random.lognormvariate(math.log(500) - 0.5, 1)) for _ in range(50)]
        ended = [length for length in lengths if length <= cut]
        estimates.append(mean_length(ended, [500] * (50 - len(ended)), longest=16384))
    assert fmean(estimate.expected for estimate in estimates) == pytest.approx(500, rel=0.07)
    assert 0.85 <= fmean(estimate.low < 500 < estimate.high for estimate in estimates) <= 0.97


@pytest.fixture
def two_datasets(tmp_path):
    """Each has 6 stored conversations of 8 output tokens. `d` has 30 pending and `e` has 10."""
    project = Project(tmp_path)
    for name, planned in (("d", 36), ("e", 16)):
        store(Folder(project.out, name), (replace(row(number), dataset=name) for number in range(6)))
        plan_of(Folder(project.out, name), range(planned))
    return project


def rates_of(project):
    keys = ("tokens_per_second", "prompts_per_second", "seconds_left")
    datasets = json.loads(project("status", "--json").out)["datasets"]
    return {name: [rates[key] for key in keys] for name, rates in datasets.items()}


def test_the_table_the_json_and_the_forecast_follow_from_the_speed_that_the_run_saved(two_datasets):
    write_speed(two_datasets.out, Share(), 80)
    assert rates_of(two_datasets) == {"d": pytest.approx([60, 7.5, 4]), "e": pytest.approx([20, 2.5, 4])}
    assert 3600 * forecast_of(two_datasets)["total"]["hours_left"]["expected"] == pytest.approx(4)
    screen = two_datasets("status").out
    assert [line.split()[-1] for line in screen.splitlines()[1:4]] == ["60", "20", "80"]
    assert "best speed of 80 tokens/s" in screen


def test_the_seconds_left_cover_only_the_pending_conversations_and_the_forecast_covers_all(two_datasets):
    write_speed(two_datasets.out, Share(), 80)
    two_datasets.config.write_text("datasets: {d: {source: x, samples: 2}, e: {source: x}}")
    status = json.loads(two_datasets("status", "--json", "--config", two_datasets.config).out)
    assert status["datasets"]["d"]["seconds_left"] == pytest.approx(4)
    assert 3600 * status["forecast"]["total"]["hours_left"]["expected"] == pytest.approx(4 + 36 * 8 / 80)


def test_a_finished_dataset_has_no_time_left_and_a_finished_job_keeps_its_speed(two_datasets):
    write_speed(two_datasets.out, Share(), 80)
    plan_of(Folder(two_datasets.out, "e"), range(6))
    assert rates_of(two_datasets) == {"d": pytest.approx([80, 10, 3]), "e": [None, None, 0]}
    plan_of(Folder(two_datasets.out, "d"), range(6))
    assert rates_of(two_datasets) == {name: pytest.approx([40, 5, 0]) for name in "de"}


def test_without_a_saved_speed_the_times_are_unknown_and_the_tokens_are_still_forecast(two_datasets):
    assert rates_of(two_datasets) == {name: [None, None, None] for name in "de"}
    total = forecast_of(two_datasets)["total"]
    assert (total["hours"], total["hours_left"], total["tokens"]["expected"]) == (None, None, pytest.approx(52 * 8))
    assert "Hours left" not in two_datasets("status").out


def test_rejected_prompts_lower_the_forecast_and_discarded_tokens_raise_the_hours(two_datasets):
    async def steps(writer):
        for number in range(6, 12):
            await writer.reject(reject(number))
        writer.discard("loop", 48)

    write(Folder(two_datasets.out, "d"), steps)
    write_speed(two_datasets.out, Share(), 1)
    needs = forecast_of(two_datasets)["datasets"]["d"]
    # Half of the 24 pending conversations will be kept, and as many tokens are discarded as are stored.
    assert needs["tokens"]["expected"] == pytest.approx((6 + 12) * 8)
    assert 3600 * needs["hours_left"]["expected"] == pytest.approx(2 * 12 * 8)
    lines = two_datasets("status").out.splitlines()
    assert lines[3].split()[:7] == ["total", "52", "12", "6", "34", "12", "96"]
    assert "d tokens discarded: loop 48" in lines


def test_a_dataset_of_the_config_that_has_not_begun_is_left_out_by_name_and_fails_the_check(two_datasets):
    two_datasets.config.write_text("datasets: {d: {source: x}, e: {source: x}, later: {source: x}}")
    assert forecast_of(two_datasets, "--config", two_datasets.config)["not_sampled"] == ["later"]
    for name in "de":
        plan_of(Folder(two_datasets.out, name), range(6))
    checked = two_datasets("status", "--check", "--config", two_datasets.config)
    assert (checked.code, "the dataset later." in checked.out) == (1, True)


def test_no_reply_is_expected_to_outgrow_max_tokens():
    assert mean_length([1000] * 5, [990] * 45, longest=1000).expected == pytest.approx(1000, abs=10)


def test_the_errors_of_several_datasets_partly_cancel():
    assert Estimate.total([Estimate(10, 7, 13), Estimate(10, 6, 14)]) == Estimate(20, 15, 25)


def test_the_speed_is_that_of_the_busy_part_of_a_run_summed_over_its_ranks(tmp_path, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(meter.clock, "now", lambda: clock.seconds)
    write_speed(tmp_path, Share(), 99_999)

    async def run(share):
        shown = meter.Meter()
        async with events.Announcer(tmp_path, None, share) as announcer:
            await announcer.start_heartbeat(shown.best_speed)
            for clock.seconds in range(100):  # a third of it is busy, and the rest waits for a few long replies
                shown.show(0, 1, 1000 * min(clock.seconds, 33) + 10 * max(clock.seconds - 33, 0), 0)

    for rank in range(2):
        asyncio.run(run(Share(rank, 2)))
    assert read_speed(tmp_path).tokens_per_second == pytest.approx(2000)
