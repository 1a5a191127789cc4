"""JSON over HTTP to one server, through the openai client. What can go wrong becomes a Failure.

`client.post` with orjson on aiohttp costs about a quarter of the CPU of `chat.completions.create`, which validates
every token id.
"""

import asyncio
import errno
import os
import resource
import socket
from contextlib import suppress
from functools import cache
from typing import Any

import aiohttp
import httpx2
import openai
import orjson

from pipeline.errors import UsageError
from pipeline.records import Failure, Reason

CONNECT_TIMEOUT = 10
INFO_TIMEOUT = 10
KEEP_ALIVE = 3  # under SGLang's 5 s, so that no request is sent on a connection that is being closed
SPARE_FILES = 128
_REASONS = {
    **dict.fromkeys((400, 413, 422), Reason.BAD_REQUEST),
    **dict.fromkeys((429, 503), Reason.BUSY),
}


def api_key() -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("OPENAI_API_KEY holds a line break or a character that is not ASCII. Set it again.")
    return key


def allow_connections(wanted: int) -> int:
    """Raise the limit on open files towards `wanted` connections, and say how many it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else min(needed, hard), hard)
        )
    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES, 1)


def _socket(address: tuple[Any, ...]) -> socket.socket:
    """A long generation is silent, and NATs drop silent connections."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 15), ("TCP_KEEPCNT", 8)):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


@cache
def _parsed(url: str) -> httpx2.URL:
    return httpx2.URL(url)


class _Http(httpx2.AsyncClient):
    """Sends with aiohttp, and skips what httpx does for cookies, redirects and authentication.

    openai's own aiohttp client offers no socket options, and turns "no limit" into 100 connections.
    """

    def __init__(self) -> None:
        super().__init__(transport=httpx2.AsyncBaseTransport(), trust_env=False)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE, socket_factory=_socket),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json"},
        )

    def build_request(self, method: str, url: httpx2.URL | str, **given: Any) -> httpx2.Request:
        return httpx2.Request(method, _parsed(str(url)), headers=given["headers"], content=given.get("content"))

    async def send(self, request: httpx2.Request, **_: Any) -> httpx2.Response:
        headers = {"Authorization": request.headers["Authorization"]}
        sending = self._session.request(request.method, str(request.url), headers=headers, data=request.content or None)
        try:
            async with sending as reply:
                return httpx2.Response(reply.status, content=await reply.read(), request=request)
        except (aiohttp.ClientError, OSError) as error:
            cause = "Connection refused" if getattr(error, "errno", None) == errno.ECONNREFUSED else str(error)
            raise httpx2.ConnectError(cause or type(error).__name__) from None

    async def aclose(self) -> None:
        await self._session.close()


class _Client(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """None of the dozen that describe this machine: none is sent, and each costs time."""
        return {}


class Connection:
    def __init__(self, url: str) -> None:
        self.url = url
        self._key = api_key()
        self._client = _Client(
            base_url=url,
            api_key=self._key or "none",
            max_retries=0,
            timeout=None,
            http_client=_Http(),
        )

    async def post(self, path: str, body: dict[str, Any], deadline: float) -> Any:
        return await self._answer(
            self._client.post(self.url + path, content=orjson.dumps(body), cast_to=httpx2.Response), deadline
        )

    async def get(self, path: str) -> Any:
        return await self._answer(self._client.get(self.url + path, cast_to=httpx2.Response), INFO_TIMEOUT)

    async def close(self) -> None:
        await self._client.close()

    async def _answer(self, sending: Any, deadline: float) -> Any:
        try:
            async with asyncio.timeout(deadline):
                return orjson.loads((await sending).content)
        except TimeoutError:
            raise Failure(Reason.TIMEOUT, f"no reply in {deadline:g} s") from None
        except openai.APIConnectionError as error:
            raise Failure(Reason.UNREACHABLE, self._redacted(str(error.__cause__ or error))) from None
        except openai.APIStatusError as error:
            status = error.status_code
            detail = f"HTTP {status}: {self._redacted(_message(error.body))}"
            raise Failure(_REASONS.get(status, Reason.SERVER_ERROR), detail, status=status) from None
        except orjson.JSONDecodeError:
            raise Failure(Reason.SERVER_ERROR, "the reply is not JSON") from None

    def _redacted(self, text: str) -> str:
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.encode(errors="replace").decode().split())[:500]


def _message(body: Any) -> str:
    """Error bodies are {message}, {error: {message}}, {error: "..."} or {detail}."""
    while isinstance(body, dict) and (key := next((k for k in ("error", "message", "detail") if body.get(k)), None)):
        body = body[key]
    return str(body or "(no message)")
