"""attempts.jsonl: how often and why each turn has failed so far, so that a later run goes on counting.

The file holds no text and no token ids. The last line for a conversation is the one that counts. If a line is lost or
damaged, the turn only gets some more attempts.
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
    """Return the history of each conversation's failed attempts, by conversation id."""
    return {body.pop("id"): body for body in jsonl.read(folder.path / ATTEMPTS, files.parse_checked)}
