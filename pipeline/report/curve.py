"""The learning curve: several measured drafters against the first, and what more data would cost."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import log2

from tqdm import tqdm

from pipeline.measure.acceptance import Difference
from pipeline.measure.results import Results, compare, require_alike

WIDTH, HEIGHT = 640, 260
DOUBLING = (1.8, 2.2)  # sets come in whole conversations, so their ratio is never exactly 2


@dataclass(frozen=True)
class Point:
    name: str
    results: Results
    gain: Difference | None  # over the baseline; None for the baseline itself

    @property
    def loss_tokens(self) -> int:
        """0 where `convert` did not see the export."""
        export = self.results.drafter.training.export
        return export.loss_tokens if export else 0

    @property
    def kind(self) -> str:
        if not self.loss_tokens:
            return "not known"
        return "fine-tuned" if self.results.drafter.training.from_drafter else "from scratch"


class Curve:
    def __init__(self, measured: Mapping[str, Results]) -> None:
        """`measured` is by file name. The first is the baseline."""
        (first, baseline), *others = measured.items()
        for name, results in others:
            require_alike(baseline, results, f"{first} and {name}")
        self.baseline = Point(first, baseline, None)
        self.points = [self.baseline, *(Point(name, results, compare(results, baseline)) for name, results in others)]
        # A line joins the drafters that began from the same one and were trained beside the same holdout.
        lines: dict[object, list[Point]] = defaultdict(list)
        for point in sorted((point for point in self.points if point.loss_tokens), key=lambda one: one.loss_tokens):
            training = point.results.drafter.training
            lines[training.from_drafter, training.holdout].append(point)
        self.lines = sorted((line for line in lines.values() if line != [self.baseline]), key=len, reverse=True)
        self.sizes = sorted({point.loss_tokens for line in self.lines for point in line})
        ends = [end for p in self.points for end in (p.results.accept_length, *(p.results.interval or ()))]
        self.lowest, self.highest = min(ends) - 0.02, max(ends) + 0.02

    def x(self, loss_tokens: int) -> float:
        """On a scale on which each doubling is one step, with half a step to spare at each end."""
        return round(WIDTH * (log2(loss_tokens / self.sizes[0]) + 0.5) / (log2(self.sizes[-1] / self.sizes[0]) + 1), 1)

    def y(self, accept_length: float) -> float:
        return round(HEIGHT * (self.highest - accept_length) / (self.highest - self.lowest), 1)

    def verdict(self, stored_tokens: int, tokens_per_second: float | None) -> list[str]:
        """Of the longest line. OUT holds `stored_tokens`, and was generated at that speed."""
        if not self.lines:
            return [
                "No result says how many loss tokens its drafter was trained on. Run `convert` where the trainer ran, "
                "and `measure` where it can read the drafter."
            ]
        *smaller, largest = self.lines[0]
        size = largest.loss_tokens
        said = []
        if smaller := [point for point in smaller if point.loss_tokens < size]:
            before = min(smaller, key=lambda point: abs(log2(2 * point.loss_tokens / size)))
            step = "doubling" if DOUBLING[0] <= size / before.loss_tokens <= DOUBLING[1] else "step"
            gain = compare(largest.results, before.results)
            said.append(f"The last {step}, from {before.loss_tokens:,} to {size:,} loss tokens, gained {gain}.")
        said.append(
            f"The next doubling takes {2 * size:,} loss tokens. {_hours(2 * size, stored_tokens, tokens_per_second)}"
        )
        drafter = largest.results.drafter
        if drafter.hidden_state_bytes and drafter.training.export:
            disk = tqdm.format_sizeof(2 * drafter.training.export.tokens * drafter.hidden_state_bytes, "B")
            said.append(f"Trained offline, it takes {disk} of hidden states.")
        return [*said, "What it would gain cannot be told from these."]


def _hours(wanted: int, stored: int, tokens_per_second: float | None) -> str:
    if wanted <= stored:
        return f"OUT holds {stored:,} already, before the holdout, the mix and the cut."
    more = f"That is {wanted - stored:,} more than OUT holds"
    if not tokens_per_second:
        return f"{more}, and no run has recorded its speed."
    hours = (wanted - stored) / tokens_per_second / 3600
    return f"{more}: {hours:.3g} hours of generating, at the last run's {tokens_per_second:,.0f} tokens/s."
