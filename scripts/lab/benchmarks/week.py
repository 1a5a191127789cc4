"""The schedule of `bad_week`: the servers, the prompts, and what goes wrong when. docs/performance.md states it too.

It was fixed before the pipeline was tuned against it. Change it only together with every figure that comes from it.
"""

from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from random import Random

from lab.standin import language
from lab.standin.calls import Json
from lab.standin.engine import Hardware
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


class Trouble(StrEnum):
    HANG = "hang"  # ends in a restart
    NO_PARSER = "no_parser"  # begins and ends with a restart
    PARTIAL = "partial"  # half of the job's prompts are answered without reasoning
    GIBBERISH = "gibberish"  # in the job's replies; short ones are fine
    PROXY = "proxy"  # cuts connections that are silent for IDLE_TIMEOUT; the server itself is healthy
    SIGTERM = "SIGTERM"
    SIGKILL = "SIGKILL"


@dataclass(frozen=True)
class Event:
    start: float
    trouble: Trouble
    server: int


class Week:
    """One run's servers. `move_to` applies the schedule to them."""

    def __init__(self, seed: int, servers: int, dialect: frozenset[str] = frozenset()) -> None:
        random = Random(seed)
        troubles = random.sample([*Trouble, Trouble.SIGTERM], len(Trouble) + 1)
        self.events = [
            Event(FIRST_EVENT + BETWEEN_EVENTS * number, trouble, random.randrange(2) % servers)
            for number, trouble in enumerate(troubles)
        ]
        self.end = self.events[-1].start + BETWEEN_EVENTS
        self.prompts = [f"Question {seed}.{number}" for number in range(PROMPTS)]
        self.poison = random.choice(self.prompts)
        self.servers = [self._server(number, SLOTS // servers, dialect) for number in range(servers)]
        self._dialect = dialect
        self._spells: list[Trouble | None] = [None] * servers
        self._now = 0.0
        self._asked: Counter[str] = Counter()
        self._flaws: dict[str, set[str]] = {}  # of each prompt's latest reply

    @property
    def generated(self) -> int:
        return sum(server.generated for server in self.servers)

    @property
    def healthy_speed(self) -> float:
        """The tokens per second that the servers which are healthy now can generate."""
        states = zip(self.servers, self._spells, strict=True)
        return SPEED * sum(
            server.hardware.slots for server, spell in states if server.is_up and spell in (None, Trouble.PROXY)
        )

    def move_to(self, now: float) -> list[Trouble]:
        """Returns the signals that have become due."""
        spells: list[Trouble | None] = [None] * len(self.servers)
        signals: list[Trouble] = []
        for event in self.events:
            if event.trouble in (Trouble.SIGTERM, Trouble.SIGKILL):
                if self._now < event.start <= now:
                    signals.append(event.trouble)
            elif event.start <= now < event.start + SPELL_SECONDS:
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
        server.idle_timeout = IDLE_TIMEOUT if new == Trouble.PROXY else None

    def _server(self, number: int, slots: int, dialect: frozenset[str]) -> StandIn:
        return StandIn(
            Hardware(slots, SPEED),
            faults=set(dialect),
            faults_of=lambda body: self._faults_of(body, self._spells[number]),
            mean_tokens=MEAN_TOKENS,
            spread=SPREAD,
            stream_interval=64,
            fault_at=FAULT_AT,
            restart_seconds=RESTART_SECONDS,
            keeps_bodies=False,
        )

    def _faults_of(self, body: Json, spell: Trouble | None) -> set[str]:
        prompt = body["messages"][-1]["content"]
        if not prompt.startswith("Question"):  # a probe
            return set()
        if prompt == self.poison:
            return {"crash"}
        if not body["continued"]:  # a continued reply goes on as it began
            self._asked[prompt] += 1
            self._flaws[prompt] = set()
            if Random(f"{prompt} {self._asked[prompt]}").random() < LOOP_SHARE:
                self._flaws[prompt] = {"late_loop"}
            elif spell == Trouble.PARTIAL and Random(prompt).random() < 0.5:
                self._flaws[prompt] = {"no_reasoning"}
        return {"gibberish"} if spell == Trouble.GIBBERISH else self._flaws[prompt]


def healthy_reply(prompt: str) -> list[int] | None:
    return language.reply_to({"messages": [{"role": "user", "content": prompt}]}, MEAN_TOKENS, SPREAD).ids
