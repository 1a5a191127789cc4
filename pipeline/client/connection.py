"""Send HTTP requests to one server through the openai client, and turn every error into a Failure."""

import asyncio
import os
import resource
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar

import aiohttp
import httpx2
import openai
import orjson
import pydantic

from pipeline.core.errors import UsageError
from pipeline.core.records import Failure, Reason

CONNECT_TIMEOUT = 10
INFO_TIMEOUT = 10
KEEP_ALIVE = 3  # SGLang closes an idle connection after 5 seconds. We close it sooner, so that no request meets that.
MOST_CONNECTIONS = 100_000  # The HTTP library needs a number. The scheduler sets the real limit.
SPARE_FILES = 128  # open files that are kept free for everything but connections
LONGEST_RETRY_AFTER = 300  # seconds
_REASONS = {
    **dict.fromkeys((400, 413, 422), Reason.BAD_REQUEST),
    **dict.fromkeys((429, 503), Reason.BUSY),
}

Shape = TypeVar("Shape", bound=pydantic.BaseModel)


def api_key() -> str:
    """Return OPENAI_API_KEY, or an empty string if the variable is not set."""
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError("OPENAI_API_KEY holds a line break or a character that is not ASCII. Set it again.")
    return key


def allow_connections(wanted: int) -> int:
    """Raise the limit on open files towards `wanted` connections, and return how many connections it allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + SPARE_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    allowed = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - SPARE_FILES, 1)


def parse(shape: type[Shape], reply: Any, what: str) -> Shape:
    """Return the reply as an instance of `shape`, or raise a Failure that says that the reply is not `what`."""
    try:
        return shape.model_validate(reply)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its body"
        raise Failure(Reason.SERVER_ERROR, f"the reply is not {what} ({where}: {first['msg']})") from None


@cache
def _tls_context() -> ssl.SSLContext:
    """Return the TLS context. All connections share one, because loading the system's certificates is slow."""
    return httpx2.create_ssl_context(trust_env=False)


class Connection:
    """The HTTP connections to one server."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._key = api_key()
        limits = httpx2.Limits(max_connections=MOST_CONNECTIONS, keepalive_expiry=KEEP_ALIVE)
        self._client = openai.AsyncOpenAI(
            base_url=url,
            api_key=self._key or "none",
            max_retries=0,  # The caller decides whether to retry.
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            http_client=openai.DefaultAioHttpClient(
                limits=limits, verify=_tls_context(), trust_env=False, follow_redirects=False
            ),
        )

    async def get(self, path: str) -> Any:
        with self._as_failures(INFO_TIMEOUT):
            async with asyncio.timeout(INFO_TIMEOUT):
                response = await self._client.get(path, cast_to=httpx2.Response)
        return _json(response)

    async def post(
        self, path: str, body: dict[str, Any], deadline: float | None, headers: Mapping[str, str] | None = None
    ) -> Any:
        content, options = _encoded(body), _options(headers)
        with self._as_failures(deadline):
            async with asyncio.timeout(deadline):
                response = await self._client.post(path, content=content, cast_to=httpx2.Response, options=options)
        return _json(response)

    async def stream(
        self, path: str, body: dict[str, Any], on_event: Callable[[Any], None], headers: Mapping[str, str]
    ) -> None:
        """Pass each event of a stream to `on_event`. If that raises, the connection closes and the server stops."""
        content, options = _encoded(body), _options(headers)
        with self._as_failures(None):
            events = await self._client.post(
                path,
                content=content,
                cast_to=object,
                options=options,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
        async with events:
            with suppress(StopAsyncIteration):
                while True:
                    # The event is not kept in a variable, as its list of ids takes ten times the memory of an array.
                    on_event(await self._next_event(events))

    async def close(self) -> None:
        await self._client.close()

    def refusal(self, status: int, body: Any, retry_after: float = 0) -> Failure:
        """Return the Failure for an error that the server reports, as an HTTP status or inside a stream."""
        reason, message = _REASONS.get(status, Reason.SERVER_ERROR), self._redacted(_message(body))
        return Failure(reason, f"HTTP {status}", status=status, retry_after=retry_after, quote=message)

    async def _next_event(self, events: openai.AsyncStream[object]) -> Any:
        try:
            with self._as_failures(None):
                return await anext(events)
        except ValueError:
            raise Failure(Reason.SERVER_ERROR, "an event of the stream is not JSON") from None

    @contextmanager
    def _as_failures(self, deadline: float | None) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise Failure(Reason.TIMEOUT, f"no reply in {deadline or 0:g} s") from None
        except (openai.APIConnectionError, aiohttp.ClientError) as error:
            raise self._lost_connection(error) from None
        except openai.APIStatusError as error:
            retry_after = _seconds(error.response.headers.get("Retry-After", "0"))
            raise self.refusal(error.status_code, error.body, retry_after) from None
        except openai.APIError as error:  # The stream began with HTTP 200, and then sent an error event.
            code = str(error.body.get("code")) if isinstance(error.body, dict) else ""
            raise self.refusal(int(code) if code.isdecimal() else 500, error.body) from None

    def _lost_connection(self, error: BaseException) -> Failure:
        while error.__cause__:
            error = error.__cause__
        if isinstance(error, ConnectionError) and error.errno:
            return Failure(Reason.UNREACHABLE, os.strerror(error.errno))
        # The HTTP library's message may show the bytes of a reply that it could not parse.
        return Failure(Reason.UNREACHABLE, type(error).__name__, quote=self._redacted(str(error)))

    def _redacted(self, text: str) -> str:
        """Return the text on one line, shortened, and without the API key."""
        text = text.replace(self._key, "[key]") if self._key else text
        return " ".join(text.encode(errors="replace").decode().split())[:500]


def _encoded(body: dict[str, Any]) -> bytes:
    return orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)


def _options(headers: Mapping[str, str] | None) -> openai.RequestOptions:
    return {"headers": {"Content-Type": "application/json", **(headers or {})}}


def _json(response: httpx2.Response) -> Any:
    try:
        return orjson.loads(response.content)
    except orjson.JSONDecodeError:
        raise Failure(Reason.SERVER_ERROR, "the reply is not JSON") from None


def _message(body: Any) -> str:
    """Return the message in an error body, which is {message}, {error: {message}}, {error: "..."} or {detail}."""
    while isinstance(body, dict) and (key := next((k for k in ("error", "message", "detail") if body.get(k)), None)):
        body = body[key]
    return str(body or "(no message)")


def _seconds(retry_after: str) -> float:
    """Return the seconds to wait by a Retry-After header, which holds a number of seconds or a date."""
    try:
        seconds = (
            int(retry_after)
            if retry_after.isdecimal()
            else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
    except ValueError:
        return 0
    return min(max(seconds, 0), LONGEST_RETRY_AFTER)
