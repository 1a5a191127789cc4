"""Write and decode shards. A shard is an uncompressed Arrow IPC stream that never changes.

Each shard has a checksum file, which is called its seal.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import orjson
import pyarrow as pa

from pipeline.core import files
from pipeline.core.records import Origin
from pipeline.store.layout import FORMAT_VERSION, WITHHELD, Folder, refuse_later_format, shard_version
from pipeline.store.older_formats import format_1_schema, is_format_1_schema
from pipeline.store.schema import SCHEMA, Record, conversation_of, conversations, from_batch, to_batch

FORMAT_1_SCHEMA = format_1_schema(SCHEMA)
SHARD_ROWS = 1000
SHARD_BYTES = 32 << 20
BATCH_ROWS = 64  # batches are small, because damage to a batch's header loses all of the batch's rows
_MESSAGE_START = b"\xff\xff\xff\xff"
_ARROW_ERRORS = (pa.ArrowException, OSError, EOFError, ValueError, TypeError)


@dataclass(frozen=True)
class Tally:
    """The counts of some whole conversations. Each seal holds a tally, so `status` can count without opening shards.

    The fields are keys of the seal's file. A new field needs a default, because older files lack it.
    """

    prompt_ids: list[str]  # conversation ids, which for sample 0 are the prompt ids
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
    retokenized: int = 0
    conversation_tokens: list[int] = field(default_factory=list)  # the output tokens of each of `prompt_ids`
    logged: int = 0

    @property
    def ingested(self) -> int:
        """Return how many of the rows came from `ingest`, and were therefore never in a plan."""
        return self.retokenized + self.logged

    @classmethod
    def of(cls, records: Sequence[Record]) -> "Tally":
        split = [record for record in records if record["reasoning_tokens"] is not None]
        return cls(
            prompt_ids=[conversation_of(record) for record in records if record["turn"] == 0],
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
            retokenized=sum(record["origin"] == Origin.RETOKENIZED for record in records),
            logged=sum(record["origin"] == Origin.LOGGED for record in records),
            conversation_tokens=[sum(turn["completion_tokens"] for turn in turns) for turns in conversations(records)],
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


@dataclass(frozen=True)
class Measured:
    """What a shard's bytes really are, for comparison with its seal."""

    size: int
    sha256: str
    has_known_columns: bool

    @classmethod
    def of_bytes(cls, data: bytes) -> "Measured":
        return cls(len(data), hashlib.sha256(data).hexdigest(), _declares_our_columns(data))

    @classmethod
    def of_file(cls, shard: Path) -> "Measured | None":
        """Measure a file without holding it in memory. Returns None if there is no such file."""
        with suppress(FileNotFoundError, IsADirectoryError):
            if files.exists(shard):
                with shard.open("rb") as file:
                    start = file.read(1 << 16)
                return cls(shard.stat().st_size, sha256_of(shard), _declares_our_columns(start))
        return None


def seal_path(shard: Path) -> Path:
    return shard.with_suffix(".json")


def read_seal(shard: Path) -> Seal | None:
    """Return a shard's seal, or None if that file is missing, is damaged or belongs to another shard."""
    body = files.read_checked(seal_path(shard))
    refuse_later_format(seal_path(shard), body)
    if not body or body.get("shard") != shard.name:
        return None
    try:
        tally = Tally(**{name: body[name] for name in Tally.__dataclass_fields__ if name in body})
        return Seal(body["sha256"], body["size"], body["dataset"], tally)
    except (KeyError, TypeError):
        return None


def read_seals(folder: Folder) -> dict[Path, Seal]:
    """Return the seal of each of the dataset's shards. A shard whose seal is damaged is left out."""
    return {shard: seal for shard in folder.sealed() if (seal := read_seal(shard))}


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def prepare_shard(shard: Path, records: Sequence[Record]) -> None:
    """Write a shard and its checksum file under temporary names. This is the slow step, and needs no lock."""
    starts = range(0, len(records), BATCH_ROWS)
    prepare_batches(shard, SCHEMA, (to_batch(records[start : start + BATCH_ROWS]) for start in starts))
    prepare_seal(shard, records)


