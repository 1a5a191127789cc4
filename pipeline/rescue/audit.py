"""Hold another tool's rows to the rules that need no token ids, and keep the prompts of the bad ones."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pipeline.core import files
from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.prompts.transcript import Unusable
from pipeline.rescue.rows import ForeignRow, PromptReader, check_is_file, read_foreign
from pipeline.rules import checks

NAMED_COLUMNS = 30


class Flaw(StrEnum):
    """What can be wrong with another tool's row, besides a broken rule. Only `ingest` looks for the last four."""

    UNREADABLE_ROW = "unreadable_row"
    NO_REPLY = "no_reply"
    NO_PROMPT = "no_prompt"
    UNCLEAR_TURNS = "unclear_turns"
    OTHER_MODEL = "other_model"
    NOT_RENDERED = "not_rendered"


MEANINGS: dict[str, str] = {
    **{str(reason): meaning for reason, meaning in checks.MEANINGS.items()},
    Flaw.UNREADABLE_ROW: "the line is not a JSON object of text: the writer may have been killed",
    Flaw.NO_REPLY: "the row has no `content`, and no assistant turn in `conversations` or `messages`",
    Flaw.NO_PROMPT: "the row has no prompt that can be read: name its column with --column or --template",
    Flaw.UNCLEAR_TURNS: "it is not clear which message a reply answers: say so with --turns first or --turns last",
    Flaw.OTHER_MODEL: "the row's `model` is another model: if it is the same one, pass --model or --accept-changes",
    Flaw.NOT_RENDERED: "the chat template or the tokenizer refuses the row's text",
    "truncated": "the reply ran out of tokens, and either `on_truncation` is drop or the cut fell in a tool call",
}


@dataclass
class Audit:
    """What was found in one file."""

    path: Path
    rows: int = 0
    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # of the bad rows, by reason

    @property
    def problems(self) -> Counter[str]:
        return Counter({reason: len(places) for reason, places in self.places.items()})

    @property
    def bad_rows(self) -> int:
        return self.problems.total()


class BadPrompts:
    """The prompts of the bad rows, for `run --input`."""

    def __init__(self, path: Path, inputs: Sequence[Path], dataset: Dataset) -> None:
        if path.suffix.lower() != ".jsonl" or path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"--write-bad {path} must name a .jsonl file in a folder that exists.")
        if path.exists() and any(path.samefile(other) for other in inputs):
            raise UsageError(f"--write-bad {path} is one of the files to read. Name another.")
        self.path = path
        self.lines: list[bytes] = []
        self.without_prompt = 0
        self.turns: set[str] = set()  # the `turns` settings that the prompts need
        self._reader = PromptReader(dataset)

    def add(self, row: ForeignRow) -> None:
        """A row whose prompt is in a column of its own is kept too, since `run --column` can read it."""
        try:
            exchanges = self._reader.read(row).prompt.exchanges
        except Unusable:
            self.without_prompt += 1
        else:
            if row.turns != "all" or len(exchanges) > 1 or exchanges[0].results:
                self.turns.add(row.turns)
        if row.source:
            self.lines.append(f"{json.dumps(row.source, default=str)}\n".encode())

    def write(self) -> None:
        content = b"".join(self.lines)
        if self.path.exists() and self.path.read_bytes() not in (b"", content):
            raise UsageError(f"--write-bad {self.path} exists and holds something else. Remove it, or name another.")
        with files.replacing(self.path) as file:
            file.write(content)


class Auditor:
    """Goes through files, and notes their bad rows. The files are only read."""

    def __init__(self, paths: Sequence[Path], dataset: Dataset, write_bad: Path | None) -> None:
        for path in paths:
            check_is_file(path)
        self.audits = [Audit(path) for path in paths]
        self.bad_prompts = BadPrompts(write_bad, paths, dataset) if write_bad else None
        self._dataset = dataset

    def run(self) -> None:
        for audit, row in self.rows():
            if problem := check_row(row, self._dataset.generation.thinking):
                self.note(audit, row, problem)
        self.finish()

    def rows(self) -> Iterator[tuple[Audit, ForeignRow]]:
        for audit in self.audits:
            columns: dict[str, None] = {}
            without_reply = 0
            for row in read_foreign(audit.path, self._dataset.turns):
                audit.rows += 1
                if row.readable and not row.replies:
                    without_reply += 1
                    if len(columns) < NAMED_COLUMNS:
                        columns.update(dict.fromkeys(row.source))
                yield audit, row
            if without_reply == audit.rows:
                has = f"Its columns are {', '.join(map(ascii, columns))}" if columns else "It is empty"
                raise UsageError(
                    f"{audit.path} holds no replies to check. {has}; a row needs `content`, `response`, "
                    "`conversations` or `messages`."
                )

    def note(self, audit: Audit, row: ForeignRow, problem: str) -> None:
        audit.places[problem].append(row.place)
        if self.bad_prompts:
            self.bad_prompts.add(row)

    def finish(self) -> None:
        if self.bad_prompts:
            self.bad_prompts.write()


def check_row(row: ForeignRow, thinking: bool) -> str | None:
    """The first problem of a row."""
    if not row.readable:
        return Flaw.UNREADABLE_ROW
    if not row.replies:
        return Flaw.NO_REPLY
    has_tools = row.source.get("tools") not in (None, [], "", "[]")
    for reply in row.replies:
        called = reply.tool_calls is not None
        reason = (
            checks.check_finish(reply.finish_reason)
            or checks.check_text(
                reply.reasoning, reply.content, called=called, cut=reply.cut, thinking=thinking, has_tools=has_tools
            )
            or checks.check_calls(reply.tool_calls, cut=reply.cut)
        )
        if reason:
            return reason
    return None
