"""A server's health: a pure state machine, and the only writer of a server's phase. monitor.py acts on it.

A healthy server is slow, full and often silent. So a doubt changes nothing for the work. Work is withheld only from a
server that fails the probe, fails a prompt that has worked, or makes nothing but bad replies.
"""

from enum import StrEnum

from pipeline.core.records import Phase

# The doubt is a CUSUM: each failed prompt adds 1, and each good reply takes RELIEF away. So it reaches DOUBT_LIMIT
# after six failures in a row, and soon where over a third of the prompts fail.
DOUBT_LIMIT = 6
RELIEF = 0.5


class Event(StrEnum):
    PASSED = "passes"
    FAILED_PROBE = "fails the probe"
    FAILED_REPLAY = "fails a replay"
    DOUBTED = "prompts fail"
    GOOD_REPLY = "a good reply"
    FELL_SILENT = "sends nothing"
    HEARD = "sends again"
    WENT_DOWN = "goes down"
    CHANGED = "changes"  # its model, parsers or template, or what the job requires of it


WORKING = (Phase.SERVING, Phase.CHECKING, Phase.SILENT)
# Any other event leaves the phase as it is. docs/recovery.md has this table as a diagram.
TRANSITIONS: dict[tuple[Phase, Event], Phase] = {
    (Phase.PROBING, Event.PASSED): Phase.SERVING,
    (Phase.PROBING, Event.FAILED_PROBE): Phase.PAUSED,
    (Phase.SERVING, Event.DOUBTED): Phase.CHECKING,
    (Phase.SERVING, Event.FELL_SILENT): Phase.SILENT,
    (Phase.CHECKING, Event.PASSED): Phase.SERVING,
    (Phase.CHECKING, Event.GOOD_REPLY): Phase.SERVING,
    (Phase.CHECKING, Event.FAILED_PROBE): Phase.PAUSED,
    (Phase.CHECKING, Event.FAILED_REPLAY): Phase.EJECTED,
    (Phase.CHECKING, Event.FELL_SILENT): Phase.SILENT,
    (Phase.SILENT, Event.HEARD): Phase.SERVING,
    (Phase.PAUSED, Event.PASSED): Phase.SERVING,
    (Phase.EJECTED, Event.PASSED): Phase.SERVING,
    **{(phase, event): Phase.PROBING for phase in WORKING for event in (Event.WENT_DOWN, Event.CHANGED)},
}


class Health:
    def __init__(self) -> None:
        self.phase = Phase.PROBING
        self.pauses = 0  # how often it has lost its work, for any cause
        self.doubt = 0.0
        # When each was asked for, since the newest request with a good reply. An error is none: it wastes no tokens.
        self._bad_replies: list[float] = []

    @property
    def is_working(self) -> bool:
        return self.phase in WORKING

    @property
    def makes_only_bad_replies(self) -> bool:
        """Until the check ends, or a later request gets a good reply. One begun before the fault shows nothing."""
        return self.phase == Phase.CHECKING and min(self.doubt, len(self._bad_replies)) >= DOUBT_LIMIT

    def on(self, event: Event) -> bool:
        """Whether the phase has changed."""
        before, self.phase = self.phase, TRANSITIONS.get((self.phase, event), self.phase)
        if before in WORKING and not self.is_working:
            self.pauses += 1
        if event == Event.PASSED:
            self.doubt, self._bad_replies = 0, []
        return self.phase != before

    def weigh(self, is_good: bool, is_reply: bool, sent_at: float) -> Event | None:
        """Count one prompt's result, and give the event that follows from it."""
        if is_good:
            self._bad_replies = [moment for moment in self._bad_replies if moment > sent_at]
        elif is_reply:
            self._bad_replies.append(sent_at)
        self.doubt = max(self.doubt - RELIEF, 0) if is_good else self.doubt + 1
        if self.doubt >= DOUBT_LIMIT:
            return Event.DOUBTED
        return Event.GOOD_REPLY if is_good else None
