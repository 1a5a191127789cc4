"""The schedules of `bad_week` and `real_week`: the servers, the prompts, and what goes wrong when.

Each schedule was fixed before the pipeline was tuned against it. If you change a schedule, measure every figure that
comes from it again, and update docs/performance.md.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from random import Random

from lab.simulator.network import SimulatedServer
from lab.standin import language
from lab.standin.calls import Json
from lab.standin.engine import KIMI, Hardware
from lab.standin.server import StandIn

COMPRESSION = 40  # one second here stands for 40 s of a real run
PROMPTS = 1000
SLOTS = 16  # of all servers together
SPEED = 25 * COMPRESSION  # tokens per second for one request
MEAN_TOKENS, SPREAD, MAX_TOKENS = 2500, 0.9, 16384
FAULT_AT = 1000  # the token at which a loop or gibberish begins, unless the reasoning ends sooner
LOOP_SHARE = 0.02
RESTART_SECONDS = 3
IDLE_TIMEOUT = 3
FIRST_EVENT, BETWEEN_EVENTS, SPELL_SECONDS = 10, 18, 14

# `real_week` has the same replies and troubles, at real speeds and at the rates of a real job.
DAY = 86_400
REAL_SECONDS = 1 * DAY  # for each seed
REAL_PROMPTS = 40_000  # more than the server gets through
REAL_EVENTS = 2
REAL_SPELL_SECONDS = (300, 3 * 3600)  # the range of a trouble's duration, which is drawn log-uniformly
REAL_LOOP_SHARE = 0.01
PROMPT_TOKENS = 500


class Trouble(StrEnum):
    HANG = "hang"  # ends in a restart
    NO_PARSER = "no_parser"  # begins and ends with a restart
    PARTIAL = "partial"  # half of the job's prompts are answered without reasoning
    GIBBERISH = "gibberish"  # affects the job's replies, but not the probe's
    PROXY = "proxy"  # cuts connections that are silent for IDLE_TIMEOUT; the server itself is healthy
    SIGTERM = "SIGTERM"
    SIGKILL = "SIGKILL"


@dataclass(frozen=True)
class Event:
    start: float
    seconds: float
    trouble: Trouble
    server: int


def bad_week(seed: int, servers: int, dialect: frozenset[str] = frozenset()) -> "Week":
    random = Random(seed)
    troubles = random.sample([*Trouble, Trouble.SIGTERM], len(Trouble) + 1)
    events = [
        Event(FIRST_EVENT + BETWEEN_EVENTS * number, SPELL_SECONDS, trouble, random.randrange(2) % servers)
        for number, trouble in enumerate(troubles)
    ]
    prompts = [f"Question {seed}.{number}" for number in range(PROMPTS)]
    stand_ins = [StandIn(Hardware(SLOTS // servers, SPEED), restart_seconds=RESTART_SECONDS) for _ in range(servers)]
    return Week(events, prompts, random.choice(prompts), stand_ins, LOOP_SHARE, IDLE_TIMEOUT, dialect)


def real_week(seed: int) -> "Week":
    """Return the schedule of `real_week` for this seed.

    The seeds take the five server faults and the two signals in turn, so seeds 1 to 3 together cover all of them.
    """
    random, stretch = Random(seed), REAL_SECONDS / REAL_EVENTS
    faults, signals = list(Trouble)[:5], list(Trouble)[5:]
    events = [Event(random.uniform(0, REAL_SECONDS), 0, signals[seed % 2], 0)]
    for number in range(REAL_EVENTS):
        seconds = math.exp(random.uniform(*map(math.log, REAL_SPELL_SECONDS)))
        start = stretch * number + random.uniform(0, stretch - seconds)
        events.append(Event(start, seconds, faults[(REAL_EVENTS * seed + number) % len(faults)], 0))
    prompts = long_prompts(seed, REAL_PROMPTS)
    server = SimulatedServer(KIMI)
    return Week(events, prompts, random.choice(prompts), [server], REAL_LOOP_SHARE, IDLE_TIMEOUT * COMPRESSION)


def long_prompts(seed: int, count: int) -> list[str]:
    """Return prompts of PROMPT_TOKENS bytes each. The stand-in's tokenizer makes one token of each byte."""
    return [f"Question {seed}.{number} ".ljust(PROMPT_TOKENS, ".") for number in range(count)]


