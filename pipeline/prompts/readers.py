"""Rows from a file, one at a time, each with its place.

JSON is parsed by the standard library and never by Arrow, whose schema inference rewrites tool schemas and dates.
"""

import csv
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

import pyarrow as pa
import zstandard
from fsspec.compression import compr

from pipeline.core.errors import UsageError
from pipeline.prompts import columnar, hub, limits
from pipeline.prompts.limits import TOO_LONG, Allowance, BrokenFile
from pipeline.prompts.transcript import MAX_DEPTH, Unusable, are_messages, lower_keys, role_of

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
TABLES = (".csv", ".tsv")
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
_DAMAGED = (EOFError, OSError, lzma.LZMAError, pa.ArrowException, zipfile.BadZipFile, zlib.error, zstandard.ZstdError)
_BLOCK = 1 << 20  # characters
_BETWEEN_VALUES = re.compile(r"[\s,]*")

Rows = Iterator[tuple[str, Any]]  # a place, and a row or an Unusable


def kind_of(name: str) -> tuple[str, str | None]:
    """A file's suffix, and its compression."""
    path = PurePosixPath(name.lower())
    if compression := COMPRESSIONS.get(path.suffix):
        path = path.with_suffix("")
    return path.suffix, compression


def read_rows(name: str, keys: Collection[str], wanted: columnar.Wanted | None) -> Rows:
    """`keys` are the column names by which a CSV's header is found. `wanted` chooses among Parquet's and Arrow's."""
    suffix, compression = kind_of(name)
    if suffix in _SPREADSHEETS:
        raise UsageError(f"{name} is a spreadsheet. Save it as CSV (UTF-8), with a header line such as `prompt`.")
    if suffix not in _TEXT and suffix not in _BINARY:
        raise UsageError(f"{name} is not a kind of file that can be read. Save it as {', '.join([*_TEXT, *_BINARY])}.")
    try:
        with ExitStack() as opened:
            file: Any
            if name.startswith(hub.PROTOCOL):
                file = opened.enter_context(hub.HubFile(name, read_ahead=suffix != ".parquet"))
                allowance = Allowance(file.size)
            else:
                file = opened.enter_context(Path(name).open("rb"))
                allowance = Allowance(Path(name).stat().st_size)
            if compression:
                file = opened.enter_context(compr[compression](file, mode="r"))
            if suffix in _TEXT:
                text = opened.enter_context(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"))
                yield from _TEXT[suffix](_Text(text, allowance), keys)
            else:
                for number, row in enumerate(_BINARY[suffix](file, wanted or list, allowance), 1):
                    yield f"row {number}", row
    except BrokenFile as error:
        raise UsageError(f"{name}: {error}") from None
    except (*_DAMAGED, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", None) or (str(error) or "it ends early").splitlines()[0]
        raise UsageError(f"Cannot read {name}: {cause}. Check that it is whole, and is what its name says.") from None


class _Text:
    """A text file that stops at its allowance."""

    def __init__(self, file: TextIO, allowance: Allowance) -> None:
        self._file = file
        self._allowance = allowance

    def read(self, size: int) -> str:
        return self._counted(self._file.read(size))

    def readline(self, size: int) -> str:
        return self._counted(self._file.readline(size))

    def _counted(self, text: str) -> str:
        self._allowance.spend(len(text) + limits.VALUE_BYTES)
        return text


def _check_start(text: str) -> None:
    if "\0" in text[:4]:
        raise BrokenFile("it is not UTF-8 text. Save it as UTF-8.")


def _lines(file: _Text) -> Iterator[str | None]:
    """None stands for a line that is too long."""
    while line := file.readline(limits.MAX_ROW):
        too_long = len(line) == limits.MAX_ROW
        while len(line) == limits.MAX_ROW and not line.endswith("\n"):
            line = file.readline(limits.MAX_ROW)
        yield None if too_long else line


def _parsed(line: str | None) -> Any:
    if line is None:
        return limits.too_long()
    try:
        return json.loads(line.lstrip("\ufeff"))  # files joined with `cat` keep their byte-order marks
    except ValueError:
        return Unusable("not valid JSON")
    except RecursionError:
        return Unusable(f"nested more than {MAX_DEPTH} levels deep")


def _json(file: _Text, keys: Collection[str]) -> Rows:
    """One value per line, or an array, or indented values: the suffix does not tell which."""
    _check_start(head := file.read(4096))
    if head.lstrip().startswith("["):
        head += file.read(_BLOCK)
    is_chat = _opens_with_conversation(head, keys)
    is_on_lines = not re.match(r"\s*[\[{][ \t]*\n", head) and (is_chat or not head.lstrip().startswith("["))
    for place, row in _json_lines(head, file) if is_on_lines else _json_values(head, file, splits_arrays=not is_chat):
        yield place, {"messages": row} if isinstance(row, list) and are_messages(row) else row


def _opens_with_conversation(head: str, keys: Collection[str]) -> bool:
    """Whether the file's first value is an array of messages, which is one row, and not an array of rows."""
    try:
        items = json.JSONDecoder().raw_decode(head.lstrip())[0]
    except (ValueError, RecursionError):  # it is broken, or too long to be one conversation
        return False
    if "messages" not in keys or not are_messages(items):
        return False
    has_own_prompt = any(name in keys and name != "content" for name in lower_keys(items[0]))
    return not has_own_prompt and set(map(role_of, items)) not in ({None}, {"assistant"})


def _json_lines(head: str, file: _Text) -> Rows:
    """`head` is the part of the file read so far."""
    if indented := re.search(r"^[\[{][ \t]*\n[ \t]", head, re.MULTILINE):  # its inner lines would be read as rows
        start = head.count("\n", 0, indented.start()) + 1
        raise BrokenFile(f"the indented JSON at line {start} has other text above it. Remove that text.")
    # `head` ends in the middle of a line. Complete that line, then go on with the file's other lines.
    lines = _lines(file)
    rest = next(lines, "")
    first: list[str | None] = [*(head + (rest or "")).removesuffix("\n").split("\n")]
    if rest is None:
        first[-1] = None
    for number, line in enumerate(chain(first, lines), 1):
        if line is None or line.strip():
            yield f"line {number}", _parsed(line)


def _json_values(text: str, file: _Text, splits_arrays: bool) -> Rows:
    """Values that follow each other, or the items of arrays. `text` is the part of the file read so far."""
    decoder, line = json.JSONDecoder(), 1
    in_array = False
    position = counted = 0
    while True:
        position = gap.end() if (gap := _BETWEEN_VALUES.match(text, position)) else position
        line += text.count("\n", counted, position)
        counted = position
        if splits_arrays and text.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError):  # the value may go on in the next block
            text, position, counted = text[position:], 0, 0
            if len(text) <= limits.MAX_ROW and (more := file.read(max(len(text), _BLOCK))):
                text += more
                continue
            if not text and not in_array:
                return
            raise BrokenFile(
                f"the JSON that starts at line {line} is broken, cut short or {TOO_LONG}, and hides the rows after "
                "it. Fix it there, or save one row per line (JSONL)."
            ) from None
        yield f"line {line}", value


def _csv(file: _Text, keys: Collection[str]) -> Rows:
    csv.field_size_limit(limits.MAX_ROW)
    malformed = '"too long"!\n'  # takes the place of a line that is too long, so that the csv module refuses it
    lines = (malformed if line is None else line for line in _lines(file))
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
            yield place, Unusable(f"a quote is not closed or not doubled, or the row is {TOO_LONG}")
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield place, Unusable(f"more cells than the header has: put quotes around text that holds {delimiter!r}")
        elif any(cell.strip() for cell in cells) and cells != header:
            named = zip(header, cells, strict=False)
            yield place, {name.strip(' "'): cell or None for name, cell in named if name.strip()}


def _header(top: list[str], keys: Collection[str]) -> tuple[int, str, list[str]]:
    """Find the first line that names a known column. Returns its line number, its delimiter and its cells."""
    readings = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(top, 1)
        for delimiter in ",;\t|"
        if line.strip()
    ]
    known = [reading for reading in readings if any(cell.strip(' "').lower() in keys for cell in reading[2])]
    return max(known or readings or [(0, ",", [])], key=lambda reading: (-reading[0], len(reading[2])))


def _txt(file: _Text, _: Collection[str]) -> Rows:
    """A prompt on each line. Lines that hold JSON objects are rows, so JSONL that was saved as .txt is read too."""
    for number, line in enumerate(_lines(file), 1):
        if line is None:
            yield f"line {number}", limits.too_long()
        elif text := line.removeprefix("\ufeff").strip():
            _check_start(text)
            row = _parsed(text) if text.startswith("{") else None
            yield f"line {number}", row if isinstance(row, dict) else {"prompt": text}


_TEXT: dict[str, Callable[[_Text, Collection[str]], Rows]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys(TABLES, _csv),
    ".txt": _txt,
}
_BINARY = {".parquet": columnar.parquet_rows, ".arrow": columnar.arrow_rows}
READERS = {
    **dict.fromkeys(_TEXT, "json"),
    **dict.fromkeys(TABLES, "table"),
    ".txt": "text",
    **dict.fromkeys(_BINARY, "columnar"),
}
