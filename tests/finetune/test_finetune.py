"""`finetune`, with stand-ins for SGLang and the trainer. tests/drafters/test_proof.py runs it with the real ones."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import block_checkpoints
import psutil
import pytest
from exporting import logged_sessions
from fake_round import fake_python, of_quality

from lab.processes import executable, free_port
from pipeline.drafters.dflash import DFlash
from pipeline.drafters.target import find_target_model
from pipeline.finetune import sizing
from pipeline.finetune.machine import Gpu, Machine
from support import command, snapshot, spawn, until

# This runs the command, and kills it just before it gives the named result its final name.
KILLED_AT = """
import os, sys
from pipeline.finetune import main
replace = os.replace
os.replace = lambda old, new: os.kill(os.getpid(), 9) if os.path.basename(new) == sys.argv[1] else replace(old, new)
main(sys.argv[2:])
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    project = logged_sessions(tmp_path_factory.mktemp("sessions"), [1] * 29 + [5])
    block_checkpoints.write_served(project.folder / "public", tensors=of_quality(2))
    return project


class Node:
    """A copy of OUT, the stand-ins, and no GPU."""

    def __init__(self, stored, folder):
        self.folder, self.to, self.port = folder, folder / "round", free_port()
        self.out, self.public = shutil.copytree(stored.out, folder / "out"), stored.folder / "public"
        self.python = fake_python(folder)

    def flags(self, *more):
        start = () if "--drafter-kind" in more else ("--from-drafter", self.public)
        pythons = ("--sglang-python", self.python, "--trainer-python", self.python)
        return list(map(str, ["--out", self.out, "--to", self.to, "--port", self.port, *pythons, *start, *more]))

    def finetune(self, *more, code=0):
        result = command("finetune", *self.flags(*more))
        assert result.code == code, result.text
        assert self.left_running() == []
        return result

    def events(self):
        path = self.folder / "events"
        return Counter(path.read_text().splitlines() if path.exists() else [])

    def left_running(self):
        commands = (one.info["cmdline"] or [] for one in psutil.process_iter(["cmdline"]))
        return [words for words in commands if any(word.startswith(str(self.to)) for word in words)]

    def with_gpus(self, count, used=0):
        lines = "".join(f"{index}, GPU-{index}a, 97887, {used}\n" for index in range(count))
        executable(self.folder / "bin/nvidia-smi", f"printf '{lines}'")


@pytest.fixture
def node(stored, tmp_path, monkeypatch):
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (node := Node(stored, tmp_path)).with_gpus(0)
    return node


