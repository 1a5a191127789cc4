"""The stand-in's HTTP side. Its attributes may be changed while it runs."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import orjson
from aiohttp import web

from lab.processes import free_port
from lab.standin import language, replies
from lab.standin.engine import Engine, Hardware

Body = dict[str, Any]


def _json(body: Any, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def _error(message: str, status: int) -> web.Response:
    return _json({"object": "error", "message": message, "code": status}, status)


@dataclass
class StandIn:
    hardware: Hardware = field(default_factory=Hardware)
    faults: set[str] = field(default_factory=set)  # of every request: see replies.py, and `_chat` below
    faults_of: Callable[[Body], Iterable[str]] = lambda _: ()  # of one request
    model: str = "stand-in"
    model_path: str = "models/stand-in"
    preamble: str = ""  # its chat template starts with this
    context: int = 32768
    key: str | None = None
    mean_tokens: int = 0  # of a reply to an unknown prompt; 0 gives one sentence
    spread: float = 1.0  # sigma of the log-normal lengths
    has_loads: bool = True
    port: int = field(default_factory=free_port)
    keeps_bodies: bool = True

    def __post_init__(self) -> None:
        self.url = f"http://127.0.0.1:{self.port}"
        self.engine = Engine(self.hardware)
        self.requests = 0
        self.bodies: list[Body] = []
        self.held = 0

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """In a thread of its own."""
        self.engine, ready = Engine(self.hardware), threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self.serve(ready)), daemon=True)
        self._thread.start()
        ready.wait(30)

    def stop(self) -> None:
        """As a crash would: the requests in flight are dropped."""
        self._stopping.set()
        self._thread.join()

    async def serve(self, ready: threading.Event) -> None:
        app = web.Application(middlewares=[self._guard], client_max_size=1 << 28)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/{path:.*}", self._info)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", self.port, backlog=4096).start()
        ready.set()
        while not self._stopping.is_set():
            await asyncio.sleep(0.02)
        await runner.cleanup()

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]
    ) -> web.StreamResponse:
        self.requests += 1
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return _json({"error": "Unauthorized"}, 401)
        return await handler(request)

    async def _info(self, request: web.Request) -> web.Response:
        engine, faults = self.engine, self.faults
        info = {
            "model_path": self.model_path,
            "reasoning_parser": None if "no_parser" in faults else "kimi" if "wrong_parser" in faults else "kimi_k2",
            "tool_call_parser": None if "no_tool_parser" in faults else "kimi_k2",
        }
        load = {
            "num_running_reqs": len(engine.running),
            "num_waiting_reqs": len(engine.waiting),
            "max_total_num_tokens": self.hardware.kv_tokens,
            "token_usage": min(engine.used_tokens / self.hardware.kv_tokens, 1),
        }
        pages = {
            "/health": {},
            "/v1/models": {"data": [{"id": self.model, "owned_by": "sglang", "max_model_len": self.context}]},
            "/stats": {name: getattr(engine, name) for name in ("busy", "peak", "started", "generated")},
            **({"/v1/loads": {"loads": [load]}} if self.has_loads else {}),
        }
        if "no_info" not in faults:
            extra = {"api_key": self.key, "enable_deterministic_inference": "deterministic" in faults}
            pages.update({"/get_model_info": info, "/get_server_info": {**info, **extra}})
        return _json(pages[request.path]) if request.path in pages else _json({"detail": "Not Found"}, 404)

    async def _chat(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        if self.keeps_bodies:
            self.bodies.append(body)
        while "hold" in (faults := {*self.faults, *self.faults_of(body)}):
            self.held += 1
            try:
                await asyncio.sleep(0.02)
            finally:
                self.held -= 1
        for status in faults & {"400", "500", "503"}:
            return _error(f"It failed for {request.headers.get('Authorization')}.", int(status))
        if self.engine.is_full():
            return _error("The request queue is full.", 503)
        thinking = "thinking_off" not in faults and body.get("chat_template_kwargs", {}).get("thinking", True)
        prompt = language.render(body, self.preamble, thinking)
        if refusal := self._too_long(len(prompt), body["max_tokens"]):
            return _error(refusal, 400)
        reply = replies.completion(
            language.reply_to(body, self.mean_tokens, self.spread), prompt, body, thinking, faults
        )
        is_first_turn = not any(message.get("reasoning_content") for message in body["messages"])
        await self.engine.generate(len(prompt), reply["usage"]["completion_tokens"], is_first_turn)
        return web.Response(text="<html>") if "html" in faults else _json(reply)

    def _too_long(self, prompt: int, wanted: int) -> str | None:
        most = self.context
        if wanted > most:
            return f"max_completion_tokens is too large: {wanted}.This model supports at most {most} completion tokens."
        if prompt >= most:
            return f"The input ({prompt} tokens) is longer than the model's context length ({most} tokens)."
        if prompt + wanted > most:
            return (
                f"Requested token count exceeds the model's maximum context length of {most} tokens. You requested a "
                f"total of {prompt + wanted} tokens: {prompt} tokens from the input messages and {wanted} tokens for "
                "the completion."
            )
        return None
