"""A server's health, as the job's own replies show it. This only keeps count; monitor.py acts on it.

It follows Envoy's outlier detection: failures in a row, a failure rate well above the other servers', and an ejection
that grows each time. A server that comes back starts with a few requests, and doubles them with each good sign.
"""

from collections import deque

from pipeline.core.records import Failure

WINDOW = 32  # outcomes
IN_A_ROW = 6  # failures, after which a server gets no work until it has been checked
UNSTEADY = (4, 0.2)  # failures, and their share, above which a failure says little about its prompt
OUTLIER = (10, 0.3)  # the same, above which a server is ejected if another does three times better
OUTLIER_ON_PROBATION = (3, 0.3)
FLAKY = (2, 0.1)  # turns that failed and then worked, and their share, above which a few tries prove nothing
TURNS = 200  # that this share is taken of
FIRST_REQUESTS = 4
PROBATION = 9  # doublings of FIRST_REQUESTS
FORGIVEN_AFTER = 64  # good replies, after which the next ejection is a short one again
LONGEST_EJECTION = 64  # times the first


class Health:
    def __init__(self) -> None:
        self.last_failure: Failure | None = None
        self.failures_in_a_row = 0
        self.ejections = 0
        self.good_sent_at = 0.0  # when the newest request that got a good reply was sent
        self._outcomes: deque[bool] = deque(maxlen=WINDOW)
        self._retried_turns: deque[bool] = deque(maxlen=TURNS)
        self._good_replies = 0  # since the server last came back
        self._doublings = PROBATION
        self._was_ejected = False

    @property
    def allowance(self) -> float:
        """How many requests the server is trusted with."""
        return FIRST_REQUESTS * 2**self._doublings if self._doublings < PROBATION else float("inf")

    @property
    def is_on_probation(self) -> bool:
        """It was ejected for its replies, and has not yet given enough good ones."""
        return self._was_ejected and self._good_replies < PROBATION

    @property
    def is_unsteady(self) -> bool:
        return self._exceeds(*UNSTEADY)

    @property
    def is_failing(self) -> bool:
        return self.failures_in_a_row >= IN_A_ROW

    @property
    def is_flaky(self) -> bool:
        """Its bad replies are often good when asked again, as when one worker behind a router is broken."""
        fewest, share = FLAKY
        return sum(self._retried_turns) >= max(fewest, share * len(self._retried_turns))

    @property
    def ejection_factor(self) -> int:
        return min(2 ** max(self.ejections - 1, 0), LONGEST_EJECTION)

    def is_outlier_beside(self, other: "Health") -> bool:
        if len(other._outcomes) < WINDOW / 4 or 3 * other._failure_share > self._failure_share:
            return False
        return self._exceeds(*(OUTLIER_ON_PROBATION if self.is_on_probation else OUTLIER))

    def on_first_token(self) -> None:
        """After an outage this is sign enough. After bad replies, only a whole good reply is."""
        if not self._was_ejected:
            self._doublings += 1

    def on_good_reply(self, sent_at: float) -> None:
        self._outcomes.append(True)
        self._good_replies += 1
        self._doublings += 1
        self.on_cleared(sent_at)
        if self._good_replies >= FORGIVEN_AFTER:
            self.ejections = 0
            self._was_ejected = False

    def on_good_turn(self, had_bad_reply_here: bool) -> None:
        self._retried_turns.append(had_bad_reply_here)

    def on_failure(self, failure: Failure) -> None:
        self._outcomes.append(False)
        self.failures_in_a_row += 1
        self.last_failure = failure

    def on_cleared(self, checked_at: float) -> None:
        """A request sent at `checked_at` has shown that the server works, so earlier failures were the prompts'."""
        self.failures_in_a_row = 0
        self.good_sent_at = max(self.good_sent_at, checked_at)

    def on_ejection(self) -> None:
        self.ejections += 1
        self._was_ejected = True

    def start_slowly(self, is_distrusted: bool = False) -> None:
        self._outcomes.clear()
        self.failures_in_a_row = 0
        self._good_replies = 0
        self._doublings = 0
        self._was_ejected |= is_distrusted

    @property
    def _failure_share(self) -> float:
        return self._outcomes.count(False) / max(len(self._outcomes), 1)

    def _exceeds(self, failures: int, share: float) -> bool:
        return self._outcomes.count(False) >= failures and self._failure_share >= share
