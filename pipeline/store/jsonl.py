"""Append-only JSONL files: journals, unfinished replies, rejects.

A crash or a full disk can tear the last line. The next append ends that line first, so a tear costs one line.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from pipeline.core import files

T = TypeVar("T")
_OUR_START = b'{"id":"'  # of every line in a journal or a log of unfinished replies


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
    """Append down to the disk. One writer at a time."""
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
    """What `parse` accepts. The other lines are counted in `unreadable`, but for a torn last one."""
    for line in lines_of(path):
        if (value := parse(line)) is not None:
            yield value
        elif unreadable is not None and not is_torn(line):
            unreadable[path] = unreadable.get(path, 0) + 1


def is_torn(line: bytes) -> bool:
    """Whether this is a file's last line, begins as ours do, and was cut short."""
    return line[: len(_OUR_START)] == _OUR_START[: len(line)] and not line.endswith((b"\n", b"}"))
