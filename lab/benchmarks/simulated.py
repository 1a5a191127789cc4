"""The benchmarks `real_week` and `good_week`, which run the real command on the simulator at real speeds."""

import asyncio
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from lab.benchmarks import week
from lab.benchmarks.bad_week import SEEDS, judge, stored_ids
from lab.simulator.network import SimulatedServer
from lab.simulator.simulation import Simulation
from lab.standin import language
from lab.standin.engine import KIMI, Hardware, Job
from pipeline.core.text import counted
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_discarded, read_rejects
from pipeline.store.unfinished import read_unfinished

HOUR = 3600
RESTART_DELAY = 60  # seconds until the command is started again, as systemd would do
KIMI_SIZES = (32, 40, 48, 64, 128)  # the fixed concurrencies that the plain client tries


def plain_client(hardware: Hardware, prompts: Sequence[str], requests: int, seconds: float, mean_tokens: int) -> int:
    """Return the tokens that a plain client gets in `seconds`, as a baseline.

    The plain client only keeps `requests` requests open. It has no probe, no checks and no latency.
    """
    server, waiting = SimulatedServer(hardware), iter(prompts)

    async def keep_one_open() -> None:
        for prompt in waiting:
            body = {"messages": [{"role": "user", "content": prompt}]}
            tokens = len(language.reply_to(body, mean_tokens, week.SPREAD).ids or ())
            job = Job(len(language.render(body, "", thinking=True)), tokens, week.MAX_TOKENS)
            server.engine.submit(job)
            await server.engine.reach(job, tokens)

    with Simulation(Path("unused"), server) as simulation:
        for _ in range(requests):
            simulation.start(keep_one_open())
        simulation.wait(seconds)
        return server.generated


def _write_prompts(folder: Path, prompts: Sequence[str]) -> Path:
    (path := folder / "d.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    return path


def real_week(folder: Path) -> Iterator[str]:
    for seed in SEEDS:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield f"real_week, seed {seed}: {_one_real_week(Path(scratch), seed)}"


def _one_real_week(folder: Path, seed: int) -> str:
    schedule, out, healthy_seconds, exits = week.real_week(seed), folder / "out", 0, []
    (server,) = schedule.servers
    assert isinstance(server, SimulatedServer)
    source = _write_prompts(folder, schedule.prompts)

    async def follow_the_schedule() -> None:
        nonlocal healthy_seconds
        while simulation.now < week.REAL_SECONDS:
            server.engine.advance()
            for name in schedule.move_to(simulation.now):
                simulation.kill() if name == week.Trouble.SIGKILL else simulation.terminate()
            healthy_seconds += len(schedule.healthy)
            await asyncio.sleep(1)

    with Simulation(out, server) as simulation:
        simulation.start(follow_the_schedule())
        while (left := week.REAL_SECONDS - simulation.now) > RESTART_DELAY:
            exits.append(simulation.run("--input", source, "--max-hours", left / HOUR).code)
            simulation.wait(RESTART_DELAY)
    # Replies that are unfinished when the time is up would be continued later, so they count as neither good nor
    # wasted.
    generated = server.generated - sum(len(reply.output_ids) for reply in read_unfinished(Folder(out, "d")).values())
    stored = judge(schedule, stored_ids(out))
    lost = sum(reject.last_message != schedule.poison for reject in read_rejects(Folder(out, "d")))
    best = max(plain_client(KIMI, schedule.prompts, size, week.REAL_SECONDS, week.MEAN_TOKENS) for size in KIMI_SIZES)
    use = stored.good_tokens / (best * healthy_seconds / week.REAL_SECONDS)
    events = ", ".join(f"{event.trouble} {event.seconds / 60:.0f} min" for event in schedule.events)
    return (
        f"goodput {stored.good_tokens / generated:.2%}, use {use:.2%}, {stored.bad_rows} bad rows, {lost} prompts lost "
        f"({generated:,} tokens; {events}; {server.crashes} restarts; exits {exits}; "
        f"discarded: {counted(read_discarded(Folder(out, 'd')))})"
    )


@dataclass(frozen=True)
class Case:
    hardware: Hardware
    seconds: float
    sizes: Sequence[int] = KIMI_SIZES
    mean_tokens: int = week.MEAN_TOKENS
    flags: Sequence[object] = ()


CASES = {
    "kernels compile for 3 min": Case(replace(KIMI, compile_seconds=180), 2 * HOUR),
    "the pool retracts long replies": Case(KIMI, 2 * HOUR, (24, *KIMI_SIZES), mean_tokens=6000),
    "whole replies": Case(KIMI, 4 * HOUR, flags=("--stream", "off")),
    # The pipeline and the plain client get the same concurrency here, because taking a larger share of the server from
    # the other client would be no real gain.
    "another client's queue": Case(replace(KIMI, others=88), 24 * HOUR, (16,), flags=("--concurrency", 16)),
    "1,024 slots": Case(Hardware(slots=1024, speed=25), HOUR / 2, (1024, 1280)),
}


def good_week(folder: Path) -> Iterator[str]:
    for name, case in CASES.items():
        for has_loads in (True, False):
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                figures = _one_good_week(Path(scratch), case, has_loads)
            yield f"good_week, {name}, {'with' if has_loads else 'no'} load endpoint: {figures}"


def _one_good_week(folder: Path, case: Case, has_loads: bool) -> str:
    """Return a line that compares the tokens in OUT with those of the plain client at its best concurrency.

    The plain client's total includes its replies in flight at the end. So the pipeline's replies in flight count too,
    even on a route where the final stop cannot save them.
    """
    dataset, prompts = Folder(folder / "out", "d"), week.long_prompts(0, 25_000)
    server = SimulatedServer(case.hardware, mean_tokens=case.mean_tokens, spread=week.SPREAD, has_loads=has_loads)
    server.keeps_bodies, asked = False, dict[str, None]()
    server.faults_of = lambda body: asked.setdefault(body["messages"][-1]["content"]) or ()
    in_flight: list[int] = []

    def stop() -> None:
        in_flight.extend(server.engine.made(job) for job in server.engine.jobs if not job.is_others)
        simulation.terminate()

    with Simulation(dataset.out, server) as simulation:
        simulation.at(case.seconds, stop)
        simulation.run("--input", _write_prompts(folder, prompts), "--grace", 0, *case.flags)
    ours = sum(len(ids) - language.prompt_length(ids) for ids in stored_ids(dataset.out))
    ours += sum(len(reply.output_ids) for reply in read_unfinished(dataset).values()) or sum(in_flight)
    in_our_order = list(dict.fromkeys([*filter(set(prompts).__contains__, asked), *prompts]))
    plain = {
        size: plain_client(case.hardware, in_our_order, size, case.seconds, case.mean_tokens) for size in case.sizes
    }
    size = max(plain, key=plain.__getitem__)
    return (
        f"{ours / plain[size]:.2%} of a plain client with {size} requests, which got "
        f"{plain[size] / case.seconds:,.0f} tokens/s; {server.engine.retractions:,} retractions"
    )


PARTS = (real_week, good_week)
