"""Read a dataset consistently beside a live run, without taking a lock.

A reader that held a lock would stall the run whenever the reader was suspended. So a reader lists the dataset's files,
reads them, and lists them again. If a file has appeared or gone in between, the reader starts over.

Shards never change and journals only grow, so what such a reader sees is what a kill at that moment would have left.
Writers order their steps so that every such state holds each row.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pipeline.core import files
from pipeline.store.journal import Journalled, read_journals
from pipeline.store.layout import Folder
from pipeline.store.shards import Seal, read_seal

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """What one dataset held at one moment."""

    seals: dict[Path, Seal]  # the sound checksum files, by shard
    journalled: Journalled
    lost: list[Path]  # shards that should be there, but are gone or have no sound checksum file

    def sealed_ids(self) -> set[str]:
        """Return the ids of the conversations that are in a shard."""
        return {conversation for seal in self.seals.values() for conversation in seal.tally.prompt_ids}

    def stored_ids(self) -> set[str]:
        """Return the ids of the conversations that have a turn in a shard or in a journal."""
        return self.sealed_ids() | self.journalled.conversations.keys()


def read_consistently(folders: Iterable[Folder], read: Callable[[], T]) -> T:
    """Call `read` until no shard or journal of `folders` has come or gone during the call, and return its result."""
    directories = [directory for folder in folders for directory in (folder.shards, folder.journals)]

    def listing() -> list[set[str]]:
        return [{name for name in files.names_in(one) if not name.startswith(".")} for one in directories]

    while True:
        before = listing()
        try:
            result = read()
        except OSError:  # on NFS, a file that another node deletes while we read it gives ESTALE
            if listing() == before:
                raise
        else:
            if listing() == before:
                return result


class SealCache:
    """Lists a dataset's seals repeatedly. A sound seal never changes, so each is read from disk only once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._known: dict[str, Seal | None] = {}

    def read(self) -> dict[str, Seal | None]:
        """Return the checksum file of each sealed shard by the shard's name, with None for a damaged file."""
        names = self._folder.sealed_names()
        self._known = {name: self._known.get(name) or read_seal(self._folder.shards / name) for name in names}
        return self._known


def take_snapshot(folder: Folder) -> Snapshot:
    cache = SealCache(folder)
    seals, journalled, lost = read_consistently(
        [folder], lambda: (cache.read(), read_journals(folder.journal_files()), folder.lost_names())
    )
    lost += [name for name, seal in seals.items() if not seal]
    sound = {folder.shards / name: seal for name, seal in seals.items() if seal}
    return Snapshot(sound, journalled, [folder.shards / name for name in lost])
