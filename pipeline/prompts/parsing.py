"""From the rows of a source to prompts: find each row's format, and note which columns it leaves unread."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.records import Prompt
from pipeline.prompts.build import build_prompt
from pipeline.prompts.columns import (
    MISSING,
    WRAPPERS,
    Template,
    holds_content,
    is_answer_or_metadata,
    look_up,
    may_belong_in,
)
from pipeline.prompts.formats import FORMATS, WEAK_KEYS, Format, candidates
from pipeline.prompts.markup import without_template
from pipeline.prompts.readers import Rows
from pipeline.prompts.transcript import (
    COMMON_COLUMNS,
    SourceRow,
    Transcript,
    Unusable,
    are_messages,
    lower_keys,
    question_of,
    structured,
)

NO_KNOWN_COLUMN = "no known column, or it is empty"
NOT_OBJECT = "not an object"
_TREE_COLUMNS = ("message_id", "parent_id", "role", "text", "deleted")
_CHOSEN = ""  # the key under which a format is given the value of `column`
_EMPTY: tuple[Any, ...] = (None, "", [], MISSING)


@dataclass(frozen=True, slots=True)
class Reading:
    """What was made of one row. Nested columns have dotted names."""

    prompt: Prompt
    format: str
    notes: set[str]
    transcript: Transcript
    may_be_request: bool  # whether the row could be one request of a logged chat
    read: list[str]  # the first holds the prompt
    unread: list[str]
    judged: list[str]  # those of `unread` that hold content, and are neither answers nor metadata
    overlooked: list[str]  # those of `judged` that may belong in the prompt


class RowParser:
    def __init__(self, dataset: Dataset) -> None:
        if dataset.template is not None and dataset.column is not None:
            raise UsageError(
                f"{dataset.name} has both a template (--template, `template:`) and a column (--column, `column:`). "
                "Keep one."
            )
        self._dataset = dataset
        self._template = None if dataset.template is None else Template(dataset.template)
        self._formats = candidates(dataset.format, dataset.column)
        self._is_told = dataset.template is not None or dataset.column is not None
        self.sought = self._template.columns if self._template else list(self._formats)
        self.keys = {*self.sought, *(name.partition(".")[0] for name in self.sought)}  # a row has one of these
        self.columns = {*self.keys, *COMMON_COLUMNS}  # no other column is ever read
        if not self._template:
            self.columns.update(name for found in self._formats.values() for name in found.optional)
        if not self._is_told:
            self.keys.difference_update(WEAK_KEYS)  # "History" may be the title above a CSV's header
            self.keys.update((*WRAPPERS, "message_id"))
            self.columns.update((*WRAPPERS, *_TREE_COLUMNS))

    def prompt_of(self, row: Any) -> Prompt:
        return self.read(row).prompt

    def read(self, raw: Any) -> Reading:
        """Raises Unusable."""
        if isinstance(raw, Unusable):
            raise raw
        if not isinstance(raw, dict | str):
            raise Unusable(NOT_OBJECT)
        raw = raw if isinstance(raw, dict) else {"prompt": raw}
        row, paths = self._unwrapped(lower_keys(raw))
        if self._template:
            keys = self._template.columns
            found, others = FORMATS["prompt"], _without(row, keys)
            transcript = question_of(_for_format(others, None), self._template.fill(raw))
        else:
            key, found, transcript = self._parse(row)
            keys, others = [key], _without(row, [key])
        dataset = self._dataset
        turns = dataset.turns or found.turns
        notes: set[str] = set()
        transcript = without_template(transcript, notes)
        prompt, left_out = build_prompt(transcript, turns, dataset.seed, dataset.drop_system)
        read = [*keys, *(name for name in transcript.columns if name in others)]
        unread = [name for name in others if name not in read]
        judged = [name for name in unread if not is_answer_or_metadata(name) and holds_content(row[name])]
        is_api_shape = found.name == "messages" or (found.name == "prompt" and "history" not in read)
        return Reading(
            prompt=prompt,
            format=found.name,
            notes=notes | left_out,
            transcript=transcript,
            may_be_request=turns != "first" and is_api_shape and not isinstance(structured(row.get(keys[0])), str),
            read=[paths.get(name, name) for name in read],
            unread=[paths.get(name, name) for name in unread],
            judged=judged,
            overlooked=[paths.get(name, name) for name in judged if may_belong_in(transcript, name, row[name])],
        )

    def _parse(self, row: SourceRow) -> tuple[str, Format, Transcript]:
        if self._dataset.column is None:
            if (key := self._key_in(row)) is None:
                raise Unusable(NO_KNOWN_COLUMN)
            return key, self._formats[key], self._formats[key].parse(_for_format(row, key), key)
        ((column, found),) = self._formats.items()
        key = column if column in row else column.rpartition(".")[2]
        value = row.get(key) if key == column else look_up(row, key)
        if value in _EMPTY:
            raise Unusable(NO_KNOWN_COLUMN)
        return key, found, found.parse({**_for_format(_without(row, [key]), key), _CHOSEN: value}, _CHOSEN)

    def _key_in(self, row: SourceRow) -> str | None:
        filled = (key for key in self._formats if row.get(key) not in _EMPTY)
        return next((key for key in filled if key not in WEAK_KEYS or are_messages(structured(row[key]))), None)

    def _unwrapped(self, row: SourceRow) -> tuple[SourceRow, dict[str, str]]:
        """The row with the fields of its nested request in place of that request, and their dotted names."""
        path = self._request_path(row)
        if path is None:
            return row, {}
        inner = structured(look_up(row, path))
        if isinstance(inner, list):
            inner = {str(index): item for index, item in enumerate(inner)}
        if not isinstance(inner, dict):
            raise Unusable(NO_KNOWN_COLUMN)
        fields = lower_keys(inner)
        outer = _without(row, [path])
        if self._is_told:  # a top-level column must not stand in for the nested one
            outer.pop(self.sought[0].rpartition(".")[2], None)
        return outer | fields, {name: f"{path}.{name}" for name in fields}

    def _request_path(self, row: SourceRow) -> str | None:
        if self._is_told:
            column = self.sought[0]
            return None if self._template or column in row else column.rpartition(".")[0] or None
        key = self._key_in(row)
        if key is not None and key not in WEAK_KEYS and not isinstance(row[key], dict):
            return None
        for outer in (name for name in WRAPPERS if name in row):
            for path in (outer, *(f"{outer}.{inner}" for inner in WRAPPERS)):
                if isinstance(request := structured(look_up(row, path)), dict) and self._key_in(lower_keys(request)):
                    return path
        return None

    def of_file(self, rows: Rows) -> Rows:
        """A file that is one object may keep its rows in a list. Each of them also gets the object's other columns."""
        first = list(islice(rows, 2))
        whole = lower_keys(first[0][1]) if len(first) == 1 and isinstance(first[0][1], dict) else {}
        lists = {} if self._has_prompt(whole) else {name: self._listed_rows(whole, name) for name in whole}
        names = [name for name, listed in lists.items() if listed]
        if not names:
            yield from chain(first, rows)
        elif len(names) == 1:
            yield from ((f"row {number}", row) for number, row in enumerate(lists[names[0]], 1))
        else:
            cure = f"name one with --column (`column:`), such as {names[0]}.COLUMN"
            yield first[0][0], Unusable(f"it holds several lists of rows ({', '.join(names):.80}): {cure}")

    def _listed_rows(self, whole: SourceRow, name: str) -> list[Any]:
        """The rows that `whole[name]` lists, if some have a prompt. A column `name.x` means the `x` of each."""
        if not isinstance(items := whole[name], list):
            return []
        others = {key: value for key, value in whole.items() if not isinstance(value, list) or key in COMMON_COLUMNS}
        if any(column.startswith(f"{name}.") for column in self.sought):
            items = [{name: item} for item in items]
        rows = [others | lower_keys(item) if isinstance(item, dict) else item for item in items]
        return rows if any(isinstance(row, dict) and self._has_prompt(row) for row in rows) else []

    def _has_prompt(self, row: SourceRow) -> bool:
        if self._is_told:
            return all(look_up(row, column) is not MISSING for column in self.sought)
        return self._key_in(row) is not None or self._request_path(row) is not None

    def with_trees_joined(self, rows: Rows) -> Rows:
        """OASST has a message in each row. Those rows are held back, and then come as whole conversations."""
        replies: dict[str | None, list[tuple[str, SourceRow]]] = defaultdict(list)  # by the parent's id
        for place, raw in rows:
            row = lower_keys(raw) if isinstance(raw, dict) and not self._is_told else {}
            if {"message_id", "role", "text"} <= row.keys() and self._key_in(row) is None:
                replies[str(row["parent_id"]) if row.get("parent_id") not in _EMPTY else None].append((place, row))
            else:
                yield place, raw
        yield from _conversations(replies)