def test_a_round_loads_the_model_twice_and_ends_with_the_gain_and_the_command_to_serve(node):
    node.with_gpus(2)
    said = node.finetune("--api-key", "hunter2-key").out
    assert re.search(r"^overall +6 +3\.\d\d +5\.\d\d +\+6\d\.\d% +\+\d+\.\d% to \+\d+\.\d%$", said, re.M)
    assert ("dataset traffic" in said, "context of under 256" in said) == (True, True)
    *_, verdict, serve = said.splitlines()
    assert verdict == "Verdict: the new drafter is better. Serve it with:"
    assert f"--drafter {node.to}/drafter --tp-size 2" in serve
    assert said.endswith((node.to / "report.txt").read_text())
    assert not any(b"hunter2-key" in data for data in (said.encode(), *snapshot(node.to).values()))
    assert [path.name for path in (node.to / "checkpoints").iterdir()] == ["2"]
    events = node.events()
    assert [events[name] for name in ("load", "train as rank 0 of 2", "train as rank 1 of 2")] == [2, 1, 1]

    shutil.rmtree(node.to / "export")
    shutil.rmtree(node.to / "checkpoints")
    assert (node.finetune("--api-key", "hunter2-key").out.splitlines()[-2:], node.events()) == (
        [verdict, serve],
        events,
    )
    assert "another --seed" in node.finetune("--seed", 1, code=2).err
    assert f"delete {node.to / 'drafter'}" in node.finetune("--epochs", 9, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize(("quality", "found"), [(1, "worse"), (2, "not clearly better")])
def test_the_verdict_is_to_keep_the_old_drafter_unless_the_new_one_is_better(node, monkeypatch, quality, found):
    monkeypatch.setenv("QUALITY", str(quality))
    *_, verdict, serve = node.finetune().out.splitlines()
    assert verdict == f"Verdict: the new drafter is {found}. Keep the old drafter:"
    assert f"--drafter {node.public} " in serve


@pytest.mark.slow
def test_a_training_that_diverges_ends_in_the_verdict_to_keep_the_old_drafter(node, monkeypatch):
    monkeypatch.setenv("QUALITY", "0")
    said = node.finetune(code=1).out
    *_, verdict, serve = said.splitlines()
    assert (verdict, "diverged" in said) == ("Verdict: the new drafter cannot be served. Keep the old drafter:", True)
    assert f"--drafter {node.public} " in serve
    assert said.endswith((node.to / "report.txt").read_text())

    monkeypatch.setenv("QUALITY", "4")
    shutil.rmtree(re.search(r"delete (\S+checkpoints)", said)[1])
    assert "is better" in node.finetune("--train-flags=--lr 1e-5").out
    assert (node.events()["load"], node.events()["capture 0"]) == (2, 1)


@pytest.mark.slow
def test_both_drafters_are_measured_with_the_same_server_flags(node):
    usual = ("--chunked-prefill-size", 512, "--enable-mixed-chunk")
    node.finetune(*usual, "--train-flags=--too-large", code=1)
    others = {"--enable-mixed-chunk": usual[:2], "--chunked-prefill-size": usual[2:], "--tp-size": (*usual, "--tp", 2)}
    for flag, flags in others.items():
        assert f"another {flag}." in node.finetune(*flags, code=2).err
    same = ("--enable-mixed-chunk", "--chunked-prefill-size=512", "--port", free_port(), "--api-key", "another-key")
    node.finetune(*same, "--train-flags=--too-large", code=1)

    Path(re.search(r"delete (\S+)\.$", node.finetune(code=2).err)[1]).unlink()
    assert "is better" in node.finetune().out
    assert (node.events()["measure with a capture server"], node.events()["capture 0"]) == (12, 1)


@pytest.mark.slow
def test_a_new_drafter_is_compared_by_speed_with_a_server_that_has_none(node):
    node.finetune("--drafter-kind", "dflash", "--epochs", 1)
    against = json.loads((node.to / "after.json").read_text())["against"]
    assert (against["has_drafter"], against["decided_by"], node.events()["load"]) == (False, "speed_up", 2)


STEPS = ["check the trainer", "load", "measure with a capture server", "capture 9", "epoch 1", "measure"]


@pytest.mark.slow
@pytest.mark.parametrize("step", ["export", *STEPS, "drafter"])
def test_a_round_that_is_killed_in_any_step_ends_as_an_unbroken_one_and_pays_only_for_that_step_again(node, step):
    if step in STEPS:
        with spawn("finetune", *node.flags(), env={**os.environ, "HANG_AT": step}) as child:
            until(lambda: node.events()[step])
            child.kill()
    else:
        assert subprocess.run([sys.executable, "-c", KILLED_AT, step, *node.flags()], check=False).returncode == -9
    until(lambda: not node.left_running())
    assert "the new drafter is better" in node.finetune().out
    assert json.loads((node.to / "after.json").read_text())["against"]["difference"] == pytest.approx(2)
    events = node.events()
    again = {name.split()[0] for name, times in events.items() if name.startswith(("capture", "epoch")) and times > 1}
    assert again <= {step.split()[0]}
    assert (events["epoch 0"], events["load"]) == (1, 3 if step.startswith(("load", "measure", "capture")) else 2)
    assert events["measure with a capture server"] == 6 or step == "measure with a capture server"


@pytest.mark.slow
def test_a_trainer_that_fails_is_run_again_with_other_flags_on_the_same_hidden_states(node):
    assert "ran out of GPU memory" in node.finetune("--train-flags=--too-large", code=1).err
    assert "is better" in node.finetune("--train-flags=--fsdp-shard").out
    assert (node.events()["load"], node.events()["capture 0"]) == (2, 1)

    (node.to / "after.json").unlink()
    shutil.rmtree(node.to / "drafter")
    (node.to / "export").rename(node.to / "moved")
    assert "a drafter was trained on it" in node.finetune(code=2).err
    (node.to / "moved").rename(node.to / "export")
    shutil.rmtree(node.to / "checkpoints")
    (node.to / "export/hidden_states/hs_3.safetensors").unlink()
    node.finetune()
    assert (node.events()["capture 0"], node.events()["capture 3"]) == (1, 2)


def test_a_wrong_flag_for_the_trainer_is_found_before_the_model_is_loaded(node):
    assert "--no-such-flag" in node.finetune("--train-flags=--no-such-flag", code=1).err
    assert node.events()["load"] == 0


def test_a_dry_run_prints_the_plan_writes_nothing_and_needs_neither_environment(node):
    before = snapshot(node.folder)
    said = node.finetune("--dry-run", "--sglang-python", "/no/python", "--trainer-python", "/no/python").out
    names = ["tokens", "row length", "disk", "host memory", "GPU memory", "hours", "model loads"]
    assert re.findall(r"^  (\w+(?: \w+)?)  +\S", said, re.M) == names
    assert (snapshot(node.folder), node.to.exists()) == (before, False)


def test_the_export_is_made_as_large_as_the_disk_allows(node, monkeypatch):
    def with_free(size, *flags, code=0):
        monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=size))
        return node.finetune("--dry-run", *flags, code=code)

    said = with_free(200_000).out
    needed = sum(map(float, re.search(r"disk +([\d.]+)kB of hidden states and up to ([\d.]+)kB", said).groups()))
    assert (150 < needed <= 180, "as much as fits on the disk" in said) == (True, True)
    assert "lower --loss-tokens" in with_free(200_000, "--loss-tokens", 10**6, code=2).err
    assert "larger disk" in with_free(1000, code=2).err


