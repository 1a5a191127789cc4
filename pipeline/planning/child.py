"""Run a generator function in a child process, and receive what it yields, logs and raises.

The first call starts a launcher: an ordinary subprocess that runs this module, imports the function's module, and then
forks once for each child. Forking the caller itself would hand its file locks to the child, and a fresh interpreter for
each child would repeat nearly a second of imports. multiprocessing is not used to start the children, because it runs
the caller's script again and refuses to work inside a pool's worker.
"""

import asyncio
import atexit
import gc
import importlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

from pipeline.core.errors import PipelineError, explain_os_error

T = TypeVar("T")
log = logging.getLogger(__name__)
_starting = threading.Lock()


class ChildDied(PipelineError):
    """The child process ended before its function returned."""


async def in_child(function: Callable[..., Iterator[T]], *arguments: Any) -> AsyncGenerator[T, None]:
    """Yield what `function(*arguments)` yields in a child process.

    The child ends when this generator is closed, or when this process ends in any way.
    """
    ours, theirs = Pipe()
    with ours:
        _start_child(ours, theirs, function, arguments)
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
            await asyncio.to_thread(_stop_child, ours)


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


def _start_child(ours: Connection, theirs: Connection, function: Callable[..., Any], arguments: Any) -> None:
    """Hand one end of the pipe to the launcher, which forks, and send the new child its task through the other end."""
    with _starting, theirs:
        try:
            socket.send_fds(_launcher(function.__module__), [b"."], [theirs.fileno()])
        except ConnectionError:  # The launcher has been killed since the last call.
            _launcher.cache_clear()
            socket.send_fds(_launcher(function.__module__), [b"."], [theirs.fileno()])
    ours.send((Path.cwd(), dict(os.environ), function, arguments))


def _stop_child(pipe: Connection) -> None:
    """Tell the child to exit, and wait until its end of the pipe is closed."""
    with suppress(EOFError, OSError):
        pipe.send("stop")
        while True:
            pipe.recv_bytes()


@cache
def _launcher(module: str) -> socket.socket:
    """Start a launcher that has imported the module, and return the socket through which it is asked for children."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, module],  # -P keeps the current folder out of the import path.
            stdin=theirs.fileno(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # Ctrl-C must reach only the caller, which then stops its children in order.
        )
    for last_step in (ours.close, process.wait, process.kill):  # atexit runs these in the reverse order.
        atexit.register(last_step)
    return ours


def _serve(module: str) -> None:
    """Run the launcher: fork a child for each pipe that arrives on standard input, until the caller is gone."""
    importlib.import_module(module)
    gc.freeze()  # Otherwise each child's garbage collector would touch, and so copy, the memory of all the imports.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then clears finished children away.
    requests = socket.socket(fileno=sys.stdin.fileno())
    while pipes := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            try:
                os.dup2(os.open(os.devnull, os.O_RDONLY), requests.fileno())
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _run_task(Connection(pipes[0]))
            except Exception:
                traceback.print_exc()
            finally:
                os._exit(0)
        os.close(pipes[0])


class _ToParent(logging.Handler):
    """Sends the child's results and log records to the caller."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self._pipe = pipe
        self._sending = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        with self._sending:
            try:
                self._pipe.send((kind, value))
            except OSError:  # The caller is gone.
                os._exit(0)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("logged", (record.levelno, record.getMessage()))


def _run_task(pipe: Connection) -> None:
    """Receive a function and run it, in the folder and with the environment that the caller has now."""
    try:
        folder, environment, function, arguments = pipe.recv()
    except EOFError:  # The caller ended before it had sent the task.
        return
    threading.Thread(target=_exit_when_told, args=(pipe,), daemon=True).start()
    os.chdir(folder)
    os.environ.clear()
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


def _exit_when_told(pipe: Connection) -> None:
    """Exit as soon as the pipe is readable, which means that the caller has said "stop" or has ended."""
    pipe.poll(None)
    os._exit(0)


if __name__ == "__main__":
    _serve(sys.argv[1])
