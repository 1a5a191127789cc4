"""Reads that tell a missing file from a failed read, durable writes, and locks that end with their holder.

`Path.exists` and `Path.glob` answer "nothing there" for some errors, and which errors depends on the version of Python.
Code that reads OUT uses `exists`, `names_in` and `matching` instead, so that a failed read is always an OSError.
"""

import errno
import fcntl
import fnmatch
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import xxhash

from pipeline.core.errors import PipelineError
from pipeline.core.text import one_line

_ABSENT = (FileNotFoundError, NotADirectoryError)
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
LOCKS_CURE = (
    "Put --out on a file system where flock works across all its nodes. Lustre needs the mount option `flock`, and "
    "NFS must have neither `nolock` nor `local_lock`."
)


@contextmanager
def _unless_absent(path: Path) -> Iterator[None]:
    """Leave the block quietly if `path` does not exist. Any other error is raised, with the path in it.

    A symbolic link whose target is missing is an error too, because the target may be on a disk that is not mounted.
    """
    try:
        yield
    except _ABSENT:
        if path.is_symlink():
            raise OSError(errno.ENOLINK, "The target of this symbolic link is missing", str(path)) from None
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


def exists(path: Path) -> bool:
    """Return whether `path` exists, or raise OSError if the file system cannot tell."""
    with _unless_absent(path):
        path.stat()
        return True
    return False


def names_in(directory: Path) -> list[str]:
    """Return the names in a directory, in no order. A directory that does not exist has none."""
    with _unless_absent(directory):
        return os.listdir(directory)  # noqa: PTH208 (making a Path of each name would take most of the time)
    return []


def matching(directory: Path, pattern: str) -> list[Path]:
    """Return the paths in a directory whose names match a shell pattern, sorted."""
    return [directory / name for name in sorted(fnmatch.filter(names_in(directory), pattern))]


def read_bytes(path: Path) -> bytes | None:
    """Return a file's content, or None if there is no file of that name."""
    with _unless_absent(path), suppress(IsADirectoryError):
        return path.read_bytes()
    return None


def read_lines(path: Path) -> Iterator[bytes]:
    """Yield a file's lines with their line breaks. A file that does not exist has none."""
    with _unless_absent(path), path.open("rb") as file:
        yield from file


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


@contextmanager
def writing_temporary(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing under its temporary name, and fsync it afterwards. `publish` gives it its real name."""
    try:
        with temporary_path(path).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        temporary_path(path).unlink(missing_ok=True)
        raise


def publish(path: Path) -> None:
    temporary_path(path).replace(path)
    sync_directory(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` when the block ends, so that readers see the old file or the whole new file.

    Only one process may write a path at a time, so hold a lock or use a unique name.
    """
    with writing_temporary(path) as file:
        yield file
    publish(path)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def read_json(path: Path) -> Any:
    """Return the file's JSON value, or None if the file is missing or is not JSON."""
    try:
        return orjson.loads(read_bytes(path) or b"")
    except ValueError:
        return None


def with_checksum(body: dict[str, Any]) -> dict[str, Any]:
    """Add the XXH3-64 of `body` as compact JSON. Stored files depend on this, so it must not change."""
    return {**body, "self_xxh3": xxhash.xxh3_64_hexdigest(orjson.dumps(body))}


def read_checked(path: Path) -> dict[str, Any] | None:
    """Return the body of a JSON file that was written `with_checksum`, or None if the file is missing or damaged."""
    return _checked(read_json(path))


def parse_checked(line: bytes) -> dict[str, Any] | None:
    """Return the body of one JSON line that was written `with_checksum`, or None if the line is damaged."""
    try:
        return _checked(orjson.loads(line))
    except ValueError:
        return None


def _checked(found: Any) -> dict[str, Any] | None:
    if not isinstance(found, dict) or "self_xxh3" not in found:
        return None
    body = {key: value for key, value in found.items() if key != "self_xxh3"}
    return body if with_checksum(body) == found else None


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for an exclusive lock on `path`, and hold it during the block. Only writers may take such a lock."""
    with path.open("ab") as file:
        _lock(file, path)
        yield


def create_locked(path: Path, content: bytes = b"") -> BinaryIO:
    """Create a file that shows, through `is_held`, that this process is alive. Closing the file releases its lock.

    The file is locked before it gets its name. Otherwise a reader could be testing the lock just then, and delay us.
    """
    file = temporary_path(path).open("wb", 0)
    try:
        _lock(file, temporary_path(path))
        file.write(content)
        temporary_path(path).rename(path)
    except BaseException:
        file.close()
        temporary_path(path).unlink(missing_ok=True)
        raise
    return file


def _lock(file: BinaryIO, path: Path) -> None:
    """Take an exclusive lock, and check that it really keeps others out."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        works = is_held(path)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        works = False
    if not works:
        raise PipelineError(
            f"File locks (flock) do not work in {one_line(path.parent)}. Without them, two commands could store the "
            f"same rows twice or delete each other's files. {LOCKS_CURE}"
        )


def is_held(path: Path) -> bool:
    """Return whether some process holds the exclusive lock on `path`. A file that does not exist is not held."""
    with _unless_absent(path), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
