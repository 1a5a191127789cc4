"""Measure what streaming each reply saves and what it costs, in real time and mostly with default settings."""

import time
from collections.abc import Iterator
from pathlib import Path

from lab.benchmarks.running import cpu_seconds, live_run, prompts, run
from lab.standin.engine import Hardware
from lab.standin.process import stand_in, stats
from lab.standin.server import StandIn

SPEED = 25  # tokens per second for one request, which makes a 15,000-token reply last ten minutes
IN_FLIGHT = 1024


def hang(folder: Path) -> Iterator[str]:
    count = 8
    hung, healthy = (StandIn(Hardware(speed=SPEED), mean_tokens=15_000, spread=0) for _ in range(2))
    with hung, healthy, live_run(folder, hung.url, healthy.url, "--input", prompts(folder, count)) as live:
        live.wait_for(30)
        stuck, started = len(hung.engine.running), time.monotonic()
        hung.faults = {"hang"}
        live.wait_until(lambda: len(healthy.engine.running) >= count)
        yield f"a hung server's {stuck} requests were running on the other after {time.monotonic() - started:.0f} s"


def client_cpu(folder: Path) -> Iterator[str]:
    """Measure the client's CPU use at 5,000 tokens/s.

    Behind a router, the chat stream has a chunk for each token, which is SGLang's default.
    """
    hardware, source = Hardware(slots=50, speed=100), prompts(folder, 1000)
    ways = {
        "streamed": ([], "auto", 1),
        "whole replies": ([], "off", 1),
        "streamed behind a router": (["router"], "auto", 1),
        "the same with --stream-interval 16": (["router"], "auto", 16),
    }
    for name, (faults, stream, interval) in ways.items():
        with (
            stand_in(hardware, mean_tokens=4000, spread=0.8, faults=faults, stream_interval=interval) as url,
            live_run(folder, url, "--input", source, "--stream", stream, "--concurrency", 64) as live,
        ):
            live.wait_for(60)
            first = stats(url)["generated"]
            share = live.rate(60, lambda: cpu_seconds(live.process))
            speed = (stats(url)["generated"] - first) / 60
        yield f"client CPU, {name}: {share:.1%} of a core at {speed:,.0f} tokens/s"


def memory(folder: Path) -> Iterator[str]:
    """Measure the client's peak memory with 1,024 long replies in flight.

    At 5,000 tokens/s in total, replies of 16,000 tokens would take 53 minutes. So each reply gets its first 15,000
    tokens at once.
    """
    with stand_in(Hardware(speed=5, head_start=15_000), mean_tokens=16_000, spread=0) as url:
        cost = run(folder, url, "--input", prompts(folder, IN_FLIGHT), "--concurrency", IN_FLIGHT)
        peak = stats(url)["peak"]
    yield f"{peak:,} replies of 16,000 tokens in flight: {cost.peak_mb:.0f} MB, {cost.seconds:.0f} s"


PARTS = (hang, client_cpu, memory)
