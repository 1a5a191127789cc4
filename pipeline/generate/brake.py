"""--max-reject-rate: stop a run whose prompts keep failing when no server can be shown to be at fault."""

from collections import Counter, deque
from dataclasses import dataclass

from pipeline.core.errors import PipelineError
from pipeline.core.records import Failure, Reason

# A dataset's recent prompts are a quarter of it, within these bounds. So 5% of it may fail in a row.
RECENT = (200, 1000)
FEWEST = (40, 100)  # prompts that a share is taken of, at the start
FAILURES_BEFORE_ANY_SUCCESS = 24  # of prompts that were sent a few at a time, after the first ones had all failed
_COST_NOTHING = (Reason.PROMPT_TOO_LONG, Reason.BAD_REQUEST, Reason.BUSY)
_CURES = {
    Reason.EMPTY_REASONING: "Check the server's --reasoning-parser and chat template, on each worker behind a router.",
    Reason.UNSPLIT_REASONING: "Restart the server, or one worker behind its router, with its --reasoning-parser.",
    Reason.UNPARSED_TOOL_CALL: "Restart the server, or one worker behind its router, with its --tool-call-parser.",
    Reason.LOOP: "Raise --temperature: models loop far more near 0.",
    Reason.TRUNCATED: "Raise --max-tokens, or set `on_truncation: keep`.",
    Reason.TIMEOUT: "Raise `server.timeout`.",
    Reason.UNREACHABLE: "Look for a proxy that cuts long or idle connections.",
}


@dataclass(frozen=True)
class Failed:
    conversation_id: str
    last_message: str
    failure: Failure


class Brake:
    """Of one dataset. `check` raises once it has tripped."""

    def __init__(self, dataset: str, size: int, most: float) -> None:
        self._dataset = dataset
        self._most = most
        self._fewest = _within(size // 4, FEWEST)
        self._recent: deque[Failed | None] = deque(maxlen=_within(size // 4, RECENT))
        self._started = 0
        self._tripped: PipelineError | None = None
        self.burst: list[Failed] = []  # the failures that tripped it, and those that came after

    def on_start(self) -> None:
        self._started += 1

    def on_success(self) -> None:
        self._recent.append(None)

    def on_failure(self, failed: Failed) -> None:
        if failed.failure.reason in _COST_NOTHING:
            return
        self._recent.append(failed)
        if self._tripped:
            self.burst.append(failed)
            return
        failures = [each for each in self._recent if each]
        # Failures end sooner than long replies do, so a prompt that is still in work counts as good.
        judged = min(max(self._started, self._fewest), self._recent.maxlen or 0)
        if len(failures) > self._most * judged:
            self.burst = failures
            seen = (
                f"{len(failures):,} recent prompts of {self._dataset} failed, more than {self._most:.0%} of {judged:,}"
            )
            self._tripped = _stop(seen, failures)

    def check(self) -> None:
        if self._tripped:
            raise self._tripped


class FirstReplies:
    """Stops a run in which nothing has ever worked, before each prompt has had all its tries."""

    def __init__(self, most: float) -> None:
        self._is_on = most < 1
        self._failures: list[Failed] = []

    def on_failure(self, failed: Failed) -> None:
        if self._is_on and failed.failure.reason not in (Reason.PROMPT_TOO_LONG, Reason.BAD_REQUEST):
            self._failures.append(failed)

    def check(self) -> None:
        if len(self._failures) >= FAILURES_BEFORE_ANY_SUCCESS:
            raise _stop("The server passes the probe, but not one prompt of the job has worked", self._failures)


def _stop(seen: str, failures: list[Failed]) -> PipelineError:
    reason = Counter(failed.failure.reason for failed in failures).most_common(1)[0][0]
    example = next(failed for failed in failures if failed.failure.reason == reason)
    return PipelineError(
        f"{seen}, so the run has stopped. Those prompts stay pending.\n"
        f"The commonest reason is {reason}: {example.failure.detail}.\n"
        f"Example: {example.conversation_id}, which ends with {example.last_message[-200:]!r}\n"
        f"{_CURES.get(reason, 'Read the log of the server, and restart it.')} Then run the same command again. If the "
        "prompts are at fault, raise --max-reject-rate; 1 turns it off."
    )


def _within(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])
