"""Select conversations for --mix, which sets each dataset's share, and --loss-tokens, which sets the size."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from pipeline.core.errors import UsageError, suggest
from pipeline.export.corpus import Entry
from pipeline.export.training_set import Contents, LeftOut

ROUNDING = 0.011  # how far the shares may miss 100%, so that three shares of 0.33 are accepted


def parse(pairs: Sequence[str], datasets: Collection[str]) -> dict[str, float]:
    """Return the shares of --mix by dataset.

    A share is written as NAME=0.3 or NAME=30%. Whole numbers are parts, so a=3 b=1 means 75% and 25%.
    """
    written: dict[str, str] = {}
    for pair in pairs:
        name, equals, share = pair.partition("=")
        if not equals:
            raise UsageError(f"--mix {pair} has no share. Write it as NAME=SHARE, such as {pair}=0.3.")
        if name not in datasets:
            raise UsageError(f"--mix names {name}, which is not a dataset of this export. {suggest(name, datasets)}")
        if name in written:
            raise UsageError(f"--mix names {name} twice. Give it one share.")
        written[name] = share.strip()
    shares = {name: _number(name, share) for name, share in written.items()}
    total = sum(shares.values())
    in_parts = len(written) > 1 and total > 0 and all(share.isdecimal() for share in written.values())
    if in_parts or abs(total - 1) <= ROUNDING:
        return {name: shares.get(name, 0) / total for name in datasets}
    if total > 1:
        raise UsageError(f"The shares of --mix add up to {total:.0%}. Write each as 0.3 or 30%, 100% at most in all.")
    if len(shares) == len(datasets):
        raise UsageError(f"The shares of --mix add up to {total:.0%}, and no other dataset is there to take the rest.")
    return shares


def _number(name: str, share: str) -> float:
    try:
        value = float(share.removesuffix("%")) / (100 if share.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"--mix {name}={share} is not a share. Write it as {name}=0.3 or {name}=30%.")
    return value


def select(entries: Sequence[Entry], named_shares: Mapping[str, float], contents: Contents) -> list[Entry]:
    """Return each dataset's first conversations, up to its share. They are a fair sample, as `entries` is shuffled."""
    available = _loss_tokens(entries)
    shares = _with_the_rest(named_shares, available)
    # All of the dataset that runs out first is used, and that fixes the size of the export.
    scarcest = min((name for name in shares if shares[name]), key=lambda name: available[name] / shares[name])
    if not available[scarcest]:
        raise UsageError(f"--mix asks for {scarcest}, which has no rows to export. Generate some, or leave it out.")
    contents.mix_limited_by = scarcest
    total = available[scarcest] / shares[scarcest]

    offered, selected = Counter[str](), []
    for entry in entries:
        quota = shares.get(entry.dataset, 0) * total
        # A conversation is taken if at least half of it fits. A conversation that is left out still uses up
        # the quota, because filling the gap with a later, shorter conversation would favour short replies.
        is_first = quota > 0 and not offered[entry.dataset]
        fits = quota > 0 and offered[entry.dataset] + entry.loss_tokens / 2 <= quota
        offered[entry.dataset] += entry.loss_tokens
        if is_first or fits or entry.dataset == scarcest:
            selected.append(entry)
        else:
            contents.leave_out(LeftOut.OVER_SHARE, entry.dataset, entry.rows)
    return selected


def first_tokens(entries: Sequence[Entry], wanted: int, contents: Contents) -> list[Entry]:
    """Return about `wanted` loss tokens from the start of an order in which each dataset is spread evenly.

    Every size therefore has the proportions of the whole, and a smaller export is the start of a larger export.
    """
    available, seen = _loss_tokens(entries), Counter[str]()
    places = {}
    for entry in entries:
        places[entry.offset] = (seen[entry.dataset] + entry.loss_tokens / 2) / (available[entry.dataset] or 1)
        seen[entry.dataset] += entry.loss_tokens
    offered, selected = 0, []
    for entry in sorted(entries, key=lambda entry: places[entry.offset]):
        if not offered or offered + entry.loss_tokens / 2 <= wanted:
            selected.append(entry)
        else:
            contents.leave_out(LeftOut.OVER_SIZE, entry.dataset, entry.rows)
            contents.mix_limited_by = None
        offered += entry.loss_tokens
    return selected


def _loss_tokens(entries: Sequence[Entry]) -> Counter[str]:
    by_dataset = Counter[str]()
    for entry in entries:
        by_dataset[entry.dataset] += entry.loss_tokens
    return by_dataset


def _with_the_rest(named_shares: Mapping[str, float], available: Counter[str]) -> dict[str, float]:
    """Return all the shares. The datasets that --mix does not name divide the rest in proportion to their sizes."""
    rest = 1 - sum(named_shares.values())
    others = {name: tokens for name, tokens in available.items() if name not in named_shares and tokens}
    if rest > ROUNDING and not others:
        raise UsageError(f"--mix leaves {rest:.0%} to the other datasets, and they have no rows to export.")
    return {**named_shares, **{name: rest * tokens / sum(others.values()) for name, tokens in others.items()}}
