"""Run the real `run` command against simulated servers on a virtual clock, while scripts inject faults."""

import asyncio
import contextlib
import gc
import io
import os
import shutil
import signal
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from lab.simulator.loop import START, VirtualLoop
from lab.simulator.network import InProcessConnection, SimulatedServer
from pipeline import run as run_command
from pipeline.run.job import Runtime

KILLED = -signal.SIGKILL
LONGEST_RUN = 7 * 86_400  # seconds


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str
    seconds: float


class Simulation:
    def __init__(self, out: Path, *servers: SimulatedServer) -> None:
        os.environ["HF_HUB_OFFLINE"] = "1"  # a probe may look for the stand-in's tokenizer
        self.out = out
        self.servers = servers
        self.is_running = False
        self.signalled_at: float | None = None  # when the present run was sent a signal
        self.said = io.StringIO()  # what the present run has written to stderr so far
        self.before_kill: Callable[[], object] = lambda: None
        self._loop = VirtualLoop()
        self._scripts: set[asyncio.Task[None]] = set()
        self._at_kill = out.with_name(f"{out.name}.killed")
        for number, server in enumerate(servers, 30000):
            server.url = f"http://127.0.0.1:{number}"
            self._loop.call_soon(server.boot)
        self.wait(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scripts.clear()
        self._cancel_tasks()
        self._loop.close()

    @property
    def now(self) -> float:
        return self._loop.time() - START

    def at(self, seconds: float, action: Callable[[], object]) -> None:
        """Schedule `action` for this many seconds after the simulation's start."""

        def act() -> None:
            for server in self.servers:
                server.engine.advance()
            action()

        self._loop.call_at(START + seconds, act)

    def start(self, script: Coroutine[Any, Any, None]) -> None:
        self._scripts.add(self._loop.create_task(script))

    def wait(self, seconds: float) -> None:
        self._loop.run_until_complete(asyncio.sleep(seconds))

    def terminate(self) -> None:
        """Send the run SIGTERM, unless it has already had a signal."""
        if self.is_running and self.signalled_at is None and callable(signal.getsignal(signal.SIGTERM)):
            self.signalled_at = self.now
            signal.raise_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Imitate SIGKILL: OUT stays as it is at this moment, whatever the run writes while it is torn down."""
        if self.is_running and not self._at_kill.exists():
            self.signalled_at = self.now
            self.before_kill()
            shutil.copytree(self.out, self._at_kill, copy_function=_copy)
            for task in asyncio.all_tasks(self._loop) - self._scripts:
                task.cancel()

    def run(self, *flags: object, limit: float = LONGEST_RUN) -> Outcome:
        """Run the `run` command with these flags, and return its outcome.

        Raise if the run takes over `limit` seconds, leaves a task behind, or leaves an exception unretrieved.
        """
        by_url = {server.url: server for server in self.servers}
        runtime = Runtime(self._loop.run_until_complete, lambda url: InProcessConnection(by_url[url]))
        out, err, started = io.StringIO(), io.StringIO(), self.now
        self._loop.allow(limit)
        self.is_running, self.signalled_at, self.said = True, None, err
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                code = run_command._main(list(map(str, ("--out", self.out, "--base-url", *by_url, *flags))), runtime)
        except asyncio.CancelledError:
            code = KILLED
        except BaseException as error:
            error.add_note(f"At {self.now:,.0f} s. The run had said:\n{err.getvalue()[-3000:]}")
            raise
        finally:
            self.is_running = False
            self._loop.allow(float("inf"))
        outcome = Outcome(code, out.getvalue(), err.getvalue(), self.now - started)
        if self._at_kill.exists():
            self._cancel_tasks()
            shutil.rmtree(self.out)
            self._at_kill.rename(self.out)
            gc.collect()
            self._loop.errors.clear()
            return Outcome(KILLED, outcome.out, outcome.err, outcome.seconds)
        self.wait(0)
        assert not asyncio.all_tasks(self._loop) - self._scripts, asyncio.all_tasks(self._loop) - self._scripts
        gc.collect(1)
        assert not self._loop.errors, self._loop.errors
        for script in self._scripts:
            if script.done():
                script.result()
        return outcome

    def _cancel_tasks(self) -> None:
        while tasks := asyncio.all_tasks(self._loop) - self._scripts:
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True))


def _copy(source: str, target: str) -> None:
    """Copy a file. A shard is hard-linked instead, because shards never change."""
    (os.link if source.endswith(".arrow") else shutil.copy2)(source, target)
