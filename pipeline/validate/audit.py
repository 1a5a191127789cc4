"""Check another tool's rows against the rules that need no token ids, and collect the prompts of the bad rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from pipeline.core import files
from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.records import Reason, last_user_message
from pipeline.core.text import counted, one_line
from pipeline.rules import checks
from pipeline.rules.copies import CopiedReplies, may_be_copy
from pipeline.sources.transcript import Unusable
from pipeline.validate.foreign_rows import ANSWER_KEYS, ForeignRow, PromptReader, check_is_file, read_foreign

NAMED_COLUMNS = 30  # an error message lists about this many of a file's columns
_WHERE = f"{', '.join(f'`{key}`' for key in ANSWER_KEYS)}, or an assistant turn of `messages` or `conversations`"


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
    Flaw.UNREADABLE_ROW: "the row cannot be read, so it was not judged and is not written to --write-bad",
    Flaw.NO_REPLY: f"the row has no answer in any of these places: {_WHERE}",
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
    places: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # bad rows' places, by reason
    unreadable: Counter[str] = field(default_factory=Counter)  # the rows that cannot be read, counted by cause
    model: str | None = None  # the first model that a bad row names in its `model` column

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
        """Keep a bad row. A row whose prompt is in an unknown column is kept too, since `run --column` can read it."""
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
    """Reads files and records which of their rows are bad. It never changes the files."""

    def __init__(self, paths: Sequence[Path], dataset: Dataset, write_bad: Path | None) -> None:
        for path in paths:
            check_is_file(path)
        self.audits = [Audit(path) for path in paths]
        self.bad_prompts = BadPrompts(write_bad, paths, dataset) if write_bad else None
        self._dataset = dataset
        self._prompts = PromptReader(dataset)
        self._replies = CopiedReplies()

    def run(self) -> None:
        for audit, row in self.rows():
            if problem := self.problem_of(row):
                self.note(audit, row, problem)
        self.finish()

    def rows(self) -> Iterator[tuple[Audit, ForeignRow]]:
        """Yield each row with the audit of its file.

        If a file has no answer at all, raise UsageError. Its rows may be good, and only laid out in an unknown way.
        """
        for audit in self.audits:
            unread: dict[str, None] = {}  # the columns of the rows that gave no reply
            has_answers = False
            for row in read_foreign(audit.path, self._dataset.turns):
                audit.rows += 1
                has_answers |= row.shows_answer
                if not row.replies and len(unread) < NAMED_COLUMNS:
                    unread.update(dict.fromkeys(row.columns))
                if row.unreadable:
                    audit.unreadable[one_line(row.unreadable)] += 1
                yield audit, row
            if not audit.rows or (unread and not has_answers):
                has = f"Its columns are {', '.join(map(ascii, unread))}" if unread else "It is empty"
                causes = f" Rows that cannot be read: {counted(audit.unreadable)}." if audit.unreadable else ""
                raise UsageError(
                    f"{audit.path} holds no replies to check. {has}.{causes}\nAn answer is read as text from {_WHERE}. "
                    "If it is elsewhere, the rows may be good: move it there, and do not generate them again."
                )

    def problem_of(self, row: ForeignRow) -> str | None:
        """Return the name of the row's first problem, or None if the row is good."""
        if row.unreadable:
            return Flaw.UNREADABLE_ROW
        if not row.replies:
            return Flaw.NO_REPLY
        thinking = self._dataset.generation.thinking
        # Odd text is allowed if the reply quotes it from the prompt. So the prompt is read only if a rule is broken.
        reason = _broken_rule(row, thinking, "") and _broken_rule(row, thinking, self._prompts.text(row))
        return reason or (Reason.COPIED_REPLY if self._has_copied_reply(row) else None)

    def _has_copied_reply(self, row: ForeignRow) -> bool:
        return any(
            self._replies.is_copy(reply.question or self._question_of(row), reply.reasoning, reply.content)
            for reply in row.replies
            if may_be_copy(reply.reasoning, reply.content)
        )

    def _question_of(self, row: ForeignRow) -> str:
        """Return the row's last user message. Rows whose prompt cannot be read all count as the same question."""
        try:
            exchanges = self._prompts.read(row).prompt.exchanges
        except Unusable:
            return ""
        return last_user_message([message for exchange in exchanges for message in exchange.messages])

    def note(self, audit: Audit, row: ForeignRow, problem: str) -> None:
        """Record that a row is bad."""
        audit.places[problem].append(row.place)
        if not audit.model and isinstance(model := row.source.get("model"), str):
            audit.model = model
        if self.bad_prompts and not row.unreadable:
            self.bad_prompts.add(row)

    def finish(self) -> None:
        if self.bad_prompts:
            self.bad_prompts.write()


def _broken_rule(row: ForeignRow, thinking: bool, prompt: str) -> Reason | None:
    has_tools = row.source.get("tools") not in (None, [], "", "[]")
    for reply in row.replies:
        reason = (
            checks.check_finish(reply.finish_reason)
            or checks.check_text(
                reply.reasoning,
                reply.content,
                called=reply.tool_calls is not None,
                cut=reply.cut,
                thinking=thinking,
                has_tools=has_tools,
                prompt=prompt,
            )
            or checks.check_calls(reply.tool_calls, cut=reply.cut, prompt=prompt)
        )
        if reason:
            return reason
    return None
