"""Why a run ends early: a signal, an error, or a spent budget."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.core.errors import INTERRUPTED, Interrupted
from pipeline.generate.budget import BudgetSpent

log = logging.getLogger(__name__)


class Stopper:
    def __init__(self, grace: float) -> None:
        self.reason: BaseException | None = None
        self.asked = asyncio.Event()
        self._grace = grace
        self._signalled = False

    def stop(self, reason: BaseException) -> None:
        outranks_clean_end = isinstance(self.reason, BudgetSpent) and not isinstance(reason, BudgetSpent)
        if self.reason is None or outranks_clean_end:
            self.reason = reason
        self.asked.set()

    def watch(self, task: "asyncio.Task[None]") -> None:
        """A task's done callback: an error in the task stops the run."""
        if not task.cancelled() and (error := task.exception()):
            self.stop(error)

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        numbers = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it, and so do we then
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {n: signal.signal(n, lambda number, _: self._on_signal(number, loop)) for n in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, loop: asyncio.AbstractEventLoop) -> None:
        if self._signalled and number == signal.SIGHUP:  # a closing terminal may send it twice
            return
        if self._signalled:
            os.write(2, b"\nStopped. Every finished generation is stored. Run the same command again to go on.\n")
            os._exit(INTERRUPTED)
        self._signalled = True
        loop.call_soon_threadsafe(self._interrupt)

    def _interrupt(self) -> None:
        log.warning(
            "Stopping: requests in flight get up to %g s to finish. A second Ctrl-C exits at once.", self._grace
        )
        self.stop(Interrupted("Interrupted. Run the same command again to go on."))
