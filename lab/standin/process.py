"""Run the stand-in in a separate process, so that its CPU time is not counted as the client's."""

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from lab.environments import ROOT
from lab.processes import free_port, get_json, running
from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from pipeline.client.connection import allow_connections


@contextmanager
def stand_in(hardware: Hardware, **settings: Any) -> Iterator[str]:
    """Start a stand-in in a child process, and yield its URL."""
    port = free_port()
    command = [sys.executable, "-m", __name__, json.dumps([asdict(hardware), {**settings, "port": port}])]
    with running(command, f"http://127.0.0.1:{port}/health", {"PYTHONPATH": str(ROOT)}):
        yield f"http://127.0.0.1:{port}"


def stats(url: str) -> dict[str, Any]:
    return get_json(f"{url}/stats")


if __name__ == "__main__":
    given, options = json.loads(sys.argv[1])
    allow_connections(8192)
    options["faults"] = set(options.get("faults", ()))
    with StandIn(Hardware(**given), keeps_bodies=False, **options):
        threading.Event().wait()
