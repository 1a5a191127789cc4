"""Run ruff, import-linter, mypy and pytest, after installing what they need. Other arguments go to pytest."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--all", action="store_true", help="add the slow tests, such as those on real SGLang")
    which.add_argument("--quick", action="store_true", help="leave out the slow tests, which is the default")
    flags, rest = parser.parse_known_args()
    if flags.all and (why := environments.unsupported()):
        sys.exit(f"{why} Leave out --all for the other tests.")
    python = environments.product("dev", "tokenizer", *(["ray"] if flags.all else []))
    # The quick tests often wait for a child process or a socket, so there is one more worker than there are cores.
    # A file stays on one worker, which then builds the file's fixtures once.
    quick = ["-n", str(min((os.cpu_count() or 1) + 1, 16)), "--dist", "loadfile", "-m", "not slow"]
    tests = ["-n", "auto", "--dist", "loadgroup"] if flags.all else quick
    os.environ["PYTHONDONTWRITEBYTECODE"] = ""  # otherwise every child process compiles the package again
    steps = [
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["lint-imports", "--no-cache"],
        ["mypy"],
        ["pytest", *tests, *rest],
    ]
    for tool, *arguments in steps:
        print("$", tool, *arguments, flush=True)
        if code := subprocess.run([python.with_name(tool), *arguments], cwd=environments.ROOT, check=False).returncode:
            return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
