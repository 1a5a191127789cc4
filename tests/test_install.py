"""The package outside its checkout, and the scripts beside it."""

import contextlib
import os
import shutil
import subprocess
import sys

import pytest
from fake_sglang import fake_sglang

from lab import environments
from lab.commands import finished
from lab.processes import free_port
from support import ROOT, Project, command, questions, write_jsonl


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
    assert "| B1_glaive | a.jsonl | not stated |" in (tmp_path / "data/out-specforge/README.md").read_text()
    finished(tool, "report")
    assert "Eagle3Stalled" in finished(tool, "alerts")
    assert "--reasoning-parser kimi_k2" in finished(tool, "serve", "--dry-run")
    assert "--candidates" in finished(tool, "tune", "--help")
    assert not [path for name in ("torch", "transformers") for path in tmp_path.glob(f"env/lib/*/site-packages/{name}")]


@pytest.mark.slow
def test_the_slurm_script_gives_each_task_a_server_and_a_rank(tmp_path):
    project, ports = Project(tmp_path).prompts(questions(20)), {task: free_port() for task in (1, 2)}
    env = {**os.environ, "SGLANG_PYTHON": str(fake_sglang(tmp_path)), "PYTHON": sys.executable}
    env.update(SLURM_ARRAY_TASK_MIN="1", SLURM_ARRAY_TASK_COUNT="2")
    try:
        for task, port in ports.items():
            env.update(SLURM_ARRAY_TASK_ID=str(task), FIRST_PORT=str(port - task))
            line = [ROOT / "scripts/slurm_array.sh", "--out", project.out]
            done = subprocess.run(line, cwd=tmp_path, env=env, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
    finally:
        with contextlib.chdir(tmp_path):
            for port in ports.values():
                command("serve", "--stop", "--port", port)
    project.assert_complete(20)
    assert len({row["server"] for row in project.rows()}) == 2
