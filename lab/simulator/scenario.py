"""A scenario: the hardware, route, prompts, faults and stops of a simulated job, all drawn from one seed."""

import re
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Any

from lab.simulator.network import SimulatedServer
from lab.simulator.simulation import Simulation
from lab.standin import language
from lab.standin.calls import Json
from lab.standin.engine import KIMI, Hardware
from pipeline.store.layout import Folder

# For each route to the token ids: the faults that choose the kind of server, and the flags of the run.
ROUTES: dict[str, tuple[set[str], list[str]]] = {
    "generate": (set(), []),
    "incremental": ({"incremental"}, []),
    "chat": (set(), ["--ids-from", "chat"]),
    "router": ({"router"}, []),
    "vllm": ({"vllm"}, []),
    "whole": (set(), ["--stream", "off"]),
    "whole behind a router": ({"router", "no_stream_ids"}, ["--ids-from", "chat"]),
}
SPREAD = 0.7  # the sigma of the log-normal lengths of replies
CONTINUING = ("generate", "incremental")
# These faults affect the job's requests but not the probe's. With "half", a random half of the replies have no
# reasoning.
OF_THE_JOB = ("500", "502", "503", "400", "skips_thinking", "half", "gibberish", "stream_ends", "lost")
OF_THE_SERVER = ("crash", "hang", "hang and restart", "blip", "no_parser", "other model", "proxy", "429")
# "streams nothing" is a hang in which the server still admits requests, so its load endpoint counts them as running.
# It takes the place of "hang" in every second seed.
HANGS = ("hang", "hang and restart", "streams nothing")


@dataclass(frozen=True)
class Fault:
    start: float
    seconds: float
    kind: str
    server: int


@dataclass(frozen=True)
class Scenario:
    seed: int
    hardware: list[Hardware]
    has_loads: bool
    route: str
    concurrency: str
    mean_tokens: int
    restart_seconds: float
    turns: list[int]  # the number of turns in each prompt
    bad_prompts: dict[int, str]  # by prompt number, the fault that the prompt always gets at its last turn
    faults: list[Fault]
    stops: list[tuple[float, str]]  # the time of each stop, and "terminate" or "kill"
    token_budget: int | None  # applies to the first run only
    # The share of a variant with thinking off, for each run in turn. Any later runs keep the last share.
    shares: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, seed: int) -> "Scenario":
        random = Random(seed)
        servers, prompts = random.choice([1, 1, 2]), random.choice([12, 40, 40, 120])
        kinds = random.choices(OF_THE_JOB + OF_THE_SERVER + ("crash",), k=random.choice([0, 0, 1, 2, 4]))
        kinds = ["streams nothing" if kind == "hang" and seed % 2 else kind for kind in kinds]
        bad = random.sample(range(prompts), round(prompts * random.choice([0, 0, 0, 0.03, 0.17])))
        return cls(
            seed=seed,
            hardware=[_hardware(random) for _ in range(servers)],
            has_loads=random.random() < 0.5,
            route=random.choice([*ROUTES, "generate", "generate"]),
            concurrency=random.choice(["auto", "auto", "4", "32"]),
            mean_tokens=random.choice([150, 400, 1200]) if prompts < 100 else 150,
            restart_seconds=random.choice([1, 20, 600]),
            turns=[random.choice([1, 1, 1, 2, 3]) for _ in range(prompts)],
            bad_prompts={n: random.choice(["empty_answer", "late_loop", "400", "500"]) for n in bad}
            | dict.fromkeys(bad[: random.random() < 0.3], "crash"),
            faults=[
                Fault(random.uniform(0, 150), random.choice([2, 15, 150, 600]), kind, random.randrange(servers))
                for kind in kinds
            ],
            stops=[
                (random.uniform(0, 200), random.choice(["terminate", "kill"]))
                for _ in range(random.choice([0, 0, 1, 3]))
            ],
            token_budget=random.choice([None, None, None, 3000]),
            shares=random.choice([[], [], [], [0.3], [0.2, 0.8, 0.2, 0.8]]),
        )

    @property
    def flags(self) -> list[object]:
        return [*ROUTES[self.route][1], "--concurrency", self.concurrency]

    @property
    def has_random_faults(self) -> bool:
        return any(fault.kind == "half" for fault in self.faults)

    @property
    def all_turns(self) -> list[str]:
        return [turn for row in self.rows() for turn in row["turns"]]

    @property
    def bad_turns(self) -> set[str]:
        return {f"Question {number}.{self.turns[number] - 1}" for number in self.bad_prompts}

    def rows(self) -> list[Json]:
        return [{"turns": [f"Question {n}.{turn}" for turn in range(turns)]} for n, turns in enumerate(self.turns)]

    def config(self, run: int) -> Json:
        shares = self.shares[min(run, len(self.shares) - 1) :][:1]
        variants = [{"share": share, "generation": {"reasoning": "none"}} for share in shares]
        return {"datasets": {"d": {"source": "d.jsonl", "variants": variants}}}


