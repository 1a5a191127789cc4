import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil
import pytest

from lab.processes import free_port
from lab.standin.engine import Hardware
from lab.standin.server import StandIn
from support import asked, dialogues, until


@pytest.fixture
def server():
    with StandIn(Hardware(speed=1000)) as stand_in:
        yield stand_in


def ranks(project, world_size):
    flags = ("--world-size", world_size, "--concurrency", 2, "--shard-rows", 6)
    return [project.start("--rank", rank, *flags) for rank in range(world_size)]


def repeats(server):
    return sum(times - 1 for times in Counter(asked(server)).values())


@pytest.mark.slow
def test_three_ranks_killed_and_resumed_as_two_store_each_prompt_once(project, server):
    children = ranks(project.prompts(dialogues(200)), 3)
    until(lambda: len({path.name.partition("-")[0] for path in project.shards()}) == 3)
    assert project("validate").code == 0
    for child in children:
        child.kill()
        child.communicate()
    assert 0 < project.status()["done"] < 200
    for child in ranks(project, 2):
        said = child.communicate()[0]
        assert child.returncode == 0, said
    project.assert_complete(400)
    assert repeats(server) <= 3 * 2 * 2


@pytest.fixture
def ray_cluster(monkeypatch):
    """Yields the process that holds the cluster. With clusters turned off, Ray binds to loopback."""
    scratch, port = tempfile.mkdtemp(), free_port()
    for name, value in {
        "ADDRESS": f"127.0.0.1:{port}",
        "ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "USAGE_STATS_ENABLED": "0",
    }.items():
        monkeypatch.setenv(f"RAY_{name}", value)
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    line = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=2", f"--port={port}"]
    line += [
        "--node-ip-address=127.0.0.1",
        "--include-dashboard=false",
        f"--temp-dir={scratch}",
        "--object-store-memory=80000000",
    ]
    head = subprocess.Popen(
        line, stdout=subprocess.PIPE, text=True, start_new_session=True, env={**os.environ, "PYTHONUNBUFFERED": "1"}
    )
    try:
        assert any("Ray runtime started" in said for said in head.stdout)
        yield psutil.Process(head.pid)
    finally:
        for process in [*psutil.Process(head.pid).children(recursive=True), head]:
            process.kill()
        head.wait()
        shutil.rmtree(scratch, ignore_errors=True)


@pytest.mark.slow
def test_on_ray_a_killed_worker_and_a_ctrl_c_lose_and_double_nothing(project, server, ray_cluster, monkeypatch):
    server.key = "sk-very-secret"
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    flags = ("--ray", "--world-size", 2, "--concurrency", 2)
    driver = project.prompts(dialogues(600)).start(*flags)
    until(lambda: project.status().get("done", 0) > 20)
    family = ray_cluster.children(recursive=True)
    listening = {c.laddr.ip for process in family for c in process.net_connections() if c.status == "LISTEN"}
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    next(process for process in family if process.cmdline()[:1] == ["ray::_rank"]).kill()
    until(lambda: project.status()["done"] > 300)
    driver.send_signal(signal.SIGINT)
    said = driver.communicate()[0]
    assert (driver.returncode, project.status()["running"]) == (130, False), said
    assert project.status()["pending"]
    driver = project.start(*flags)
    said = driver.communicate()[0]
    assert driver.returncode == 0, said
    project.assert_complete(1200)
    assert repeats(server) <= 4
