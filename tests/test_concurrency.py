"""`--concurrency auto` against the stand-in's engine on a simulated clock, the same on every machine."""

import math
from functools import partial
from random import Random
from types import SimpleNamespace

import pytest

from lab.standin.engine import Engine, Hardware
from pipeline.server.pool.climber import Climber
from pipeline.server.pool.concurrency import Load, Window

MEAN_TOKENS, PROMPT_TOKENS = 500, 100


def throughput(monkeypatch, hardware, fixed=None, has_load=False, seed=0, warm_up=24, lifetimes=60, stall=0):
    """Tokens per second. Time is counted in the lifetimes of a mean request on an empty server."""
    random, now, in_flight = Random(seed), 0.0, 0
    for module in ("concurrency", "climber"):
        monkeypatch.setattr(f"pipeline.server.pool.{module}.time", SimpleNamespace(monotonic=lambda: now))
    engine, window, lifetime = Engine(hardware, lambda: now), Window(fixed), MEAN_TOKENS / hardware.speed

    def finish(started, tokens):
        nonlocal in_flight
        window.on_reply(started, tokens, in_flight)
        in_flight -= 1

    for tick in range((warm_up + lifetimes) * 200):
        now = tick * lifetime / 200
        engine.advance()
        if tick == warm_up * 200:
            engine.generated = 0
        if now % 5 < stall:
            continue
        while in_flight < window.limit:
            if engine.is_full():
                window.on_refusal(in_flight)
                break
            in_flight += 1
            tokens = min(max(round(random.lognormvariate(math.log(MEAN_TOKENS) - 0.5, 1)), 8), 16_000)
            engine.submit(PROMPT_TOKENS, tokens, True, partial(finish, now, tokens))
        if has_load and tick % 40 == 39:
            usage = min(engine.used_tokens / hardware.kv_tokens, 1)
            window.on_load(Load(len(engine.running), len(engine.waiting), usage, hardware.kv_tokens), in_flight)
    return engine.generated / (lifetimes * lifetime)


@pytest.mark.parametrize("has_load", [True, False])
@pytest.mark.parametrize(("slots", "max_queue"), [(1, None), (3, None), (48, None), (700, None), (100, 5)])
def test_it_fills_the_slots(monkeypatch, slots, max_queue, has_load):
    hardware = Hardware(slots=slots, speed=1000, max_queue=max_queue)
    assert throughput(monkeypatch, hardware, has_load=has_load) >= 0.97 * slots * hardware.speed


@pytest.mark.parametrize(("slots", "speed"), [(16, 1000), (64, 1000), (1024, 100)])
def test_the_queue_outlasts_a_stall_of_the_client(monkeypatch, slots, speed):
    hardware = Hardware(slots=slots, speed=speed)
    assert throughput(monkeypatch, hardware, has_load=True, stall=0.7) >= 0.99 * slots * speed


@pytest.mark.parametrize(("has_load", "share"), [(True, 0.95), (False, 0.75)])
@pytest.mark.parametrize("seed", range(3))
def test_it_backs_off_from_an_overfull_kv_pool(monkeypatch, seed, has_load, share):
    hardware = Hardware(slots=1024, speed=1000, kv_tokens=100_000)
    measured = partial(throughput, monkeypatch, hardware, seed=seed, warm_up=40, lifetimes=120)
    assert measured(has_load=has_load) >= share * max(measured(fixed=size) for size in (96, 112, 128))


def test_the_climber_rises_again_from_one_request(monkeypatch):
    now, size = 0.0, 16
    monkeypatch.setattr("pipeline.server.pool.climber.time", SimpleNamespace(monotonic=lambda: now))
    climber, sizes = Climber(), []
    for slots in (1, 12):
        for _ in range(5000):
            started, now = now, now + max(size / slots, 1)
            size = climber.step(size, started, 100, 100)
            sizes.append(size)
    assert max(sizes[4000:5000]) <= 2
    assert 11 <= size <= 13
