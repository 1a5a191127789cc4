"""Superseded conversations: they are stored, and their prompt has left the plan.

Those that `exclude` matched are not among them, since every export leaves them out. Nor are those of `ingest`, which
were never in a plan.
"""

from pipeline.core.records import Origin
from pipeline.planning.plan import LINES, damaged, excluded_ids, is_intact, prompt_ids, read_plan
from pipeline.store.inventory import Inventory, read_stored, take_inventory
from pipeline.store.layout import Folder
from pipeline.store.schema import conversation_of, prompt_of


def superseded_ids(folder: Folder, inventory: Inventory | None = None, *, strict: bool = False) -> set[str]:
    """Their conversation ids. Pass the folder's `inventory` where it has been taken already.

    A damaged plan proves nothing, so it supersedes nothing. With `strict` it is an error.
    """
    plan = read_plan(folder.path)
    if not plan and not (folder.path / LINES).exists():
        return set()
    outside = _generated_outside(folder, inventory or take_inventory(folder), set(prompt_ids(folder.path)))
    if outside and not (plan and is_intact(folder.path, plan)):
        if strict:
            raise damaged(f"The plan in {folder.path}", "which conversations are superseded")
        return set()
    excluded = excluded_ids(folder.path) if outside else ()
    return {one for one in outside if prompt_of(one) not in excluded}


def _generated_outside(folder: Folder, inventory: Inventory, prompts: set[str]) -> set[str]:
    """The generated conversations whose prompt is not among `prompts`."""
    found: set[str] = set()
    beside_ingested: set[str] = set()  # only their rows tell which is which
    for tally in inventory.tallies:
        if tally.retokenized < tally.rows:
            outside = (one for one in tally.prompt_ids if prompt_of(one) not in prompts)
            (beside_ingested if tally.retokenized else found).update(outside)
    firsts = (turns[0] for turns in read_stored(folder, beside_ingested))
    return found | {conversation_of(first) for first in firsts if first["origin"] == Origin.GENERATED}
