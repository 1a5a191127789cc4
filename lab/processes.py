"""Run servers as child processes on loopback, wait for them, and stop them with everything that they started."""

import json
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

START_TIMEOUT = 600
# This script leaves a child that kills the whole process group when its stdin closes, and then becomes the server.
# The other end of stdin is ours, so the server dies with us even if we are killed.
_GUARD = 'exec 3<&0; (cat <&3 >/dev/null; kill -KILL 0) & exec "$@"'


def free_port() -> int:
    """Return a free port. The kernel and Ray hand out other ports, so it stays free while a slow server starts."""
    while True:
        with socket.socket() as sock, suppress(OSError):
            sock.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return sock.getsockname()[1]


def fetch(url: str) -> bytes:
    """Return the body of a GET request, which bypasses any proxy in the environment."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read()


def get_json(url: str) -> Any:
    return json.loads(fetch(url))


def answers(url: str) -> bool:
    """Say whether a GET request to the URL succeeds."""
    try:
        fetch(url)
    except OSError:
        return False
    return True


@contextmanager
def running(
    command: Sequence[object],
    ready_url: str,
    env: Mapping[str, str] | None = None,
    log_path: Path | None = None,
    start_timeout: float = START_TIMEOUT,
) -> Iterator[subprocess.Popen[bytes]]:
    """Start a server, yield its process once `ready_url` answers, and kill the server at the end of the block.

    The server's output is kept in `log_path`, or else in the file that LAB_SERVER_LOG names.
    """
    kept = log_path or os.environ.get("LAB_SERVER_LOG")
    with Path(kept).open("w+b") if kept else tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            ["sh", "-c", _GUARD, "sh", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env={**os.environ, **(env or {})},
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + start_timeout
            while not answers(ready_url):
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(
                        f"{log.read()[-4000:].decode(errors='replace')}\nThe server did not start: see above."
                    )
                time.sleep(0.1)
            yield child
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.communicate()


def executable(path: Path, script: str) -> Path:
    """Write a shell script, and return its path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path
