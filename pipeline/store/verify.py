"""Find what is wrong with the files in OUT. Nothing here changes them.

Only bytes that were read can be damage. A read that fails raises OSError, which ends the command.
"""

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
from pipeline.core.records import Message, Reason, Share, last_user_message
from pipeline.rules import checks
from pipeline.rules.copies import CopiedReplies
from pipeline.store import views
from pipeline.store.gate import Gate
from pipeline.store.hashes import checksum
from pipeline.store.journal import read_journal, read_journals
from pipeline.store.layout import (
    EXCLUSIONS,
    HOLDOUT,
    REMOVED,
    SETTINGS,
    STATE,
    Folder,
    all_folders,
    is_withheld,
    listed_files,
)
from pipeline.store.schema import Record, conversation_of, conversations, is_whole, mask_of, to_row
from pipeline.store.settings import read_settings
from pipeline.store.shards import Seal, half_sealed, has_known_columns, read_rows, read_seal, seal_path, sha256_of
from pipeline.store.snapshot import newest_version, read_consistently, read_newest
from pipeline.store.unfinished import parts_of, read_log

Selector = Callable[[str, int], bool]  # whether to take what this server generated at this time (Unix time in ms)


EVERY_SHARE = Share()


class Damage(StrEnum):
    CHANGED_BYTES = "changed_bytes"
    CUT_SHORT = "cut_short"
    MISSING_FILE = "missing_file"
    FOREIGN_FILE = "foreign_file"
    BAD_CHECKSUM_FILE = "bad_checksum_file"
    BAD_STATE = "bad_state"
    BAD_SETTINGS = "bad_settings"
    BAD_REMOVED = "bad_removed"
    BAD_EXCLUSIONS = "bad_exclusions"
    BAD_HOLDOUT = "bad_holdout"
    BAD_PLAN = "bad_plan"
    NOT_WITHHELD = "not_withheld"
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
    Damage.FOREIGN_FILE: "not a shard of this dataset and model: it was copied in",
    Damage.BAD_CHECKSUM_FILE: "the shard's .json file is missing or damaged",
    Damage.BAD_STATE: "state.json or dataset_info.json does not match the shards, so a trainer would load other rows",
    Damage.BAD_SETTINGS: "the record of the model is missing or damaged: `run --accept-changes` writes it again",
    Damage.BAD_REMOVED: "the record of erased prompts is damaged, so no plan can be drawn: restore it, or delete it",
    Damage.BAD_EXCLUSIONS: (
        "the record of excluded prompts is damaged: restore it, or repeat `run` with --plan-only, --forget-excludes "
        "and every --exclude that you need"
    ),
    Damage.BAD_HOLDOUT: "the record of the holdout is damaged: restore it, or export --new-holdout --holdout-from",
    Damage.BAD_PLAN: "the plan is damaged or missing, so it is not known what is pending: `run` draws it again",
    Damage.NOT_WITHHELD: (
        "a trainer would load conversations that are excluded or hold a secret: --quarantine moves them out of the "
        "views, and they are not generated again"
    ),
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


def is_selected(record: Record, select: Selector, share: Share = EVERY_SHARE) -> bool:
    """Return whether the row belongs to `share`, and `select` chooses any of the parts in which it was generated."""
    return share.owns(record["prompt_id"]) and any(select(*part) for part in parts_of(record))


