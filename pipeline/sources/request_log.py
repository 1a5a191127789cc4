"""The lines of SGLang's request log. `run --input` reads its chat requests, and `ingest` its finished requests.

A line is a date in brackets and then a JSON object. A chat request gives three lines, which other requests' lines may
come between: the request as the client sent it, its token ids, and at last the token ids of prompt and reply.
"""

import re
from typing import NamedTuple

FLAGS = "--log-requests --log-requests-level 3 --log-requests-format json --log-requests-target FOLDER"
CHAT_REQUEST, RECEIVED, FINISHED = b"received.openai", b"received", b"finished"
HEAD = 1024  # An event's name and the request's id are among this many bytes at the start of a line.
ROTATED = re.compile(r"\.log[.-]\d[-\d_]*$")  # SGLang adds the hour to the name of each finished file.
STARTS_AS_LOG = re.compile(r'\[[^]]*\] \{"timestamp": ?"[^"]*", ?"event": ?"request\.')
_EVENT = re.compile(rb'\{"timestamp": ?"([^"]*)", ?"event": ?"request\.([\w.]+)"(?:, ?"rid": ?"([^"]*)")?')


class Event(NamedTuple):
    name: bytes
    timestamp: bytes  # in ISO format, in the server's local time
    request_id: bytes  # empty for a chat request, which has no id yet, and for a batch
    start: int  # where the JSON begins in the line


def event_in(line: bytes) -> Event | None:
    """Return what a line is about without parsing it, or None if the line is not from the request log."""
    found = _EVENT.search(line, 0, HEAD)
    return Event(found[2], found[1], found[3] or b"", found.start()) if found else None
