"""Run ruff, mypy and pytest, after installing what they need. Other arguments go to pytest."""

import argparse
import subprocess
import sys

from lab import environments


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--quick", action="store_true", help="leave out real SGLang, the trainers, Ray and Chromium")
    flags, rest = parser.parse_known_args()
    if not flags.quick and (why := environments.unsupported()):
        sys.exit(f"{why} Pass --quick for the other tests.")
    python = environments.product("dev") if flags.quick else environments.product("dev", "ray", "tokenizer")
    steps = [
        ["ruff", "check"],
        ["ruff", "format", "--check"],
        ["mypy"],
        ["pytest", *(["-m", "not slow"] if flags.quick else []), *rest],
    ]
    for step in steps:
        print(f"$ {' '.join(step)}", flush=True)
        if code := subprocess.run([python, "-m", *step], cwd=environments.ROOT, check=False).returncode:
            return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
