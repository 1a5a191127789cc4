"""Find what is wrong with the files in OUT. Nothing here changes them."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import Any

import orjson

from pipeline.core import files
from pipeline.core.records import Message
from pipeline.rules import checks
from pipeline.store import views
from pipeline.store.hashes import checksum
from pipeline.store.inventory import newest_version
from pipeline.store.journal import read_journals
from pipeline.store.layout import REMOVED, SETTINGS, STATE, Folder, all_folders, listed_files, read_lock
from pipeline.store.schema import Record, conversation_of, conversations, is_whole, mask_of, to_row
from pipeline.store.settings import read_settings
from pipeline.store.shards import Seal, half_sealed, has_known_columns, read_rows, read_seal, seal_path, sha256_of
from pipeline.store.unfinished import parts_of, read_log

Selector = Callable[[str, int], bool]  # whether to take what this server generated at this time (Unix time in ms)


class Damage(StrEnum):
    CHANGED_BYTES = "changed_bytes"
    CUT_SHORT = "cut_short"
    MISSING_FILE = "missing_file"
    UNREADABLE = "unreadable"
    FOREIGN_FILE = "foreign_file"
    BAD_CHECKSUM_FILE = "bad_checksum_file"
    BAD_STATE = "bad_state"
    BAD_SETTINGS = "bad_settings"
    BAD_REMOVED = "bad_removed"
    UNKNOWN_COLUMNS = "unknown_columns"
    UNREADABLE_ROWS = "unreadable_rows"
    UNREADABLE_LINES = "unreadable_lines"
    CHANGED_ROW = "changed_row"
    WRONG_MASK = "wrong_mask"
    WRONG_MODE = "wrong_mode"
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
    Damage.BAD_REMOVED: "the record of erased prompts is damaged, so no plan can be drawn: restore it, or delete it",
    Damage.UNKNOWN_COLUMNS: "the shard has other columns than this version writes: another program rewrote it",
    Damage.UNREADABLE_ROWS: "the shard holds fewer readable rows than its checksum file counts",
    Damage.UNREADABLE_LINES: "lines of the journal are damaged, or another program or dataset wrote them",
    Damage.CHANGED_ROW: "the row differs from its own checksum",
    Damage.WRONG_MASK: "the loss mask does not cover exactly the generated tokens",
    Damage.WRONG_MODE: "the reply was begun in one thinking mode, and continued and stored in the other",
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


def is_selected(record: Record, select: Selector) -> bool:
    """A reply that was continued is selected if any of its parts is."""
    return any(select(*part) for part in parts_of(record))


class Inspector:
    """Goes through one dataset's shards in order. It remembers the conversations it has seen, to find duplicates."""

    def __init__(self, folder: Folder, select: Selector | None = None) -> None:
        self.folder = folder
        self._select = select
        self._seen: set[str] = set()
        settings = read_settings(folder.out)
        self._models = settings.models if settings else None
        # How the chat template ends a prompt that asks for thinking. It matters only where OUT has both modes.
        identities = settings.identities if settings and len(settings.reasoning) > 1 else []
        self._thinking_ends = {last for identity in identities for last in identity["template"][-1:]}

    def paths(self) -> list[Path]:
        """Every shard that is or should be there, and every foreign file among them. The sealed ones come first."""
        folder = self.folder
        with read_lock(folder.out):
            # `datasets` writes its own files beside the shards.
            present = [path for path in folder.shards.glob("[!.]*") if not path.name.startswith(("cache-", "tmp"))]
            paths = {path.with_suffix(".arrow") if _looks_like_seal(path) else path for path in present}
            # Only state.json remembers a shard that vanished together with its checksum file.
            listed = (Path(name).name for name in listed_files(folder.path / STATE))
            paths.update(folder.shards / name for name in listed if name.endswith(".arrow"))
            paths.difference_update(path.with_suffix(".arrow") for path in folder.replaced_files())
            paths = {path for path in paths if not half_sealed(path)}
        return sorted(paths, key=lambda path: (not seal_path(path).exists(), path))

    def check_file(self, path: Path) -> Verdict:
        """The quick check: the file's checksum and columns, and the conversation ids in its checksum file."""
        path = newest_version(self.folder, path)
        seal = read_seal(path)
        verdict = self._of_file(path, seal, lambda: sha256_of(path))
        if seal and not verdict.problems:
            if twice := len(self._seen.intersection(seal.tally.prompt_ids)):
                verdict.problems[Damage.DUPLICATE_ID] = twice
            self._seen.update(seal.tally.prompt_ids)
        return verdict

    def check_rows(self, path: Path) -> tuple[Verdict, list[list[Record]]]:
        """The full check, and the conversations that it proved intact."""
        path = newest_version(self.folder, path)
        try:
            data = path.read_bytes() if path.suffix == ".arrow" else b""
        except OSError:
            data = b""
        seal = read_seal(path)
        verdict = self._of_file(path, seal, lambda: hashlib.sha256(data).hexdigest() if data else sha256_of(path))
        if Damage.MISSING_FILE in verdict.problems and newest_version(self.folder, path) != path:
            return self.check_rows(path)  # a run replaced it while it was being read
        if Damage.FOREIGN_FILE in verdict.problems:
            verdict.bad_rows = verdict.rows
            return verdict, []
        rows = list(read_rows(data))
        sound = [turns for turns in conversations(self._good_rows(rows, verdict)) if self._is_sound(turns, verdict)]
        if not seal and not sound and path.exists() and not seal_path(path).exists():
            verdict.problems = Counter({Damage.FOREIGN_FILE: 1})
        verdict.rows = seal.tally.rows if seal else len(rows)
        verdict.bad_rows = max(verdict.rows - sum(map(len, sound)), 0)
        if verdict.bad_rows and not verdict.problems:
            verdict.problems[Damage.UNREADABLE_ROWS] = verdict.bad_rows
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
        if digest() != seal.sha256:
            return Damage.CHANGED_BYTES
        return None if has_known_columns(path) else Damage.UNKNOWN_COLUMNS

    def _belongs(self, dataset: str, models: Collection[str]) -> bool:
        return dataset == self.folder.name and (self._models is None or set(models) <= set(self._models))

    def _good_rows(self, rows: list[tuple[Record, bytes]], verdict: Verdict) -> Iterator[Record]:
        for _, turns in groupby(rows, lambda row: conversation_of(row[0])):
            told: list[Message] = []
            for record, mask in turns:
                if problem := self._row_problem(record, mask, told):
                    verdict.problems[problem] += 1
                else:
                    yield record

    def _row_problem(self, record: Record, mask: bytes, told: list[Message]) -> str | None:
        """`told` gathers the conversation's messages, which a reply may quote."""
        if record["checksum"] != checksum(record):
            return Damage.CHANGED_ROW
        if not self._belongs(record["dataset"], [record["model"]]):
            return Damage.FOREIGN_FILE
        if mask != mask_of(record):
            return Damage.WRONG_MASK
        if self._is_in_other_mode(record):
            return Damage.WRONG_MODE
        told += orjson.loads(record["new_messages"])
        return checks.check(to_row(record).completion, checks.prompt_text(told))

    def _is_in_other_mode(self, record: Record) -> bool:
        """Earlier releases continued a reply after a variant's share was edited, and split it for its new mode."""
        if not self._thinking_ends or not record["continued_from"]:
            return False
        prompt_asks = int(record["input_ids"][record["prompt_tokens"] - 1]) in self._thinking_ends
        # Some templates end both modes' prompts alike, so the reply must show it too, or have been cut short.
        reply_shows = record["finish_reason"] == "length" or checks.has_reasoning_end(record["content"])
        return prompt_asks != record["thinking"] and reply_shows

    def _is_sound(self, turns: list[Record], verdict: Verdict) -> bool:
        if conversation_of(turns[0]) in self._seen or len({record["id"] for record in turns}) < len(turns):
            problem = Damage.DUPLICATE_ID
        elif not is_whole(turns):
            problem = Damage.BROKEN_CONVERSATION
        elif self._select and any(is_selected(record, self._select) for record in turns):
            problem = Damage.SELECTED
        else:
            self._seen.add(conversation_of(turns[0]))
            return True
        verdict.problems[problem] += len(turns)
        return False


