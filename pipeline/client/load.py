"""Read a server's own report of its load. The report also shows whether a slow server is still working."""

import asyncio
import math
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, TypeVar

from pipeline.client.connection import Connection
from pipeline.core.clock import now
from pipeline.core.records import Failure, Reason

RESERVE = 4096  # tokens of the KV pool that SGLang may hold back for each running reply
MORE_KV = (
    "Raise --mem-fraction-static, and --max-total-tokens if it is set. `python -m pipeline.tune` tries that for you."
)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Load:
    """The requests of all clients on a server. `kv_tokens` and `slots` are 0 if the server does not report them."""

    running: int
    waiting: int
    used_tokens: int
    kv_tokens: int
    slots: int

    @classmethod
    def parse(cls, reply: Any) -> "Load":
        """Add up the reply of /v1/loads or /get_load, which has an entry for each data-parallel rank."""
        ranks = reply["loads"] if isinstance(reply, dict) else reply

        def total(key: str) -> int:
            return sum(int(rank.get(key) or 0) for rank in ranks)

        waiting = sum(rank["num_waiting_reqs"] for rank in ranks)
        return cls(
            running=total("num_running_reqs") or max(total("num_reqs") - waiting, 0),
            waiting=waiting,
            used_tokens=total("num_used_tokens") or total("num_tokens"),
            kv_tokens=total("max_total_num_tokens"),
            slots=total("max_running_requests"),
        )


class LoadReader:
    """Reads one server's load, and remembers which endpoint reports it and when it last changed."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._paths = ["/v1/loads", "/get_load"]
        self.last: Load | None = None  # None if the last reading failed, or if the server reports no load
        self.changed_at = -math.inf  # when the number of running requests or of their tokens last changed

    async def read(self) -> Load | None:
        before, self.last = self.last, await self._fetch()
        if before and self.last and (before.running, before.used_tokens) != (self.last.running, self.last.used_tokens):
            self.changed_at = now()
        return self.last

    async def _fetch(self) -> Load | None:
        while self._paths:
            try:
                return Load.parse(await self._connection.get(self._paths[0]))
            except Failure as failure:
                if failure.status not in (404, 405):
                    return None
                self._paths.pop(0)
            except (AttributeError, KeyError, TypeError, ValueError):  # Some other program answers at this path.
                self._paths.pop(0)
        return None


async def patiently(reply: Awaitable[Result], connection: Connection, seconds: float) -> Result:
    """Wait for `reply`. Raise a Failure once `seconds` have passed with no reply and no change in the server's load."""
    task, loads, started = asyncio.ensure_future(reply), LoadReader(connection), now()
    try:
        while not (await asyncio.wait([task], timeout=seconds / 4))[0]:
            await loads.read()
            if not task.done() and now() - max(started, loads.changed_at) >= seconds:
                raise Failure(Reason.SILENT, f"no reply in {seconds:g} s")
        return task.result()
    finally:
        if not task.cancel() and not task.cancelled():
            task.exception()  # Collect an error that came just as we were cancelled, or asyncio would log it.
