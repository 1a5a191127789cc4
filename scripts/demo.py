"""Generate and validate a small B1_glaive against a real SGLang server, started on the CPU and stopped again."""

import argparse
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments, real

DEFAULT_OUT = Path("data/demo")  # not data/out, because an output folder must not mix two models
NOTICE = """\
The server is real SGLang, on the CPU. Its model is a toy, trained here in a minute or two, and says nothing useful.
The first run downloads about 3.5 GB into .lab and .venv, most of it PyTorch (under 1 GB if pip is set up for its CPU
build). Later runs download nothing."""


def holds_other_data(out: Path) -> bool:
    settings = out / "settings.json"
    return settings.exists() and json.loads(settings.read_text()).get("models") != [real.NAME]


def step(python: Path, *arguments: str) -> int:
    print(f"\n$ python {shlex.join(arguments)}", flush=True)
    return subprocess.run([python, *arguments], check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help=f"default: {DEFAULT_OUT}")
    given = parser.parse_args().out
    out = given.absolute() if given else DEFAULT_OUT
    where = ("--out", str(out))
    os.chdir(environments.ROOT)
    if why := environments.unsupported():
        sys.exit(f"The demo cannot run here. {why}")
    if holds_other_data(out):
        sys.exit(f"{out} holds data from another model. Give the demo another folder with --out.")
    print(NOTICE, flush=True)
    python = environments.product()
    real.toy_model()
    print("Starting SGLang ...", flush=True)
    with real.sglang(*real.PARSERS) as url:
        job = ("--dataset", "B1_glaive", "--config", "data/demo.yaml", "--base-url", url)
        code = step(python, "-m", "pipeline.run", *job, *where)
    code = code or step(python, "-m", "pipeline.validate", *where)
    if not code:
        print(
            f"\nThe demo is done, and SGLang has stopped. To look at the data:\n  source .venv/bin/activate\n"
            f"  {shlex.join(['python', '-m', 'pipeline.report', *where])}"
        )
    return code


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
