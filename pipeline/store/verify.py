"""Find what is wrong with the files in OUT. Nothing here changes them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pipeline import files, rules
from pipeline.store import views
from pipeline.store.layout import Folder, all_folders, reading
from pipeline.store.recovery import half_sealed, orphaned_journals
from pipeline.store.schema import Record, checksum, conversations, is_whole, mask_of, to_row
from pipeline.store.settings import SETTINGS, read_settings
from pipeline.store.shards import Seal, read_rows, read_seal, seal_path, sha256_of

Selector = Callable[[Record], bool]


class Damage(StrEnum):
    CHANGED_BYTES = "changed_bytes"
    CUT_SHORT = "cut_short"
    MISSING_FILE = "missing_file"
    UNREADABLE = "unreadable"
    FOREIGN_FILE = "foreign_file"
    BAD_CHECKSUM_FILE = "bad_checksum_file"
    BAD_STATE = "bad_state"
    BAD_SETTINGS = "bad_settings"
    CHANGED_ROW = "changed_row"
    WRONG_MASK = "wrong_mask"
    BROKEN_CONVERSATION = "broken_conversation"
    DUPLICATE_ID = "duplicate_id"
    SELECTED = "selected"


MEANINGS = {
    Damage.CHANGED_BYTES: "the file differs from its checksum: a failing disk, a bad copy or an edit",
    Damage.CUT_SHORT: "the file is shorter than it was: an interrupted copy or a full disk",
    Damage.MISSING_FILE: "the shard was deleted, or left out of a copy",
    Damage.UNREADABLE: "the file cannot be read: its permissions, or a failing disk",
    Damage.FOREIGN_FILE: "not a shard of this dataset and model: it was copied in",
    Damage.BAD_CHECKSUM_FILE: "the shard's .json file is missing or damaged",
    Damage.BAD_STATE: "state.json or dataset_info.json does not match the shards, so a trainer would load other rows",
    Damage.BAD_SETTINGS: "the record of the model is missing or damaged: `run --accept-changes` writes it again",
    Damage.CHANGED_ROW: "the row differs from its own checksum",
    Damage.WRONG_MASK: "the loss mask does not cover exactly the generated tokens",
    Damage.BROKEN_CONVERSATION: "another turn of the row's conversation is bad or missing",
    Damage.DUPLICATE_ID: "the row is stored twice: shards were copied in",
    Damage.SELECTED: "chosen by --all, --server, --since or --until",
}


@dataclass
class Verdict:
    path: Path
    rows: int = 0
    bad_rows: int = 0
    problems: Counter[str] = field(default_factory=Counter)


class Inspector:
    """Goes through one dataset's files in order, and remembers the prompts that it has seen."""

    def __init__(self, folder: Folder, select: Selector | None = None) -> None:
        self.folder = folder
        self._select = select
        self._seen: set[str] = set()
        settings = read_settings(folder.out)
        self._models = settings.models if settings else None

    def paths(self) -> list[Path]:
        """Every shard that is or should be there, and every stranger. The sealed ones come first."""
        with reading(self.folder.out):
            present = [path for path in self.folder.shards.glob("[!.]*") if not path.name.startswith(("cache-", "tmp"))]
            paths = {path.with_suffix(".arrow") if _looks_like_seal(path) else path for path in present}
            paths.update(_listed(self.folder))
            paths = {path for path in paths if not half_sealed(path)}
        return sorted(paths, key=lambda path: (not seal_path(path).exists(), path))

    def check_file(self, path: Path) -> Verdict:
        """The quick check: checksums, and the prompt ids in the checksum file."""
        seal = read_seal(path)
        verdict = self._of_file(path, seal, lambda: sha256_of(path))
        if seal and not verdict.problems:
            if twice := len(self._seen.intersection(seal.tally.prompt_ids)):
                verdict.problems[Damage.DUPLICATE_ID] = twice
            self._seen.update(seal.tally.prompt_ids)
        return verdict

    def check_rows(self, path: Path) -> tuple[Verdict, list[list[Record]]]:
        """The full check, and the conversations that it proved intact."""
        try:
            data = path.read_bytes() if path.suffix == ".arrow" else b""
        except OSError:
            data = b""
        seal = read_seal(path)
        verdict = self._of_file(path, seal, lambda: hashlib.sha256(data).hexdigest() if data else sha256_of(path))
        if Damage.FOREIGN_FILE in verdict.problems:
            verdict.bad_rows = verdict.rows
            return verdict, []
        rows = list(read_rows(data))
        sound = [turns for turns in conversations(self._good_rows(rows, verdict)) if self._is_sound(turns, verdict)]
        if not seal and not sound and path.exists() and not seal_path(path).exists():
            verdict.problems = Counter({Damage.FOREIGN_FILE: 1})
        verdict.rows = seal.tally.rows if seal else len(rows)
        verdict.bad_rows = max(verdict.rows - sum(map(len, sound)), 0)
        return verdict, sound

    def _of_file(self, path: Path, seal: Seal | None, digest: Callable[[], str]) -> Verdict:
        try:
            damage = self._damage(path, seal, digest)
        except OSError:
            damage = Damage.UNREADABLE
        return Verdict(path, seal.tally.rows if seal else 0, 0, Counter([damage] if damage else []))

    def _damage(self, path: Path, seal: Seal | None, digest: Callable[[], str]) -> Damage | None:
        if path.suffix != ".arrow" or path.is_dir():
            return Damage.FOREIGN_FILE
        if not path.exists():
            return Damage.MISSING_FILE
        if not seal:
            return Damage.BAD_CHECKSUM_FILE
        if not self._belongs(seal.dataset, seal.tally.models):
            return Damage.FOREIGN_FILE
        if path.stat().st_size < seal.size:
            return Damage.CUT_SHORT
        return Damage.CHANGED_BYTES if digest() != seal.sha256 else None

    def _belongs(self, dataset: str, models: Collection[str]) -> bool:
        return dataset == self.folder.name and (self._models is None or set(models) <= set(self._models))

    def _good_rows(self, rows: list[tuple[Record, bytes]], verdict: Verdict) -> Iterator[Record]:
        for record, mask in rows:
            if problem := self._row_problem(record, mask):
                verdict.problems[problem] += 1
            else:
                yield record

    def _row_problem(self, record: Record, mask: bytes) -> str | None:
        if record["checksum"] != checksum(record):
            return Damage.CHANGED_ROW
        if not self._belongs(record["dataset"], [record["model"]]):
            return Damage.FOREIGN_FILE
        if mask != mask_of(record):
            return Damage.WRONG_MASK
        return rules.check(to_row(record).completion)

    def _is_sound(self, turns: list[Record], verdict: Verdict) -> bool:
        if turns[0]["prompt_id"] in self._seen or len({record["id"] for record in turns}) < len(turns):
            problem = Damage.DUPLICATE_ID
        elif not is_whole(turns):
            problem = Damage.BROKEN_CONVERSATION
        elif self._select and any(map(self._select, turns)):
            problem = Damage.SELECTED
        else:
            self._seen.add(turns[0]["prompt_id"])
            return True
        verdict.problems[problem] += len(turns)
        return False


