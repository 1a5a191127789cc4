"""Where things are in OUT, which of them are ours, and who is writing there."""

import logging
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from pipeline.core import files
from pipeline.core.errors import PipelineError, UsageError, suggest
from pipeline.core.records import Share
from pipeline.core.text import command_line, one_line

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
_OUR_FILE_PREFIXES = ("plan.json", "excluded.json", "rejects.", "discarded.")
log = logging.getLogger(__name__)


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


def _dataset_folders(out: Path) -> list[Folder]:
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
    return [folder for folder in _dataset_folders(out) if folder.made_as() == folder.name]


def chosen_folders(out: Path, names: Sequence[str] | None) -> list[Folder]:
    """Return the datasets that --dataset names, or all datasets. Every command that reads OUT calls this first."""
    refuse_later_format(out / SETTINGS, files.read_json(out / SETTINGS))
    refuse_half_erased(out)
    check_folder_names(out, names or ())
    for folder in missing_folders(out):
        if not names or folder.name in names:
            raise _not_there(folder)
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


def claim_out(out: Path, names: Sequence[str] = ()) -> None:
    """Create OUT, or refuse it without touching anything. Every command that writes OUT calls this first.

    `names` are the datasets that will be written.
    """
    if files.exists(out) and not out.is_dir():
        raise UsageError(f"--out {out} is a file. Name a folder.")
    refuse_later_version(out)
    # If OUT has rows, these three files must be ours even if they are damaged. A damaged file is kept as *.bak.
    if not any(folder.has_rows() for folder in _dataset_folders(out)):
        for path in (out / SETTINGS, out / STATE, out / INFO):
            if os.path.lexists(path) and not is_our_json(path):
                raise _foreign(path)
    check_folder_names(out, names)
    for name in names:
        check_writable(Folder(out, name))
    out.mkdir(parents=True, exist_ok=True)


def check_writable(folder: Folder) -> None:
    """Refuse a dataset's folder that is not mounted, holds another dataset, or holds another program's files."""
    if folder in missing_folders(folder.out):
        raise _not_there(folder)
    if folder.is_there():
        if folder.made_as() != folder.name:
            raise _misnamed(folder)
        return
    if files.exists(folder.path) and not folder.path.is_dir():
        raise _foreign(folder.path)
    for name in sorted(files.names_in(folder.path)):
        path = folder.path / name
        is_our_file = name in (STATE, INFO, WITHHELD_LIST) or name.startswith(_OUR_FILE_PREFIXES)
        is_our_directory = path in (folder.shards, folder.journals, folder.unfinished)
        if is_our_file or (is_our_directory and (files.names_in(path) or not path.is_dir())):
            raise _foreign(path)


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


def refuse_half_erased(out: Path) -> None:
    """Refuse an OUT in which `remove` has begun to erase prompts and has not finished."""
    if files.exists(out / REMOVING):
        raise PipelineError(
            f"`remove` is at work in {out}, or was cut short. To finish it: {command_line('remove', out, '--yes')}"
        )


def refuse_later_version(out: Path) -> None:
    """Refuse an OUT in which any file is in a later format."""
    refuse_later_format(out / SETTINGS, files.read_json(out / SETTINGS))
    for folder in _dataset_folders(out):
        for path in files.matching(folder.shards, "[!.]*.json"):
            refuse_later_format(path, files.read_checked(path))


def refuse_later_format(path: Path, body: Any) -> None:
    """Refuse a file that a later release wrote. `body` is the JSON in `path`."""
    version = body.get("format") if isinstance(body, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(
            f"{path} is in format {version}, and this version reads formats up to {FORMAT_VERSION}. Upgrade "
            "eagle3-pipeline. Nothing was changed."
        )


def check_folder_names(out: Path, wanted: Sequence[str]) -> None:
    """Warn that a copy of a dataset is left out, and refuse a renamed dataset, which a run would generate again."""
    for folder in _dataset_folders(out):
        original = folder.made_as()
        if original == folder.name:
            continue
        if folder.name in wanted or not Folder(out, original).has_rows():
            raise _misnamed(folder)
        log.warning(
            "%s is a copy of the dataset %s. It is left out of everything; move it out of %s.",
            *(one_line(folder.path), one_line(original), one_line(out)),
        )


def _misnamed(folder: Folder) -> UsageError:
    original = one_line(folder.made_as())
    cure = f"Rename the folder back to {original}, use that name in the config, and run the same command again."
    if Folder(folder.out, folder.made_as()).has_rows():
        cure = f"It is a copy: move it out of {folder.out}."
    return UsageError(
        f"{one_line(folder.path)} holds the dataset {original}, whose name is part of every row and cannot change. "
        f"{cure} Nothing was changed."
    )


def _not_there(folder: Folder) -> PipelineError:
    forget = command_line("validate", folder.out, "--quarantine", "--dataset", folder.name)
    return PipelineError(
        f"{one_line(folder.out)} should hold the dataset {one_line(folder.name)}, but {one_line(folder.path)} is "
        "missing or empty. If that folder is on another disk, mount the disk and run the same command again. If you "
        f"deleted the folder on purpose, run this first: {one_line(forget)}"
    )


def _foreign(path: Path) -> UsageError:
    return UsageError(
        f"{one_line(path)} was not written by this pipeline, which needs that name. Move it away, or use another "
        "--out. Nothing was changed."
    )
