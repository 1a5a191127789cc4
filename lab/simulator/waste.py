"""Bounds on the tokens that a kill may lose, and on the tokens that each fault may waste.

Both bounds come from the servers' own counters and from the scenario, so they do not depend on what the run reports.
"""

from collections import deque

from lab.simulator.network import SimulatedServer
from lab.simulator.rows import healthy_reply
from lab.simulator.scenario import CONTINUING, Fault, Scenario
from pipeline.core.config import Generation

KILL_SECONDS = 12  # docs/recovery.md promises that a kill loses "the last 10 s or so" of each reply
CHUNK = 64  # tokens of a reply that a server may have generated and not yet sent
INTERRUPTED_REPLY = 4 * CHUNK  # one chunk, and the tokens that no identity check had confirmed yet
CUT_REPLY = 800  # tokens until a bad stream is cut: it goes wrong at token 200, and is checked every 256 tokens
SHORT_BAD_REPLY = 32
REQUESTS_UNTIL_NOTICED = 18  # further bad replies until the run notices a fault, beyond the requests in flight
SECONDS_PER_CONTROL_REQUEST = 30  # the interval between control requests to an ejected server
CONTROL_REQUESTS = 3  # each fault and each bad prompt may waste this many full-length replies
MOST_TRIES = 17


class RecentTokens:
    """Records the servers' token totals over the last few seconds. Call `sample` once a second."""

    def __init__(self, servers: list[SimulatedServer]) -> None:
        self._servers = servers
        self._samples = deque([(0, 0)], maxlen=KILL_SECONDS + 1)

    def sample(self) -> None:
        self._samples.append(self._totals())

    def most_lost_by_kill(self, scenario: Scenario) -> int:
        """Return the most tokens that a kill at this moment may lose, of those that the run has received."""
        generated_then, ended_then = self._samples[0]
        generated, _ = self._totals()
        if scenario.route not in CONTINUING:
            return generated - ended_then  # every reply that was recently in flight must start again
        return generated - generated_then + CHUNK * sum(server.engine.peak for server in self._servers)

    def _totals(self) -> tuple[int, int]:
        """Return the tokens of all requests, and the tokens of the requests that have ended."""
        engines = [server.engine for server in self._servers]
        for engine in engines:
            engine.advance()
        generated = sum(server.generated for server in self._servers)
        return generated, generated - sum(each.made(job) for each in engines for job in each.jobs if not job.is_others)


def most_waste(scenario: Scenario, in_flight: list[int], stops: int) -> int:
    """Return the most tokens that the job may generate and not store.

    `in_flight` holds each server's peak number of requests, and `stops` is how many runs ended with work pending.
    """
    bounds = _Bounds(scenario)
    of_faults = sum(bounds.of_fault(fault, in_flight[fault.server]) for fault in scenario.faults)
    of_prompts = sum(bounds.of_bad_prompt(kind, max(in_flight)) for kind in scenario.bad_prompts.values())
    restarts_replies = len(scenario.shares) > 1 or any(how == "kill" for _, how in scenario.stops)
    of_stop = bounds.longest(sum(in_flight)) if restarts_replies else bounds.of_interruption(sum(in_flight))
    return of_faults + of_prompts + stops * of_stop


class _Bounds:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        modes = (True, False) if scenario.shares else (True,)
        replies = ([healthy_reply(turn, scenario.mean_tokens, mode) for mode in modes] for turn in scenario.all_turns)
        self._lengths = sorted((max(map(len, each)) for each in replies), reverse=True)
        self._control_requests = CONTROL_REQUESTS * self._lengths[0]
        self._degenerate_reply = Generation().max_tokens if scenario.route.startswith("whole") else CUT_REPLY

    def longest(self, replies: int) -> int:
        return sum(self._lengths[:replies])

    def of_interruption(self, requests: int) -> int:
        return requests * INTERRUPTED_REPLY if self._scenario.route in CONTINUING else self.longest(requests)

    def of_fault(self, fault: Fault, in_flight: int) -> int:
        bad_replies = in_flight + REQUESTS_UNTIL_NOTICED + round(fault.seconds / SECONDS_PER_CONTROL_REQUEST)
        match fault.kind:
            case "gibberish":
                tokens = bad_replies * self._degenerate_reply
            case "stream_ends":
                tokens = bad_replies * INTERRUPTED_REPLY
            case "skips_thinking":
                tokens = bad_replies * SHORT_BAD_REPLY
            case "half":  # every retry and every control request may fail again, at random
                tokens = len(self._lengths) * MOST_TRIES * SHORT_BAD_REPLY + self.longest(bad_replies)
            case "no_parser" | "other model":  # each of these faults restarts the server twice
                tokens = 2 * self.of_interruption(in_flight)
            case "proxy":  # the proxy cuts a request that has been silent for a minute, and may cut each retry too
                tokens = (1 + round(fault.seconds / 60)) * self.of_interruption(in_flight)
            case "crash" | "hang" | "hang and restart" | "streams nothing":
                tokens = self.of_interruption(in_flight)
            case _:  # the request is refused or lost before it generates anything
                tokens = 0
        return tokens + self._control_requests

    def of_bad_prompt(self, kind: str, in_flight: int) -> int:
        attempts = MOST_TRIES if self._scenario.faults else Generation().attempts
        match kind:
            case "crash":  # finding a poison prompt takes three crashes, or four with whole replies
                tokens = 4 * self.of_interruption(in_flight)
            case "late_loop":  # the last try may run to max_tokens, because a loop can end by itself
                tokens = attempts * self._degenerate_reply + Generation().max_tokens
            case "empty_answer":
                tokens = attempts * SHORT_BAD_REPLY
            case _:
                tokens = 0
        return tokens + self._control_requests
