"""Read conversations in the terminal. It is safe while a run is going."""

import random
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pipeline import cli

if TYPE_CHECKING:
    from pipeline.reporting.lookup import Found, Location

NARROWEST = 20  # columns


def _parser() -> cli.Parser:
    parser = cli.Parser("show", __doc__, "--rejected --random 3 | less")
    parser.add_argument(
        "id", nargs="?", metavar="ID", help="of a row or a conversation, or its start (default: one at random)"
    )
    parser.add_out()
    parser.add_datasets()
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rejected", action="store_true", help="those with a rejected turn, and why it was rejected")
    add("--truncated", action="store_true", help="those whose last reply ran out of tokens")
    parser.add_argument("--random", type=cli.whole(1), metavar="N", help="only this many, chosen at random")
    return parser


def _show(flags: Namespace) -> int:
    from pipeline.reporting import lookup, terminal
    from pipeline.store.layout import chosen_folders

    locations = [place for folder in chosen_folders(flags.out, flags.dataset) for place in lookup.locate_all(folder)]
    if flags.id is not None:
        locations = lookup.with_id(locations, flags.id.strip())
    width = max(shutil.get_terminal_size().columns, NARROWEST) if sys.stdout.isatty() else None
    shown = 0
    for found in _chosen(locations, flags):
        cli.say("\n".join(terminal.lines_of(found, width)))
        shown += 1
    if not shown:
        kind = "rejected" if flags.rejected else "truncated" if flags.truncated else "stored"
        cli.warn(f"There is no {kind} conversation{' with that id' if flags.id else ''} in {flags.out}.")
    return 0


def _chosen(locations: list["Location"], flags: Namespace) -> Iterable["Found"]:
    from pipeline.reporting import lookup

    if flags.rejected or flags.truncated:
        matching = lookup.rejected(locations) if flags.rejected else lookup.truncated(locations)
        if not flags.random:
            return matching
        locations = [found.location for found in matching]
    elif flags.id is None:
        locations = [place for place in locations if place.shard or place.journalled]
    elif not flags.random:
        return lookup.load(locations)
    return lookup.load(random.sample(locations, min(flags.random or 1, len(locations))))


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _show, argv)


if __name__ == "__main__":
    sys.exit(main())
