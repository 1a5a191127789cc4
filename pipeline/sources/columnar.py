"""Read the rows of Parquet and Arrow files.

A tiny file can hold gigabytes, so the data is measured before it is decompressed and before it becomes Python objects.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.sources import size_limits
from pipeline.sources.size_limits import VALUE_BYTES, Allowance
from pipeline.sources.transcript import Unusable

BATCH_ROWS = 256
_BUFFER = 4 << 20
_FRAME_MAGICS = (0xFD2FB528, 0x184D2204)  # the first four bytes of Zstandard's and of LZ4's data

Wanted = Callable[[list[str]], list[str]]  # takes the names of a file's columns, and returns the names to fetch


def parquet_rows(file: Any, wanted: Wanted, allowance: Allowance) -> Iterator[Any]:
    described = pq.ParquetFile(file)
    metadata, columns = described.metadata, wanted(described.schema_arrow.names)
    prefixes = tuple(f"{name}." for name in columns)
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        chunks = [group.column(index) for index in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes)]
        allowance.check(sum(chunk.total_uncompressed_size + chunk.num_values * VALUE_BYTES for chunk in chunks))
        # Repeated texts are not copied out of their dictionary until measured. Delta-encoded texts come one by one.
        shared = [chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page]
        rows = 1 if any("DELTA_BYTE_ARRAY" in chunk.encodings for chunk in chunks) else BATCH_ROWS
        parquet = pq.ParquetFile(file, metadata=metadata, read_dictionary=shared, buffer_size=_BUFFER, pre_buffer=False)
        for batch in parquet.iter_batches(rows, [number], columns, use_threads=False):
            yield from _rows(batch, allowance)


def arrow_rows(file: Any, wanted: Wanted, allowance: Allowance) -> Iterator[Any]:
    def read(size: int) -> bytes:
        """Read bytes for pyarrow, and check the uncompressed length that stands before each compressed buffer."""
        allowance.check(size)
        data = file.read(size)
        starts = np.flatnonzero(np.isin(np.frombuffer(data, "<u4", count=len(data) // 4)[2::2], _FRAME_MAGICS))
        lengths = np.frombuffer(data, "<u8", count=len(data) // 8)[starts]
        allowance.check(int(lengths[lengths < 1 << 48].sum()))  # Larger numbers are data, and not lengths.
        return data

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    checked = pa.PythonFile(SimpleNamespace(read=read, seek=file.seek, tell=file.tell, closed=False), "r")
    reader = pa.ipc.open_stream(checked) if is_stream else pa.ipc.open_file(checked)
    columns = wanted(reader.schema.names)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        allowance.check(len(batch) * VALUE_BYTES)
        for start in range(0, len(batch), BATCH_ROWS):
            yield from _rows(batch.select(columns).slice(start, BATCH_ROWS), allowance)


def _rows(batch: pa.RecordBatch, allowance: Allowance) -> Iterator[Any]:
    size = sum(_size(column, allowance) for column in batch.columns)
    if size > size_limits.MAX_ROW and len(batch) > 1:
        for index in range(len(batch)):
            yield from _rows(batch.slice(index, 1), allowance)
        return
    allowance.spend(size)
    if size > size_limits.MAX_ROW:
        yield Unusable(size_limits.TOO_LONG)
    else:
        yield from ({name: _without_nulls(value) for name, value in row.items()} for row in batch.to_pylist())


def _size(array: pa.Array, allowance: Allowance) -> int:
    """Return about how many bytes the array takes as Python objects."""
    kind, own = array.type, len(array) * VALUE_BYTES
    allowance.check(own)
    if pa.types.is_struct(kind):
        return own + sum(_size(child, allowance) for child in array.flatten())
    if pa.types.is_map(kind):
        return own + _size(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()], allowance)
    if pa.types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string(), pa.binary()):
        return own + (pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):  # Each value could repeat all of the data.
        return own + len(array) * array.nbytes
    if hasattr(array, "flatten"):  # every kind of list
        allowance.check((pc.sum(pc.list_value_length(array)).as_py() or 0) * VALUE_BYTES)
        return own + _size(array.flatten(), allowance)
    if kind in (pa.string_view(), pa.binary_view()):  # A view is four int32, and the first is the text's length.
        return own + int(np.frombuffer(array.buffers()[1] or b"", "<u4")[4 * array.offset :: 4][: len(array)].sum())
    return _size(array.storage, allowance) if isinstance(array, pa.ExtensionArray) else own + array.nbytes


def _without_nulls(value: Any) -> Any:
    """Return the value without null fields, because Arrow gives each tool the other tools' parameters as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
