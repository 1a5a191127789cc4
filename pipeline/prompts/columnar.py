"""Rows from Parquet and Arrow files.

Compression, dictionaries and run lengths let a tiny file hold gigabytes. So sizes are measured before each step that
expands them: from the file's metadata before decoding, and from Arrow's arrays before they become Python objects.
"""

import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.prompts import limits
from pipeline.prompts.limits import VALUE_BYTES, Allowance

BATCH_ROWS = 256
_BUFFER = 4 << 20
_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)  # the first four bytes of Zstandard's and of LZ4's data

Wanted = Callable[[list[str]], list[str]]  # given a file's columns, those to fetch now


def parquet_rows(file: Any, wanted: Wanted, allowance: Allowance) -> Iterator[Any]:
    described = pq.ParquetFile(file)
    metadata, names = described.metadata, described.schema_arrow.names
    for number in range(metadata.num_row_groups):
        group, columns = metadata.row_group(number), wanted(names)
        prefixes = tuple(f"{name}." for name in columns)
        chunks = [group.column(index) for index in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        decoded = sum(chunk.total_uncompressed_size + chunk.num_values * VALUE_BYTES for chunk in chunks)
        allowance.check(max(decoded, group.num_rows * VALUE_BYTES))
        # A dictionary's entries stay shared until they have been measured.
        shared = [chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page]
        parquet = pq.ParquetFile(file, metadata=metadata, read_dictionary=shared, buffer_size=_BUFFER, pre_buffer=False)
        for batch in parquet.iter_batches(_batch_rows(chunks), [number], columns, use_threads=False):
            yield from _rows(batch, allowance)


def _batch_rows(chunks: list[Any]) -> int:
    """With delta encoding each text may repeat the one before, so each may be as long as its whole chunk."""
    longest = sum(chunk.total_uncompressed_size for chunk in chunks if "DELTA_BYTE_ARRAY" in chunk.encodings)
    return min(max(limits.ALWAYS_ALLOWED // max(longest, 1), 1), BATCH_ROWS)


def arrow_rows(file: Any, wanted: Wanted, allowance: Allowance) -> Iterator[Any]:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    measured = _MeasuredFile(file, allowance)
    if is_stream:
        batches = pa.ipc.open_stream(measured)
    else:
        reader = pa.ipc.open_file(measured)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    for batch in batches:
        allowance.check(len(batch) * VALUE_BYTES)
        for start in range(0, len(batch), BATCH_ROWS):
            names = wanted(batch.schema.names)
            indexes = [index for index, name in enumerate(batch.schema.names) if name in names]
            yield from _rows(batch.select(indexes).slice(start, BATCH_ROWS), allowance)


class _MeasuredFile(io.RawIOBase):
    """An Arrow file that refuses a batch which would decompress to too much. pyarrow has no such limit.

    In the file, a compressed buffer is aligned to eight bytes and follows its uncompressed length.
    """

    def __init__(self, file: Any, allowance: Allowance) -> None:
        self._file = file
        self._allowance = allowance

    def read(self, size: int = -1) -> bytes:
        self._allowance.check(size)
        data = self._file.read(size)
        words = np.frombuffer(data, "<u4", count=len(data) // 4)
        starts = np.flatnonzero(np.isin(words[2::2], _FRAME_MAGICS))
        lengths = np.frombuffer(data, "<u8", count=len(data) // 8)[starts]
        self._allowance.check(int(lengths[lengths < 1 << 48].sum()))  # a larger number is data that looks like a start
        return data

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()


def _rows(batch: pa.RecordBatch, allowance: Allowance) -> Iterator[Any]:
    size = sum(_size(column, allowance) for column in batch.columns)
    allowance.check(size)
    if size > limits.MAX_ROW and len(batch) > 1:
        middle = len(batch) // 2
        yield from _rows(batch.slice(0, middle), allowance)
        yield from _rows(batch.slice(middle), allowance)
        return
    allowance.spend(size)
    if size > limits.MAX_ROW:
        yield limits.too_long()
        return
    for row in batch.to_pylist():
        yield {name: _without_nulls(value) for name, value in row.items()}


def _size(array: pa.Array, allowance: Allowance) -> int:
    """About how many bytes the array takes as Python objects."""
    kind, own = array.type, len(array) * VALUE_BYTES
    allowance.check(own)
    if isinstance(array, pa.ExtensionArray):
        return _size(array.storage, allowance)
    if pa.types.is_dictionary(kind):
        return own + _size_of_repeats(array.dictionary, array.indices.drop_null().to_numpy(), allowance)
    if pa.types.is_run_end_encoded(kind):
        positions = np.arange(array.offset, array.offset + len(array))
        return own + _size_of_repeats(array.values, np.searchsorted(array.run_ends, positions, "right"), allowance)
    if pa.types.is_struct(kind):
        return own + sum(_size(child, allowance) for child in array.flatten())
    if pa.types.is_map(kind):
        first, last = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return own + _size(array.values[first:last], allowance)
    if hasattr(kind, "value_type"):  # every kind of list
        allowance.check((pc.sum(pc.list_value_length(array)).as_py() or 0) * VALUE_BYTES)
        return own + _size(array.flatten(), allowance)
    if (lengths := _text_lengths(array)) is not None:
        return own + int(lengths.sum())
    return own + array.nbytes


def _size_of_repeats(values: pa.Array, indexes: np.ndarray, allowance: Allowance) -> int:
    if (lengths := _text_lengths(values)) is not None:
        return int(lengths[indexes].sum())
    distinct, counts = np.unique(indexes, return_counts=True)
    sizes = (_size(values.slice(index, 1), allowance) for index in distinct.tolist())
    return sum(size * count for size, count in zip(sizes, counts.tolist(), strict=True))


def _text_lengths(array: pa.Array) -> np.ndarray | None:
    """In bytes. None where the array holds neither text nor bytes."""
    if array.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64)
    if array.type in (pa.string_view(), pa.binary_view()):  # each view is four int32, of which the first is the length
        lengths = np.frombuffer(array.buffers()[1] or b"", "<i4")[::4]
        return lengths[array.offset : array.offset + len(array)].astype(np.int64)
    return None


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct every field that any row has, so a tool would gain other tools' parameters as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
