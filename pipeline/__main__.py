"""The `eagle3-pipeline COMMAND` entry point, which runs the same code as `python -m pipeline.COMMAND`."""

import sys
from collections.abc import Sequence
from importlib import import_module

from pipeline import __version__, cli
from pipeline.core.errors import UsageError, suggest

COMMANDS = (
    "run",
    "validate",
    "doctor",
    "status",
    "show",
    "remove",
    "export",
    "report",
    "convert",
    "measure",
    "ingest",
    "serve",
    "capture",
    "finetune",
    "tune",
    "alerts",
)


def main(argv: Sequence[str] | None = None) -> int:
    name, *rest = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in COMMANDS:
        return import_module(f"pipeline.{name}").main(rest)
    if name == "--version":
        print(f"eagle3-pipeline {__version__}")
        return 0
    if name not in ("-h", "--help"):
        cli.warn(f"error: There is no command {name}. {suggest(name, COMMANDS)}")
        return UsageError.exit_code
    print("usage: eagle3-pipeline COMMAND [--help] ...\n")
    for command in COMMANDS:
        print(f"  {command:10}{(import_module(f'pipeline.{command}').__doc__ or '').splitlines()[0]}")
    print("\nexample:\n  eagle3-pipeline run --dataset B1_glaive")
    return 0


if __name__ == "__main__":
    sys.exit(main())
