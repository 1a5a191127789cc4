"""Durable writes, and locks that the kernel drops when their holder dies."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import orjson
import xxhash


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


@contextmanager
def drafting(path: Path) -> Iterator[BinaryIO]:
    """Write `path` under its temporary name, down to the disk. `publish` makes it visible."""
    try:
        with draft_of(path).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        draft_of(path).unlink(missing_ok=True)
        raise


def publish(path: Path) -> None:
    draft_of(path).replace(path)
    sync_directory(path.parent)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one. One writer at a time: hold a lock or use a unique name."""
    with drafting(path) as file:
        yield file
    publish(path)


def copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def read_json(path: Path) -> Any:
    """None where the file is missing or is not JSON."""
    try:
        return orjson.loads(path.read_bytes())
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, ValueError):
        return None


def with_checksum(body: dict[str, Any]) -> dict[str, Any]:
    """Add the XXH3-64 of `body` as compact JSON. Stored files depend on this, so it must not change."""
    return {**body, "self_xxh3": xxhash.xxh3_64_hexdigest(orjson.dumps(body))}


def read_checked(path: Path) -> dict[str, Any] | None:
    """What `with_checksum` was given, or None where the file is missing or has changed."""
    return _checked(read_json(path))


def parse_checked(line: bytes) -> dict[str, Any] | None:
    """Like `read_checked`, for one line."""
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
    with path.open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


@contextmanager
def read_locked(path: Path) -> Iterator[None]:
    """Keep writers out while creating nothing, so that a read-only copy can be inspected."""
    if not path.exists():
        yield
        return
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def is_held(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
