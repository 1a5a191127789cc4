"""Link the requests of a log into sessions.

A client sends its whole history again with each request. So a request continues an earlier one if its messages begin
with that request's messages and its reply. System messages are not compared, because sessions share them, and some
clients change a line of theirs each time. If no messages match, a request still continues an earlier one whose token
ids it begins with. Only hashes stay in memory.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import orjson
import xxhash

from pipeline.core.histories import gist
from pipeline.core.records import Message, TokenIds

MOST_ALIKE = 64  # Many sessions can open alike. Only the newest of them are looked at.
_LEFT_OUT, _REPLY, _OTHER = range(3)


class MessageHashes(NamedTuple):
    exact: int
    gist: int  # equal for the forms in which clients send one message back
    part: int  # what the message is to the linking

    @classmethod
    def of(cls, message: Message) -> "MessageHashes":
        part = {"system": _LEFT_OUT, "developer": _LEFT_OUT, "assistant": _REPLY}.get(message["role"], _OTHER)
        exact = xxhash.xxh3_64_intdigest(orjson.dumps(message, option=orjson.OPT_SORT_KEYS))
        return cls(exact, xxhash.xxh3_64_intdigest(gist(message)), part)


@dataclass(frozen=True, slots=True)
class Links:
    """The hashes by which one request is linked to others."""

    needs: Sequence[int]  # the starts of its history that an earlier request may offer, shortest first
    offers: Sequence[int]  # what a later request's history would begin with
    system: int

    @classmethod
    def of(cls, history: Sequence[MessageHashes], reply: MessageHashes) -> "Links":
        """A history without its reply is offered only if it holds an earlier reply. An opening alone is too common."""
        needs: list[int] = []
        chain = system = 0
        for _, said, part in history:
            if part == _LEFT_OUT:
                system = hash((system, said))
                continue
            if part == _REPLY and needs:
                needs.append(chain)
            chain = hash((chain, said))
            if part == _REPLY:
                needs.append(chain)
        own = [chain] if needs else []
        return cls([*needs, *own], [*own, hash((chain, reply.gist))], system)


@dataclass(slots=True)
class _Step:
    session: str
    system: int
    is_continued: bool = False


class SessionIndex:
    """Finds the session that a request continues."""

    def __init__(self) -> None:
        self._steps: dict[int, list[_Step]] = defaultdict(list)  # by each hash that the step offers

    def add(self, session: str, links: Links, ids_hash: int, is_continued: bool = False) -> None:
        """Add a request of a session. `ids_hash` is from `hash_of_ids`, for the ids of its prompt and its reply."""
        step = _Step(session, links.system, is_continued)
        for offered in (*links.offers, ids_hash):
            self._steps[offered] = [*self._steps[offered][1 - MOST_ALIKE :], step]

    def by_messages(self, links: Links) -> str | None:
        """Return the session with the longest start of this request's history, or None."""
        return self._find(reversed(links.needs), links.system)

    def by_ids(self, prompt_ids: TokenIds, stop_token: int | None) -> str | None:
        """Return the session with the longest start of these token ids, or None. A reply ends with `stop_token`."""
        digest, start, starts = xxhash.xxh3_64(), 0, []
        for end in (np.flatnonzero(prompt_ids == stop_token) + 1).tolist():
            digest.update(prompt_ids[start:end].data)
            starts.append(digest.intdigest())
            start = end
        return self._find(reversed(starts), 0)

    def _find(self, hashes: Iterator[int], system: int) -> str | None:
        """If several requests offer the same hash, prefer the same system prompt, and a request not yet continued."""
        if not (steps := next(filter(None, map(self._steps.get, hashes)), None)):
            return None
        step = min(steps, key=lambda one: (one.system != system, one.is_continued))
        step.is_continued = True
        return step.session


def hash_of_ids(*parts: TokenIds) -> int:
    digest = xxhash.xxh3_64()
    for ids in parts:
        digest.update(ids.data)
    return digest.intdigest()
