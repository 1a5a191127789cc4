"""Read conversations in the terminal. It is safe while a run is going."""

import random
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import UsageError, suggest

if TYPE_CHECKING:
    from pipeline.planning.lookup import Found, Selection

NARROWEST = 20  # columns


def _parser() -> cli.Parser:
    parser = cli.Parser("show", __doc__, "--rejected --random 3 | less")
    parser.add_out()
    parser.add_datasets()
    parser.add_choice()
    add = parser.add_mutually_exclusive_group().add_argument
    add("--rejected", action="store_true", help="show the conversations with a rejected turn, and the reason")
    add("--truncated", action="store_true", help="show the conversations whose last reply ran out of tokens")
    parser.add_argument("--reason", metavar="NAME", help="show only the rejects with this reason, such as loop")
    parser.add_argument(
        "--random", type=cli.whole(1), metavar="N", help="show this many at random (default: 1 if nothing is chosen)"
    )
    return parser


def _show(flags: Namespace) -> int:
    from pipeline.core.records import Reason
    from pipeline.planning import lookup
    from pipeline.planning.choice import Choice
    from pipeline.show import display
    from pipeline.store.opening import chosen_folders

    if flags.reason is not None:
        if flags.truncated:
            raise UsageError("--reason goes with --rejected, and not with --truncated.")
        if flags.reason not in list(Reason):
            raise UsageError(f"There is no reason named {flags.reason}. {suggest(flags.reason, Reason)}")
        flags.rejected = True
    choice = Choice.of(flags)
    selections = lookup.select(chosen_folders(flags.out, flags.dataset), choice)
    width = max(shutil.get_terminal_size().columns, NARROWEST) if sys.stdout.isatty() else None
    shown = 0
    for found in _narrowed(selections, flags, is_chosen=choice.conditions > 0):
        cli.say("\n".join(display.lines_of(found, width)))
        shown += 1
    if not shown:
        kind = "rejected" if flags.rejected else "truncated" if flags.truncated else "stored"
        which = " of that kind" if choice.conditions or flags.reason else ""
        cli.warn(f"There is no {kind} conversation{which} in {flags.out}.")
    return 0


def _narrowed(selections: list["Selection"], flags: Namespace, is_chosen: bool) -> Iterable["Found"]:
    """Apply --rejected, --truncated and --random, and return the conversations to print."""

    def matching(selection: "Selection") -> Iterable["Found"]:
        if flags.rejected:
            return selection.rejected(flags.reason)
        return selection.truncated() if flags.truncated else selection.load()

    is_filtered = flags.rejected or flags.truncated
    if not flags.random and (is_filtered or is_chosen):
        return (found for selection in selections for found in matching(selection))
    if is_filtered:
        selections = [selection.only({found.id for found in matching(selection)}) for selection in selections]
    elif not is_chosen:
        selections = [selection.stored() for selection in selections]
    population = [(selection.folder, name) for selection in selections for name in selection.ids]
    drawn = random.sample(population, min(flags.random or 1, len(population)))
    selections = [one.only({name for folder, name in drawn if folder == one.folder}) for one in selections]
    return (found for selection in selections for found in selection.load())


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _show, argv)
