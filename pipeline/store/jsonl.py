"""Append-only JSONL files, which are used for journals, unfinished replies and rejects.

A crash or a full disk can leave the last line half written, which is called a torn line. The next append first adds a
line break, so no other line is harmed.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from pipeline.core import files

T = TypeVar("T")
_OUR_START = b'{"id":"'  # the start of every line in a journal or a log of unfinished replies


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)


def write(descriptor: int, lines: Iterable[bytes]) -> None:
    """Append so that the lines survive a kill. To survive a power cut they need an fsync."""
    size = os.fstat(descriptor).st_size
    if size and os.pread(descriptor, 1, size - 1) != b"\n":
        os.write(descriptor, b"\n")
    for data in map(_ended, lines):  # one at a time, since together they can be a hundred megabytes
        while data:
            data = data[os.write(descriptor, data) :]


def append(path: Path, lines: Iterable[bytes]) -> None:
    """Append lines and fsync them. Only one process or thread may write to the file at a time."""
    is_new, descriptor = not files.exists(path), open_for_append(path)
    try:
        write(descriptor, lines)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    if is_new:
        files.sync_directory(path.parent)


def replace(path: Path, lines: Iterable[bytes]) -> None:
    with files.replacing(path) as file:
        file.writelines(map(_ended, lines))


def _ended(line: bytes) -> bytes:
    return line if line.endswith(b"\n") else line + b"\n"


def lines_of(path: Path) -> Iterator[bytes]:
    """Yield the lines that are not blank, with their line breaks. A file that is missing has none."""
    return filter(bytes.strip, files.read_lines(path))


def read(path: Path, parse: Callable[[bytes], T | None], unreadable: dict[Path, int] | None = None) -> Iterator[T]:
    """Yield what `parse` makes of each line, and skip the lines for which it returns None.

    The skipped lines are counted in `unreadable`. A torn last line is not counted, since any crash can leave one.
    """
    for line in lines_of(path):
        if (value := parse(line)) is not None:
            yield value
        elif unreadable is not None and not is_torn(line):
            unreadable[path] = unreadable.get(path, 0) + 1


def is_torn(line: bytes) -> bool:
    """Return whether this is a file's last line, begins as our lines do, and was cut short."""
    return line[: len(_OUR_START)] == _OUR_START[: len(line)] and not line.endswith((b"\n", b"}"))
