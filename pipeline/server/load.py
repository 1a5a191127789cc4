"""A server's own report of its load. It also shows whether a server that is slow to answer is working."""

import asyncio
import time
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, TypeVar

from pipeline.core.records import Failure, Reason
from pipeline.server.connection import Connection

Result = TypeVar("Result")


@dataclass(frozen=True)
class Load:
    running: int
    waiting: int
    kv_usage: float
    kv_tokens: int  # the pool's size; 0 where the server does not say

    @classmethod
    def parse(cls, reply: Any) -> "Load":
        """/v1/loads or /get_load: an entry for each data-parallel rank."""
        ranks = reply["loads"] if isinstance(reply, dict) else reply
        waiting = sum(rank["num_waiting_reqs"] for rank in ranks)
        running = sum(
            rank.get("num_running_reqs", rank.get("num_reqs", 0) - rank["num_waiting_reqs"]) for rank in ranks
        )
        pool = sum(rank.get("max_total_num_tokens", 0) for rank in ranks)
        return cls(running, waiting, max(rank.get("token_usage", 0) for rank in ranks), pool)


class LoadReader:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._paths = ["/v1/loads", "/get_load"]
        self._last: Load | None = None
        self.changed_at = 0.0  # when running requests were last seen to gain tokens, end or begin

    @property
    def is_available(self) -> bool:
        return bool(self._paths) and self._last is not None

    async def read(self) -> Load | None:
        """None where the server does not tell, as routers do not."""
        while self._paths:
            try:
                load = Load.parse(await self._connection.get(self._paths[0]))
            except Failure as failure:
                if failure.status not in (404, 405):
                    return None
                self._paths.pop(0)
            except (AttributeError, KeyError, TypeError, ValueError):  # another program's page
                self._paths.pop(0)
            else:
                if self._last and (load.running, load.kv_usage) != (self._last.running, self._last.kv_usage):
                    self.changed_at = time.monotonic()
                self._last = load
                return load
        return None


async def patiently(reply: Awaitable[Result], connection: Connection, seconds: float) -> Result:
    """Wait for `reply` for `seconds`, and for longer while the server's load shows that it works through a queue."""
    task, loads, started = asyncio.ensure_future(reply), LoadReader(connection), time.monotonic()
    try:
        while not (await asyncio.wait([task], timeout=seconds / 4))[0]:
            await loads.read()
            if not task.done() and time.monotonic() - max(started, loads.changed_at) >= seconds:
                raise Failure(Reason.SILENT, f"no reply in {seconds:g} s")
        return task.result()
    finally:
        task.cancel()
