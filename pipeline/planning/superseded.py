"""Superseded conversations: they are stored, and their prompt has left the plan.

A prompt that left the plan only because it is excluded or holds a secret is not superseded. Nor are the conversations
of `ingest`, which were never in a plan.
"""

from pipeline.core import files
from pipeline.core.records import Origin
from pipeline.planning.plan import HEADER, LINES, damaged, is_damaged, prompt_ids, read_plan
from pipeline.store.inventory import Inventory, take_inventory
from pipeline.store.layout import Folder
from pipeline.store.schema import prompt_of
from pipeline.store.walk import OnDamage, refuse_damage, walk_conversations, warn_of_damage


def superseded_ids(folder: Folder, inventory: Inventory | None = None, *, strict: bool = False) -> set[str]:
    """Return the ids of the superseded conversations. Pass the folder's `inventory` if you have taken it already.

    A damaged plan or shard cannot prove that a conversation is superseded, so such a conversation is left out. With
    `strict`, the damage is an error instead.
    """
    if not files.exists(folder.path / HEADER) and not files.exists(folder.path / LINES):
        return set()
    on_damage = refuse_damage if strict else warn_of_damage
    outside = _generated_outside(folder, inventory or take_inventory(folder), set(prompt_ids(folder.path)), on_damage)
    if outside and is_damaged(folder.path):
        if strict:
            raise damaged(f"The plan in {folder.path}", "which conversations are superseded")
        return set()
    plan = read_plan(folder.path)
    barred = set(plan.barred if plan else ())
    return {one for one in outside if prompt_of(one) not in barred}


def describe_new_plan(folder: Folder, earlier: set[str], ids: set[str], barred: set[str]) -> list[str]:
    """Return a message on how many prompts a new plan adds, and how many stored conversations it supersedes.

    `earlier` has the prompts that were planned or tried before, and `ids` has the prompts of the new plan.
    """
    if not earlier:
        return []
    new = f"{len(ids - earlier):,} prompts are new"
    superseded = _generated_outside(folder, take_inventory(folder), ids | barred, warn_of_damage)
    if not superseded:
        return [f"{new}, and no stored conversation is superseded."]
    rows = sum(len(stored.turns) for stored in walk_conversations(folder, superseded, on_damage=warn_of_damage))
    return [
        f"warning: {new}, and {len(superseded):,} stored conversations ({rows:,} rows) are superseded: their prompts "
        "have left the plan. They stay in OUT, and `export` will ask whether to train on them. "
        "`remove --superseded` erases them."
    ]


def _generated_outside(folder: Folder, inventory: Inventory, prompts: set[str], on_damage: OnDamage) -> set[str]:
    """Return the generated conversations whose prompt is not among `prompts`."""
    found: set[str] = set()
    beside_ingested: set[str] = set()  # these share a shard with ingested rows, so their origin must be read
    for tally in inventory.tallies:
        if tally.ingested < tally.rows:
            outside = (one for one in tally.prompt_ids if prompt_of(one) not in prompts)
            (beside_ingested if tally.ingested else found).update(outside)
    for stored in walk_conversations(folder, beside_ingested, on_damage=on_damage) if beside_ingested else ():
        if stored.turns[0]["origin"] == Origin.GENERATED:
            found.add(stored.id)
    return found
