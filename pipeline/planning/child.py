"""Run a generator function in a child process, and receive what it yields, logs and raises.

Children come from multiprocessing's fork server. A plain fork would inherit this process's file locks, and a fresh
interpreter for each child would repeat half a second of imports.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, TypeVar

from pipeline.core.errors import PipelineError, explain_os_error

T = TypeVar("T")
LONGEST_TMPDIR = 70  # the fork server's socket is made there, and a socket's path may have about 100 bytes
log = logging.getLogger(__name__)
_starting = threading.Lock()


class ChildDied(PipelineError):
    """The child ended before its function did."""


async def in_child(function: Callable[..., Iterator[T]], *arguments: Any) -> AsyncGenerator[T, None]:
    """The child ends when this generator is closed, or when this process ends in any way."""
    ours, theirs = multiprocessing.Pipe()
    with ours:
        process = await asyncio.to_thread(_start, theirs, function, arguments)
        try:
            while True:
                kind, value = await _receive(ours)
                if kind == "returned":
                    return
                if kind == "raised":
                    raise value
                if kind == "logged":
                    log.log(*value)
                else:
                    yield value
        finally:
            process.kill()
            await asyncio.to_thread(process.join)


async def _receive(pipe: Connection) -> tuple[str, Any]:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(pipe.fileno(), readable.set)
    try:
        await readable.wait()
        return pipe.recv()
    except (EOFError, OSError):
        raise ChildDied("a child process ended abruptly") from None
    finally:
        loop.remove_reader(pipe.fileno())


def _start(pipe: Connection, function: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]) -> BaseProcess:
    context: Any = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__])
    if len(tempfile.gettempdir()) > LONGEST_TMPDIR:
        context = multiprocessing.get_context("spawn")
    with _starting, pipe:
        process = context.Process(target=_child_main, args=(pipe, dict(os.environ), function, arguments), daemon=True)
        with _apart_from_the_caller(), _without_ctrl_c():
            process.start()
    return process


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """Let a child start whatever program has called us.

    multiprocessing would run the caller's script again, import from the current folder, and refuse to start a child
    from a pool's worker.
    """
    current = multiprocessing.current_process()
    main, daemon = sys.modules["__main__"], current.daemon
    variables = {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    saved = {name: os.environ[name] for name in variables if name in os.environ}
    sys.modules["__main__"] = ModuleType("__main__")
    current.daemon = False
    os.environ.update(variables)
    try:
        yield
    finally:
        sys.modules["__main__"] = main
        current.daemon = daemon
        for name in variables:
            del os.environ[name]
        os.environ.update(saved)


@contextmanager
def _without_ctrl_c() -> Iterator[None]:
    """Ctrl-C is for the parent. A process inherits the signals that are blocked in the thread that starts it."""
    resource_tracker.ensure_running()  # starting this helper unblocks SIGINT, so it goes first
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class _ToParent(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        with self._sending:
            try:
                self._pipe.send((kind, value))
            except OSError:  # the parent has gone
                os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("logged", (record.levelno, record.getMessage()))


def _child_main(
    pipe: Connection, environment: dict[str, str], function: Callable[..., Iterator[Any]], arguments: tuple[Any, ...]
) -> None:
    threading.Thread(target=_end_with_the_parent, args=(pipe,), daemon=True).start()
    os.environ.clear()  # the fork server has the environment of the moment when it started
    os.environ.update(environment)
    parent = _ToParent(pipe)
    logger = logging.getLogger("pipeline")
    logger.handlers, logger.propagate = [parent], False
    logger.setLevel(logging.INFO)
    try:
        for value in function(*arguments):
            parent.send("yielded", value)
    except PipelineError as error:
        parent.send("raised", error)
    except OSError as error:
        parent.send("raised", PipelineError(explain_os_error(error)))
    else:
        parent.send("returned")


def _end_with_the_parent(pipe: Connection) -> None:
    """The parent never writes to the pipe, so it becomes readable only when the parent's end is closed."""
    pipe.poll(None)
    os._exit(0)
