"""The learning curve, which compares several measured drafters with the first and says what more data would cost."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import log2

from tqdm import tqdm

from pipeline.measure.acceptance import Difference
from pipeline.measure.comparison import compare, require_alike
from pipeline.measure.results import Results

WIDTH, HEIGHT = 640, 260
DOUBLING = (1.8, 2.2)  # ratios that count as a doubling; training sets hold whole conversations, so 2 is never exact


@dataclass(frozen=True)
class Point:
    name: str
    results: Results
    gain: Difference | None  # the gain over the baseline, or None for the baseline itself

    @property
    def loss_tokens(self) -> int:
        """Return the loss tokens that the drafter was trained on, or 0 if `convert` did not see its export."""
        export = self.results.drafter.training.export
        return export.loss_tokens if export else 0

    @property
    def kind(self) -> str:
        if not self.loss_tokens:
            return "not known"
        return "fine-tuned" if self.results.drafter.training.from_drafter else "from scratch"


class Curve:
    def __init__(self, measured: Mapping[str, Results]) -> None:
        """Arrange the results into lines. `measured` is keyed by file name, and its first result is the baseline."""
        (first, baseline), *others = measured.items()
        for name, results in others:
            require_alike(baseline, results, f"{first} and {name}", same_depth=True)  # the curve plots acceptance
        self.baseline = Point(first, baseline, None)
        self.points = [self.baseline, *(Point(name, results, compare(results, baseline)) for name, results in others)]
        # A line joins the drafters that were trained from the same starting drafter and with the same holdout.
        lines: dict[object, list[Point]] = defaultdict(list)
        for point in sorted((point for point in self.points if point.loss_tokens), key=lambda one: one.loss_tokens):
            training = point.results.drafter.training
            lines[training.from_drafter, training.holdout].append(point)
        self.lines = sorted((line for line in lines.values() if line != [self.baseline]), key=len, reverse=True)
        self.sizes = sorted({point.loss_tokens for line in self.lines for point in line})
        ends = [end for p in self.points for end in (p.results.accept_length, *(p.results.interval or ()))]
        self.lowest, self.highest = min(ends) - 0.02, max(ends) + 0.02

    def x(self, loss_tokens: int) -> float:
        """Return a point's x coordinate. Each doubling is one step, and each end has half a step of margin."""
        return round(WIDTH * (log2(loss_tokens / self.sizes[0]) + 0.5) / (log2(self.sizes[-1] / self.sizes[0]) + 1), 1)

    def y(self, accept_length: float) -> float:
        return round(HEIGHT * (self.highest - accept_length) / (self.highest - self.lowest), 1)

    def verdict(self, stored_tokens: int, tokens_per_second: float | None) -> list[str]:
        """Return sentences on what the longest line's last step gained, and on what the next doubling would cost.

        `stored_tokens` are the loss tokens in OUT, and `tokens_per_second` is the speed of the latest run.
        """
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
        return [*said, "These results cannot tell what the next doubling would gain."]


def _hours(wanted: int, stored: int, tokens_per_second: float | None) -> str:
    if wanted <= stored:
        return f"OUT holds {stored:,} already, before an export's holdout, mix and --max-length take some away."
    more = f"That is {wanted - stored:,} more than OUT holds"
    if not tokens_per_second:
        return f"{more}, and no run has recorded its speed."
    hours = (wanted - stored) / tokens_per_second / 3600
    return f"{more}: {hours:.3g} hours of generating, at the last run's {tokens_per_second:,.0f} tokens/s."
