"""A request to the stand-in and its response, whether they travel over HTTP or within the simulator's process."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


@dataclass(frozen=True)
class Call:
    method: str
    path: str
    headers: Mapping[str, str]
    body: Json
    send: Callable[[Sequence[Json]], Awaitable[None]]  # sends stream events; an empty list sends only the headers


@dataclass(frozen=True)
class Response:
    """A whole response. `body` is JSON, or a page of text."""

    body: Json | str
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EndOfStream:
    is_marked: bool = True  # whether the stream ends with a [DONE] event


class Cut(Exception):
    """Raised to close the connection before the response, or in the middle of it."""
