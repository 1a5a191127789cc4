"""Read a file's rows one at a time, each with its line or row number. A file is read whole or refused.

JSON is parsed by the standard library and never by Arrow, whose schema inference rewrites tool schemas and dates.
"""

import bz2
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, TextIO

import pyarrow as pa

from pipeline.core.errors import UsageError
from pipeline.sources import columnar, request_log, size_limits
from pipeline.sources.hub import PROTOCOL, HubFile
from pipeline.sources.size_limits import TOO_LONG, Allowance, BrokenFile
from pipeline.sources.tables import table_rows
from pipeline.sources.transcript import MAX_DEPTH, Unusable, are_messages, lower_keys, role_of

READERS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".traj"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".parquet", ".arrow"), "columnar"),
    ".txt": "text",
    ".log": "log",
}
DAMAGED = (EOFError, OSError, lzma.LZMAError, pa.ArrowException, zipfile.BadZipFile, zlib.error)
_BLOCK = 1 << 18
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_LOG_LINE = re.compile(r"(\(.{1,40}\) )?\[?([A-Z]{4,8}\W+)?[-/\d]{5,10}[ T]\d\d:\d\d:\d\d|(INFO|DEBUG):")
_NOT_UTF8 = 'it is not UTF-8 text. Save it as UTF-8; from a spreadsheet, save it as "CSV UTF-8".'
_AS_JSONL = 'Convert it to JSONL, with {"prompt": "..."} or {"messages": [...]} on each line.'

Rows = Iterator[tuple[str, Any]]  # Each item is a place, such as "line 7", and a row or an Unusable.


def _only_member(file: Any) -> Any:
    archive = zipfile.ZipFile(file)
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX/|\.DS_Store$", name)]
    if len(names) > 1:
        raise BrokenFile(f"it holds {len(names)} files ({names!a:.200}). Unpack it, and name the folder.")
    try:
        return archive.open(names[0])
    except (IndexError, RuntimeError):
        raise BrokenFile("it is empty, needs a password or has a rare compression. Unpack it first.") from None


DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),  # the zstandard package does not notice a cut
    ".zip": _only_member,
}


def suffix_of(name: str) -> str:
    """Return the suffix that tells the kind of a file, such as `.csv` for `a.csv.gz`."""
    path = PurePosixPath(name.lower())
    path = path.with_suffix("") if path.suffix in DECOMPRESSORS else path
    return ".log" if request_log.ROTATED.search(path.name) else path.suffix


def read_rows(name: str, keys: Collection[str], wanted: columnar.Wanted | None) -> Rows:
    """Yield a file's rows. A CSV's header is found by the column names in `keys`. `wanted` picks Parquet's columns."""
    if (suffix := suffix_of(name)) not in READERS:
        cure = "Save it as CSV UTF-8." if re.match(r"\.(xls|ods|numbers)", suffix) else _AS_JSONL
        raise UsageError(f"{name} is not a kind of file that can be read. {cure}")
    try:
        with HubFile(name) if name.startswith(PROTOCOL) else Path(name).open("rb") as stored, ExitStack() as opened:
            allowance = Allowance(stored.size if isinstance(stored, HubFile) else Path(name).stat().st_size)
            decompress = DECOMPRESSORS.get(PurePosixPath(name.lower()).suffix)
            file = opened.enter_context(decompress(stored)) if decompress else stored
            if READERS[suffix] == "columnar":
                read = columnar.parquet_rows if suffix == ".parquet" else columnar.arrow_rows
                yield from ((f"row {at}", row) for at, row in enumerate(read(file, wanted or list, allowance), 1))
            else:
                yield from _text_rows(_Counted(file, allowance), READERS[suffix], keys)
    except BrokenFile as error:
        raise UsageError(f"{name}: {error}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{name}: {_NOT_UTF8}") from None
    except DAMAGED as error:
        cause = getattr(error, "strerror", None) or (str(error) or "it ends early").splitlines()[0]
        raise UsageError(f"Cannot read {name}: {cause}. Check that it is whole, and is what its name says.") from None


class _Counted(io.BufferedReader):
    """The bytes of a text file, which are charged to the file's allowance as they are decoded."""

    def __init__(self, file: Any, allowance: Allowance) -> None:
        super().__init__(file, _BLOCK)
        self._allowance = allowance

    def read1(self, size: int = -1, /) -> bytes:
        block = super().read1(size)
        self._allowance.spend(len(block) + block.count(b"\n") * size_limits.VALUE_BYTES)
        return block