def prepare_batches(shard: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with files.writing_temporary(shard) as file, pa.ipc.new_stream(file, schema) as stream:
        for batch in batches:
            stream.write_batch(batch)


def prepare_seal(shard: Path, records: Sequence[Record]) -> None:
    temporary = files.temporary_path(shard)
    seal = Seal(sha256_of(temporary), temporary.stat().st_size, records[0]["dataset"], Tally.of(records))
    with files.writing_temporary(seal_path(shard)) as file:
        file.write(seal.encode(shard))


def publish_shard(shard: Path) -> None:
    """Call this under `write_lock`. The shard counts from the moment that its checksum file appears."""
    files.publish(shard)
    files.publish(seal_path(shard))


def next_version(shard: Path, withheld: bool) -> Path:
    """Return the path of a shard's replacement.

    The one rename that publishes the replacement's seal also retires `shard`, so a reader finds exactly one of the two.
    """
    original, number = shard_version(shard.stem)
    return shard.with_name(f"{original}-r{number + 1}{WITHHELD * withheld}.arrow")


def half_sealed(shard: Path) -> bool:
    """Return whether a crash came between the two steps of `publish_shard`."""
    return not files.exists(seal_path(shard)) and files.exists(files.temporary_path(seal_path(shard)))


def half_sealed_shards(folder: Folder) -> list[Path]:
    """Return the shards that are published while their seal still has its temporary name."""
    stems = (path.name[1:].removesuffix(".json.tmp") for path in files.matching(folder.shards, ".*.json.tmp"))
    shards = (folder.shards / f"{stem}.arrow" for stem in stems)
    return [shard for shard in shards if files.exists(shard) and half_sealed(shard)]


def finish_sealing(folder: Folder) -> None:
    """Publish the seal of each shard that a crash left without one. Call this under `write_lock`."""
    for shard in half_sealed_shards(folder):
        files.publish(seal_path(shard))


def _declares_our_columns(data: bytes) -> bool:
    schema = _declared_schema(data)
    return schema is not None and (schema.equals(SCHEMA) or schema.equals(FORMAT_1_SCHEMA))


def _declared_schema(data: bytes) -> pa.Schema | None:
    try:
        return pa.ipc.read_schema(pa.py_buffer(data))
    except _ARROW_ERRORS:
        return None


def whole_batches(data: bytes) -> list[pa.RecordBatch] | None:
    """Return a shard's batches, or None unless every byte belongs to a well-formed batch with our columns.

    The values in the rows are not checked.
    """
    source = pa.BufferReader(data)
    try:
        stream = pa.ipc.open_stream(source)
        batches = list(stream)
        for batch in batches:
            batch.validate(full=True)
        has_our_columns = all(column in list(stream.schema) for column in FORMAT_1_SCHEMA)
    except _ARROW_ERRORS:
        return None
    return batches if has_our_columns and source.tell() == len(data) else None


def read_rows(data: bytes) -> Iterator[tuple[Record, bytes]]:
    """Yield every row that can still be decoded, with its mask. Only a row's checksum proves that it is intact.

    Arrow's stream reader gives up at the first damaged byte. This function searches for the next message instead.
    """
    buffer, position, schemas = pa.py_buffer(data), 0, _schemas_to_try(data)
    while (position := data.find(_MESSAGE_START, position)) >= 0:
        source = pa.BufferReader(buffer.slice(position))
        batch = _read_batch(source, schemas)
        if batch is None:
            position += 1
            continue
        rows = _decode(batch)
        if len(rows) == len(batch):
            position += source.tell()
        else:
            rows = [row for index in range(min(len(batch), BATCH_ROWS)) for row in _decode(batch.slice(index, 1))]
            position += 1
        yield from rows


def _schemas_to_try(data: bytes) -> list[pa.Schema]:
    """Return the schemas with which to decode a shard's batches.

    The shard's own schema may be damaged, so it is used only if it has all our columns and some additional columns.
    """
    declared = _declared_schema(data)
    if declared is not None and len(declared) > len(FORMAT_1_SCHEMA):
        try:
            ours = FORMAT_1_SCHEMA if is_format_1_schema(declared) else SCHEMA
            if len(declared) > len(ours) and all(declared.field(column.name).equals(column) for column in ours):
                return [declared]
        except (KeyError, ValueError):
            pass
    return [SCHEMA, FORMAT_1_SCHEMA]


def _read_batch(source: pa.BufferReader, schemas: Sequence[pa.Schema]) -> pa.RecordBatch | None:
    try:
        message = pa.ipc.read_message(source)
    except _ARROW_ERRORS:
        return None
    for schema in schemas:
        try:
            batch = pa.ipc.read_record_batch(message, schema)
            batch.validate()
        except _ARROW_ERRORS:
            continue
        return batch
    return None


def _decode(batch: pa.RecordBatch) -> list[tuple[Record, bytes]]:
    try:
        batch.validate(full=True)
        return list(from_batch(batch))
    except _ARROW_ERRORS:
        return []
