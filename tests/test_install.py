"""The package outside its checkout, and the scripts beside it."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from lab import environments
from lab.commands import finished
from lab.processes import SCRIPTS, free_port
from support import ROOT, Project, questions, write_jsonl


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_installed_from_a_wheel_or_a_git_url_it_runs_the_job_without_torch(tmp_path, server, monkeypatch, kind):
    copy, uv = tmp_path / "copy", environments.uv()
    shutil.copytree(ROOT / "pipeline", copy / "pipeline", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "datasets.yaml"):
        shutil.copy(ROOT / name, copy)
    if kind == "wheel":
        finished(uv, "build", "--out-dir", tmp_path / "dist", "--python", sys.executable, copy)
        (source,) = (tmp_path / "dist").glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
        ):
            finished("git", "-C", copy, *step)
        source = f"git+{copy.as_uri()}"
    finished(uv, "venv", "--python", sys.executable, tmp_path / "env")
    finished(uv, "pip", "install", "--python", tmp_path / "env/bin/python", source)
    shutil.rmtree(copy)
    monkeypatch.chdir(tmp_path)
    tool, rows = tmp_path / "env/bin/eagle3-pipeline", [{"chat": "USER: Question"}]
    finished(
        tool,
        "run",
        "--dataset",
        "B1_glaive",
        "--input",
        write_jsonl(tmp_path / "a.jsonl", rows),
        "--base-url",
        server.url,
    )
    assert "All good." in finished(tool, "validate")
    assert "1 rows" in finished(tool, "export", "--format", "specforge", "--target-vocab-size", 300)
    assert "Apache-2.0" in (tmp_path / "data/out-specforge/README.md").read_text()  # from the packaged config
    finished(tool, "report")
    assert not [path for name in ("torch", "transformers") for path in tmp_path.glob(f"env/lib/*/site-packages/{name}")]


FAKE_SGLANG = """#!{python}
import os, sys, threading
from lab.standin.server import StandIn
print(*sys.argv[1:], os.environ.get("NCCL_PROTO"), flush=True)
faults = set() if sys.argv[sys.argv.index("--reasoning-parser") + 1] == "kimi_k2" else {{"wrong_parser"}}
with StandIn(port=int(sys.argv[sys.argv.index("--port") + 1]), faults=faults):
    threading.Event().wait(300)
"""


@pytest.fixture
def launch(tmp_path):
    """Runs a shell script in a folder where SGLang is the stand-in, and ends the servers that it started."""
    (tmp_path / "scripts").symlink_to(SCRIPTS)
    fake = tmp_path / "fake_sglang"
    fake.write_text(FAKE_SGLANG.format(python=sys.executable))
    fake.chmod(0o755)

    def run(*line, **env):
        env = {**os.environ, "SGLANG_PYTHON": str(fake), "PYTHON": sys.executable, "PYTHONPATH": str(SCRIPTS), **env}
        return subprocess.run(list(map(str, line)), cwd=tmp_path, env=env, capture_output=True, text=True)

    yield run
    for path in tmp_path.glob("sglang-*.pid"):
        if Path("/proc", path.read_text().strip()).exists():
            os.kill(int(path.read_text()), signal.SIGKILL)


@pytest.mark.slow
def test_the_launch_script_starts_kimi_with_both_parsers_and_runs_doctor(launch, tmp_path):
    port = str(free_port())
    assert "is fit for this job" in launch("scripts/launch_server.sh", "--nccl-pcie", PORT=port).stdout
    log = (tmp_path / f"sglang-{port}.log").read_text()
    assert all(text in log for text in ("moonshotai/Kimi-K2.5 --tp-size 8", "--tool-call-parser kimi_k2", " LL"))
    assert "is in use" in launch("scripts/launch_server.sh", PORT=port).stderr
    assert launch("scripts/launch_server.sh", PORT=str(free_port()), REASONING_PARSER="kimi").returncode == 3
    assert (
        "SGLang has exited" in launch("scripts/launch_server.sh", PORT=str(free_port()), SGLANG_PYTHON="false").stderr
    )


@pytest.mark.slow
def test_the_slurm_script_gives_each_task_a_server_and_a_rank(launch, tmp_path):
    project = Project(tmp_path).prompts(questions(20))
    for task in (1, 2):
        array = {"SLURM_ARRAY_TASK_ID": str(task), "SLURM_ARRAY_TASK_MIN": "1", "SLURM_ARRAY_TASK_COUNT": "2"}
        done = launch("scripts/slurm_array.sh", "--out", project.out, FIRST_PORT=str(free_port() - task), **array)
        assert done.returncode == 0, done.stderr
    project.assert_complete(20)
    assert len({row["server"] for row in project.rows()}) == 2