class Week:
    """The servers, prompts and scheduled events of one benchmark run. `move_to` applies the events to the servers."""

    def __init__(
        self,
        events: list[Event],
        prompts: list[str],
        poison: str,
        servers: Sequence[StandIn],
        loop_share: float,
        idle_timeout: float,
        dialect: frozenset[str] = frozenset(),
    ) -> None:
        self.events, self.prompts, self.poison, self.servers = events, prompts, poison, servers
        self.end = max(event.start for event in events) + BETWEEN_EVENTS
        for number, server in enumerate(servers):
            server.faults, server.faults_of = set(dialect), partial(self._faults_of, number)
            server.mean_tokens, server.spread, server.fault_at = MEAN_TOKENS, SPREAD, FAULT_AT
            server.stream_interval, server.keeps_bodies = 64, False
        self._loop_share, self._idle_timeout = loop_share, idle_timeout
        self._dialect = dialect
        self._spells: list[Trouble | None] = [None] * len(servers)
        self._now = 0.0
        self._asked: Counter[str] = Counter()
        self._flaws: dict[str, set[str]] = {}  # the faults of each prompt's latest reply

    @property
    def generated(self) -> int:
        return sum(server.generated for server in self.servers)

    @property
    def healthy(self) -> list[StandIn]:
        states = zip(self.servers, self._spells, strict=True)
        return [server for server, spell in states if server.is_up and spell in (None, Trouble.PROXY)]

    def move_to(self, now: float) -> list[Trouble]:
        """Give the servers the troubles that are scheduled for `now`, and return the signals that have become due."""
        spells: list[Trouble | None] = [None] * len(self.servers)
        signals: list[Trouble] = []
        for event in self.events:
            if event.trouble in (Trouble.SIGTERM, Trouble.SIGKILL):
                if self._now < event.start <= now:
                    signals.append(event.trouble)
            elif event.start <= now < event.start + event.seconds:
                spells[event.server] = event.trouble
        for server, old, new in zip(self.servers, self._spells, spells, strict=True):
            if old != new:
                self._change(server, old, new)
        self._spells, self._now = spells, now
        return signals

    def _change(self, server: StandIn, old: Trouble | None, new: Trouble | None) -> None:
        if old == Trouble.HANG or Trouble.NO_PARSER in (old, new):
            server.crash()
        server.faults = {*self._dialect, *([new] if new in (Trouble.HANG, Trouble.NO_PARSER) else [])}
        server.idle_timeout = self._idle_timeout if new == Trouble.PROXY else None

    def _faults_of(self, server: int, body: Json) -> set[str]:
        spell, prompt = self._spells[server], body["messages"][-1]["content"]
        if not prompt.startswith("Question"):  # a probe
            return set()
        if prompt == self.poison:
            return {"crash"}
        if not body["continued"]:  # a continued reply keeps the faults with which it began
            self._asked[prompt] += 1
            self._flaws[prompt] = set()
            if Random(f"{prompt} {self._asked[prompt]}").random() < self._loop_share:
                self._flaws[prompt] = {"late_loop"}
            elif spell == Trouble.PARTIAL and Random(prompt).random() < 0.5:
                self._flaws[prompt] = {"no_reasoning"}
        return {"gibberish"} if spell == Trouble.GIBBERISH else self._flaws[prompt]


def healthy_reply(prompt: str) -> list[int] | None:
    return language.reply_to({"messages": [{"role": "user", "content": prompt}]}, MEAN_TOKENS, SPREAD).ids
