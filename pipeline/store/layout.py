"""Where things are in OUT, which of them are ours, and who is writing there."""

import re
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.records import Share

FORMAT_VERSION = 3
SETTINGS = "settings.json"
STATE = "state.json"
INFO = "dataset_info.json"
REMOVED = "removed.json"
REMOVING = "removing.json"
EXCLUSIONS = "exclusions.json"
HOLDOUT = "holdout.json"
WITHHELD = ".withheld"  # in the name of a shard that the views leave out
WITHHELD_LIST = "withheld.json"  # names a dataset's withheld shards, so that the loss of one is noticed
MARKER = ".dataset"
REASON_SUFFIX = ".reason.json"

_OUR_NAME = re.compile(r"\.?(\d{8}T\d{6}_\w+\.)?\d{8}T\d{6}_\w+-")  # see `unique_name`, `quarantine_path`
_WITH_SHARE = re.compile(r"\w+-(\d+)-of-([1-9]\d*)\.\w+")
_REPLACEMENT = re.compile(r"(.+)-r(\d+)")
_LISTED_SHARD = re.compile(r"([^./][^/]*)/shards/[^/]+\.arrow")  # in OUT's state.json


def write_lock(out: Path) -> AbstractContextManager[None]:
    """Return the lock that a command holds while it changes shards, views or settings.

    Appending to one's own journal needs no lock. Readers take none either: see `snapshot.py`.
    """
    return files.locked(out / ".lock")


def unique_name() -> str:
    """Return a name that sorts by the time of its making, and that no other writer can choose."""
    return f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}_{secrets.token_hex(5)}"


def has_our_name(path: Path) -> bool:
    """Return whether a file's name starts with a name from `unique_name`."""
    return bool(_OUR_NAME.match(path.name))


def writer_of(path: Path) -> str:
    """Return the name of the writer that made this journal, shard or temporary file."""
    return path.name.lstrip(".").partition("-")[0]


def share_of(path: Path) -> Share | None:
    """Return the share in a file name such as WRITER-0-of-4.lock, or None if the name has none."""
    found = _WITH_SHARE.fullmatch(path.name)
    return Share(int(found[1]), int(found[2])) if found else None


def shard_version(stem: str) -> tuple[str, int]:
    """Return a shard's original name and its version. NAME is replaced by NAME-r1, and NAME-r1 by NAME-r2."""
    stem = stem.removesuffix(WITHHELD)
    found = _REPLACEMENT.fullmatch(stem)
    return (found[1], int(found[2])) if found else (stem, 0)


