"""A stand-in that runs on the simulator's event loop, and the connection through which the pipeline calls it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import orjson

from lab.standin.calls import Call, Cut, EndOfStream, Json, Response
from lab.standin.server import StandIn
from pipeline.client.connection import Connection
from pipeline.core.records import Failure, Reason

LATENCY = 0.002  # seconds


@dataclass
class SimulatedServer(StandIn):
    """A stand-in server that is called directly. It listens on no port, and `port` only gives it a URL."""

    port: int = 1
    poll: float = 1
    restart_seconds: float = 600
    stream_interval: int = 64
    on_missed: Callable[[Json], None] = lambda body: None  # called for a request that comes while the server is down
    reports_all_as_running: bool = False  # if true, the load endpoint counts the waiting requests as running

    def __post_init__(self) -> None:
        super().__post_init__()
        self.connections: dict[asyncio.Timeout, None] = {}  # a connection is closed by expiring its timeout

    async def handle(self, request: Call) -> Response | EndOfStream:
        response = await super().handle(request)
        if self.reports_all_as_running and request.path == "/v1/loads" and request.path in self._pages():
            return Response({"loads": [{"num_running_reqs": len(self.engine.jobs), "num_waiting_reqs": 0}]})
        return response

    def crash(self) -> None:
        if self.is_up:
            self.crashes += 1
            self.stop()
            asyncio.get_running_loop().call_later(self.restart_seconds, self.boot)

    def stop(self) -> None:
        self.engine.advance()
        self.is_up = False
        for connection in self.connections:
            if not connection.expired():
                connection.reschedule(0)


class InProcessConnection(Connection):
    def __init__(self, server: SimulatedServer) -> None:
        self.url, self._key, self._server = server.url, "", server

    async def get(self, path: str) -> Any:
        return await self._call("GET", path, {}, {}, None)

    async def post(
        self, path: str, body: dict[str, Any], deadline: float | None, headers: Mapping[str, str] | None = None
    ) -> Any:
        with self._as_failures(deadline):
            async with asyncio.timeout(deadline):
                return await self._call("POST", path, body, headers or {}, None)

    async def stream(
        self, path: str, body: dict[str, Any], on_event: Callable[[Any], None], headers: Mapping[str, str]
    ) -> None:
        await self._call("POST", path, body, headers, on_event)

    async def close(self) -> None:
        pass

    async def _call(
        self, method: str, path: str, body: Json, headers: Mapping[str, str], on_event: Callable[[Any], None] | None
    ) -> Any:
        async def send(events: Sequence[Json]) -> None:
            for event in events:
                if "error" in event:
                    raise self.refusal(event["error"]["code"], event)
                assert on_event
                on_event(event)

        await asyncio.sleep(LATENCY)
        as_sent = orjson.loads(orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY))
        if not self._server.is_up:
            self._server.on_missed(as_sent)
            raise Failure(Reason.UNREACHABLE, "Connection refused")
        response = await self._handle(Call(method, path, headers, as_sent, send))
        if isinstance(response, EndOfStream):
            return None
        if response.status >= 400:
            raise self.refusal(response.status, response.body, float(response.headers.get("Retry-After", 0)))
        if isinstance(response.body, str):
            raise Failure(Reason.SERVER_ERROR, "the reply is not JSON")
        return response.body

    async def _handle(self, call: Call) -> Response | EndOfStream:
        with suppress(Cut, TimeoutError):
            async with asyncio.timeout(None) as connection:
                self._server.connections[connection] = None
                try:
                    return await self._server.handle(call)
                finally:
                    del self._server.connections[connection]
        raise Failure(Reason.UNREACHABLE, "Server disconnected")