def _looks_like_seal(path: Path) -> bool:
    return path.suffix == ".json" and (path.name[:8].isdecimal() or path.with_suffix(".arrow").exists())


def check(out: Path, folders: Sequence[Folder], select: Selector | None = None) -> list[Verdict]:
    """What `validate` does: check every shard, journal and view."""
    verdicts = []
    for folder in folders:
        verdicts += check_shards(folder, select)
        verdicts += check_journals(folder)
    return verdicts + check_bookkeeping(out, folders)


def check_shards(folder: Folder, select: Selector | None = None) -> list[Verdict]:
    inspector = Inspector(folder, select)
    verdicts = (inspector.check_rows(path)[0] for path in inspector.paths())
    return [verdict for verdict in verdicts if not _was_quarantined(folder, verdict)]


def _was_quarantined(folder: Folder, verdict: Verdict) -> bool:
    """Whether a missing shard was only moved aside, by a quarantine that ran meanwhile or was cut short."""
    return Damage.MISSING_FILE in verdict.problems and (folder.quarantine / verdict.path.name).exists()


def check_journals(folder: Folder) -> list[Verdict]:
    """The journals and the logs of unfinished replies that dead runs left, where they have unreadable lines."""
    with read_lock(folder.out):
        unreadable = read_journals(folder.orphans(folder.journals)).unreadable
        unreadable.update({path: read_log(path).unreadable for path in folder.orphans(folder.unfinished)})
    return [unreadable_lines(path, lines) for path, lines in unreadable.items() if lines]


def unreadable_lines(path: Path, lines: int) -> Verdict:
    return Verdict(path, lines, lines, Counter({Damage.UNREADABLE_LINES: lines}))


def check_bookkeeping(out: Path, folders: Collection[Folder]) -> list[Verdict]:
    """The views of OUT and of `folders`, and the settings."""
    verdicts = []
    with read_lock(out):
        states = views.expected(out)
        # While a writer is alive, and after it has crashed, a view may lack the newest shards.
        may_lag = any(folder.writer_locks() or folder.journal_files() for folder in all_folders(out))
        for directory in (*(folder.path for folder in folders), out):
            state = states[directory]
            if not views.is_current(directory, state) and not (may_lag and _only_lags(out, directory, state)):
                verdicts.append(Verdict(directory / STATE, problems=Counter([Damage.BAD_STATE])))
        if states[out]["_data_files"] and read_settings(out) is None:
            verdicts.append(Verdict(out / SETTINGS, problems=Counter([Damage.BAD_SETTINGS])))
        if (out / REMOVED).exists() and not files.read_checked(out / REMOVED):
            verdicts.append(Verdict(out / REMOVED, problems=Counter([Damage.BAD_REMOVED])))
    return verdicts


def _only_lags(out: Path, directory: Path, wanted: dict[str, Any]) -> bool:
    """Whether the view is missing, or lists only shards that it should list or that have just been replaced."""
    if not (directory / STATE).exists():
        return True
    allowed = {directory / entry["filename"] for entry in wanted["_data_files"]}
    allowed.update(path for folder in all_folders(out) for path in folder.replaced_files())
    listed = listed_files(directory / STATE)
    return bool(listed) and all(directory / name in allowed for name in listed)
