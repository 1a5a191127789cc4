"""Show progress and speed on stderr: as a bar on a terminal, and otherwise as an occasional log line."""

import logging
import sys
from bisect import bisect_left
from collections import deque
from contextlib import ExitStack
from typing import NoReturn, Self

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from pipeline.core import clock

LONGEST_SILENCE = 60  # the most seconds between log lines; the intervals are shorter at the start of a run
RATE_SPAN = 300  # seconds over which the displayed speed is averaged
SAMPLES = 7200  # calls to `show` that are remembered, which is an hour at two calls a second
log = logging.getLogger("pipeline")


class Meter(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._samples: deque[tuple[float, int, int]] = deque(maxlen=SAMPLES)  # when, prompts, tokens
        self._started = clock.now()
        self._logged = self._started
        self._bar: tqdm[NoReturn] | None = None

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} prompts{postfix}"
            self._bar = self.enter_context(tqdm(total=0, bar_format=layout, dynamic_ncols=True, leave=False))
            self.enter_context(logging_redirect_tqdm([log]))
        return self

    def best_speed(self) -> float:
        """Return the best tokens per second over any quarter of the run so far. Only the last hour is considered."""
        samples = [sample for sample in list(self._samples)[:: len(self._samples) // 100 + 1] if sample[2]]
        spans = zip(samples, samples[len(samples) // 4 + 1 :], strict=False)
        return max(((after[2] - before[2]) / (after[0] - before[0]) for before, after in spans), default=0)

    def show(self, finished: int, total: int, tokens: int, rejected: int, note: str = "") -> None:
        """Record the run's progress, and show it on the bar, or in a log line if a line is due."""
        now = clock.now()
        self._samples.append((now, finished, tokens))
        if self._bar is not None:
            self._bar.n, self._bar.total = finished, total
            self._bar.set_postfix_str(self._describe(total, rejected) + note)
        elif now - self._logged >= min(max(self._logged - self._started, 5), LONGEST_SILENCE):
            self._logged = now
            log.info("%s/%s prompts, %s%s", f"{finished:,}", f"{total:,}", self._describe(total, rejected), note)

    def _describe(self, total: int, rejected: int) -> str:
        """Return the recent speed and the time left as text. As in `status`, the time left assumes `best_speed`."""
        now, finished, tokens = self._samples[-1]
        then, _, tokens_then = self._samples[bisect_left(self._samples, (now - RATE_SPAN,))]
        text = f"{(tokens - tokens_then) / max(now - then, 1e-3):,.0f} tokens/s, {rejected:,} rejected"
        _, finished_first, tokens_first = self._samples[0]
        if finished <= finished_first or not (best := self.best_speed()):
            return f"{text}, ? left"
        tokens_left = (total - finished) * (tokens - tokens_first) / (finished - finished_first)
        return f"{text}, {tqdm.format_interval(tokens_left / best)} left at {best:,.0f} tokens/s"
