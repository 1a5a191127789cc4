"""Show how far each dataset is. It is safe while a run is going."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.text import counted, table

if TYPE_CHECKING:
    from pipeline.counts import Counts

HEADER = (
    "dataset",
    "planned",
    "done",
    "rejected",
    "pending",
    "rows",
    "tokens",
    "reasoning",
    "truncated",
    "tokens/s",
    "left",
)


def _parser() -> cli.Parser:
    parser = cli.Parser("status", __doc__, "--out data/out")
    parser.add_out()
    parser.add_datasets()
    parser.add_argument("--json", action="store_true", help="for scripts")
    return parser


def _row(name: str, c: "Counts") -> tuple[object, ...]:
    return (
        *(name, c.planned, c.done, c.rejected, c.pending, c.rows, c.completion_tokens),
        "-" if c.reasoning_share is None else f"{c.reasoning_share:.0%}",
        c.truncated,
        "-" if c.tokens_per_second is None else round(c.tokens_per_second),
        timedelta(seconds=round(c.seconds_left)) if c.pending and c.seconds_left is not None else "-",
    )


def _status(flags: Namespace) -> int:
    from pipeline.counts import count
    from pipeline.store.layout import chosen_folders

    counts = {folder.name: count(folder) for folder in chosen_folders(flags.out, flags.dataset)}
    if flags.json:
        cli.print_json({"datasets": {name: asdict(c) for name, c in counts.items()}})
        return 0
    print(table(HEADER, [_row(name, c) for name, c in counts.items()]), end="\n\n")
    for name, c in counts.items():
        early = {ending: number for ending, number in c.endings.items() if ending != "complete"}
        for label, found in (("rejected", c.reasons), ("ended early", early)):
            if found:
                print(f"{name} {label}: {counted(found)}")
    if any(c.running for c in counts.values()):
        print("A run is going.")
    elif any(c.pending or c.unsealed for c in counts.values()):
        print("No run is going. Run the same `pipeline.run` command again to go on.")
    else:
        print("Nothing is pending.")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _status, argv)


if __name__ == "__main__":
    sys.exit(main())
