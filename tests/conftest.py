import gc
import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from unittest import mock

import pytest
from crashing import CRASHED
from hypothesis import HealthCheck, settings
from simulated import SLOW, SimulatedProject

from lab import real
from lab.processes import free_port
from lab.simulator.network import SimulatedServer
from lab.simulator.simulation import Simulation
from lab.standin.generating import TOKENIZED
from lab.standin.server import StandIn
from support import ROOT, Project

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TIMEOUT, SLOW_TIMEOUT = 300, 2700  # seconds. A slow test may have to install its environment first.


def pytest_configure(config):
    config.addinivalue_line("markers", "simulated: `server` and `project` are the simulator's, and not on sockets")


@pytest.hookimpl(tryfirst=True)  # before pytest-xdist reads the groups
def pytest_collection_modifyitems(items):
    """Give each test a time limit, and keep those that share the real SGLang on one worker, so that it starts once."""
    for item in items:
        item.add_marker(pytest.mark.timeout(SLOW_TIMEOUT if item.get_closest_marker("slow") else TIMEOUT))
        if "sglang" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("sglang"))


def pytest_collection_finish():
    gc.freeze()  # else every full collection walks through all that was imported


@pytest.fixture(autouse=True)
def _nothing_from_outside(monkeypatch, tmp_path):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", os.fspath(tmp_path / "hf"))
    TOKENIZED.clear()  # what the stand-ins of earlier tests were asked


@pytest.fixture(autouse=True, scope="session")
def _no_fsync():
    """A test cannot cut the power, so an fsync in this process only costs time. Tests of it put in their own."""
    with mock.patch("os.fsync", lambda descriptor: None):
        yield


@pytest.fixture
def simulate(tmp_path):
    """Makes a simulated project for some simulated servers."""
    with ExitStack() as exits:
        yield lambda *servers: SimulatedProject(tmp_path, exits.enter_context(Simulation(tmp_path / "out", *servers)))


@pytest.fixture
def server(request):
    if request.node.get_closest_marker("simulated"):
        yield SimulatedServer(SLOW)
        return
    with StandIn() as stand_in:
        yield stand_in


@pytest.fixture
def project(tmp_path, server, simulate):
    return simulate(server) if isinstance(server, SimulatedServer) else Project(tmp_path, server.url)


@pytest.fixture
def dead_url():
    return f"http://127.0.0.1:{free_port()}"


@pytest.fixture(scope="session")
def sglang():
    """Real SGLang with the toy model and both parsers. PIPELINE_TEST_SGLANG names one that is already running."""
    if url := os.environ.get("PIPELINE_TEST_SGLANG"):
        yield url
        return
    with real.sglang(*real.PARSERS) as url:
        yield url


@pytest.fixture
def crash_points(project, server):
    """Yields after each crash of a command, with OUT put back as it was before the next."""
    script = ROOT / "tests/crashing.py"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}

    def points(*arguments):
        saved = shutil.copytree(project.out, project.folder / "saved")
        for number in itertools.count():
            server.bodies.clear()
            print(json.dumps([number, list(map(str, arguments))]), file=forker.stdin, flush=True)
            if int(forker.stdout.readline()) != CRASHED:
                assert number > 10
                return
            yield number
            shutil.rmtree(project.out)
            shutil.copytree(saved, project.out)

    with subprocess.Popen([sys.executable, script], **options) as forker:
        yield points
