"""Shards: uncompressed Arrow IPC streams that never change, each with a checksum file."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson
import pyarrow as pa

from pipeline import files
from pipeline.store.layout import FORMAT_VERSION
from pipeline.store.schema import SCHEMA, Record, from_batch, to_batch

BATCH_ROWS = 64  # damage to a batch's header costs that batch and no more
_MESSAGE_START = b"\xff\xff\xff\xff"


@dataclass(frozen=True)
class Tally:
    """What some whole conversations hold. A shard's checksum file has one, so counting opens no shard."""

    prompt_ids: list[str]
    rows: int
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    split_tokens: int  # the completion tokens of the rows whose reasoning tokens are known
    truncated: int
    endings: dict[str, int]
    models: list[str]
    first_ms: int
    last_ms: int

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Tally":
        split = [record for record in records if record["reasoning_tokens"] is not None]
        return cls(
            prompt_ids=[record["prompt_id"] for record in records if record["turn"] == 0],
            rows=len(records),
            prompt_tokens=sum(record["prompt_tokens"] for record in records),
            completion_tokens=sum(record["completion_tokens"] for record in records),
            reasoning_tokens=sum(record["reasoning_tokens"] for record in split),
            split_tokens=sum(record["completion_tokens"] for record in split),
            truncated=sum(record["finish_reason"] == "length" for record in records),
            endings=dict(Counter(str(record["ending"]) for record in records if record["ending"])),
            models=sorted({record["model"] for record in records}),
            first_ms=min(record["created_ms"] for record in records),
            last_ms=max(record["created_ms"] for record in records),
        )


@dataclass(frozen=True)
class Seal:
    """A shard's checksum file."""

    sha256: str
    size: int
    dataset: str
    tally: Tally

    def encode(self, shard: Path) -> bytes:
        own = {"format": FORMAT_VERSION, "shard": shard.name, "sha256": self.sha256, "size": self.size}
        body = {**own, "dataset": self.dataset, **vars(self.tally)}
        return orjson.dumps(files.with_checksum(body), option=orjson.OPT_APPEND_NEWLINE)


def seal_path(shard: Path) -> Path:
    return shard.with_suffix(".json")


def read_seal(shard: Path) -> Seal | None:
    """None where the checksum file is missing, damaged or another shard's."""
    body = files.read_checked(seal_path(shard))
    if not body or body.get("shard") != shard.name:
        return None
    tally = Tally(**{name: body[name] for name in Tally.__dataclass_fields__})
    return Seal(body["sha256"], body["size"], body["dataset"], tally)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def draft_shard(shard: Path, records: Sequence[Record]) -> None:
    """The slow half of sealing, which needs no lock."""
    with files.drafting(shard) as file, pa.ipc.new_stream(file, SCHEMA) as stream:
        for start in range(0, len(records), BATCH_ROWS):
            stream.write_batch(to_batch(records[start : start + BATCH_ROWS]))
    draft = files.draft_of(shard)
    seal = Seal(sha256_of(draft), draft.stat().st_size, records[0]["dataset"], Tally.of(records))
    with files.drafting(seal_path(shard)) as file:
        file.write(seal.encode(shard))


def publish_shard(shard: Path) -> None:
    files.publish(shard)
    files.publish(seal_path(shard))


def read_rows(data: bytes) -> Iterator[tuple[Record, bytes]]:
    """Every row that can still be decoded, with its mask. Only its checksum proves a row intact.

    A stream reader gives up at the first damaged byte. This looks for the next message instead.
    """
    buffer, position = pa.py_buffer(data), 0
    while (position := data.find(_MESSAGE_START, position)) >= 0:
        source = pa.BufferReader(buffer.slice(position))
        try:
            batch = pa.ipc.read_record_batch(pa.ipc.read_message(source), SCHEMA)
            batch.validate()
        except (pa.ArrowException, OSError, EOFError):
            position += 1
            continue
        rows = _decode(batch)
        if len(rows) == len(batch):
            position += source.tell()
        else:
            rows = [row for index in range(min(len(batch), BATCH_ROWS)) for row in _decode(batch.slice(index, 1))]
            position += 1
        yield from rows


def _decode(batch: pa.RecordBatch) -> list[tuple[Record, bytes]]:
    try:
        batch.validate(full=True)
        return list(from_batch(batch))
    except (pa.ArrowException, ValueError, TypeError):
        return []
