"""Run a command's coroutine, from a script or from a notebook, and bring it the signals that ask it to stop.

A notebook's main thread already runs an event loop, and a thread cannot run two. There the coroutine gets a thread of
its own. Python delivers signals only to the main thread, so the main thread waits and passes them on.
"""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

Result = TypeVar("Result")
SignalHandler = Callable[[int], None]

# A signal that the kernel hands to another thread does not wake the main thread, so the main thread wakes this often.
WAKE_SECONDS = 0.1
# This is set only for a coroutine that has a thread of its own. The main thread calls the last handler of the list.
_passed_on_to: ContextVar[list[SignalHandler]] = ContextVar("passed_on_to")


def run_coroutine(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Do what `asyncio.run` does, even if the calling thread is running an event loop."""
    return _run_in_thread(coroutine) if _has_running_loop() else asyncio.run(coroutine)


@contextmanager
def on_stop_signals(handler: SignalHandler) -> Iterator[None]:
    """During the block, call `handler` with the number of each SIGINT, SIGTERM or SIGHUP that arrives.

    The handler is called in the main thread, so it must reach an event loop through `call_soon_threadsafe`.
    """
    if handlers := _passed_on_to.get(None):
        handlers.append(handler)
        try:
            yield
        finally:
            handlers.remove(handler)
        return
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # under nohup, SIGHUP must stay ignored
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier_handler in before.items():
            signal.signal(number, earlier_handler)


def _has_running_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _run_in_thread(coroutine: Coroutine[Any, Any, Result]) -> Result:
    """Run the coroutine on a new loop in a new thread, and wait for it.

    Unless the coroutine handles signals itself, a signal cancels it and raises KeyboardInterrupt, as in `asyncio.run`.
    """

    def cancel(_: int) -> None:
        with suppress(RuntimeError):  # the loop has just been closed
            loop.call_soon_threadsafe(task.cancel)

    def run() -> Result:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            return runner.run(asyncio.wait_for(task, timeout=None))

    handlers: list[SignalHandler] = [cancel]
    context = copy_context()
    context.run(_passed_on_to.set, handlers)
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine, context=context)
    with on_stop_signals(lambda number: handlers[-1](number)), ThreadPoolExecutor(1) as thread:
        outcome = thread.submit(run)
        while not outcome.done():
            wait([outcome], WAKE_SECONDS)
    if task.cancelled():
        raise KeyboardInterrupt
    return outcome.result()
