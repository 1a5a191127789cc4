"""Check the shards of a dataset and the rows in them, and name each kind of damage. Nothing here changes a file.

Only bytes that were read can count as damage. A read that fails raises OSError, which ends the command.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import groupby
from pathlib import Path

import orjson

from pipeline.core import files
from pipeline.core.histories import next_history
from pipeline.core.records import Message, Reason, Share, last_user_message
from pipeline.rules import checks
from pipeline.rules.copies import CopiedReplies
from pipeline.store.hashes import checksum
from pipeline.store.layout import (
    Folder,
)
from pipeline.store.older_formats import was_continued_in_other_mode
from pipeline.store.schema import Record, conversation_of, conversations, is_whole, mask_of, to_row
from pipeline.store.settings import read_settings
from pipeline.store.shards import Measured, Seal, half_sealed, read_seal, seal_path
from pipeline.store.snapshot import read_consistently
from pipeline.store.unfinished import parts_of
from pipeline.store.walk import OpenedShard, list_shards, newest_version, open_shard, walk_shards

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
    """What is wrong with one file. `problems` is empty if the file is good."""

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
        """Return an inspector for checking a shard a second time.

        The new inspector does not take the shard's conversations for duplicates, but it still recognises copied
        replies.
        """
        again = Inspector(self.folder, self._select, self._share)
        again._replies = self._replies
        return again

    def paths(self) -> list[Path]:
        """Return every shard that should be there, and every other file in their folder. Sealed shards come first."""
        return read_consistently([self.folder], self._list_paths)

    def _list_paths(self) -> list[Path]:
        folder = self.folder
        # `datasets` writes its own files beside the shards.
        names = {name for name in files.names_in(folder.shards) if not name.startswith((".", "cache-", "tmp"))}
        paths = {folder.shards / _shard_of(name, names) for name in names}
        # Only the views and the list of withheld shards remember a shard that vanished together with its seal.
        paths.update(folder.shards / name for name in folder.lost_names())
        paths.difference_update(path.with_suffix(".arrow") for path in folder.replaced_files())
        unsealed = {path for path in paths if seal_path(path).name not in names}
        paths -= {path for path in unsealed if half_sealed(path)}
        return sorted(paths, key=lambda path: (path in unsealed, path))

    def check_file(self, path: Path) -> Verdict:
        """Check a shard without decoding its rows: its checksum, its columns, and the conversation ids in its seal."""
        path = newest_version(self.folder, path)
        seal = read_seal(path)
        verdict = self._of_file(path, seal, Measured.of_file(path) if path.suffix == ".arrow" else None)
        if verdict.problems and newest_version(self.folder, path) != path:
            return self.check_file(path)  # another rank replaced it while it was being read
        if seal and not verdict.problems:
            if twice := len(self._seen.intersection(seal.tally.prompt_ids)):
                verdict.problems[Damage.DUPLICATE_ID] = twice
            self._seen.update(seal.tally.prompt_ids)
        return verdict

    def walk(self) -> Iterator[tuple[Verdict, list[list[Record]]]]:
        """Check every row of the dataset. Yields each shard's verdict, with the conversations that proved intact."""
        return map(self._check_opened, walk_shards(self.folder, list_shards(self.folder, self._list_paths)))

    def check_rows(self, path: Path) -> tuple[Verdict, list[list[Record]]]:
        """Check every row of one shard. Returns the verdict, and the conversations that proved intact."""
        return self._check_opened(open_shard(self.folder, path))

    def _check_opened(self, shard: OpenedShard) -> tuple[Verdict, list[list[Record]]]:
        path, seal = shard.path, shard.seal
        verdict = self._of_file(path, seal, None if shard.data is None else Measured.of_bytes(shard.data))
        if Damage.FOREIGN_FILE in verdict.problems:
            verdict.bad_rows = verdict.rows
            return verdict, []
        rows = shard.rows
        sound = [turns for turns in conversations(self._good_rows(rows, verdict)) if self._is_sound(turns, verdict)]
        if not seal and not sound and files.exists(path) and not files.exists(seal_path(path)):
            verdict.problems = Counter({Damage.FOREIGN_FILE: 1})
        verdict.rows = seal.tally.rows if seal else len(rows)
        verdict.bad_rows = max(verdict.rows - sum(map(len, sound)), 0)
        if verdict.bad_rows and not verdict.problems:
            verdict.problems[Damage.UNREADABLE_ROWS] = verdict.bad_rows
        return verdict, sound

    def _of_file(self, path: Path, seal: Seal | None, found: Measured | None) -> Verdict:
        damage = self._damage(path, seal, found)
        return Verdict(path, seal.tally.rows if seal else 0, 0, Counter([damage] if damage else []))

    def _damage(self, path: Path, seal: Seal | None, found: Measured | None) -> Damage | None:
        if path.suffix != ".arrow" or path.is_dir():
            return Damage.FOREIGN_FILE
        if not found:
            return Damage.MISSING_FILE
        if not seal:
            return Damage.BAD_CHECKSUM_FILE
        if not self._belongs(seal.dataset, seal.tally.models):
            return Damage.FOREIGN_FILE
        if found.size < seal.size:
            return Damage.CUT_SHORT
        if found.sha256 != seal.sha256:
            return Damage.CHANGED_BYTES
        return None if found.has_known_columns else Damage.UNKNOWN_COLUMNS

    def _belongs(self, dataset: str, models: Collection[str]) -> bool:
        return dataset == self.folder.name and (self._models is None or set(models) <= set(self._models))

    def _good_rows(self, rows: list[tuple[Record, bytes]], verdict: Verdict) -> Iterator[Record]:
        for _, turns in groupby(rows, lambda row: conversation_of(row[0])):
            messages: list[Message] = []
            for record, mask in turns:
                if problem := self._row_problem(record, mask, messages):
                    verdict.problems[problem] += 1
                else:
                    yield record

    def _row_problem(self, record: Record, mask: bytes, messages: list[Message]) -> str | None:
        """Return what is wrong with a row, or None.

        `messages` has the conversation so far, which a reply may quote. It is brought up to date with this row.
        """
        if record["checksum"] != checksum(record):
            return Damage.CHANGED_ROW
        if not self._belongs(record["dataset"], [record["model"]]):
            return Damage.FOREIGN_FILE
        if mask != mask_of(record):
            return Damage.WRONG_MASK
        if was_continued_in_other_mode(record, self._thinking_ends):
            return Damage.WRONG_MODE
        history = next_history(messages, orjson.loads(record["new_messages"]))
        messages[:] = [*history, {"role": "assistant"}]  # the rules do not read the earlier replies
        if reason := checks.check_after(to_row(record).completion, lambda: history):
            return reason
        is_copy = self._replies.is_copy(last_user_message(history), record["reasoning"], record["content"])
        return Reason.COPIED_REPLY if is_copy else None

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


def unreadable_lines(path: Path, lines: int) -> Verdict:
    return Verdict(path, lines, lines, Counter({Damage.UNREADABLE_LINES: lines}))