def _without(row: SourceRow, paths: list[str]) -> SourceRow:
    """The row without these columns, or the columns that they are nested in."""
    taken = {path if path in row else path.partition(".")[0] for path in paths}
    return {name: value for name, value in row.items() if name not in taken}


def _for_format(row: SourceRow, key: str | None) -> SourceRow:
    """`instructions` is a system message only beside `input`, as in the Responses API. Elsewhere it may be a recipe."""
    return _without(row, ["instructions"]) if key != "input" and "instructions" in row else row


def _conversations(replies: dict[str | None, list[tuple[str, SourceRow]]]) -> Iterator[tuple[str, Any]]:
    """A conversation for each user message. The planner then collapses those that a longer one continues."""
    stack: list[tuple[str | None, list[Any]]] = [(None, [])]
    while stack:
        parent, earlier = stack.pop()
        for place, row in replies.pop(parent, []):
            if str(row.get("deleted")).lower() == "true":
                yield place, Unusable("the message is marked as deleted")
                continue
            messages = [*earlier, {"role": row["role"], "content": row["text"]}]
            stack.append((str(row["message_id"]), messages))
            if str(row["role"]).strip().lower() != "assistant":
                yield place, {"messages": messages}
    for orphans in replies.values():
        for place, _ in orphans:
            yield place, Unusable("the message's parent is missing or deleted")
