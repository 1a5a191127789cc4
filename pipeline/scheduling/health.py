"""Whether a server's recent results put it in doubt. This module is pure.

A healthy server fails some prompts too, so doubt alone takes no work away from a server. Doubt only starts control
requests (control.py), and their result decides.
"""

import math

# Doubt is a CUSUM: each failed prompt adds 1, and each good reply takes RELIEF away. It reaches DOUBT_LIMIT after six
# failures in a row, and soon where more than a third of the prompts fail.
DOUBT_LIMIT = 6
RELIEF = 0.5


class Health:
    """The recent results of one server."""

    def __init__(self) -> None:
        self._doubt = 0.0
        self._bad_replies: list[float] = []  # when each was requested, if after the newest request with a good reply

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt >= DOUBT_LIMIT

    @property
    def makes_only_bad_replies(self) -> bool:
        """Whether new work would only waste tokens, so that it should wait for the result of the control requests."""
        return self.is_in_doubt and len(self._bad_replies) >= DOUBT_LIMIT

    def on_good_reply(self, sent_at: float) -> None:
        """Count a good reply. It says nothing about later requests, since it may have begun before a fault did."""
        self._doubt = max(self._doubt - RELIEF, 0)
        self._bad_replies = [moment for moment in self._bad_replies if moment > sent_at]

    def on_failure(self, sent_at: float, is_bad_reply: bool) -> None:
        """Count a failed prompt. A reply that breaks a rule has wasted tokens, and an error or a refusal has not."""
        self._doubt += 1
        if is_bad_reply:
            self._bad_replies.append(sent_at)

    def demand_check(self) -> None:
        """Put the server in doubt until it has passed its control requests, however many good replies come first."""
        self._doubt = math.inf

    def on_passed_check(self) -> None:
        self._doubt, self._bad_replies = 0, []
