"""Write a folder, such as an export or a drafter, so that it appears whole or not at all."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import UsageError


@contextmanager
def new_folder(to: Path, why_new: str, last_check: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Give a temporary folder, and rename it to `to` if neither the block nor `last_check` raises an error."""
    final = to.resolve()
    temporary = files.temporary_path(final)
    lock = temporary.with_suffix(".lock")
    final.parent.mkdir(parents=True, exist_ok=True)
    with files.locked(lock):
        try:
            if final.exists() and (not final.is_dir() or any(final.iterdir())):
                raise UsageError(f"{to} exists, and {why_new}. Remove it, or pass another --to.")
            shutil.rmtree(temporary, ignore_errors=True)  # a command that was killed may have left this folder
            temporary.mkdir()
            yield temporary
            for path in (*temporary.rglob("*"), temporary):
                files.sync_directory(path)  # despite its name, this function also syncs a file
            last_check()
            files.publish(final)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
            lock.unlink(missing_ok=True)
