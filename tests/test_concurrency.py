"""`--concurrency auto` against a model of a server, on a simulated clock."""

import math
from dataclasses import replace
from functools import cache

import pytest
from simulation import Server, Simulation

from pipeline.scheduling.concurrency import Concurrency

SIGNALS = ["load", "streams", "replies"]
KV_BOUND = Server(slots=1024, speed=1000, kv_tokens=100_000)
FIVE_MINUTE_REPLIES = Server(slots=1024, speed=30, mean_tokens=9000)


def throughput(server, signal="replies", warm_up=24, lifetimes=30, **options):
    """Tokens per second. Time is counted in the lifetimes of a mean request on an empty server."""
    simulation = Simulation(server, signal, **options)
    simulation.run(warm_up * server.lifetime)
    return simulation.run(lifetimes * server.lifetime)


@pytest.mark.parametrize("signal", SIGNALS)
@pytest.mark.parametrize(
    ("slots", "max_queue"), [(1, math.inf), (3, math.inf), (48, math.inf), (700, math.inf), (100, 5)]
)
def test_it_fills_the_slots(slots, max_queue, signal):
    assert throughput(Server(slots, speed=1000, max_queue=max_queue), signal) >= 0.97 * slots * 1000


@pytest.mark.parametrize(("slots", "speed"), [(16, 1000), (64, 1000), (1024, 100)])
def test_the_queue_outlasts_a_stall_of_the_client(slots, speed):
    assert throughput(Server(slots, speed), "load", warm_up=10, lifetimes=20, stall=0.7) >= 0.99 * slots * speed


@cache
def best_fixed_when_kv_bound(seed):
    return max(throughput(KV_BOUND, warm_up=40, lifetimes=120, seed=seed, fixed=size) for size in (96, 112, 128))


@pytest.mark.parametrize(("signal", "least"), [("load", 1), ("streams", 0.9), ("replies", 0.8)])
def test_it_backs_off_from_an_overfull_kv_pool(signal, least):
    shares = [
        throughput(KV_BOUND, signal, warm_up=40, lifetimes=120, seed=seed) / best_fixed_when_kv_bound(seed)
        for seed in range(3)
    ]
    assert min(shares) >= least


@pytest.mark.parametrize(
    "server",
    [
        Server(slots=256, speed=30, mean_tokens=9000),
        FIVE_MINUTE_REPLIES,
        Server(slots=700, speed=30, mean_tokens=9000, spread=0.05),
        Server(slots=512, speed=8, mean_tokens=2400),
        Server(slots=1024, speed=90, mean_tokens=3000, half_speed_batch=128),
        Server(slots=512, speed=60, mean_tokens=6000, half_speed_batch=256, prefill_seconds=0.1),
    ],
    ids=["256 slots", "1024 slots", "equal lengths", "slow tokens", "slower in a batch", "prefill holds up decoding"],
)
def test_behind_a_router_it_is_at_full_speed_within_five_minutes(server):
    auto, best = Simulation(server, "streams"), Simulation(server, fixed=server.slots + 16)
    auto.run(285)
    best.run(285)
    for seconds in (30, 300):
        assert auto.run(seconds) >= 0.95 * best.run(seconds)
    assert auto.most_in_flight < 2 * server.slots


@pytest.mark.parametrize(("signal", "takes_back"), [("load", False), ("streams", True)])
def test_young_requests_do_not_lead_it_to_swamp_the_kv_pool(signal, takes_back):
    server = replace(FIVE_MINUTE_REPLIES, kv_tokens=1_500_000)  # room for about 120 requests once they have aged
    auto = Simulation(server, signal, takes_back=takes_back)
    assert auto.run(1800) >= 0.95 * Simulation(server, fixed=120).run(1800)
    assert auto.most_in_flight < 0.7 * server.slots


def test_it_rises_again_from_one_request():
    now, limits = 0.0, []
    concurrency = Concurrency(None, clock=lambda: now)
    for slots in (1, 12):
        for _ in range(5000):
            started, now = now, now + max(concurrency.limit / slots, 1)
            concurrency.on_reply(started, 100, concurrency.limit)
            limits.append(concurrency.limit)
    assert max(limits[4000:5000]) <= 2
    assert 11 <= concurrency.limit <= 13


@pytest.mark.parametrize(("seconds", "slowdown"), [(20, math.inf), (600, 2), (1600, 4)])
def test_a_slow_spell_does_not_shrink_it_for_good(seconds, slowdown):
    auto = Simulation(Server(slots=256, speed=30, mean_tokens=3000), "streams")
    auto.run(400)
    auto.run(seconds, slowdown)
    assert auto.run(400) >= 0.95 * 256 * 30


def test_a_lone_refusal_costs_nothing():
    concurrency = Concurrency(None)
    before = concurrency.limit
    concurrency.on_refusal(in_flight=1)
    assert concurrency.limit == before


@pytest.mark.parametrize("signal", SIGNALS)
def test_prompts_that_are_always_refused_do_not_hold_back_the_others(signal):
    assert throughput(Server(slots=200, speed=1000), signal, refused_share=0.05) >= 0.97 * 200 * 1000


@pytest.mark.parametrize("fixed", [None, 200])
def test_a_full_queue_is_not_hammered(fixed):
    client = Simulation(Server(slots=100, speed=30, mean_tokens=900, max_queue=5), "streams", fixed=fixed)
    client.run(100)
    client.refusals = 0
    assert client.run(300) >= 0.99 * 100 * 30
    assert 0 < client.refusals <= 40
