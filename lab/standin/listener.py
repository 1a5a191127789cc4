"""Serve a stand-in over HTTP on a loopback port, in a separate thread."""

import asyncio
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import orjson
from aiohttp import web

from lab.standin.calls import Call, Cut, EndOfStream, Json

if TYPE_CHECKING:
    from lab.standin.server import StandIn


class Listener:
    def __init__(self, server: "StandIn") -> None:
        self._server = server
        self._ready, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._is_crashing = False

    def start(self) -> None:
        self._thread.start()
        if not self._ready.wait(30):
            raise RuntimeError(f"The stand-in could not listen on port {self._server.port}.")

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def crash(self) -> None:
        self._is_crashing = True

    async def _serve(self) -> None:
        server = self._server
        while not self._stopping.is_set():
            runner = await self._listen()
            self._ready.set()
            while not (self._stopping.is_set() or self._is_crashing):
                await asyncio.sleep(server.poll)
            server.is_up = False
            server.crashes += self._is_crashing
            await runner.cleanup()
            back_at = time.monotonic() + server.restart_seconds
            while not self._stopping.is_set() and time.monotonic() < back_at:
                await asyncio.sleep(server.poll)

    async def _listen(self) -> web.AppRunner:
        self._is_crashing = False
        app = web.Application(client_max_size=1 << 28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self._server.port, backlog=4096).start()
        self._server.boot()
        return runner

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})

        async def send(events: Sequence[Json]) -> None:
            await stream.prepare(request)
            await stream.write(b"".join(b"data: %b\n\n" % orjson.dumps(event) for event in events))

        body = orjson.loads(await request.read() or b"{}")
        with suppress(Cut, ConnectionError):
            if self._is_crashing:  # do not answer, because the server may already have the settings of its next start
                raise Cut
            response = await self._server.handle(Call(request.method, request.path, dict(request.headers), body, send))
            if isinstance(response, EndOfStream):
                await stream.write(b"data: [DONE]\n\n" if response.is_marked else b"")
                return stream
            if isinstance(response.body, str):
                return web.Response(text=response.body, status=response.status)
            content, kind = orjson.dumps(response.body), "application/json"
            return web.Response(body=content, status=response.status, headers=response.headers, content_type=kind)
        if request.transport:
            request.transport.close()
        return stream
