"""An event loop whose clock jumps to the next timer. It uses no threads, so a scenario repeats exactly."""

import asyncio
import math
import selectors
from collections.abc import Callable
from typing import Any

START = 1000.0


class Hung(BaseException):
    """Raised when the simulated time limit is reached, or when no timer is left that could wake the loop."""


class _Selector(selectors.DefaultSelector):
    def __init__(self) -> None:
        super().__init__()
        self.now = START
        self.limit = math.inf

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if len(self.get_map()) > 1:  # the planner's child process is working, so wait for it with the clock stopped
            return super().select(0 if timeout == 0 else None)
        if timeout is None or self.now + timeout > self.limit:
            self.limit = math.inf
            raise Hung
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._virtual = _Selector()
        super().__init__(self._virtual)
        self._clock_resolution = 1e-6
        self.errors: list[str] = []  # exceptions that nobody retrieved
        self.set_exception_handler(lambda _, context: self.errors.append(repr(context)))

    def time(self) -> float:
        return self._virtual.now

    def allow(self, seconds: float) -> None:
        self._virtual.limit = self.time() + seconds

    def run_in_executor(self, executor: Any, func: Callable[..., Any], *args: Any) -> asyncio.Future[Any]:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future