def _text_rows(data: io.BufferedReader, reader: str, keys: Collection[str]) -> Rows:
    head = re.sub(r"\r\n?", "\n", data.peek().decode("utf-8-sig", "replace"))  # used only to find the file's layout
    if "\0" in head[:4]:
        raise BrokenFile(_NOT_UTF8)
    file = io.TextIOWrapper(data, "utf-8-sig")
    if reader == "log" or request_log.STARTS_AS_LOG.match(head):
        return _logged_requests(file)
    if reader == "table":
        return table_rows(_lines(file), head, keys)
    if reader == "text" and not re.match(r'\s*(\{ *\n|\[\s*[\[{]\s*["{]|\[\s*".*[\],] *(\n|$)|\[ *\n)', head):
        return _prompt_lines(file, head, keys)
    is_chat = _opens_with_conversation(head, keys)
    if re.match(r"\s*[\[{][ \t]*\n", head) or (head.lstrip().startswith("[") and not is_chat):
        rows = _json_values(file, splits_arrays=not is_chat)
    elif indented := re.search(r"^[\[{][ \t]*\n[ \t]", head, re.MULTILINE):  # Its lines must not be read as rows.
        start = head.count("\n", 0, indented.start()) + 1
        raise BrokenFile(f"the indented JSON at line {start} has other text above it. Remove that text.")
    else:
        rows = ((f"line {at}", _parsed(line)) for at, line in enumerate(_lines(file), 1) if not (line or "").isspace())
    return ((place, {"messages": row} if isinstance(row, list) and are_messages(row) else row) for place, row in rows)


def _lines(file: TextIO) -> Iterator[str | None]:
    """Yield each line, or None in place of a line that is too long."""
    while line := file.readline(size_limits.MAX_ROW):
        too_long = len(line) == size_limits.MAX_ROW
        while len(line) == size_limits.MAX_ROW and not line.endswith("\n"):
            line = file.readline(size_limits.MAX_ROW)
        yield None if too_long else line


def _parsed(line: str | None) -> Any:
    try:
        return json.loads(line.lstrip("\ufeff")) if line else Unusable(TOO_LONG)  # Joined files keep their BOMs.
    except ValueError:
        return Unusable("not valid JSON")
    except RecursionError:
        return Unusable(f"nested more than {MAX_DEPTH} levels deep")


def _opens_with_conversation(head: str, keys: Collection[str]) -> bool:
    """Return whether the file opens with an array of messages, which is one row, and not with an array of rows."""
    try:
        first = json.JSONDecoder().raw_decode(head.lstrip()[1:].lstrip())[0]
    except (ValueError, RecursionError):
        return False
    if "messages" not in keys or (role := role_of(first)) is None:
        return False
    # `ingest` and `validate` look for replies under `content`, and for them an assistant's message is a row.
    return not any(name in keys and (name != "content" or role == "assistant") for name in lower_keys(first))


def _json_values(file: TextIO, splits_arrays: bool) -> Rows:
    """Yield the JSON values that follow each other in a file. With `splits_arrays`, each item of an array is a row."""
    decoder, text, line = json.JSONDecoder(), file.read(_BLOCK), 1
    position, counted, in_array = 0, 0, False  # `line` includes the line breaks before `counted`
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
            if len(text) <= size_limits.MAX_ROW and (more := file.read(max(len(text), _BLOCK))):
                text += more
                continue
            if not text and not in_array:
                return
            raise BrokenFile(
                f"the JSON that starts at line {line} is broken, cut short or {TOO_LONG}, and hides the rows after "
                "it. Fix it there, or save one row per line (JSONL)."
            ) from None
        yield f"line {line}", value


def _logged_requests(file: TextIO) -> Rows:
    """Yield the chat requests in SGLang's request log. The log's other lines repeat them or are not requests."""
    has_lines = has_events = False
    for number, line in enumerate(_lines(file), 1):
        has_lines = True
        if line is None:
            yield f"line {number}", Unusable(TOO_LONG)
        elif event := request_log.event_in(line[: request_log.HEAD].encode()):
            has_events = True
            if event.name == request_log.CHAT_REQUEST:
                record = _parsed(line[line.index('{"timestamp"') :])
                yield f"line {number}", {"obj": record.get("obj")} if isinstance(record, dict) else record
    if has_lines and not has_events:
        raise BrokenFile(f"it is not SGLang's request log, which SGLang writes with {request_log.FLAGS}. {_AS_JSONL}")


def _prompt_lines(file: TextIO, head: str, keys: Collection[str]) -> Rows:
    """Yield the prompt or the JSON row on each line of a .txt file. A table or a log under that name is refused."""
    top = head.strip().split("\n", 50)[:50]
    has_header = any(cell.strip(' "') in keys for cell in re.split(r"[,;\t|]", top[0].lower())) and "?" not in top[0]
    has_open_quote = any(line.startswith('"') and line.count('"') % 2 for line in top)
    if has_header or has_open_quote or sum("\t" in line.strip() for line in top) > 1:
        raise BrokenFile("it looks like a table. If it is one, rename it to .tsv. If not, convert it to JSONL.")
    if sum(bool(_LOG_LINE.match(line)) for line in top) >= min(2, len(top)):
        raise BrokenFile(f"it is a server's log, whose lines are not prompts. {_AS_JSONL}")
    for number, line in enumerate(_lines(file), 1):
        if line is None:
            yield f"line {number}", Unusable(TOO_LONG)
        elif text := line.removeprefix("\ufeff").strip():
            row = _parsed(text) if text.startswith("{") else None
            yield f"line {number}", row if isinstance(row, dict) else {"prompt": text}
