"""`serve`, `alerts` and the table of model families."""

import json
import os
import shlex
import subprocess
import sys
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import yaml
from checkpoints import write_checkpoint, write_served, write_target
from fake_sglang import fake_sglang

from lab import environments, real
from lab.commands import finished
from lab.processes import answers, free_port
from pipeline.serve.process import is_listening
from support import Project, command, spawn


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.glob("sglang-*.pid"):
        command("serve", "--stop", "--port", path.stem.removeprefix("sglang-"))


def planned(*flags):
    result = command("serve", "--dry-run", *flags)
    assert result.code == 0, result.text
    return shlex.split(result.out)


def values(*flags):
    return dict(pairwise(planned(*flags)))


def test_the_default_is_kimi_on_eight_gpus_and_a_dry_run_writes_nothing(tmp_path):
    words = planned()
    assert shlex.join(words[words.index("-m") :]) == (
        "-m sglang.launch_server --model-path moonshotai/Kimi-K2.5 --tp-size 8 --reasoning-parser kimi_k2 "
        "--tool-call-parser kimi_k2 --context-length 32768 --mem-fraction-static 0.85 --host 127.0.0.1 --port 30000 "
        "--trust-remote-code"
    )
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("model", "reasoning", "tools"),
    [
        ("moonshotai/Kimi-K3", "kimi_k3", "kimi_k3"),
        ("/cache/models--moonshotai--Kimi-K2.6/snapshots/abc", "kimi_k2", "kimi_k2"),
        ("moonshotai/Kimi-K2-Instruct", None, "kimi_k2"),
        ("/data/kimi/Qwen3-8B", "qwen3", "qwen"),
        ("/models/qwen3_8b", "qwen3", "qwen"),
        ("Qwen/Qwen3.5-27B", "qwen3", "qwen3_coder"),
        ("Qwen/Qwen3-30B-A3B-Thinking-2507", "qwen3-thinking", "qwen"),
        ("Qwen/Qwen2.5-7B-Instruct", None, "qwen"),
        ("deepseek-ai/DeepSeek-R1-Distill-Qwen-7B", "deepseek-r1", "deepseekv3"),
        ("deepseek-ai/DeepSeek-V3-0324", None, "deepseekv3"),
        ("deepseek-ai/DeepSeek-V3.2", "deepseek-v3", "deepseekv32"),
        ("zai-org/GLM-4.5", "glm45", "glm"),
        ("zai-org/GLM-4.7", "glm45", "glm47"),
        ("org/unheard-of", "auto", "auto"),
    ],
)
def test_the_parsers_are_those_of_the_models_family(model, reasoning, tools):
    found = values("--model", model)
    assert (found.get("--reasoning-parser"), found["--tool-call-parser"]) == (reasoning, tools)


def test_the_users_flags_replace_ours_and_reach_sglang_once(tmp_path):
    given = {"--max-running-requests": "256", "--speculative-num-steps": "5", "--dtype": "float16", "--tp-size": "4"}
    flags = [word for pair in given.items() for word in pair]
    words = planned("--drafter", write_served(tmp_path / "drafter"), "--mem-fraction-static=0.9", *flags)
    assert [pair for pair in pairwise(words) if pair[0] in given] == sorted(
        given.items(), key=lambda p: words.index(p[0])
    )
    assert [word for word in words if word.startswith("--mem-fraction")] == ["--mem-fraction-static=0.9"]


