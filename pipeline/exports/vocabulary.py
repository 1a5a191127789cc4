"""How often each token is in the loss, and the draft vocabulary that follows from it."""

import numpy as np
from numpy.typing import NDArray

from pipeline.core.records import TokenIds

_NEVER = np.iinfo(np.int64).max


class Vocabulary:
    def __init__(self) -> None:
        self.counts = np.zeros(0, np.int64)  # by token id
        self._first_row = np.zeros(0, np.int64)  # by token id, the first row that has it
        self._rows = 0

    def add(self, tokens: TokenIds) -> None:
        ids, counts = np.unique(tokens, return_counts=True)
        if (missing := ids[-1] + 1 - len(self.counts)) > 0:
            self.counts = np.pad(self.counts, (0, missing))
            self._first_row = np.pad(self._first_row, (0, missing), constant_values=_NEVER)
        self.counts[ids] += counts
        self._first_row[ids] = np.minimum(self._first_row[ids], self._rows)
        self._rows += 1

    def frequencies(self) -> dict[int, int]:
        return {int(token): int(self.counts[token]) for token in np.flatnonzero(self.counts)}

    def coverage(self, size: int) -> float:
        """The share of the loss tokens that the `size` most common ids make up."""
        return float(np.sort(self.counts)[::-1][:size].sum() / self.counts.sum())

    def most_common(self, size: int) -> NDArray[np.int64]:
        """In order of id. As in SpecForge, a tie goes to the token seen first, and the lowest unseen ids fill it up."""
        seen = np.flatnonzero(self.counts)
        ranking = np.lexsort((seen, self._first_row[seen], -self.counts[seen]))
        chosen = seen[ranking][:size]
        padding = np.setdiff1d(np.arange(size), seen)[: size - len(chosen)]
        return np.sort(np.concatenate([chosen, padding]))
