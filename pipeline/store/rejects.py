"""rejects.jsonl: the turns that failed for good, written for people to read."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

import orjson

from pipeline import files
from pipeline.records import Reject, Share
from pipeline.store.layout import Folder


def _lock(folder: Folder) -> AbstractContextManager[None]:
    return files.locked(folder.path / ".rejects.lock")


def _lines(rejects: Iterable[Reject]) -> Iterator[bytes]:
    return (orjson.dumps(reject, option=orjson.OPT_APPEND_NEWLINE) for reject in rejects)


def _append(path: Path, rejects: Iterable[Reject]) -> None:
    with path.open("a+b") as file:
        if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
            file.write(b"\n")  # a crash tore the last line
        file.writelines(_lines(rejects))
        file.flush()
        os.fsync(file.fileno())


def add_reject(folder: Folder, reject: Reject) -> None:
    with _lock(folder):
        _append(folder.rejects, [reject])


def read_rejects(folder: Folder) -> Iterator[Reject]:
    """A damaged line is passed over, which makes its prompt pending again."""
    if not folder.rejects.exists():
        return
    with folder.rejects.open("rb") as file:
        for line in file:
            try:
                yield Reject(**orjson.loads(line))
            except (ValueError, TypeError):
                continue


def retry_rejects(folder: Folder, share: Share) -> None:
    """Make the share's rejected prompts pending. Their records move to rejects.retried.jsonl."""

    def retried(reject: Reject) -> bool:
        return reject.turn == 0 and share.owns(reject.prompt_id)

    with _lock(folder):
        if any(map(retried, read_rejects(folder))):
            _append(folder.path / "rejects.retried.jsonl", filter(retried, read_rejects(folder)))
            with files.replacing(folder.rejects) as file:
                file.writelines(_lines(reject for reject in read_rejects(folder) if not retried(reject)))