class Inspector:
    """Goes through one dataset's shards in order. It remembers the conversations it has seen, to find duplicates."""

    def __init__(self, folder: Folder, select: Selector | None = None, share: Share = EVERY_SHARE) -> None:
        self.folder = folder
        self._select = select
        self._share = share
        self._seen: set[str] = set()
        self._replies = CopiedReplies()
        settings = read_settings(folder.out)
        self._models = settings.models if settings else None
        # How the chat template ends a prompt that asks for thinking. It matters only where OUT has both modes.
        identities = settings.identities if settings and len(settings.reasoning) > 1 else []
        self._thinking_ends = {last for identity in identities for last in identity["template"][-1:]}

    def afresh(self) -> "Inspector":
        """Return an inspector to check a shard again. It has seen no conversation, but knows the long replies."""
        again = Inspector(self.folder, self._select, self._share)
        again._replies = self._replies
        return again

    def paths(self) -> list[Path]:
        """Every shard that is or should be there, and every foreign file among them. The sealed ones come first."""
        return read_consistently([self.folder], self._list_paths)

    def _list_paths(self) -> list[Path]:
        folder = self.folder
        # `datasets` writes its own files beside the shards.
        names = {name for name in files.names_in(folder.shards) if not name.startswith((".", "cache-", "tmp"))}
        paths = {folder.shards / _shard_of(name, names) for name in names}
        # Only the views remember a shard that vanished together with its checksum file.
        paths.update(folder.shards / name for name in folder.lost_names())
        paths.difference_update(path.with_suffix(".arrow") for path in folder.replaced_files())
        unsealed = {path for path in paths if seal_path(path).name not in names}
        paths -= {path for path in unsealed if half_sealed(path)}
        return sorted(paths, key=lambda path: (path in unsealed, path))

    def check_file(self, path: Path) -> Verdict:
        """The quick check: the file's checksum and columns, and the conversation ids in its checksum file."""
        path = newest_version(self.folder, path)
        seal = read_seal(path)
        verdict = self._of_file(path, seal, lambda: sha256_of(path))
        if verdict.problems and newest_version(self.folder, path) != path:
            return self.check_file(path)  # another rank replaced it while it was being read
        if seal and not verdict.problems:
            if twice := len(self._seen.intersection(seal.tally.prompt_ids)):
                verdict.problems[Damage.DUPLICATE_ID] = twice
            self._seen.update(seal.tally.prompt_ids)
        return verdict

    def check_rows(self, path: Path) -> tuple[Verdict, list[list[Record]]]:
        """The full check, and the conversations that it proved intact."""
        path, seal, content = read_newest(self.folder, path) if path.suffix == ".arrow" else (path, None, None)
        data = content or b""
        verdict = self._of_file(path, seal, lambda: hashlib.sha256(data).hexdigest())
        if verdict.problems and newest_version(self.folder, path) != path:
            return self.check_rows(path)  # a run replaced it while it was being read
        if Damage.FOREIGN_FILE in verdict.problems:
            verdict.bad_rows = verdict.rows
            return verdict, []
        rows = list(read_rows(data))
        sound = [turns for turns in conversations(self._good_rows(rows, verdict)) if self._is_sound(turns, verdict)]
        if not seal and not sound and files.exists(path) and not files.exists(seal_path(path)):
            verdict.problems = Counter({Damage.FOREIGN_FILE: 1})
        verdict.rows = seal.tally.rows if seal else len(rows)
        verdict.bad_rows = max(verdict.rows - sum(map(len, sound)), 0)
        if verdict.bad_rows and not verdict.problems:
            verdict.problems[Damage.UNREADABLE_ROWS] = verdict.bad_rows
        return verdict, sound

    def _of_file(self, path: Path, seal: Seal | None, digest: Callable[[], str]) -> Verdict:
        try:
            damage = self._damage(path, seal, digest)
        except FileNotFoundError:
            damage = Damage.MISSING_FILE
        return Verdict(path, seal.tally.rows if seal else 0, 0, Counter([damage] if damage else []))

    def _damage(self, path: Path, seal: Seal | None, digest: Callable[[], str]) -> Damage | None:
        if path.suffix != ".arrow" or path.is_dir():
            return Damage.FOREIGN_FILE
        if not files.exists(path):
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
        if reason := checks.check(to_row(record).completion, checks.prompt_text(told)):
            return reason
        is_copy = self._replies.is_copy(last_user_message(told), record["reasoning"], record["content"])
        return Reason.COPIED_REPLY if is_copy else None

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
        elif self._select and any(is_selected(record, self._select, self._share) for record in turns):
            problem = Damage.SELECTED
        else:
            self._seen.add(conversation_of(turns[0]))
            return True
        verdict.problems[problem] += len(turns)
        return False


def _shard_of(name: str, names: Collection[str]) -> str:
    """Return the name of the shard whose checksum file this is. Any other name is returned as it is."""
    shard = f"{name.removesuffix('.json')}.arrow"
    return shard if name.endswith(".json") and (name[:8].isdecimal() or shard in names) else name


def check(
    out: Path, folders: Sequence[Folder], select: Selector | None = None, gate: Gate | None = None
) -> list[Verdict]:
    """Check every shard, journal and view, as `validate` does."""
    verdicts = []
    for folder in folders:
        verdicts += check_shards(Inspector(folder, select), gate)
        verdicts += check_journals(folder)
        verdicts += selected_unsealed(folder, select) if select else ()
    return verdicts + check_bookkeeping(out, folders)


