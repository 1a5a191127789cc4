"""Servers as child processes: on loopback, waited for, and stopped with everything that they started."""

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
# Becomes the server, after leaving a child that ends the whole group when its stdin closes. So nothing outlives a
# starter that is killed.
_GUARD = 'exec 3<&0; (cat <&3 >/dev/null; kill -KILL 0) & exec "$@"'


def free_port() -> int:
    """It is outside the ranges that the kernel and Ray hand out, so it stays free while a slow server starts."""
    while True:
        with socket.socket() as sock, suppress(OSError):
            sock.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return sock.getsockname()[1]


def fetch(url: str) -> bytes:
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as reply:
        return reply.read()


def get_json(url: str) -> Any:
    return json.loads(fetch(url))


def answers(url: str) -> bool:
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
    """Yields the process, once `ready_url` answers. Its output is kept in `log_path`, or in LAB_SERVER_LOG."""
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
