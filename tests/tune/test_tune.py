"""`tune`, on a stand-in that takes SGLang's place. The tests of `serve` run it on real SGLang."""

import json
import signal
from argparse import Namespace

import pytest
from fake_sglang import fake_sglang

from lab.processes import answers, free_port
from pipeline.serve.process import is_listening
from pipeline.tune import candidates
from support import Project, command, questions, spawn, until

KEY = "my-servers-key"
CANDIDATES = """
small: {flags: --slots 1}
broken: {flags: --slots none}
crashing: {flags: --slots 4, env: {CRASH: 1}}
large: {flags: [--slots, 8]}
"""


def chosen(**given):
    return candidates.chosen(Namespace(**{"candidates": None, "drafter": None, "fp8_kv": False, "launch": "", **given}))


def test_what_changes_the_arithmetic_or_needs_a_drafter_is_tried_only_when_asked_for():
    plain = " ".join(each.launch_line for each in chosen())
    asked = " ".join(each.launch_line for each in chosen(fp8_kv=True, drafter="my drafter", launch="--nccl-pcie"))
    assert [word in plain for word in ("fp8", "--drafter")] == [False, False]
    assert "pipeline.serve --nccl-pcie --mem-fraction-static 0.92 --drafter 'my drafter'" in asked
    assert "--kv-cache-dtype fp8_e4m3" in asked


def test_flags_that_were_pasted_from_a_web_page_are_split_at_its_spaces():
    assert chosen(launch="--page-size\N{NO-BREAK SPACE}64")[0].flags == ("--page-size", "64")


def test_no_default_candidate_forces_the_protocol_that_needs_nvlink():
    protocols = {each.launch().environment["NCCL_PROTO"] for each in chosen(launch="--nccl-pcie")}
    assert protocols == {"LL", "LL,Simple"}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "- a",
        "a: {flag: x}",
        "a: {flags: --slots 1}\na: {flags: --slots 2}",
        pytest.param("[" * 600, id="nested too deeply"),
        "a: {env: {TP: 4}}",
        "a: {flags: --tp-size none}",
        f"a: [--api-key {KEY}",
        f"a: {{flags: --api-key {KEY} '}}",
    ],
)
def test_a_wrong_file_of_candidates_is_refused_without_showing_a_key(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    flags = ("--candidates", tmp_path / "c.yaml", "--results", tmp_path / "r.json", f"--launch=--port {free_port()}")
    result = command("tune", *flags)
    assert (result.code, KEY in result.text) == (2, False), result.text


def test_a_key_outside_launch_is_refused_without_being_repeated():
    result = command("tune", "--api-key", KEY)
    assert (result.code, "inside --launch" in result.err, KEY in result.text) == (2, True, False)


def test_a_server_that_is_already_running_is_left_alone(server, tmp_path):
    result = command("tune", f"--launch=--port {server.url.rpartition(':')[2]}", "--results", tmp_path / "r.json")
    assert (result.code, "is in use" in result.err, answers(f"{server.url}/health")) == (2, True, True)


def test_results_that_tune_did_not_write_are_refused(tmp_path):
    speed = {"tokens_per_second": "fast", "margin": 1.0, "running": None, "context": None}
    (tmp_path / "r.json").write_text(json.dumps({"python -m pipeline.serve": speed}))
    (tmp_path / "c.yaml").write_text("only: {}")
    result = command("tune", "--candidates", tmp_path / "c.yaml", "--results", tmp_path / "r.json")
    assert (result.code, "does not hold results" in result.err) == (2, True)


def test_stored_results_are_ranked_and_a_close_second_is_named(tmp_path):
    (tmp_path / "c.yaml").write_text("slow: {flags: --a}\nfast: {flags: --b}\nclose: {flags: --c}")
    results = {
        f"python -m pipeline.serve {flag}": {"tokens_per_second": speed, "margin": 3, "running": 4, "context": 300}
        for flag, speed in {"--a": 50, "--b": 100, "--c": 96}.items()
    }
    (tmp_path / "r.json").write_text(json.dumps(results))
    said = command("tune", "--candidates", tmp_path / "c.yaml", "--results", tmp_path / "r.json").out
    assert [text in said for text in ("Fastest: fast.", "close may be as fast", "slow may")] == [True, True, False]


def test_results_of_the_previous_release_are_kept_and_lose_their_keys(tmp_path):
    speed = {"tokens_per_second": 100.0, "margin": 1.0, "running": 4, "context": 300}
    results = tmp_path / "tuning.json"
    results.write_text(json.dumps({f"HF_TOKEN={KEY} scripts/launch_server.sh --api-key={KEY}": speed}))
    (tmp_path / "c.yaml").write_text(f"only: {{flags: --api-key {KEY}, env: {{HF_TOKEN: {KEY}}}}}")
    result = command("tune", "--candidates", tmp_path / "c.yaml", "--results", results)
    assert (result.code, result.out.startswith("0 candidates to try")) == (0, True), result.text
    assert 'HF_TOKEN="$HF_TOKEN" python -m pipeline.serve --api-key "$OPENAI_API_KEY"' in result.out
    assert KEY not in result.text + results.read_text()


@pytest.mark.slow
def test_it_finds_the_fastest_goes_on_after_an_interrupt_and_leaves_no_server_and_no_key(tmp_path, monkeypatch):
    project, port = Project(tmp_path).prompts(questions(2000)), free_port()
    (tmp_path / "c.yaml").write_text(CANDIDATES)
    monkeypatch.setenv("SGLANG_PYTHON", str(fake_sglang(tmp_path)))
    monkeypatch.chdir(tmp_path)
    flags = ["--candidates", "c.yaml", "--minutes", "0.08", "--out", "out", f"--launch=--port {port} --api-key {KEY}"]
    flags += ["--config", project.config, "--silence", "6"]

    with spawn("tune", *flags) as first:
        until(lambda: (tmp_path / "tuning-3.log").exists() and is_listening("127.0.0.1", port))
        first.send_signal(signal.SIGTERM)
        said_first = first.stdout.read()
    assert (first.returncode, is_listening("127.0.0.1", port)) == (130, False)

    said = command("tune", *flags).text
    assert said.startswith("3 candidates to try")
    assert f"Fastest: large. Start it with:\n  python -m pipeline.serve --port {port} --api-key " in said
    assert ("broken: the server did not start" in said, "crashing: the server crashed" in said) == (True, True)
    assert (project("validate").code, is_listening("127.0.0.1", port)) == (0, False)
    assert project.status()["tokens_discarded"].keys() <= {"replay"}
    stored = "".join(path.read_text() for path in tmp_path.glob("tuning*"))
    assert ("--api-key [secret]" in stored, KEY in said_first + said + stored) == (True, False)