def is_withheld(shard_name: str) -> bool:
    """Return whether this shard holds conversations that must not be trained on."""
    return shard_name.endswith(f"{WITHHELD}.arrow")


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
    def unfinished(self) -> Path:
        return self.path / "unfinished"

    @property
    def quarantine(self) -> Path:
        return self.path / "quarantine"

    @property
    def rejects(self) -> Path:
        return self.path / "rejects.jsonl"

    def create(self) -> None:
        for directory in (self.shards, self.journals):
            directory.mkdir(parents=True, exist_ok=True)
        (self.path / MARKER).open("ab").close()
        files.sync_directory(self.path)
        files.sync_directory(self.out)

    def sealed_names(self) -> list[str]:
        """Return the names of the dataset's shards, oldest first. Only the newest sealed version of each counts."""
        names = {name for name in files.names_in(self.shards) if not name.startswith(".")}
        stems = (name.removesuffix(".arrow") for name in names if name.endswith(".arrow"))
        versions = sorted((*shard_version(stem), stem) for stem in stems if f"{stem}.json" in names)
        newest = {original: stem for original, _, stem in versions}
        return [f"{stem}.arrow" for stem in newest.values()]

    def sealed(self) -> list[Path]:
        return [self.shards / name for name in self.sealed_names()]

    def replaced_files(self) -> list[Path]:
        """Return the shards and seals that a newer sealed version has replaced."""
        newest = dict(shard_version(name.removesuffix(".arrow")) for name in self.sealed_names())
        replaced = []
        for name in sorted(files.names_in(self.shards)):
            stem, _, suffix = name.rpartition(".")
            original, number = shard_version(stem)
            if suffix in ("arrow", "json") and number < newest.get(original, 0):
                replaced.append(self.shards / name)
        return replaced

    def listed_names(self) -> set[str]:
        """Return the names of the shards that a view or the list of withheld shards names."""
        in_out = (name for name in listed_files(self.out / STATE) if name.startswith(f"{self.name}/shards/"))
        own = listed_files(self.path / STATE) + listed_files(self.path / WITHHELD_LIST) if self.is_there() else []
        names = {name.rpartition("/")[2] for name in (*own, *in_out)}
        return {name for name in names if name.endswith(".arrow")}

    def lost_names(self) -> list[str]:
        """Return the shards that are listed, but that are gone or have lost their seal.

        A shard is not lost if a newer version has replaced it, or if quarantine has recorded what became of it.
        """
        sealed = self.sealed_names() if self.is_there() else []
        if not (others := self.listed_names().difference(sealed)):
            return []
        newest = dict(shard_version(name.removesuffix(".arrow")) for name in sealed)
        lost = []
        for name in sorted(others):
            original, number = shard_version(name.removesuffix(".arrow"))
            if number >= newest.get(original, 0) and not files.exists(self.quarantine / f"{name}{REASON_SUFFIX}"):
                lost.append(name)
        return lost

    def journal_files(self) -> list[Path]:
        return files.matching(self.journals, "[!.]*.jsonl")

    def has_rows(self) -> bool:
        return any(not name.startswith(".") for name in files.names_in(self.shards)) or bool(self.journal_files())

    def writer_locks(self) -> list[Path]:
        """Return the lock file of each writer that is alive, or that has died and has not been cleaned up after."""
        return [path for path in files.matching(self.journals, "*.lock") if share_of(path)]

    def live_writers(self) -> dict[str, Share]:
        """Return the share of each writer that is alive, by the writer's name."""
        held = filter(files.is_held, self.writer_locks())
        return {writer_of(path): share for path in held if (share := share_of(path))}

    def orphans(self, directory: Path) -> list[Path]:
        """Return the JSONL files in `directory` that no live writer owns."""
        paths = files.matching(directory, "[!.]*.jsonl")  # listed first, so that a writer which starts now is seen
        live = self.live_writers()
        return [path for path in paths if writer_of(path) not in live]

    def quarantine_path(self, name: str) -> Path:
        """Return an unused path in the quarantine folder for a file of this name."""
        self.quarantine.mkdir(exist_ok=True)
        target = self.quarantine / name
        return self.quarantine / f"{unique_name()}.{name}" if files.exists(target) else target

    def move_to_quarantine(self, path: Path) -> None:
        if path.is_symlink() or files.exists(path):
            path.rename(self.quarantine_path(path.name))
            files.sync_directory(self.quarantine)
            files.sync_directory(path.parent)

    def is_ours(self) -> bool:
        """Return whether the pipeline made this folder. A copy may lack the hidden files, so other signs count too."""
        if files.exists(self.path / MARKER) or files.exists(self.path / ".plan.lock"):
            return True
        has_our_files = any(map(_OUR_NAME.match, files.names_in(self.journals) + files.names_in(self.shards)))
        return has_our_files or files.read_checked(self.path / "plan.json") is not None

    def is_there(self) -> bool:
        """Return whether the folder exists and is ours. An empty mount point or a broken link is not there."""
        try:
            return stat.S_ISDIR(self.path.stat().st_mode) and self.is_ours()
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_in_use(self) -> bool:
        has_plan_or_view = any(files.exists(self.path / name) for name in ("plan.json", STATE))
        return has_plan_or_view or bool(self.writer_locks()) or self.has_rows()

    def made_as(self) -> str:
        """Return the dataset that the rows here belong to. It differs from `name` in a copied or renamed folder."""
        found = self.name
        for found in self._datasets_named():
            if found == self.name:
                break
        return found

    def _datasets_named(self) -> Iterator[str]:
        """Yield the dataset that each seal names, and that the first line of each journal names."""
        for name in files.names_in(self.shards):
            if name.endswith(".json") and "dataset" in (seal := files.read_checked(self.shards / name) or {}):
                yield seal["dataset"]
        for path in self.journal_files():
            first_line = next(filter(bytes.strip, files.read_lines(path)), b"")
            try:
                yield orjson.loads(first_line)["dataset"]
            except (ValueError, KeyError, TypeError):
                continue


def dataset_folders(out: Path) -> list[Folder]:
    """Return every dataset's folder in OUT, including copies and renamed folders."""
    # Only root may read lost+found, which is in OUT if OUT is a whole disk.
    names = (name for name in sorted(files.names_in(out)) if not name.startswith(".") and name != "lost+found")
    return [folder for name in names if (folder := Folder(out, name)).is_there() and folder.is_in_use()]


def missing_folders(out: Path) -> list[Folder]:
    """Return the datasets that OUT's settings.json or state.json names, but whose folders are not there."""
    names = set((files.read_checked(out / SETTINGS) or {}).get("datasets", ()))
    names.update(found[1] for name in listed_files(out / STATE) if (found := _LISTED_SHARD.fullmatch(name)))
    return [folder for name in sorted(names) if not (folder := Folder(out, name)).is_there()]


def all_folders(out: Path) -> list[Folder]:
    """Return the datasets in OUT. A copy of a dataset's folder is left out."""
    return [folder for folder in dataset_folders(out) if folder.made_as() == folder.name]


def is_our_json(path: Path) -> bool:
    """Return whether this settings.json, state.json or dataset_info.json has the shape that the pipeline writes."""
    if path.name == SETTINGS:
        return "identities" in (files.read_checked(path) or {})
    if path.name == INFO:
        return files.read_json(path) == {}
    listed = listed_files(path)
    return bool(listed) and all("shards/" in name for name in listed)


def listed_files(state: Path) -> list[str]:
    """Return the data files that a state.json names, or none if the file is missing or has another shape."""
    try:
        names = [entry["filename"] for entry in files.read_json(state)["_data_files"]]
    except (KeyError, TypeError):
        return []
    return [name for name in names if isinstance(name, str) and "\0" not in name]


def back_up_unless_ours(path: Path) -> None:
    """Rename a settings.json, state.json or dataset_info.json that we did not write. Call this before replacing one."""
    if files.exists(path) and not is_our_json(path):
        path.rename(path.with_name(f"{path.name}.{unique_name()}.bak"))


def refuse_later_format(path: Path, body: Any) -> None:
    """Refuse a file that a later release wrote. `body` is the JSON in `path`."""
    version = body.get("format") if isinstance(body, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} is in format {version}, and this version reads formats up to {FORMAT_VERSION}. Upgrade "
            "eagle3-pipeline. Nothing was changed."
        )
