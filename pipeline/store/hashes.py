"""The row id and the row checksum. Stored rows depend on both, so nothing here may change.

A later format adds a column by appending it to `ADDED_COLUMNS`. tests/store/test_format1.py pins known values.
"""

from collections.abc import Mapping
from typing import Any

import xxhash

from pipeline.core.records import conversation_id

_FORMAT_1_COLUMNS = (
    *("id", "prompt_id", "dataset", "turn", "seq_len", "reasoning", "content", "tool_calls", "finish_reason"),
    *("new_messages", "tools", "ending", "thinking", "prompt_tokens", "completion_tokens", "reasoning_tokens"),
    *("stop_token", "model", "server", "created_ms"),
)
# The columns that format 1 lacks, each with the value that it has for a row of format 1.
ADDED_COLUMNS: dict[str, Any] = {
    "sample": 0,
    "sampling": None,
    "origin": "generated",
    "revision": 0,
    "continued_from": None,
}


def row_id(dataset: str, prompt_id: str, sample: int, turn: int) -> str:
    return f"{dataset}-{conversation_id(prompt_id, sample)}-{turn}"


def checksum(record: Mapping[str, Any]) -> str:
    """Return the XXH3-64 hash of the token ids as int32, followed by the other columns as text.

    An added column is hashed only where it differs from its format-1 value, so an old row keeps its checksum.
    """
    texts = [_as_text(record[name]) for name in _FORMAT_1_COLUMNS]
    for name, old_value in ADDED_COLUMNS.items():
        if record[name] != old_value:
            texts.append(f"{name}={_as_text(record[name])}")
    digest = xxhash.xxh3_64(record["input_ids"])
    digest.update("\x1f".join(texts).encode())
    return digest.hexdigest()


def _as_text(value: object) -> str:
    return "\0" if value is None else str(value)
