"""Where things are in OUT, and who is writing there."""

import fcntl
import re
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from pipeline import files
from pipeline.errors import UsageError, suggest
from pipeline.records import Share

FORMAT_VERSION = 1


def changing(out: Path) -> AbstractContextManager[None]:
    """Held while shards, views or settings change. Appending to one's own journal needs no lock."""
    return files.locked(out / ".lock")


def reading(out: Path) -> AbstractContextManager[None]:
    return files.read_locked(out / ".lock")


def unique_name() -> str:
    """Sorts by time, and no other writer can choose it."""
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}_{secrets.token_hex(5)}"


def writer_of(path: Path) -> str:
    """The writer whose journal, shard or draft this is."""
    return path.name.lstrip(".").partition("-")[0]


@dataclass(frozen=True)
class Folder:
    """One dataset's part of OUT."""

    out: Path
    name: str

    @property
    def path(self) -> Path:
        return self.out / self.name

    @property
    def shards(self) -> Path:
        return self.path / "shards"

    @property
    def journals(self) -> Path:
        return self.path / "journals"

    @property
    def quarantine(self) -> Path:
        return self.path / "quarantine"

    @property
    def rejects(self) -> Path:
        return self.path / "rejects.jsonl"

    def create(self) -> None:
        for directory in (self.shards, self.journals):
            directory.mkdir(parents=True, exist_ok=True)
        files.sync_directory(self.path)
        files.sync_directory(self.out)

    def sealed(self) -> list[Path]:
        """The shards that have their checksum file, oldest first."""
        names = {path.name for path in self.shards.glob("[!.]*")}
        return [
            self.shards / name for name in sorted(names) if name.endswith(".arrow") and f"{name[:-6]}.json" in names
        ]

    def journal_files(self) -> list[Path]:
        return sorted(self.journals.glob("[!.]*.jsonl"))

    def has_rows(self) -> bool:
        return any(self.shards.glob("[!.]*")) or bool(self.journal_files())

    def live_writers(self) -> dict[str, Share]:
        """Call this under `reading` or `changing`."""
        claims = (re.fullmatch(r"(\w+)-(\d+)-of-(\d+)\.lock", path.name) for path in self.journals.glob("*.lock"))
        return {m[1]: Share(int(m[2]), int(m[3])) for m in claims if m and files.is_held(self.journals / m[0])}


class Claim:
    """The right to write one share of a dataset. It ends with its process, however that ends."""

    def __init__(self, folder: Folder, share: Share) -> None:
        folder.create()
        self.writer = unique_name()
        self._path = folder.journals / f"{self.writer}-{share.rank}-of-{share.world_size}.lock"
        self._out = folder.out
        with changing(folder.out):
            for other in folder.live_writers().values():
                if other.overlaps(share):
                    rank = f" as rank {other.rank} of {other.world_size}" if other.world_size > 1 else ""
                    raise UsageError(
                        f"Another run is generating {folder.name} in {folder.out}{rank}, and the two would pay for "
                        "the same prompts. Stop it or let it finish; `status` shows how far it is."
                    )
            self._file = self._path.open("wb")
            fcntl.flock(self._file, fcntl.LOCK_EX)

    def release(self) -> None:
        with changing(self._out):
            self._file.close()
            self._path.unlink(missing_ok=True)


def all_folders(out: Path) -> list[Folder]:
    folders = (Folder(out, path.name) for path in sorted(out.glob("[!.]*")) if path.is_dir())
    return [f for f in folders if (f.path / "plan.json").exists() or any(f.journals.glob("*.lock")) or f.has_rows()]


def chosen_folders(out: Path, names: Sequence[str] | None) -> list[Folder]:
    found = {folder.name: folder for folder in all_folders(out)}
    if not found:
        cure = "Check --out, or generate some with `python -m pipeline.run`."
        if (out / "shards").is_dir():
            cure = f"That is one dataset's folder: pass --out {out.parent}."
        raise UsageError(f"There are no datasets in {out}. {cure}")
    for name in names or ():
        if name not in found:
            raise UsageError(f"{out} has no dataset named {name}. {suggest(name, found)}")
    return [found[name] for name in dict.fromkeys(names or found)]
