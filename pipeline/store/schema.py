"""The columns of a row: the Arrow schema, and the conversions between a Row, a Record and an Arrow batch."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from pipeline.core.histories import next_history
from pipeline.core.records import Completion, Message, Row, TokenIds, assistant_message, conversation_id
from pipeline.store.hashes import ADDED_COLUMNS, checksum, row_id
from pipeline.store.layout import FORMAT_VERSION

TRAINING_COLUMNS = ["input_ids", "loss_mask", "seq_len"]
# New columns go at the end. `datasets` fills them with nulls for the shards that lack them.
SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "prompt_id": pa.string(),
        "dataset": pa.string(),
        "turn": pa.int32(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.uint8()),
        "seq_len": pa.int32(),
        "reasoning": pa.string(),
        "content": pa.string(),
        "tool_calls": pa.string(),
        "finish_reason": pa.string(),
        "new_messages": pa.string(),
        "tools": pa.string(),
        "ending": pa.string(),
        "thinking": pa.bool_(),
        "prompt_tokens": pa.int32(),
        "completion_tokens": pa.int32(),
        "reasoning_tokens": pa.int32(),
        "stop_token": pa.int32(),
        "model": pa.string(),
        "server": pa.string(),
        "created_ms": pa.int64(),
        "checksum": pa.string(),
        "sample": pa.int32(),
        "sampling": pa.string(),
        "origin": pa.string(),
        "revision": pa.int32(),
        "continued_from": pa.string(),
    },
    metadata={"eagle3_pipeline_format": str(FORMAT_VERSION)},
)

Record = dict[str, Any]  # a row by column name, without its mask
RECORD_KEYS = frozenset(SCHEMA.names) - {"loss_mask"}
_SCALARS = [name for name in SCHEMA.names if name not in ("input_ids", "loss_mask")]
_OF_ROW = ("dataset", "prompt_id", "turn", "new_messages", "ending", "model", "server", "created_ms", *ADDED_COLUMNS)
_OF_COMPLETION = [name for name in _SCALARS if name not in (*_OF_ROW, "id", "seq_len", "checksum")]


def to_record(row: Row) -> Record:
    ids = np.concatenate([row.completion.prompt_ids, row.completion.output_ids], dtype=np.int32)
    record = {
        "id": row_id(row.dataset, row.prompt_id, row.sample, row.turn),
        **{name: getattr(row, name) for name in _OF_ROW},
        **{name: getattr(row.completion, name) for name in _OF_COMPLETION},
        "input_ids": ids,
        "seq_len": len(ids),
    }
    return changed(record)


def changed(record: Record, **columns: Any) -> Record:
    """Return a copy of a row with these columns set, and with a checksum to match."""
    copy = {**record, **columns}
    copy["checksum"] = checksum(copy)
    return copy


def to_row(record: Record) -> Row:
    ids, boundary = record["input_ids"], record["prompt_tokens"]
    completion = Completion(ids[:boundary], ids[boundary:], **{name: record[name] for name in _OF_COMPLETION})
    return Row(completion=completion, **{name: record[name] for name in _OF_ROW})


def conversation_of(record: Record) -> str:
    return conversation_id(record["prompt_id"], record["sample"])


def prompt_of(conversation: str) -> str:
    """Return the prompt's id, given a conversation's id."""
    return conversation.partition(".")[0]


def mask_of(record: Record) -> bytes:
    """Return a row's loss mask, which is 0 for each prompt token and 1 for each generated token.

    A row that an export has merged from several generations brings its own mask.
    """
    if "loss_mask" in record:
        return record["loss_mask"]
    return bytes(record["prompt_tokens"]) + b"\1" * (record["seq_len"] - record["prompt_tokens"])


def size_of(record: Record) -> int:
    """Return roughly how many bytes the row takes in a shard."""
    return 5 * record["seq_len"] + len(record["reasoning"]) + len(record["content"]) + len(record["new_messages"])


def to_batch(records: Sequence[Record], schema: pa.Schema = SCHEMA) -> pa.RecordBatch:
    """Return the rows as an Arrow batch. `schema` may name fewer columns than a shard has."""
    offsets = _as_arrow(np.cumsum([0, *(record["seq_len"] for record in records)], dtype=np.int32))
    lists = {
        "input_ids": np.concatenate([record["input_ids"] for record in records]),
        "loss_mask": np.frombuffer(b"".join(map(mask_of, records)), np.uint8),
    }
    columns = [
        pa.ListArray.from_arrays(offsets, _as_arrow(lists[field.name]))
        if field.name in lists
        else pa.array([record[field.name] for record in records], field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema=schema)


def _as_arrow(values: Any) -> pa.Array:
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def from_batch(batch: pa.RecordBatch) -> Iterator[tuple[Record, bytes]]:
    """Yield each row with its stored mask. A column that the batch lacks gets its default value."""
    names = [name for name in _SCALARS if name in batch.schema.names]
    scalars = zip(*(batch[name].to_pylist() for name in names), strict=True)
    lists = zip(_split(batch["input_ids"], np.int32), _split(batch["loss_mask"], np.uint8), strict=True)
    for values, (ids, mask) in zip(scalars, lists, strict=True):
        yield {**ADDED_COLUMNS, **dict(zip(names, values, strict=True)), "input_ids": ids}, mask.tobytes()


def _split(column: pa.ListArray, dtype: Any) -> list[TokenIds]:
    values = np.frombuffer(column.values.buffers()[1], dtype, len(column.values))
    offsets = column.offsets.to_pylist()
    return [values[offsets[index] : offsets[index + 1]] for index in range(len(column))]


def conversations(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group the neighbouring rows of each conversation."""
    return (list(rows) for _, rows in groupby(records, conversation_of))


def reply_of(record: Record) -> Message:
    """Return a row's reply as a message of the conversation's history."""
    return assistant_message(record["reasoning"], record["content"], record["tool_calls"])


def histories(turns: Iterable[Record]) -> Iterator[list[Message]]:
    """Yield, for each turn of a conversation, the messages that the model was answering."""
    before: list[Message] = []
    for record in turns:
        history = next_history(before, orjson.loads(record["new_messages"]))
        yield history
        before = [*history, reply_of(record)]


def is_whole(conversation: Sequence[Record]) -> bool:
    """Return whether the turns count from 0 without a gap, and only the last turn has an ending."""
    return all(
        record["turn"] == turn and (record["ending"] is None) == (turn < len(conversation) - 1)
        for turn, record in enumerate(conversation)
    )
