"""Show how far each dataset is, and what the whole job will need. It is safe while a run is going."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict

from pipeline import cli


def _parser() -> cli.Parser:
    parser = cli.Parser("status", __doc__, "--out data/out")
    parser.add_out()
    parser.add_datasets()
    parser.add_argument("--json", action="store_true", help="for scripts")
    parser.add_argument(
        "--check", action="store_true", help="print one line; exit 0 if the job is finished or making progress, else 1"
    )
    return parser


def _status(flags: Namespace) -> int:
    from pipeline.counts import count
    from pipeline.reporting import progress
    from pipeline.store.heartbeat import read_beats
    from pipeline.store.layout import chosen_folders

    beats = read_beats(flags.out)
    # Counting waits for OUT's lock, which a frozen run may hold.
    if flags.check and not (flags.json or flags.dataset) and (trouble := progress.trouble_in(beats)):
        cli.say(f"{trouble.state}: {trouble.message}")
        return 1
    counts = {folder.name: count(folder) for folder in chosen_folders(flags.out, flags.dataset)}
    verdict = progress.judge(beats, counts)
    if flags.json:
        datasets = {name: asdict(c) for name, c in counts.items()}
        cli.print_json({"state": verdict.state, "message": verdict.message, "datasets": datasets})
    elif flags.check:
        cli.say(f"{verdict.state}: {verdict.message}")
    else:
        cli.say(progress.describe(counts))
        cli.say(verdict.message)
    return 1 if flags.check and not verdict.is_healthy else 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _status, argv)


if __name__ == "__main__":
    sys.exit(main())
