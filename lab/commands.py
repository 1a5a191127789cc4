"""Run the product's commands, and programs in the trainers' environment, from a script."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from lab import environments
from lab.environments import ROOT
from lab.processes import executable

TRAINERS_ENVIRONMENT = {
    **{"PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "", "HF_HUB_OFFLINE": "1"},
    **{"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"},
}


def finished(*command: object, **env: str) -> str:
    """Run a command and return its stdout. If the command fails, end the script with the command's output."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env={**os.environ, **env}, check=False
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout[-3000:]}{done.stderr[-3000:]}\nExit {done.returncode}: see above.")
    return done.stdout


def pipeline(name: str, *arguments: object) -> str:
    """Run one of the product's commands, and return its stdout."""
    return finished(sys.executable, "-m", f"pipeline.{name}", *arguments)


def in_trainers(*arguments: object) -> str:
    """Run Python in the trainers' environment, with one thread and no torch.compile, and return its stdout."""
    return finished(environments.trainers(), *arguments, **TRAINERS_ENVIRONMENT)


def trainer_python(folder: Path) -> Path:
    """Write into `folder` a Python for `finetune --trainer-python`, with which speculators trains on the CPU."""
    exports = " ".join(f'{name}="{value}"' for name, value in TRAINERS_ENVIRONMENT.items())
    on_a_cpu = 'if [ "$2" = speculators.train ]; then shift 2; set -- -m lab.proof.training "$@"; fi'
    return executable(folder / "trainer-python", f'export {exports}\n{on_a_cpu}\nexec "{environments.trainers()}" "$@"')


def with_trainers(*arguments: object) -> Any:
    """Run Python in the trainers' environment, and return the JSON on the last line that it prints."""
    return json.loads(in_trainers(*arguments).splitlines()[-1])


def export(to: Path, *flags: object) -> list[str]:
    """Replace the export at `to`, and return the flags of the training command that `export` prints."""
    shutil.rmtree(to, ignore_errors=True)
    return shlex.split(pipeline("export", "--to", to, *flags).splitlines()[-1])[2:]


def train(printed: list[str], save_path: Path, *flags: object) -> str:
    """Run `speculators train` on the CPU, and return its log."""
    where = ("--save-path", save_path, "--log-dir", save_path.with_name("logs"))
    return in_trainers("-m", "lab.proof.training", *printed, *where, *flags)


def convert(checkpoint: Path, to: Path) -> list[str]:
    """Replace the drafter at `to`, and return the drafter's flags in the launch command that `convert` prints."""
    shutil.rmtree(to, ignore_errors=True)
    (line,) = (line for line in pipeline("convert", checkpoint, "--to", to).splitlines() if "launch_server" in line)
    words = shlex.split(line)
    return words[words.index("--speculative-algorithm") :]


def stored_rows(out: Path) -> dict[str, dict[str, Any]]:
    """Return all the rows in the shards of OUT, by id."""
    from pipeline.store.layout import all_folders
    from pipeline.store.shards import read_rows

    shards = (shard for folder in all_folders(out) for shard in folder.sealed())
    return {record["id"]: record for shard in shards for record, _ in read_rows(shard.read_bytes())}
