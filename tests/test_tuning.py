"""scripts/tune_server.py, through launch_server.sh, on a stand-in that takes SGLang's place."""

import os
import signal
import subprocess
import sys
from argparse import Namespace

import pytest

from lab.processes import SCRIPTS, answers, free_port
from lab.tuning import candidates
from pipeline.core.errors import UsageError
from support import Project, questions, until

SGLANG = f"""#!{sys.executable}
import os, sys, threading
sys.path.insert(0, {str(SCRIPTS)!r})
from lab.standin.engine import Hardware
from lab.standin.server import StandIn
given = dict(zip(sys.argv, sys.argv[1:]))
with StandIn(Hardware(slots=int(given["--slots"]), speed=400), mean_tokens=300, port=int(given["--port"])) as server:
    while "CRASH" not in os.environ or server.generated < 500:
        threading.Event().wait(0.1)
    os._exit(1)
"""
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
    assert "launch_server.sh --nccl-pcie --mem-fraction-static 0.92 --drafter 'my drafter'" in asked
    assert "--kv-cache-dtype fp8_e4m3" in asked


def test_flags_that_were_pasted_from_a_web_page_are_split_at_its_spaces():
    assert chosen(launch="--page-size\N{NO-BREAK SPACE}64")[0].flags == ("--page-size", "64")


@pytest.mark.parametrize("text", ["", "- a", "a: {flag: x}", "a: [", 'a: {flags: "\'"}'])
def test_a_wrong_file_of_candidates_is_refused_with_a_message(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UsageError):
        chosen(candidates=tmp_path / "c.yaml")


@pytest.mark.slow
def test_it_finds_the_fastest_goes_on_after_an_interrupt_and_leaves_no_server(tmp_path):
    project, port = Project(tmp_path).prompts(questions(2000)), free_port()
    (tmp_path / "c.yaml").write_text(CANDIDATES)
    (tmp_path / "sglang").write_text(SGLANG)
    (tmp_path / "sglang").chmod(0o755)
    env = {**os.environ, "SGLANG_PYTHON": str(tmp_path / "sglang"), "PORT": str(port)}
    line = [sys.executable, SCRIPTS / "tune_server.py", "--candidates", "c.yaml", "--minutes", "0.08", "--out", "out"]
    line += ["--config", project.config, "--silence", "6"]

    with subprocess.Popen(line, cwd=tmp_path, env=env, stdout=subprocess.DEVNULL) as first:
        until(lambda: (tmp_path / "tuning-3.log").exists() and answers(f"http://127.0.0.1:{port}/health"))
        first.send_signal(signal.SIGTERM)
    assert (first.returncode, answers(f"http://127.0.0.1:{port}/health")) == (130, False)

    said = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, check=True).stdout
    assert said.startswith("3 candidates to try")
    assert "Fastest: large. Start it with:\n  scripts/launch_server.sh --slots 8" in said
    assert ("broken: the server did not start" in said, "crashing: the server crashed" in said) == (True, True)
    assert (project("validate").code, answers(f"http://127.0.0.1:{port}/health")) == (0, False)
    assert project.status()["tokens_discarded"].keys() <= {"replay"}
