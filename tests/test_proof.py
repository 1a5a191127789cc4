"""scripts/proof.py at toy size: real SGLang, the real `speculators train`, and the commands that the product prints."""

import contextlib
import io
import json

import proof
import pytest

from support import command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("proof")


@pytest.fixture(scope="module")
def ran(work, sglang):
    with contextlib.redirect_stdout(io.StringIO()) as said:
        code = proof.main(["--work", str(work), "--base-url", sglang, "--no-control"])
    return code, said.getvalue()


@pytest.fixture(scope="module")
def result(work, ran):
    return json.loads((work / "result.json").read_text())


def test_the_whole_loop_runs_and_says_so(ran):
    code, said = ran
    assert (code, "FAILED" in said) == (0, False), said


@pytest.mark.parametrize("arm", ["ours", "random"])
def test_greedy_output_with_a_drafter_equals_greedy_output_without(result, arm):
    measured = result["drafters"][arm]
    assert measured["same_as_without_drafter"] == measured["asked"] == 40


def test_the_trained_drafter_is_accepted_far_more_than_a_random_one(result):
    ours, random = result["drafters"]["ours"], result["drafters"]["random"]
    assert ours["interval"][0] > random["interval"][1] + 1
    assert (ours["near_one"], set(ours["parts"])) == (False, {"reasoning", "answer"})


def test_sglang_accepts_the_drafts_that_speculators_predicts_reply_by_reply(result):
    assert result["drafts"]["matches"]["none"] == result["drafts"]["replies"] == 40


@pytest.mark.parametrize("fault", ["layer_ids", "norm_before_fc", "norm_output", "vocabulary"])
def test_a_wrong_conversion_would_break_that_match(result, fault):
    assert result["drafts"]["matches"][fault] < result["drafts"]["replies"]


@pytest.mark.parametrize("arm", ["ours", "random"])
def test_measure_agrees_with_the_servers_own_total(result, arm):
    measured = result["drafters"][arm]
    assert measured["accept_length"] == pytest.approx(measured["server_accept_length"], rel=0.01)


def test_a_real_server_with_no_drafter_is_exit_3_with_the_flags(work, ran, sglang):
    refused = command("measure", "--base-url", sglang, "--prompts", work / "export")
    assert (refused.code, "--speculative-algorithm EAGLE3" in refused.err) == (3, True)
