"""How far a dataset is, derived from its plan, shards, journals and rejects. It opens no shard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.prompts.plan import id_of, read_lines, read_plan
from pipeline.store.inventory import take_inventory
from pipeline.store.layout import Folder
from pipeline.store.shards import Tally

RATE_SPAN_MS = 10 * 60 * 1000


@dataclass(frozen=True)
class Counts:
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


def count(folder: Folder) -> Counts:
    inventory, plan = take_inventory(folder), read_plan(folder.path)
    pending = sum(not inventory.settled(id_of(line)) for line in read_lines(folder.path, plan.planned if plan else 0))
    tallies = inventory.tallies
    reasoning, split = sum(t.reasoning_tokens for t in tallies), sum(t.split_tokens for t in tallies)
    prompt_rate, token_rate = _rates(tallies)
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
    )


def _rates(tallies: Sequence[Tally]) -> tuple[float | None, float | None]:
    """Over the shards and journals that were written to in the last ten minutes of work."""
    newest = max((tally.last_ms for tally in tallies), default=0)
    recent = [tally for tally in tallies if tally.last_ms > newest - RATE_SPAN_MS]
    seconds = (newest - min((tally.first_ms for tally in recent), default=0)) / 1000
    if not seconds:
        return None, None
    return sum(len(t.prompt_ids) for t in recent) / seconds, sum(t.completion_tokens for t in recent) / seconds
