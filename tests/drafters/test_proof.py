"""scripts/proof.py at toy size: real SGLang, the real `speculators train`, and the commands that the product prints."""

import contextlib
import io
import json
import shutil

import proof
import pytest

from lab import real
from lab.commands import convert, export, train, with_trainers
from support import Project, command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("proof")


@pytest.fixture(scope="module")
def ran(work, sglang):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        code = proof.main(["--work", str(work), "--base-url", sglang])
    return code, said.getvalue()


@pytest.fixture(scope="module")
def result(work, ran):
    return json.loads((work / "result.json").read_text())


def test_the_whole_loop_runs_and_says_so(ran):
    code, said = ran
    assert (code, "FAILED" in said) == (0, False), said


@pytest.fixture(params=["eagle3", "dflash", "dflash2", "dspark"])
def kind(request, result):
    return result["kinds"][request.param]


def test_greedy_output_with_a_drafter_equals_greedy_output_without(kind):
    assert kind["drafts"]["same_as_without_drafter"] == 50


def test_fine_tuning_beats_the_general_drafter_and_the_result_knows_its_training(result):
    general, tuned = (result[name]["measured"] for name in ("general", "tuned"))
    assert tuned["against"]["interval"][0] > 0
    assert "Verdict: the new drafter is better." in result["tuned"]["report"]
    assert tuned["drafter"]["training"]["from_drafter"] == general["drafter"]["digest"]


def test_a_server_with_a_drafter_captures_the_models_states_and_not_the_drafters(work, ran):
    assert with_trainers("-m", "lab.reference_states", real.toy_model(), work / "tuned/export")["largest_error"] < 1e-4


def test_the_reasoning_and_the_answer_are_measured_separately(kind):
    assert set(kind["round_trip"]["parts"]) == {"reasoning", "answer"}


def test_a_warm_start_with_no_training_step_is_the_same_drafter(kind):
    assert [kind["round_trip"][key] for key in ("same_tensors", "replies", "same_drafts")] == [True, 50, 50]


def test_sglang_accepts_the_drafts_that_speculators_predicts_reply_by_reply(kind):
    assert kind["drafts"]["matches"]["none"] == kind["drafts"]["replies"] == 50


def test_each_of_four_wrong_conversions_would_break_that_match(kind):
    with_a_fault = [matches for fault, matches in kind["drafts"]["matches"].items() if fault != "none"]
    assert (len(with_a_fault), max(with_a_fault) < 50) == (4, True)


def test_the_trainers_own_accuracy_is_noted_and_no_cause_is_named_for_a_sound_drafter(kind):
    assert 0 < kind["measured"]["drafter"]["training"]["accuracy"] <= 1
    assert not kind["measured"]["causes"].keys() & {"config", "weights", "vocabulary_map"}


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
def test_a_block_drafter_is_compared_with_eagle3_by_speed(result, name):
    found = result["kinds"][name]["round_trip"]["measured"]
    assert (found["draft_tokens"], found["against"]["decided_by"]) == (8, "speed_up")
    assert found["against"]["speed_up"] > 0


def test_measure_agrees_with_the_servers_own_total(kind):
    found = kind["round_trip"]
    assert found["measured"]["accept_length"] == pytest.approx(found["server_accept_length"], rel=0.01)


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
def test_a_new_drafter_is_compared_with_a_server_that_has_none(result, name):
    against = result[name]["measured"]["against"]
    assert (against["has_drafter"], against["decided_by"], against["speed_up"] > 0) == (False, "speed_up", True)


def test_from_pretrained_added_to_the_command_of_a_plain_export_is_refused_by_convert(work, ran, tmp_path):
    printed = " ".join(export(tmp_path / "set", "--out", work / "traffic", "--draft-vocab-size", 256))
    flags = printed.replace("--full-attention-indices 0", "--dry-run").split()
    train(flags, tmp_path / "saved", "--from-pretrained", work / "general/checkpoints/1")
    refused = command("convert", tmp_path / "saved", "--to", tmp_path / "drafter")
    assert (refused.code, "--from-drafter" in refused.err) == (1, True)


def test_a_real_server_with_no_drafter_is_exit_3_with_the_flags(work, ran, sglang):
    refused = command("measure", "--base-url", sglang, "--prompts", work / "tuned/export")
    assert (refused.code, "--speculative-algorithm EAGLE3" in refused.err) == (3, True)


def test_the_speed_of_a_real_server_with_no_drafter_can_be_saved(work, ran, sglang):
    saved = command("measure", "--base-url", sglang, "--prompts", work / "tuned/export", "--limit", 4, "--json")
    assert (saved.code, json.loads(saved.out)["has_drafter"]) == (0, False)


def test_a_new_drafter_is_served_beside_a_bfloat16_model_with_the_printed_flags(tmp_path):
    model = shutil.copytree(real.toy_model(), tmp_path / "toy-bfloat16")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    with real.sglang(*real.PARSERS, model=model, dtype=None) as url:
        project = Project(tmp_path, url).configure(temperature=0, max_tokens=64)
        project.prompts([{"prompt": f"What is {a} plus {b}?"} for a in range(6) for b in range(6)]).run()
    printed = export(tmp_path / "set", "--out", project.out, "--holdout", 4, "--draft-vocab-size", 256)
    train(printed, tmp_path / "saved", "--dry-run")
    flags = convert(tmp_path / "saved", tmp_path / "drafter")
    assert "--dtype" not in flags
    with real.sglang(*real.PARSERS, *flags, model=model, dtype=None) as url:
        measured = command("measure", "--base-url", url, "--prompts", tmp_path / "set", "--json")
        on_its_own_prompts = command("measure", "--base-url", url, "--prompts", project.source)
    assert (measured.code, json.loads(measured.out)["replies"]) == (0, 4), measured.text
    assert (on_its_own_prompts.code, "trained on 32 of these 36" in on_its_own_prompts.err) == (2, True)
