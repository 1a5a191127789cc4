"""Running the product's commands, and programs in the other environments, from a script."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from lab import environments
from lab.processes import SCRIPTS


def finished(*command: object, **env: str) -> str:
    """Its stdout. A failure ends the script, with what the command said."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env={**os.environ, **env}, check=False
    )
    if done.returncode:
        raise SystemExit(f"{done.stdout[-3000:]}{done.stderr[-3000:]}\nExit {done.returncode}: see above.")
    return done.stdout


def pipeline(name: str, *arguments: object) -> str:
    return finished(sys.executable, "-m", f"pipeline.{name}", *arguments)


def in_trainers(*arguments: object) -> str:
    """The stdout of a program in the trainers' environment. It gets one thread, and no torch.compile."""
    env = {"PYTHONPATH": str(SCRIPTS), "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
    return finished(environments.trainers(), *arguments, PYTHONDONTWRITEBYTECODE="", **env)


def with_trainers(*arguments: object) -> Any:
    """The JSON that a program in the trainers' environment prints last."""
    return json.loads(in_trainers(*arguments).splitlines()[-1])


def stored_rows(out: Path) -> dict[str, dict[str, Any]]:
    from pipeline.store.layout import all_folders
    from pipeline.store.shards import read_rows

    shards = (shard for folder in all_folders(out) for shard in folder.sealed())
    return {record["id"]: record for shard in shards for record, _ in read_rows(shard.read_bytes())}