def test_nccl_pcie_keeps_a_variable_that_is_set(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    assert {"NCCL_PROTO=LL", "NCCL_ALGO=Tree", "--disable-custom-all-reduce"} <= set(planned("--nccl-pcie"))


@pytest.mark.parametrize("flags", [("--api-key", "my-key"), ("--api-key=my-key",), ("--admin-api-key", "my-key")])
def test_a_dry_run_shows_no_key(flags):
    said = command("serve", "--dry-run", *flags).text
    assert ("my-key" in said, '_API_KEY"' in said) == (False, True)


@pytest.mark.parametrize(
    "changes",
    [{}, {"layer": {"layer_types": ["sliding_attention"], "sliding_window": 512}}, {"target": "KimiK25ForCausalLM"}],
)
def test_a_drafter_is_served_with_the_flags_that_convert_prints(tmp_path, changes):
    said = command("convert", write_checkpoint(tmp_path / "checkpoint", **changes), "--to", "my drafter").out
    printed = shlex.split(next(line for line in said.splitlines() if "sglang.launch_server" in line))
    speculative = [
        {pair for pair in pairwise(words) if pair[0].startswith("--spec")}
        for words in (printed, planned("--drafter", "my drafter"))
    ]
    assert speculative[0] == speculative[1] != set()


def test_the_serve_command_that_convert_prints_is_accepted_even_for_a_drafter_with_few_positions(tmp_path):
    said = command("convert", write_served(tmp_path / "short", max_position_embeddings=2048, rope_scaling=None)).out
    printed = shlex.split(next(line for line in said.splitlines() if "pipeline.serve" in line))
    assert values(*printed[3:])["--context-length"] == "2048"


def test_the_models_config_sets_the_dtype_of_both_and_limits_the_context(tmp_path):
    write_target(tmp_path / "model", dtype="float16", max_position_embeddings=4096)
    found = values("--model", tmp_path / "model", "--drafter", write_served(tmp_path / "drafter", dtype="bfloat16"))
    assert (found["--dtype"], found["--context-length"]) == ("float16", "4096")


def test_a_wrong_drafter_is_refused_before_the_server_starts(tmp_path):
    write_target(tmp_path / "model", hidden_size=16)
    cases = [
        ((tmp_path / "absent",), 2, "is not a folder"),
        ((write_checkpoint(tmp_path / "checkpoint"),), 2, "pipeline.convert"),
        ((write_served(tmp_path / "no-fc", {"fc.weight": None}),), 1, "fc.weight is missing"),
        ((write_served(tmp_path / "good"), "--model", tmp_path / "model"), 2, "another model"),
        (
            (write_served(tmp_path / "short", max_position_embeddings=2048, rope_scaling=None),),
            2,
            "--context-length 2048",
        ),
    ]
    for flags, code, said in cases:
        result = command("serve", "--port", free_port(), "--drafter", *flags)
        assert (result.code, said in result.err, list(tmp_path.glob("sglang-*"))) == (code, True, []), result.text


def test_a_python_that_cannot_run_or_has_no_sglang_is_named():
    for python, code in (("/no/such/python", 2), (sys.executable, 3)):
        result = command("serve", "--port", free_port(), "--sglang-python", python)
        assert (result.code, "--sglang-python" in result.err) == (code, True), result.text


def test_a_server_that_serve_did_not_start_is_neither_replaced_nor_stopped(server):
    port = server.url.rpartition(":")[2]
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as bystander:
        Path(f"sglang-{port}.pid").write_text(f"{bystander.pid}\n")  # as if the id of a dead server had been reused
        results = [command("serve", "--port", port, *flags) for flags in ((), ("--stop",))]
        is_alive = bystander.poll() is None
        bystander.kill()
    assert ([result.code for result in results], is_alive, answers(f"{server.url}/health")) == ([2, 2], True, True)
    assert ("is in use" in results[0].err, "nothing was stopped" in results[1].err) == (True, True)


@pytest.mark.slow
def test_foreground_becomes_the_server_with_its_bin_on_the_path(tmp_path):
    python = tmp_path / "my env/python"
    python.parent.mkdir()
    python.write_text('#!/bin/sh\necho "$$:$PATH"\n')
    python.chmod(0o755)
    with spawn("serve", "--foreground", "--sglang-python", python) as process:
        assert process.stdout.read().split(":")[:2] == [str(process.pid), str(python.parent)]


def test_alerts_prints_the_packaged_rules():
    (group,) = yaml.safe_load(command("alerts").out)["groups"]
    assert "Eagle3Stalled" in {rule["alert"] for rule in group["rules"]}


@pytest.mark.slow
def test_it_starts_the_server_checks_it_and_stops_only_the_one_that_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_PYTHON", str(fake_sglang(tmp_path)))
    good, wrong = free_port(), free_port()
    assert "is fit for this job" in command("serve", "--port", good, "--nccl-pcie", "--api-key", "my-key").out
    log = tmp_path / f"sglang-{good}.log"
    assert (f" LL {tmp_path / 'fake-bin'}:" in log.read_text(), log.stat().st_mode & 0o077) == (True, 0)
    assert "is in use" in command("serve", "--port", good).err
    assert command("serve", "--port", wrong, "--reasoning-parser", "kimi").code == 3
    assert command("serve", "--stop", "--port", wrong).code == 0
    assert (is_listening("127.0.0.1", good), is_listening("127.0.0.1", wrong)) == (True, False)
    assert f"Pass --port {good}." in command("serve", "--stop", "--port", wrong).err


@pytest.mark.slow
def test_on_real_sglang_serve_starts_it_run_works_stop_ends_it_and_tune_measures_it(tmp_path):
    port = free_port()
    project = Project(tmp_path, f"http://127.0.0.1:{port}").configure(max_tokens=64)
    project.prompts([{"prompt": f"What is {a} plus {b}? ({n})"} for n in range(50) for a in range(9) for b in range(9)])
    launch = ["--model", real.toy_model(), "--sglang-python", environments.sglang(), "--port", port, "--tp-size", 1]
    launch += ["--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native", "--sleep-on-idle"]
    launch += ["--max-total-tokens", 65536, "--max-running-requests", 4, "--api-key", "my-key"]
    first, second = (real.cpu_environment(str(tmp_path / name), fast=False) for name in ("first", "second"))
    for variables in (first, second):
        Path(variables["SGLANG_CACHE_DIR"]).mkdir()
        variables["PYTHONPATH"] += os.pathsep + os.environ.get("PYTHONPATH", "")

    said = finished(sys.executable, "-m", "pipeline.serve", *launch, "--config", project.config, **first)
    assert ("is fit for this job" in said, "4 (max_running_requests)" in said) == (True, True), said
    finished(sys.executable, "-m", "pipeline.run", *project.flags("--limit", 8), OPENAI_API_KEY="my-key")
    assert (len(project.rows()), project("validate").code) == (8, 0)
    group = int(Path(f"sglang-{port}.pid").read_text())
    assert command("serve", "--stop", "--port", port).code == 0
    assert living_members(group) == []

    Path("c.yaml").write_text(json.dumps({"toy": {"env": second}}))
    job = ("--config", project.config, "--out", project.out, "--candidates", "c.yaml", "--minutes", 0.2)
    tuned = command("tune", f"--launch={shlex.join(map(str, launch))}", *job)
    assert (tuned.code, "Fastest: toy" in tuned.out) == (0, True), tuned.text
    (speed,) = json.loads(Path("tuning.json").read_text()).values()
    assert (speed["tokens_per_second"] > 0, speed["running"] > 0, project("validate").code) == (True, True, 0)
    assert "my-key" not in tuned.text + Path("tuning-1.log").read_text() + Path("tuning.json").read_text()
    assert not is_listening("127.0.0.1", port)


def living_members(group):
    """The processes of a process group that have not exited."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, ProcessLookupError):
            if os.getpgid(process.pid) == group and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found
