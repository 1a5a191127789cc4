"""Rows from a file, one at a time, each with its place.

JSON is parsed by the standard library and never by Arrow, whose schema inference rewrites tool schemas and dates.
"""

import csv
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any, TextIO

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from pipeline.errors import UsageError
from pipeline.prompts.transcript import MAX_DEPTH, Unusable

MAX_ROW = 16 << 20  # characters
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
_TOO_LONG = f"longer than {MAX_ROW >> 20} million characters"
_DAMAGED = (EOFError, OSError, lzma.LZMAError, pa.ArrowException, zipfile.BadZipFile, zlib.error, zstandard.ZstdError)
_BETWEEN_VALUES = re.compile(r"[\s,]*")

Rows = Iterator[tuple[str, Any]]  # a place, and a row or an Unusable


def kind_of(name: str) -> tuple[str, str | None]:
    """A file's suffix, and its compression."""
    path = PurePosixPath(name.lower())
    if compression := COMPRESSIONS.get(path.suffix):
        path = path.with_suffix("")
    return path.suffix, compression


def is_readable(name: str) -> bool:
    return kind_of(name)[0] in (*_TEXT, *_BINARY)


def read_rows(name: str, keys: Collection[str], columns: Collection[str] | None) -> Rows:
    """A row has one of `keys`. Columns outside `columns`, if given, need not be fetched."""
    suffix, compression = kind_of(name)
    if not is_readable(name):
        raise UsageError(f"{name} is not a kind of file that can be read. Save it as {', '.join([*_TEXT, *_BINARY])}.")
    system = fsspec.filesystem("hf" if name.startswith("hf://") else "file")
    try:
        if suffix in _BINARY:
            with fsspec.core.OpenFile(system, name, "rb", compression) as file:
                yield from _of_batches(_BINARY[suffix](file, keys, columns))
        else:
            with fsspec.core.OpenFile(system, name, "rt", compression, "utf-8-sig", "surrogateescape") as file:
                yield from _TEXT[suffix](file, keys)
    except _Broken as error:
        raise UsageError(f"{name}: {error}") from None
    except _DAMAGED as error:
        if name.startswith("hf://"):
            raise
        cause = getattr(error, "strerror", None) or (str(error) or "it ends early").splitlines()[0]
        raise UsageError(f"Cannot read {name}: {cause}. Check that it is whole, and is what its name says.") from None


class _Broken(Exception):
    """Nothing after this point in the file can be read."""


def _check_start(text: str) -> None:
    if "\0" in text[:4]:
        raise _Broken("it is not UTF-8 text. Save it as UTF-8.")


def _lines(file: TextIO) -> Iterator[str | None]:
    """None stands for a line that is too long."""
    while line := file.readline(MAX_ROW):
        too_long = len(line) == MAX_ROW
        while len(line) == MAX_ROW and not line.endswith("\n"):
            line = file.readline(MAX_ROW)
        yield None if too_long else line


def _parsed(line: str | None) -> Any:
    if line is None:
        return Unusable(_TOO_LONG)
    try:
        return json.loads(line.lstrip("\ufeff"))  # files joined with `cat` keep their byte-order marks
    except ValueError:
        return Unusable("not valid JSON")
    except RecursionError:
        return Unusable(f"nested more than {MAX_DEPTH} levels deep")


def _json(file: TextIO, _: Collection[str]) -> Rows:
    """One value per line, or an array, or indented objects: the suffix does not tell which."""
    _check_start(head := file.read(4096))
    if re.match(r"\s*(\[|\{[ \t]*\n)", head):
        yield from _json_values(head, file)
        return
    lines = _lines(file)
    rest = next(lines, "")
    first: list[str | None] = [*(head + (rest or "")).removesuffix("\n").split("\n")]
    if rest is None:
        first[-1] = None
    for number, line in enumerate(chain(first, lines), 1):
        if line is None or line.strip():
            yield f"line {number}", _parsed(line)


def _json_values(text: str, file: TextIO) -> Rows:
    decoder, line = json.JSONDecoder(), 1
    in_array = text.lstrip().startswith("[")
    position = counted = 0
    if in_array:
        position = text.index("[") + 1
    while True:
        position = gap.end() if (gap := _BETWEEN_VALUES.match(text, position)) else position
        line += text.count("\n", counted, position)
        counted = position
        if text.startswith(("[", "]")[in_array], position):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):
            text, position, counted = text[position:], 0, 0
            if len(text) <= MAX_ROW and (more := file.read(max(len(text), 1 << 20))):
                text += more
                continue
            if not text and not in_array:
                return
            raise _Broken(
                f"the JSON that starts at line {line} is broken, cut short or {_TOO_LONG}, and hides the rows after "
                "it. Fix it there, or save one row per line (JSONL)."
            ) from None
        yield f"line {line}", value


def _csv(file: TextIO, keys: Collection[str]) -> Rows:
    csv.field_size_limit(MAX_ROW)
    lines = (line if line is not None else '"too long"!\n' for line in _lines(file))
    top = list(islice(lines, 20))
    _check_start("".join(top[:1]))
    above, delimiter, header = _header(top, keys)
    reader = csv.reader(
        chain(top[above:], lines),
        delimiter=delimiter if len(header) > 1 else "\x1f",  # in a file of one column a comma is part of the text
        skipinitialspace=len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
        strict=True,
    )
    while True:
        place = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield place, Unusable(f"a quote is not closed or not doubled, or the row is {_TOO_LONG}")
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield place, Unusable(f"more cells than the header has: put quotes around text that holds {delimiter!r}")
        elif any(cell.strip() for cell in cells) and cells != header:
            yield (
                place,
                {name.strip(' "'): cell or None for name, cell in zip(header, cells, strict=False) if name.strip()},
            )


def _header(top: list[str], keys: Collection[str]) -> tuple[int, str, list[str]]:
    """The first line that names a known column: the lines up to it, its delimiter and its cells."""
    readings = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t|"
        if line.strip()
    ]
    known = [reading for reading in readings if any(cell.strip(' "').lower() in keys for cell in reading[2])]
    return max(known or readings or [(0, ",", [])], key=lambda reading: (-reading[0], len(reading[2])))


def _parquet(file: Any, keys: Collection[str], columns: Collection[str] | None) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file)
    names = {name: name.strip().lower() for name in parquet.schema_arrow.names}
    wanted = [
        name for name, key in names.items() if not columns or key in columns or not set(keys) & set(names.values())
    ]
    for group in range(parquet.num_row_groups):
        yield from parquet.iter_batches(256, row_groups=[group], columns=wanted, use_threads=False)


def _arrow(file: Any, *_: Any) -> Iterator[pa.RecordBatch]:
    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        yield from pa.ipc.open_stream(file)
    else:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))


def _of_batches(batches: Iterator[pa.RecordBatch]) -> Rows:
    slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    for number, row in enumerate(chain.from_iterable(piece.to_pylist() for piece in slices), 1):
        yield f"row {number}", {name: _without_nulls(value) for name, value in row.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct every field that any row has, so a tool would gain other tools' parameters as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


_TEXT: dict[str, Callable[..., Rows]] = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".csv": _csv, ".tsv": _csv}
_BINARY: dict[str, Callable[..., Iterator[pa.RecordBatch]]] = {".parquet": _parquet, ".arrow": _arrow}
