"""Erase prompts and their conversations from OUT, for good. Nothing changes without --yes."""

import textwrap
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pipeline import cli
from pipeline.core.errors import UsageError
from pipeline.core.text import counted, one_line, table

if TYPE_CHECKING:
    from pipeline.remove.removal import Removal

LISTED = 20  # the most prompts of one dataset, or damaged files, that are printed
OUT_OF_REACH = "your sources, earlier exports and reports, copies of OUT, and the logs of runs and servers"


def _parser() -> cli.Parser:
    parser = cli.Parser("remove", __doc__, "--matching 'jane@example.com' --yes")
    parser.add_out()
    parser.add_datasets()
    parser.add_choice()
    parser.add_argument("--yes", action="store_true", help="erase the prompts; without this flag they are only listed")
    return parser


def _remove(flags: Namespace) -> int:
    from pipeline.planning.choice import Choice
    from pipeline.remove.removal import finish, remove
    from pipeline.store.opening import chosen_folders

    choice = Choice.of(flags)
    if flags.yes and (earlier := finish(flags.out)):
        cli.say(f"Finished erasing the {_total(earlier):,} prompts of a `remove` that was cut short.")
        if not choice.conditions:
            return _say_what_is_left(earlier, flags)
    if not choice.conditions:
        raise UsageError("Say what to erase: an ID, --matching TEXT, --model NAME or --superseded.")
    removal = remove(chosen_folders(flags.out, flags.dataset), choice, erase=flags.yes)
    if removal.stranded_replies:
        cli.say(
            f"{removal.stranded_replies:,} prompts that have left the plan still have an unfinished reply, which is "
            "stored as token ids and cannot be searched. "
            + ("Those replies are erased." if flags.yes else "With --yes, those replies are erased.")
        )
    if not any(removal.places.values()):
        if not removal.stranded_replies:
            cli.say(f"There is nothing to erase: {flags.out} has no such conversation, or it was erased already.")
    elif flags.yes:
        cli.say(f"Erased {_total(removal):,} prompts, with all their conversations:\n{_places(removal)}")
        cli.say("They will not be planned again.")
    else:
        cli.say(f"This would erase {_total(removal):,} prompts, with all their conversations:\n{_places(removal)}\n")
        _list_prompts(removal, flags)
        cli.say("\nNothing was changed. Add --yes to erase them for good: they are never generated again.")
    return _say_what_is_left(removal, flags)


def _total(removal: "Removal") -> int:
    return sum(map(len, removal.prompts.values()))


def _places(removal: "Removal") -> str:
    rows = [(name, len(removal.prompts[name]), counted(places)) for name, places in removal.places.items() if places]
    return table(("dataset", "prompts", "rows and lines"), rows)


def _list_prompts(removal: "Removal", flags: Namespace) -> None:
    from pipeline.remove.removal import first_words
    from pipeline.rules.secrets import masked
    from pipeline.store.layout import Folder

    for name, prompts in removal.prompts.items():
        listed = sorted(prompts)[:LISTED]
        texts = first_words(Folder(flags.out, name), set(listed)) if listed else {}
        for prompt in listed:
            words = " ".join(masked(texts.get(prompt, "")).split())
            cli.say(one_line(f"{name}-{prompt}  {words[:70]}{'...' * (len(words) > 70)}"))
        if len(prompts) > LISTED:
            cli.say(f"... and {len(prompts) - LISTED:,} more of {one_line(name)}")


def _say_what_is_left(removal: "Removal", flags: Namespace) -> int:
    others = ", and the datasets that --dataset does not name" if flags.dataset else ""
    cli.say(f"`remove` does not reach {OUT_OF_REACH}{others}.")
    if not removal.unreadable:
        return 0
    names = [one_line(path) for path in sorted(removal.unreadable)]
    more = [f"... and {len(names) - LISTED:,} more"] * (len(names) > LISTED)
    cli.warn("These files are damaged or not the pipeline's, and may still hold the prompts. Check or delete them:")
    cli.warn(textwrap.indent("\n".join([*names[:LISTED], *more]), "  "))
    return 1 if flags.yes else 0


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _remove, argv)
