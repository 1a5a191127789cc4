"""What watching each reply saves, and what it costs. Time is not compressed, and settings are the defaults."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import psutil

from lab import real, toy_language
from lab.benchmarks.running import cpu_seconds, live_run, prompts, run, totals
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
    """At 5,000 tokens/s. A router's chat stream has a chunk for each token, as SGLang's has by default."""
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
    """At 5,000 tokens/s in all, 16,000 tokens take 53 minutes. So each reply gets its first 15,000 at once."""
    with stand_in(Hardware(speed=5, head_start=15_000), mean_tokens=16_000, spread=0) as url:
        cost = run(folder, url, "--input", prompts(folder, IN_FLIGHT), "--concurrency", IN_FLIGHT)
        peak = stats(url)["peak"]
    yield f"{peak:,} replies of 16,000 tokens in flight: {cost.peak_mb:.0f} MB, {cost.seconds:.0f} s"


@dataclass(frozen=True)
class Round:
    """CPU is in µs per token."""

    speed: float
    server_cpu: float  # all of its processes
    http_cpu: float  # its HTTP process, which words the stream
    client_cpu: float


def watching(folder: Path) -> Iterator[str]:
    """The same greedy replies from real SGLang's /generate, streamed and whole in turns."""
    topics = [f"a {colour} {thing}" for colour in toy_language.COLOURS for thing in toy_language.THINGS]
    rows = [{"prompt": f"Write a long {kind} about {topic}."} for kind in ("story", "essay") for topic in topics]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    generation = {"temperature": 0, "max_tokens": 128, "attempts": 1, "reasoning": "none"}
    config = {"generation": generation, "datasets": {"stories": {"source": "prompts.jsonl"}}}
    (folder / "config.yaml").write_text(json.dumps(config))
    rounds: dict[str, list[Round]] = {"on": [], "off": []}
    with real.sglang("--disable-radix-cache", model=real.hub_model()) as url:
        (server,) = (child for child in psutil.Process().children() if "sglang.launch_server" in child.cmdline())
        for stream in ("on", "off", "off", "on"):
            flags = ("--stream", stream, "--ids-from", "generate", "--concurrency", len(rows))
            rounds[stream].append(_round(folder, url, server, *flags))
    for stream, each in rounds.items():
        yield (
            f"--stream {stream}: {', '.join(f'{one.speed:.1f}' for one in each)} tokens/s; µs of CPU per token: "
            f"server {mean(one.server_cpu for one in each):,.0f}, its HTTP process "
            f"{mean(one.http_cpu for one in each):.0f}, client {mean(one.client_cpu for one in each):.0f}"
        )
    streamed, whole = (mean(one.speed for one in each) for each in rounds.values())
    yield f"streamed throughput: {streamed / whole:.1%} of unstreamed"


def _round(folder: Path, url: str, server: psutil.Process, *flags: object) -> Round:
    """From the end of the probe until the run has ended."""
    with live_run(folder, url, "--config", folder / "config.yaml", *flags) as live:
        processes = [live.process, server, *server.children(recursive=True)]
        before, started = [cpu_seconds(process) for process in processes], time.monotonic()
        while live.process.status() != psutil.STATUS_ZOMBIE:  # its CPU time can be read until it is waited for
            time.sleep(0.05)
        seconds = time.monotonic() - started
        used = [cpu_seconds(process) - first for process, first in zip(processes, before, strict=True)]
    tokens = sum(totals(folder, "completion_tokens", "tokens_discarded"))
    client, http, *workers = (cpu / tokens * 1e6 for cpu in used)
    return Round(tokens / seconds, http + sum(workers), http, client)


PARTS = (hang, client_cpu, memory, watching)
