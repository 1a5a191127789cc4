"""The records of what was generated and not kept: rejected turns, and the number of discarded tokens.

These files are meant for people to read. A line that cannot be parsed is ignored, and is never deleted.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import filterfalse
from pathlib import Path
from typing import Any

import orjson

from pipeline.core import files
from pipeline.core.records import Reject, Share
from pipeline.store import jsonl
from pipeline.store.layout import Folder

RETRIED = "rejects.retried.jsonl"
DISCARDED = "discarded.jsonl"


def _lock(folder: Folder) -> AbstractContextManager[None]:
    return files.locked(folder.path / ".rejects.lock")


def _object(line: bytes) -> dict[str, Any]:
    try:
        value = orjson.loads(line)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def _parse(line: bytes) -> Reject | None:
    try:
        reject = Reject(**_object(line))
        int(reject.prompt_id, 16)  # `Share.owns` reads it as a number
    except (ValueError, TypeError):
        return None
    has_numbers = isinstance(reject.turn, int) and isinstance(reject.sample, int)
    return reject if has_numbers and isinstance(reject.reason, str) else None


def add_reject(folder: Folder, reject: Reject) -> None:
    with _lock(folder):
        jsonl.append(folder.rejects, [orjson.dumps(reject)])


def read_rejects(folder: Folder) -> Iterator[Reject]:
    return jsonl.read(folder.rejects, _parse)


def unreadable_rejects(folder: Folder) -> int:
    """Return how many lines cannot be parsed. The conversations of those lines are pending again."""
    return sum(_parse(line) is None for line in jsonl.lines_of(folder.rejects))


def retry_rejects(folder: Folder, share: Share) -> None:
    """Move the share's rejects to rejects.retried.jsonl. A prompt whose first turn was rejected becomes pending."""
    _remove(folder, lambda reject: share.owns(reject.prompt_id), move_to=folder.path / RETRIED)


def withdraw_rejects(folder: Folder, conversation_ids: Collection[str]) -> None:
    """Make these conversations pending, as if their turn had never been rejected."""
    _remove(folder, lambda reject: reject.conversation_id in conversation_ids)


def _remove(folder: Folder, choose: Callable[[Reject], bool], move_to: Path | None = None) -> None:
    def is_chosen(line: bytes) -> bool:
        reject = _parse(line)
        return reject is not None and choose(reject)

    with _lock(folder):
        if not any(map(is_chosen, jsonl.lines_of(folder.rejects))):
            return
        if move_to:
            jsonl.append(move_to, filter(is_chosen, jsonl.lines_of(folder.rejects)))
        jsonl.replace(folder.rejects, filterfalse(is_chosen, jsonl.lines_of(folder.rejects)))


def retried_ids(folder: Folder) -> set[str]:
    """Return the conversations that have had a rejected turn and were then retried."""
    return {reject.conversation_id for reject in jsonl.read(folder.path / RETRIED, _parse)}


def add_discarded(folder: Folder, tokens_by_reason: Mapping[str, int]) -> None:
    with _lock(folder):
        jsonl.append(folder.path / DISCARDED, [orjson.dumps(tokens_by_reason)])


def read_discarded(folder: Folder) -> dict[str, int]:
    """Return how many output tokens all runs have generated and not stored, by reason."""
    total = Counter[str]()
    for line in jsonl.lines_of(folder.path / DISCARDED):
        total.update({reason: tokens for reason, tokens in _object(line).items() if isinstance(tokens, int)})
    return dict(total)