def test_the_users_own_server_is_left_alone(node):
    with socket.create_server(("127.0.0.1", node.port)):
        assert f"Port {node.port} is in use" in node.finetune(code=2).err
    node.with_gpus(8, used=83000)
    assert "never stops a server" in node.finetune(code=2).err
    assert (node.events(), node.to.exists()) == ({}, False)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (("--sglang-python", sys.executable), "has no SGLang"),
        (("--trainer-python", sys.executable), "pip install '.[train]'"),
        (("--drafter", "x"), "with --from-drafter"),
        (("--base-gpu-id", 4), "CUDA_VISIBLE_DEVICES"),
        (("--host", "0.0.0.0"), "may not listen"),
        (("--holdout", 0), "No prompt of these datasets is held out"),
        (("--context-length", 10**6), "The drafter has 262,144 positions"),
        (("--train-flags=--epochs 2",), "`finetune` itself"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(node, flags, said):
    before = snapshot(node.out)
    assert said in node.finetune(*flags, code=2).err
    assert (snapshot(node.out), node.to.exists(), node.events()) == (before, False, {})


def test_a_folder_with_other_files_is_not_used(node):
    assert "did not make it" in node.finetune("--to", node.folder, code=2).err


def test_kimis_dflash_drafter_gets_settings_that_fit_eight_gpus_of_96_gb():
    target = find_target_model("moonshotai/Kimi-K2.6", (), download=False)
    recipe = DFlash.recipe_for_new(target, None)
    options = SimpleNamespace(target=target, recipe=recipe, warm_start=None, draft_vocab_size=None, max_length=None)
    machine = Machine([Gpu(str(index), 96 << 30, 0) for index in range(8)], 64 << 30, 0)
    chosen = sizing.gpu_settings(options, sizing.drafter_size(options), machine, 8)
    assert (chosen.length, chosen.is_sharded, chosen.fits) == (16384, True, True)
    assert sizing.loader_settings(16384 * 100_352, machine, 8) == (1, 2)
