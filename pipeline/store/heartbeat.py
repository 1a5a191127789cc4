"""Heartbeats: the files in which each run reports its state, for `status` to read.

A run holds a lock on OUT/.run-NAME.lock while it lives, and rewrites OUT/.run-NAME.json every few seconds. A file whose
lock is free was left by a run that has ended. A file that grows old while its lock is held belongs to a frozen run.
"""

import os
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core import files
from pipeline.core.records import Phase, ServerStatus, Share, State
from pipeline.store.layout import unique_name

BEAT_SECONDS = 5
STALE_SECONDS = 60  # this allows for a slow disk, and for nodes whose clocks differ a little


@dataclass(frozen=True)
class Beat:
    """The latest heartbeat of one run."""

    path: Path
    is_alive: bool
    state: State
    message: str
    share: Share
    host: str
    pid: int
    age: float  # seconds since it was written
    servers: tuple[ServerStatus, ...] = ()

    @property
    def is_stale(self) -> bool:
        return self.age > STALE_SECONDS


class Heartbeat:
    """One run's heartbeat file and lock file. Every method blocks until the disk has answered."""

    def __init__(self, out: Path, share: Share) -> None:
        for beat in read_beats(out):
            if not beat.is_alive and beat.share.overlaps(
                share
            ):  # this run takes over the work of the run that has ended
                _remove(beat.path)
        self._path = out / f".run-{unique_name()}.json"
        self._share = share
        self._lock = files.create_locked(_lock_of(self._path))

    def write(self, state: State, message: str, servers: Sequence[ServerStatus] = ()) -> None:
        body = {
            "state": state,
            "message": message.encode(errors="backslashreplace").decode(),  # a path may not be valid UTF-8
            "time": time.time(),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "rank": self._share.rank,
            "world_size": self._share.world_size,
            "servers": servers,
        }
        files.write_json(self._path, body)

    def close(self, state: State, message: str) -> None:
        """Remove the heartbeat and release its lock.

        A rank that stops early keeps its last heartbeat, so that `status` reports the stop while other ranks go on.
        """
        with self._lock:
            if state == State.STOPPED and self._share.world_size > 1:
                self.write(state, message)
            else:
                _remove(self._path)


def read_beats(out: Path) -> list[Beat]:
    """Return the heartbeat of each run, oldest first. This writes nothing and waits for no lock."""
    return [beat for path in files.matching(out, ".run-*.json") if (beat := _read_beat(path))]


def _read_beat(path: Path) -> Beat | None:
    """Return the heartbeat in a file, or None if the run has just removed it or the file is not a heartbeat."""
    try:
        # The lock is tested first. A run removes its file before it frees the lock, so a clean end never looks killed.
        is_alive = files.is_held(_lock_of(path))
        if not files.exists(_lock_of(path)):
            return None
        body = files.read_json(path)
        return Beat(
            path=path,
            is_alive=is_alive,
            state=State(body["state"]),
            message=str(body["message"]),
            share=Share(int(body["rank"]), max(int(body["world_size"]), 1)),
            host=str(body["host"]),
            pid=int(body["pid"]),
            age=time.time() - body["time"],
            servers=tuple(
                ServerStatus(str(each["url"]), Phase(each["phase"]), int(each["in_flight"]))
                for each in body.get("servers", ())
            ),
        )
    except (KeyError, TypeError, ValueError):
        return None


def _lock_of(path: Path) -> Path:
    return path.with_suffix(".lock")


def _remove(path: Path) -> None:
    for own in (path, files.temporary_path(path), _lock_of(path)):
        own.unlink(missing_ok=True)
