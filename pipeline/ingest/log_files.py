"""Find the files of SGLang's request log, put them in order, and read their lines."""

import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from pipeline.core.errors import UsageError
from pipeline.sources import request_log
from pipeline.sources.readers import DAMAGED, DECOMPRESSORS, suffix_of
from pipeline.sources.size_limits import BrokenFile

LONGEST_LINE = 1 << 26  # bytes. The line of a request with a million tokens has about 12 MB.
_START = 1 << 16  # this many bytes at the start of a file show what it is
_FIRST_TIME = re.compile(rb'\{"timestamp": ?"([^"]*)", ?"event": ?"request\.')
AS_TEXT = re.compile(rb"\] (Receive|Receive OpenAI|Finish): obj=")  # a line of --log-requests-format text


def is_log(path: Path) -> bool:
    """Say whether the path is a folder or a file that is meant as a request log, and not a file of rows."""
    return path.is_dir() or suffix_of(path.name) == ".log" or (path.is_file() and bool(_first_time(path)))


def find_logs(paths: Sequence[Path]) -> list[Path]:
    """Return the named files and the logs in the named folders, each once, in the order in which they were begun."""
    found: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path} does not exist. Name the folder of SGLang's --log-requests-target, or its files.")
        inside = (
            [one for one in sorted(path.rglob("[!.]*")) if one.is_file() and is_log(one)] if path.is_dir() else [path]
        )
        if not inside:
            raise UsageError(f"{path} holds no request log. Start SGLang with: {request_log.FLAGS}")
        found.update({one.resolve(): one for one in inside})
    return sorted(found.values(), key=_first_time)


def _first_time(path: Path) -> bytes:
    """Return the time of the file's first request, or nothing if there is none near the start."""
    try:
        with path.open("rb") as stored:
            decompress = DECOMPRESSORS.get(path.suffix.lower())
            found = _FIRST_TIME.search((decompress(stored) if decompress else stored).read(_START))
    except (*DAMAGED, BrokenFile):  # reading the file for real says what is wrong
        return b""
    return found[1] if found else b""


class LogFile:
    """One open file. It stays open while anything refers to it, so SGLang may rotate the file in the meantime."""

    def __init__(self, path: Path, scratch: Path) -> None:
        self.path = path
        try:
            self._file: IO[bytes] = (
                _unpacked(path, scratch) if path.suffix.lower() in DECOMPRESSORS else path.open("rb", 1 << 22)
            )
        except (*DAMAGED, BrokenFile) as error:
            cause = getattr(error, "strerror", None) or str(error) or "it ends early"
            raise UsageError(
                f"Cannot read {path}: {cause}. Check that it is whole, and that you may read it."
            ) from None
        weakref.finalize(self, self._file.close)

    def lines(self) -> Iterator[tuple[int, bytes]]:
        """Yield each line with its offset. The last line of a live log may lack its end, and reading stops there."""
        offset = 0
        while line := self._file.readline(LONGEST_LINE):
            yield offset, line
            if len(line) < LONGEST_LINE and not line.endswith(b"\n"):
                return
            offset += len(line)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)


def _unpacked(path: Path, scratch: Path) -> IO[bytes]:
    """Return a temporary file with the contents of a compressed log, because some lines are read a second time."""
    unpacked = tempfile.TemporaryFile(dir=scratch)  # noqa: SIM115 - LogFile closes it
    with path.open("rb") as stored:
        shutil.copyfileobj(DECOMPRESSORS[path.suffix.lower()](stored), unpacked)
    unpacked.seek(0)
    return unpacked