def _looks_like_seal(path: Path) -> bool:
    return path.suffix == ".json" and (path.name[:8].isdecimal() or path.with_suffix(".arrow").exists())


def _listed(folder: Folder) -> list[Path]:
    """The shards that state.json names. Only it remembers one that vanished with its checksum file."""
    try:
        names = [Path(entry["filename"]).name for entry in files.read_json(folder.path / views.STATE)["_data_files"]]
    except (KeyError, TypeError):
        return []
    return [folder.shards / name for name in names if name.endswith(".arrow") and "\0" not in name]


def was_quarantined(folder: Folder, verdict: Verdict) -> bool:
    """Whether a missing shard was only moved aside, by a quarantine that ran meanwhile or was cut short."""
    return Damage.MISSING_FILE in verdict.problems and (folder.quarantine / verdict.path.name).exists()


def check_bookkeeping(out: Path, folders: Collection[Folder]) -> list[Verdict]:
    """The views of OUT and of `folders`, and the settings."""
    with reading(out):
        states = views.expected(out)
        # After a crash in mid-seal a view lacks the newest shard. The journal is still there, and so is all data.
        interrupted = any(map(orphaned_journals, all_folders(out)))
        verdicts = [
            Verdict(directory / views.STATE, problems=Counter([Damage.BAD_STATE]))
            for directory in (*(folder.path for folder in folders), out)
            if not views.is_current(directory, states[directory])
            and not (interrupted and _only_behind(directory, states[directory]["_data_files"]))
        ]
        if states[out]["_data_files"] and read_settings(out) is None:
            verdicts.append(Verdict(out / SETTINGS, problems=Counter([Damage.BAD_SETTINGS])))
    return verdicts


def _only_behind(directory: Path, wanted: list[dict[str, str]]) -> bool:
    if not (directory / views.STATE).exists():
        return True
    state = files.read_json(directory / views.STATE)
    listed = state.get("_data_files") if isinstance(state, dict) else None
    return isinstance(listed, list) and all(entry in wanted for entry in listed)