def _hardware(random: Random) -> Hardware:
    base = random.choice([Hardware(4, 25), Hardware(16, 25), Hardware(64, 50), replace(KIMI, kv_tokens=16_000)])
    oddities: list[dict[str, Any]] = [{}, {}, {}, {"compile_seconds": 180}, {"max_queue": 4}, {}]
    oddities[-1] = {"others": min(base.slots, 8) * 2}
    return replace(base, **random.choice(oddities))


class Stage:
    """The scenario's servers, and the faults that each has at the moment."""

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._random = Random(scenario.seed)
        self.active: list[Fault] = []
        self.met: set[str] = set()  # the kinds of fault that the present run has met
        self.asked: set[str] = set()  # the prompts' first turns that were sent to some server
        self.servers = [self._server(number, hardware) for number, hardware in enumerate(scenario.hardware)]

    def schedule(self, simulation: Simulation) -> None:
        for fault in self._scenario.faults:
            simulation.at(fault.start, partial(self._begin, fault, simulation))
        for when, how in self._scenario.stops:
            simulation.at(when, getattr(simulation, how))

    def on_new_run(self) -> None:
        self.met = {fault.kind for fault in self.active}
        self.met.update("crash" for server in self.servers if not server.is_up)
        self.met.update("blip" for server in self.servers if server.resets)  # a blip still hits the next GET

    def _server(self, number: int, hardware: Hardware) -> SimulatedServer:
        scenario = self._scenario
        return SimulatedServer(
            hardware,
            faults=set(ROUTES[scenario.route][0]),
            faults_of=lambda body: self._faults_of(body, number),
            on_missed=self._note_asked,
            mean_tokens=scenario.mean_tokens,
            spread=SPREAD,
            has_loads=scenario.has_loads,
            restart_seconds=scenario.restart_seconds,
            keeps_bodies=False,
        )

    def _kinds(self, server: int) -> set[str]:
        return {fault.kind for fault in self.active if fault.server == server}

    def _note_asked(self, body: Json) -> None:
        for message in body.get("messages") or language.unrender(body.get("input_ids", []), "")["messages"]:
            self.asked.update(re.findall(r"^Question \d+\.0$", message["content"] or ""))

    def _faults_of(self, body: Json, server: int) -> set[str]:
        text, scenario = body["messages"][-1]["content"], self._scenario
        if not text.startswith("Question"):
            return set()
        number, turn = map(int, text.split()[1].split("."))
        self._note_asked(body)
        if number in scenario.bad_prompts and turn == scenario.turns[number] - 1:
            self.met.update({"crash"} & {scenario.bad_prompts[number]})
            return {scenario.bad_prompts[number]}
        kinds = self._kinds(server) & set(OF_THE_JOB)
        if "half" in kinds and self._random.random() < 0.5:
            kinds.add("skips_thinking")
        if body["continued"]:  # a continued reply keeps the reasoning with which it began
            return kinds - {"skips_thinking"}
        if "skips_thinking" in kinds and not body["chat_template_kwargs"]["thinking"]:
            return kinds - {"skips_thinking"} | {"empty_answer"}
        return kinds

    def _begin(self, fault: Fault, simulation: Simulation) -> None:
        if fault.kind == "other model" and not Folder(simulation.out, "d").has_rows():
            return  # an empty OUT accepts any model, so this would not be a fault
        simulation.at(fault.start + fault.seconds, partial(self._end, fault))
        self.active.append(fault)
        self.met.add(fault.kind)
        self.servers[fault.server].resets += fault.kind == "blip"
        self._apply(fault.server, restart=fault.kind in ("crash", "no_parser", "other model"))

    def _end(self, fault: Fault) -> None:
        self.active.remove(fault)
        self._apply(fault.server, restart=fault.kind in ("hang and restart", "no_parser", "other model"))

    def _apply(self, number: int, restart: bool) -> None:
        server, kinds = self.servers[number], self._kinds(number)
        if restart:
            server.crash()
        server.faults = ROUTES[self._scenario.route][0] | (kinds & {"no_parser", "429"})
        server.faults |= {"hang"} if kinds & set(HANGS) else set()
        # The running count of a hung server never falls, so it stays raised until every overlapping hang has ended.
        stays_raised = server.reports_all_as_running and "hang" in server.faults
        server.reports_all_as_running = "streams nothing" in kinds or stays_raised
        server.idle_timeout = 60 if "proxy" in kinds else None
        server.model_path = "models/other" if "other model" in kinds else "models/stand-in"
        server.mean_tokens = self._scenario.mean_tokens + 50 * ("other model" in kinds)  # so that its replies differ
