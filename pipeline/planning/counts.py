"""Count a dataset's progress from its plan, its shards' summaries, its journals and its rejects. No shard is opened."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from pipeline.core.config import Dataset
from pipeline.planning.plan import is_damaged, prompt_ids, read_plan
from pipeline.planning.superseded import superseded_ids
from pipeline.sources.census import Census
from pipeline.store.inventory import Inventory, sealed_tallies, take_inventory
from pipeline.store.layout import Folder, all_folders
from pipeline.store.rejects import read_discarded
from pipeline.store.settings import read_settings
from pipeline.store.unfinished import read_unfinished

GUESSED_PROMPT, GUESSED_REPLY = 500, 3500  # the tokens that are assumed for a prompt and a reply until OUT has rows
PLAN_WRITE_SECONDS = 2  # a live run replaces the plan's two files one after the other, well within this time


@dataclass(frozen=True)
class Counts:
    """One dataset's progress. `planned`, `done`, `rejected`, `pending` and `unsealed` count conversations."""

    planned: int
    done: int
    rejected: int
    pending: int
    rows: int
    reasons: dict[str, int]
    endings: dict[str, int]
    truncated: int
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    reasoning_share: float | None
    unsealed: int
    running: bool
    tokens_discarded: dict[str, int]  # by reason
    retokenized: int  # rows whose token ids `ingest` built from text
    logged: int  # rows that `ingest` took from a server's request log
    superseded: int  # finished conversations whose prompt has left the plan
    withheld: int  # finished conversations that a trainer does not load, because they are excluded or hold a secret


def count(folder: Folder, inventory: Inventory | None = None) -> Counts:
    """Return the counts of a dataset. Passing an `inventory` that was already taken saves reading the folder again."""
    inventory = inventory or take_inventory(folder)
    plan = read_plan(folder.path)
    pending = _unsettled(folder, inventory, plan.planned, plan.samples) if plan else 0
    tallies = inventory.tallies
    reasoning = sum(t.reasoning_tokens for t in tallies)
    split = sum(t.split_tokens for t in tallies)
    return Counts(
        planned=len(inventory.done) + len(inventory.rejected) + pending,
        done=len(inventory.done),
        rejected=len(inventory.rejected),
        pending=pending,
        rows=sum(t.rows for t in tallies) + sum(map(len, inventory.unfinished.values())),
        reasons=dict(Counter(inventory.rejected.values())),
        endings=dict(sum((Counter(t.endings) for t in tallies), Counter[str]())),
        truncated=sum(t.truncated for t in tallies),
        prompt_tokens=sum(t.prompt_tokens for t in tallies),
        completion_tokens=sum(t.completion_tokens for t in tallies),
        reasoning_tokens=reasoning,
        reasoning_share=reasoning / split if split else None,
        unsealed=inventory.unsealed,
        running=inventory.live,
        tokens_discarded=read_discarded(folder),
        retokenized=sum(t.retokenized for t in tallies),
        logged=sum(t.logged for t in tallies),
        superseded=len(superseded_ids(folder, inventory)),
        withheld=inventory.withheld,
    )


def has_bad_plan(folder: Folder, inventory: Inventory) -> bool:
    """Return whether the plan is damaged, or is gone although a run generated rows from it.

    The counts of such a dataset would show too few pending conversations.
    """
    if is_damaged(folder.path):
        if not inventory.live:
            return True
        time.sleep(PLAN_WRITE_SECONDS)
        return is_damaged(folder.path)
    if read_plan(folder.path) or all(tally.ingested == tally.rows for tally in inventory.tallies):
        return False
    settings = read_settings(folder.out)
    return bool(settings and settings.datasets.get(folder.name, {}).get("generations"))


def count_to_generate(folder: Folder, inventory: Inventory, dataset: Dataset | None) -> int:
    """Return how many conversations a run with no --limit would generate.

    `count` and `samples` are taken from `dataset`, or from the last run if `dataset` is None.
    """
    if not (plan := read_plan(folder.path)):
        return 0
    wanted, samples = (dataset.count, dataset.samples) if dataset else (plan.count, plan.samples)
    census = Census.from_json(plan.census)
    dropped = census.duplicates + census.collapsed + sum(census.skipped.values()) + sum(census.excluded.values())
    usable = plan.size if plan.whole_source else census.rows - dropped
    not_drawn = max(min(usable, wanted or usable) - plan.size, 0)
    return _unsettled(folder, inventory, wanted, samples) + not_drawn * samples


def _unsettled(folder: Folder, inventory: Inventory, lines: int | None, samples: int) -> int:
    """Count the conversations of the plan's first `lines` prompts that are neither stored nor rejected."""
    prompts = set(prompt_ids(folder.path, lines))
    settled = (conversation.partition(".") for conversation in chain(inventory.done, inventory.rejected))
    return len(prompts) * samples - sum(
        prompt in prompts and int(sample or 0) < samples for prompt, _, sample in settled
    )


def tokens_kept(folder: Folder) -> int:
    """Count the output tokens that a dataset holds, in rows and in unfinished replies."""
    inventory = take_inventory(folder)
    in_rows = sum(tally.completion_tokens for tally in inventory.tallies)
    in_rows += sum(turn["completion_tokens"] for turns in inventory.unfinished.values() for turn in turns)
    return in_rows + sum(len(reply.output_ids) for reply in read_unfinished(folder).values())


@dataclass(frozen=True)
class ReplyLength:
    held: int  # tokens of the KV pool that one running reply takes, with its prompt
    basis: str  # where the figure comes from, in words for the user


def reply_length(out: Path, names: Sequence[str] | None, max_tokens: int) -> ReplyLength:
    """Estimate how many tokens of the KV pool one running request takes.

    The estimate is the mean length of a whole row. A running reply is only half done on average, but long replies
    stay in the batch for longer, and the two effects roughly cancel.
    """
    folders = [folder for folder in all_folders(out) if not names or folder.name in names]
    tallies = [tally for folder in folders for tally in sealed_tallies(folder)]
    if rows := sum(tally.rows for tally in tallies):
        tokens = sum(tally.prompt_tokens + tally.completion_tokens for tally in tallies)
        return ReplyLength(tokens // rows, f"the mean of {rows:,} rows in {out}")
    return ReplyLength(GUESSED_PROMPT + min(max_tokens, GUESSED_REPLY), "a guess, until --out has rows")
