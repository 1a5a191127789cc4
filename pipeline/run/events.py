"""Tell the user what a run is doing: write a heartbeat for `status`, and run --on-event when the state changes."""

import asyncio
import contextlib
import json
import logging
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pipeline.core.errors import PipelineError, UsageError
from pipeline.core.records import ServerStatus, Share, State
from pipeline.store.heartbeat import BEAT_SECONDS, Heartbeat
from pipeline.store.speed import write_speed

COMMAND_SECONDS = 30  # a command that takes longer is killed
EXIT_SECONDS = 10  # time for the queued events when the run ends; the last event may then take as long again
MOST_WAITING = 100  # events in the queue; beyond this, the oldest are dropped
KEY_VARIABLE = "OPENAI_API_KEY"
STDERR = 2
WHOLE_JOB = Share()
log = logging.getLogger(__name__)


class Announcer:
    """Writes the heartbeat and sends the events. Use it in `async with`.

    The run continues even if the heartbeat cannot be written or an event cannot be sent.
    """

    def __init__(self, out: Path, command: str | None, share: Share = WHOLE_JOB) -> None:
        self._out = out
        self._share = share
        self._hook = _Hook(command) if command else None
        self._state = State.RUNNING
        self._message = "Starting."
        self._servers: Sequence[ServerStatus] = ()
        self._best_speed: Callable[[], float] = lambda: 0
        self._beating: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._is_closing = False
        self._has_warned = False

    async def __aenter__(self) -> Self:
        return self

    async def start_heartbeat(self, best_speed: Callable[[], float]) -> None:
        """Start the heartbeat.

        Call this only after the run has locked its datasets, so that `status` does not show a run that was refused.
        """
        if not self._beating:
            self._best_speed = best_speed
            self._beating = asyncio.create_task(self._beat(await asyncio.to_thread(Heartbeat, self._out, self._share)))

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._state not in (State.STOPPED, State.FINISHED):
            self.set_state(State.STOPPED, _why_it_ended(error))
        self._is_closing = True
        self._changed.set()
        if self._beating:
            await self._beating
        if self._hook:
            await self._hook.close()

    def set_state(self, state: State, message: str, servers: Sequence[ServerStatus] = ()) -> None:
        if [each.phase for each in servers] != [each.phase for each in self._servers]:
            self._changed.set()
        self._message, self._servers = message, servers
        if state != self._state:
            self._state = state
            self._changed.set()
            self.send("resumed" if state == State.RUNNING else state.value, message)

    def send(self, event: str, message: str) -> None:
        """Queue an event for the --on-event command, without changing the run's state."""
        if self._hook:
            now = datetime.now(UTC).isoformat(timespec="seconds")
            self._hook.add(
                {"event": event, "message": _without_key(message), "out": str(self._out.absolute()), "time": now}
            )

    async def _beat(self, heartbeat: Heartbeat) -> None:
        while not self._is_closing:
            self._changed.clear()
            await self._save(lambda state, message: heartbeat.write(state, message, self._servers))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), BEAT_SECONDS)
        await self._save(heartbeat.close)

    async def _save(self, write_beat: Callable[[State, str], None]) -> None:
        try:
            await asyncio.to_thread(write_beat, self._state, _without_key(self._message))
            if speed := self._best_speed():
                await asyncio.to_thread(write_speed, self._out, self._share, speed)
        except OSError as error:
            if not self._has_warned:
                log.warning("Cannot write the heartbeat (%s), so `status` may call this run stalled.", error)
            self._has_warned = True


class _Hook:
    """Runs the user's command in a shell for each event, one at a time and in order."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._waiting: deque[dict[str, str]] = deque(maxlen=MOST_WAITING)
        self._sending: asyncio.Task[None] | None = None

    def add(self, event: dict[str, str]) -> None:
        self._waiting.append(event)
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_waiting())

    async def close(self) -> None:
        """Send the queued events. If time runs out, skip to the last event, because it says how the run ended."""
        if not self._sending:
            return
        try:
            await asyncio.wait_for(self._sending, EXIT_SECONDS)
        except TimeoutError:
            log.warning("The --on-event command was still busy %g s after the run ended, and was killed.", EXIT_SECONDS)
            if self._waiting:
                await self._send(self._waiting[-1], EXIT_SECONDS)

    async def _send_waiting(self) -> None:
        while self._waiting:
            await self._send(self._waiting.popleft(), COMMAND_SECONDS)

    async def _send(self, event: dict[str, str], seconds: float) -> None:
        try:
            code = await asyncio.wait_for(self._run(json.dumps(event).encode() + b"\n"), seconds)
            problem = f"exited with {code}" if code else None
        except TimeoutError:
            problem = f"took over {seconds:g} s and was killed"
        except OSError as error:
            problem = f"could not be started ({error})"
        if problem:  # The command is not shown, since a webhook's URL is a secret.
            log.warning("The --on-event command %s, so the event `%s` may be lost.", problem, event["event"])

    async def _run(self, line: bytes) -> int:
        process = await asyncio.create_subprocess_shell(
            self._command,
            stdin=asyncio.subprocess.PIPE,
            stdout=STDERR,  # the run's stdout is for its results
            env={name: value for name, value in os.environ.items() if name != KEY_VARIABLE},
            start_new_session=True,  # so Ctrl-C does not reach the command, and we can kill it with its children
        )
        try:
            await process.communicate(line)
        except asyncio.CancelledError:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
                await process.wait()
            raise
        return await process.wait()


def _why_it_ended(error: BaseException | None) -> str:
    """Return the message of the `stopped` event. An error's text is left out if it might quote a prompt."""
    if isinstance(error, UsageError):  # an error about a source can show the start of a row
        return "The run has stopped because a flag, the config or the input is wrong. Its output says which."
    if isinstance(error, PipelineError | OSError):
        return str(error)
    return f"The run has ended with an unexpected {type(error).__name__}." if error else "The run has ended."


def _without_key(text: str) -> str:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return text.replace(key, "[key]") if key else text
