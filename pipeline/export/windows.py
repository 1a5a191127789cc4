"""`--long-rows window`: cut a long row into windows that together hold each of its loss tokens once.

The drafter is trained on one window at a time. The model's hidden states for a window must still be computed from the
whole row, so each window also carries the tokens that come before it.
"""

from collections.abc import Iterator

from pipeline.export_files.manifest import CONTEXT_IDS
from pipeline.store.schema import Record, mask_of

CONTEXT_SHARE = 4  # At least one part in this many of a window is context for its first loss token.


def windows_of(row: Record, length: int) -> Iterator[Record]:
    """Yield the row's windows in order, each of `length` tokens. A row that is no longer than that is one window."""
    ids, mask = row["input_ids"], mask_of(row)
    context, end = max(length // CONTEXT_SHARE, 1), 0
    while (first := mask.find(1, end)) >= 0:
        end = min(max(first - context, 0) + length, len(ids))
        start = max(end - length, 0)
        own_mask = bytes(first - start) + mask[first:end]  # an earlier window has the loss tokens before `first`
        window = {"input_ids": ids[start:end], "loss_mask": own_mask, "seq_len": end - start}
        yield {**row, **window, CONTEXT_IDS: ids[:start]}
