"""Whether the pipeline keeps a server full."""

import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

from lab import real
from lab.benchmarks.running import live_run, prompts, run, totals
from lab.processes import get_json
from lab.sources import write_job
from lab.standin.engine import Hardware
from lab.standin.process import stand_in, stats

WARM_UP, WINDOW = 45, 30  # seconds of each throughput run, from the end of its probe
MEAN_TOKENS = 500
# Each stand-in, and the fixed concurrencies that `auto` is compared with.
SERVERS = {
    "small": (Hardware(slots=16, speed=1000), (32,)),
    "large": (Hardware(slots=1024, speed=25), (1280,)),
    "KV-bound": (Hardware(slots=1024, speed=200, kv_tokens=100_000), (112, 128, 144)),
}


def busy(folder: Path) -> Iterator[str]:
    for name, count in (("small", 1000), ("large", 4000)):
        for has_loads in (True, False):
            with stand_in(SERVERS[name][0], mean_tokens=MEAN_TOKENS, has_loads=has_loads) as url:
                run(folder, url, "--input", prompts(folder, count), stop=partial(_has_started, url, count))
                yield f"busy, {name}, {'with' if has_loads else 'no'} load endpoint: {stats(url)['busy']:.2%}"
    with stand_in(Hardware(slots=64, speed=400), mean_tokens=MEAN_TOKENS) as url:
        run(folder, url, "--config", write_job(folder, 0.02))
        yield f"busy, eight datasets with conversations: {stats(url)['busy']:.2%}"


def _has_started(url: str, count: int) -> bool:
    return stats(url)["started"] >= count


def auto(folder: Path) -> Iterator[str]:
    prompts(folder, 10_000)
    for name, (hardware, sizes) in SERVERS.items():
        fixed = {size: _rate_on_stand_in(folder, hardware, size) for size in sizes}
        for has_loads in (True, False):
            found = _against_fixed(_rate_on_stand_in(folder, hardware, "auto", has_loads), fixed)
            yield f"auto, {name}, {'with' if has_loads else 'no'} load endpoint: {found}"


def auto_router(folder: Path) -> Iterator[str]:
    """Replies take five minutes on average, and there is no load endpoint. No concurrency can beat all slots busy."""
    hardware = Hardware(slots=512, speed=25)
    with (
        stand_in(hardware, mean_tokens=7500, spread=0.5, faults=["router"], stream_interval=16) as url,
        live_run(folder, url, "--input", prompts(folder, 5000)) as live,
    ):
        rates = [live.rate(30, lambda: stats(url)["generated"]) for _ in range(12)]
        shares = " ".join(f"{rate / (hardware.slots * hardware.speed):.0%}" for rate in rates)
        yield f"auto behind a router, share of the best throughput in each 30 s: {shares}; peak {stats(url)['peak']}"


def auto_real(folder: Path) -> Iterator[str]:
    """Counts stored tokens. A server on the CPU is as unsteady as its machine, so the sizes take turns."""
    prompts(folder, 20_000)
    sizes = (64, 256, 1024)
    with real.sglang(*real.PARSERS) as url:
        rounds = [[_rate_on_sglang(folder, url, size) for size in ("auto", *sizes)] for _ in range(3)]
    found, *fixed = map(median, zip(*rounds, strict=True))
    each = ", ".join(f"{first / max(others):.1%}" for first, *others in rounds)
    yield f"auto, real SGLang: {_against_fixed(found, dict(zip(sizes, fixed, strict=True)))} (rounds: {each})"


def in_flight(folder: Path) -> Iterator[str]:
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with stand_in(Hardware(speed=10), mean_tokens=300, spread=0.1) as url:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        run(folder, url, "--input", prompts(folder, 2500), "--concurrency", 2048)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        yield f"in flight when asked for 2,048, from a limit of 1,024 open files: {stats(url)['peak']:,}"


def _rate(folder: Path, url: str, concurrency: object, tokens: Callable[[], float], *flags: object) -> float:
    """Tokens per second after the warm-up. `tokens` counts them so far."""
    with live_run(folder, url, "--input", folder / "prompts.jsonl", "--concurrency", concurrency, *flags) as live:
        live.wait_for(WARM_UP)
        return live.rate(WINDOW, tokens)


def _rate_on_stand_in(folder: Path, hardware: Hardware, concurrency: object, has_loads: bool = True) -> float:
    with stand_in(hardware, mean_tokens=MEAN_TOKENS, has_loads=has_loads) as url:
        return _rate(folder, url, concurrency, lambda: stats(url)["generated"])


def _rate_on_sglang(folder: Path, url: str, concurrency: object) -> float:
    found = _rate(folder, url, concurrency, lambda: totals(folder, "completion_tokens")[0], "--max-tokens", 96)
    while get_json(f"{url}/v1/loads")["loads"][0]["num_running_reqs"]:  # until the killed run's requests are dropped
        time.sleep(0.5)
    return found


def _against_fixed(auto: float, fixed: dict[int, float]) -> str:
    each = ", ".join(f"{size}: {value:,.0f}" for size, value in fixed.items())
    return f"{auto / max(fixed.values()):.1%} ({auto:,.0f} tokens/s; fixed {each})"


PARTS = (busy, auto, auto_router, auto_real, in_flight)
