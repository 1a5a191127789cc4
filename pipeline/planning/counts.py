"""How far a dataset is, derived from its plan, shards, journals and rejects. It opens no shard."""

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
from pipeline.store.shards import Tally
from pipeline.store.unfinished import read_unfinished

GUESSED_PROMPT, GUESSED_REPLY = 500, 3500  # tokens
RATE_SPAN_MS = 10 * 60 * 1000
PLAN_WRITE_SECONDS = 2  # a live run replaces the plan's two files one after the other, well within this time


@dataclass(frozen=True)
class Counts:
    """`planned`, `done`, `rejected`, `pending` and `unsealed` count conversations."""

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
    prompts_per_second: float | None
    tokens_per_second: float | None
    seconds_left: float | None
    tokens_discarded: dict[str, int]  # by reason
    retokenized: int  # rows
    superseded: int  # those of `done` whose prompt has left the plan
    withheld: int  # those of `done` that the views leave out, because they are excluded or hold a secret


def count(folder: Folder, inventory: Inventory | None = None) -> Counts:
    """Pass the folder's `inventory` where it has been taken already."""
    inventory = inventory or take_inventory(folder)
    plan = read_plan(folder.path)
    pending = _unsettled(folder, inventory, plan.planned, plan.samples) if plan else 0
    tallies = inventory.tallies
    reasoning = sum(t.reasoning_tokens for t in tallies)
    split = sum(t.split_tokens for t in tallies)
    prompt_rate, token_rate = _rates([t for t in tallies if not t.retokenized])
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
        prompts_per_second=prompt_rate,
        tokens_per_second=token_rate,
        seconds_left=pending / prompt_rate if prompt_rate else None,
        tokens_discarded=read_discarded(folder),
        retokenized=sum(t.retokenized for t in tallies),
        superseded=len(superseded_ids(folder, inventory)),
        withheld=inventory.withheld,
    )


def has_bad_plan(folder: Folder, inventory: Inventory) -> bool:
    """Return whether the plan is damaged, or is gone although a run generated rows from it.

    The counts of such a dataset say too little is pending.
    """
    if is_damaged(folder.path):
        if not inventory.live:
            return True
        time.sleep(PLAN_WRITE_SECONDS)
        return is_damaged(folder.path)
    if read_plan(folder.path) or all(tally.retokenized == tally.rows for tally in inventory.tallies):
        return False
    settings = read_settings(folder.out)
    return bool(settings and settings.datasets.get(folder.name, {}).get("generations"))


def count_to_generate(folder: Folder, inventory: Inventory, dataset: Dataset | None) -> int:
    """What a run with no --limit would generate, with the `count` and `samples` of `dataset` or of the last run."""
    if not (plan := read_plan(folder.path)):
        return 0
    wanted, samples = (dataset.count, dataset.samples) if dataset else (plan.count, plan.samples)
    census = Census.from_json(plan.census)
    dropped = census.duplicates + census.collapsed + sum(census.skipped.values()) + sum(census.excluded.values())
    usable = plan.size if plan.whole_source else census.rows - dropped
    not_drawn = max(min(usable, wanted or usable) - plan.size, 0)
    return _unsettled(folder, inventory, wanted, samples) + not_drawn * samples


def _unsettled(folder: Folder, inventory: Inventory, lines: int | None, samples: int) -> int:
    """The conversations of the plan's first `lines` that are neither stored nor rejected."""
    prompts = set(prompt_ids(folder.path, lines))
    settled = (conversation.partition(".") for conversation in chain(inventory.done, inventory.rejected))
    return len(prompts) * samples - sum(
        prompt in prompts and int(sample or 0) < samples for prompt, _, sample in settled
    )


def _rates(tallies: Sequence[Tally]) -> tuple[float | None, float | None]:
    """Conversations and tokens per second, from the shards and journals of the last ten minutes of work."""
    newest = max((tally.last_ms for tally in tallies), default=0)
    recent = [tally for tally in tallies if tally.last_ms > newest - RATE_SPAN_MS]
    seconds = (newest - min((tally.first_ms for tally in recent), default=0)) / 1000
    if not seconds:
        return None, None
    return sum(len(t.prompt_ids) for t in recent) / seconds, sum(t.completion_tokens for t in recent) / seconds


def tokens_kept(folder: Folder) -> int:
    """Output tokens in rows and in unfinished replies."""
    inventory = take_inventory(folder)
    in_rows = sum(tally.completion_tokens for tally in inventory.tallies)
    in_rows += sum(turn["completion_tokens"] for turns in inventory.unfinished.values() for turn in turns)
    return in_rows + sum(len(reply.output_ids) for reply in read_unfinished(folder).values())


@dataclass(frozen=True)
class ReplyLength:
    held: int  # tokens of the KV pool that one running reply takes, with its prompt
    basis: str


def reply_length(out: Path, names: Sequence[str] | None, max_tokens: int) -> ReplyLength:
    """A running reply is half done on average, but long ones run for longer. So it holds about a mean reply."""
    folders = [folder for folder in all_folders(out) if not names or folder.name in names]
    tallies = [tally for folder in folders for tally in sealed_tallies(folder)]
    if rows := sum(tally.rows for tally in tallies):
        tokens = sum(tally.prompt_tokens + tally.completion_tokens for tally in tallies)
        return ReplyLength(tokens // rows, f"the mean of {rows:,} rows in {out}")
    return ReplyLength(GUESSED_PROMPT + min(max_tokens, GUESSED_REPLY), "a guess, until --out has rows")