def check_shards(inspector: Inspector, gate: Gate | None = None) -> list[Verdict]:
    """Check every row. With a `gate`, also count the conversations that it bars in shards that are not withheld."""
    folder = inspector.folder

    def check_one(path: Path) -> Verdict:
        verdict, sound = inspector.check_rows(path)
        if gate and not is_withheld(verdict.path.name):
            verdict.problems.update(Damage.NOT_WITHHELD for turns in sound if gate.bars_rows(turns))
        return verdict

    return [verdict for verdict in map(check_one, inspector.paths()) if not _was_quarantined(folder, verdict)]


def _was_quarantined(folder: Folder, verdict: Verdict) -> bool:
    """Whether a missing shard was only moved aside, by a quarantine that ran meanwhile or was cut short."""
    return Damage.MISSING_FILE in verdict.problems and files.exists(folder.quarantine / verdict.path.name)


def check_journals(folder: Folder) -> list[Verdict]:
    """The journals and the logs of unfinished replies that dead runs left, where they have unreadable lines."""
    unreadable = read_journals(folder.orphans(folder.journals)).unreadable
    unreadable.update({path: read_log(path).unreadable for path in folder.orphans(folder.unfinished)})
    return [unreadable_lines(path, lines) for path, lines in unreadable.items() if lines]


def selected_unsealed(folder: Folder, select: Selector) -> list[Verdict]:
    """Return the journals and the logs of unfinished replies that hold something which `select` chooses."""
    chosen = {path: [is_selected(row, select) for row in read_journal(path)] for path in folder.journal_files()}
    for path in files.matching(folder.unfinished, "[!.]*.jsonl"):
        chosen[path] = [any(select(*part) for part in kept.parts) for kept in read_log(path).replies.values()]
    return [
        Verdict(path, len(rows), sum(rows), Counter({Damage.SELECTED: sum(rows)}))
        for path, rows in chosen.items()
        if any(rows)
    ]


def unreadable_lines(path: Path, lines: int) -> Verdict:
    return Verdict(path, lines, lines, Counter({Damage.UNREADABLE_LINES: lines}))


def check_bookkeeping(out: Path, folders: Collection[Folder]) -> list[Verdict]:
    """Check the views of OUT and of `folders`, the settings, and what OUT remembers."""
    # A live run can make a good view look bad for a moment, so a bad one is checked again in a consistent read.
    views_found = _bad_views(out, folders) and read_consistently(all_folders(out), lambda: _bad_views(out, folders))
    bad = dict.fromkeys(views_found, Damage.BAD_STATE)
    if any(folder.sealed_names() for folder in all_folders(out)) and read_settings(out) is None:
        bad[out / SETTINGS] = Damage.BAD_SETTINGS
    records = {REMOVED: Damage.BAD_REMOVED, EXCLUSIONS: Damage.BAD_EXCLUSIONS, HOLDOUT: Damage.BAD_HOLDOUT}
    for name, damage in records.items():
        if files.exists(out / name) and files.read_checked(out / name) is None:
            bad[out / name] = damage
    return [Verdict(path, problems=Counter([damage])) for path, damage in bad.items()]


def _bad_views(out: Path, folders: Collection[Folder]) -> list[Path]:
    states = views.expected(out)
    # While a writer is alive, and after it has crashed, a view may lack the newest shards.
    may_lag = any(folder.writer_locks() or folder.journal_files() for folder in all_folders(out))
    return [
        directory / STATE
        for directory in (*(folder.path for folder in folders), out)
        if (state := states.get(directory))
        and not views.is_current(directory, state)
        and not (may_lag and _only_lags(out, directory, state))
    ]


def _only_lags(out: Path, directory: Path, wanted: dict[str, Any]) -> bool:
    """Whether the view is missing, or lists only shards that it should list or that have just been replaced."""
    if not files.exists(directory / STATE):
        return True
    allowed = {directory / entry["filename"] for entry in wanted["_data_files"]}
    allowed.update(path for folder in all_folders(out) for path in folder.replaced_files())
    listed = listed_files(directory / STATE)
    return bool(listed) and all(directory / name in allowed for name in listed)
