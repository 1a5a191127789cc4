"""--max-reject-rate: stop the run when many prompts fail although no server can be shown to be at fault."""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.errors import PipelineError
from pipeline.core.records import Failure
from pipeline.scheduling.blame import meaning_of
from pipeline.scheduling.server import Period

# A dataset's recent prompts are a quarter of it, within these bounds. So 5% of a dataset may fail in a row.
RECENT = (200, 1000)
FEWEST = (40, 100)  # the same for the fewest prompts that a share is taken of, which matters at the start of a job


@dataclass(frozen=True)
class Failed:
    """A failure of a conversation's turn, without the reply, which would be large."""

    conversation_id: str
    failure: Failure
    period: Period | None  # the server's period whose end excuses the failure; None if nothing does

    @classmethod
    def of(cls, conversation_id: str, failure: Failure, period: Period | None) -> "Failed":
        return cls(conversation_id, Failure(failure.reason, failure.detail, status=failure.status), period)

    @property
    def is_excused(self) -> bool:
        return self.period is not None and self.period.has_ended


class RejectLimit:
    """The share of one dataset's recent prompts that were rejected or set aside."""

    def __init__(self, dataset: str, size: int, done: int, most: float) -> None:
        """The `done` prompts of earlier runs count as good, so that a resumed run is judged as an unbroken run is."""
        self.window = _within(size // 4, RECENT)
        self.started = self.ended = 0  # prompts of this run
        self.is_checking_servers = False  # the share is over the limit, and a server may yet turn out to be the cause
        self.burst: list[Failed] = []  # the failures that tripped the limit, and those that came after
        self._dataset = dataset
        self._most = most
        self._done = done
        self._fewest = _within(size // 4, FEWEST)
        self._recent: deque[Failed | None] = deque(maxlen=self.window)

    @property
    def is_exceeded(self) -> bool:
        return len(self._failures()) > self._most * self._judged

    @property
    def may_yet_trip(self) -> bool:
        return self.ended < self.started or self.is_checking_servers

    def on_end(self, failed: Failed | None) -> None:
        """Count a prompt that was stored, or else rejected or set aside with this failure."""
        self.ended += 1
        if failed and meaning_of(failed.failure).is_free:
            return
        self._recent.append(failed)
        if failed and self.burst:
            self.burst.append(failed)

    def trip(self) -> PipelineError:
        """Return the error that stops the run, and note the failures whose rejects are to be withdrawn."""
        self.burst = self._failures()
        share = f"more than {self._most:.0%} of {self._judged:,}"
        return too_many_failures(f"{len(self.burst):,} recent prompts of {self._dataset} failed, {share}", self.burst)

    @property
    def _judged(self) -> int:
        """Failures end sooner than long replies do, so a prompt that is still being generated counts as good."""
        return min(max(self._done + self.started, self._fewest), self.window)

    def _failures(self) -> list[Failed]:
        return [failed for failed in self._recent if failed and not failed.is_excused]


def too_many_failures(seen: str, failures: Sequence[Failed]) -> PipelineError:
    return PipelineError(
        f"{seen}, so the run has stopped. Those prompts stay pending.\n{explain(failures)} If the prompts are at "
        "fault, raise --max-reject-rate; 1 turns it off."
    )


def explain(failures: Sequence[Failed]) -> str:
    """Return the commonest reason, an example's id and the cure. This reaches events, so it quotes no prompt."""
    reason = Counter(failed.failure.reason for failed in failures).most_common(1)[0][0]
    example = next(failed for failed in failures if failed.failure.reason == reason)
    return (
        f"The commonest reason is {reason}: {example.failure.detail.rstrip('.')}.\n"
        f"Example: the prompt with the id {example.conversation_id}.\n"
        f"{meaning_of(example.failure).cure} Then run the same command again."
    )


def _within(value: int, bounds: tuple[int, int]) -> int:
    return min(max(value, bounds[0]), bounds[1])
