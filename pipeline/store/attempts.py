"""attempts.jsonl: what runs have learnt of the turns that have failed so far. It holds no text and no token ids.

A conversation's last line counts. One that is lost or damaged costs only the tries that it had counted.
"""

from typing import Any

import orjson

from pipeline.core import files
from pipeline.store import jsonl
from pipeline.store.layout import Folder

ATTEMPTS = "attempts.jsonl"


def add_attempt(folder: Folder, conversation_id: str, history: dict[str, Any]) -> None:
    with files.locked(folder.path / ".rejects.lock"):
        line = orjson.dumps(files.with_checksum({"id": conversation_id, **history}))
        jsonl.append(folder.path / ATTEMPTS, [line])


def read_attempts(folder: Folder) -> dict[str, dict[str, Any]]:
    """By conversation id."""
    return {body.pop("id"): body for body in jsonl.read(folder.path / ATTEMPTS, files.parse_checked)}
