"""Print the Prometheus alert rules for the metrics of `status --metrics-port`."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from pipeline import cli

RULES = Path(__file__).with_name("alerts.yml")


def _print_rules(_: Namespace) -> int:
    cli.say(RULES.read_text().rstrip())
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(cli.Parser("alerts", __doc__, "> alerts.yml"), _print_rules, argv)


if __name__ == "__main__":
    sys.exit(main())
