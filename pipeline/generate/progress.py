"""Progress on stderr: a bar on a terminal, and a log line now and then anywhere else."""

import logging
import sys
import time
from collections import deque
from contextlib import ExitStack

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

LONGEST_SILENCE = 60  # seconds between log lines; the first ones come sooner
RATE_SPAN = 300
log = logging.getLogger("pipeline")


class Meter(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._samples: deque[tuple[float, int, int]] = deque()
        self._started = time.monotonic()
        self._logged = self._started
        self._bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} prompts{postfix}"
            self._bar = self.enter_context(tqdm(total=0, bar_format=layout, dynamic_ncols=True, leave=False))
            self.enter_context(logging_redirect_tqdm([log]))

    def show(self, finished: int, total: int, tokens: int, rejected: int, note: str = "") -> None:
        now = time.monotonic()
        self._samples.append((now, finished, tokens))
        while now - self._samples[0][0] > RATE_SPAN:
            self._samples.popleft()
        then, finished_then, tokens_then = self._samples[0]
        seconds, gained = max(now - then, 1e-3), finished - finished_then
        left = tqdm.format_interval((total - finished) * seconds / gained) if gained > 0 else "?"
        text = f"{(tokens - tokens_then) / seconds:,.0f} tokens/s, {rejected:,} rejected, {left} left{note}"
        if self._bar is not None:
            self._bar.n, self._bar.total = finished, total
            self._bar.set_postfix_str(text)
        elif now - self._logged >= min(max(self._logged - self._started, 5), LONGEST_SILENCE):
            self._logged = now
            log.info("%s/%s prompts, %s", f"{finished:,}", f"{total:,}", text)
