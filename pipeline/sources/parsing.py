"""Turn the rows of a source into prompts: find each row's format, and note which columns it leaves unread."""

from collections import defaultdict
from itertools import chain, islice
from typing import Any, NamedTuple

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.records import Prompt
from pipeline.sources import agent_traces, logs
from pipeline.sources.columns import MISSING, Template, locate, look_up
from pipeline.sources.embedded_markup import without_template
from pipeline.sources.formats import FORMATS, WEAK_KEYS, candidates
from pipeline.sources.prompt_building import build_prompt
from pipeline.sources.readers import Rows
from pipeline.sources.transcript import (
    COMMON_COLUMNS,
    SYSTEM_COLUMNS,
    SourceRow,
    Transcript,
    Unusable,
    are_messages,
    check_no_media,
    fields_of,
    lower_keys,
    question_of,
    structured,
)
from pipeline.sources.unread import is_answer_or_metadata, may_be_in_prompt

NO_KNOWN_COLUMN = "no known column, or it is empty"
NOT_OBJECT = "not an object"
_CHOSEN = ""  # the key under which a format is given the value of `column`
_EMPTY: tuple[Any, ...] = (None, "", [], {}, "{}")


class Reading(NamedTuple):
    """The prompt that one row gave, and how the row was read. Nested columns have dotted names."""

    prompt: Prompt
    format: str
    notes: set[str]
    transcript: Transcript
    may_be_request: bool  # whether the row could be one request of a logged chat
    fits_template: bool  # whether a template of its columns would give the same prompt
    read: list[str]  # The first of these columns holds the prompt.
    unread: list[str]
    overlooked: list[str]  # the unread columns that may be part of the prompt


class RowParser:
    def __init__(self, dataset: Dataset, keeps_answers: bool = False) -> None:
        """`keeps_answers` says that the rows' own answers will be used, as by `ingest`, and not generated anew."""
        self._keeps_answers = keeps_answers
        if dataset.template is not None and dataset.column is not None:
            raise UsageError(f"{dataset.name} has both --template (`template:`) and --column (`column:`). Keep one.")
        self._dataset = dataset
        self._template = None if dataset.template is None else Template(dataset.template)
        self._column = None if dataset.column is None else dataset.column.strip().lower()
        self._formats = candidates(dataset.format)
        self._ignored = {name.strip().lower() for name in dataset.ignore_columns}
        self.sought = self._template.columns if self._template else [self._column] if self._column else [*self._formats]
        self.keys = {*self.sought, *(name.partition(".")[0] for name in self.sought)}  # the columns to look for
        self._user_named_columns = dataset.template is not None or dataset.column is not None
        if not self._user_named_columns:
            self.keys.difference_update(WEAK_KEYS)  # "History" may be the title above a CSV's header
            self.keys.update((*logs.WRAPPERS, "message_id"))

    def needs(self, column: str) -> bool:
        """Return whether a column can affect the reading of a row, so that it has to be fetched."""
        is_read = column in self.keys or column in (*logs.MARKERS, "parent_id", "prompt_id")
        return column not in self._ignored and (is_read or not is_answer_or_metadata(column))

    def read(self, raw: Any) -> Reading:
        """Return the prompt of a row and how it was read, or raise Unusable."""
        row, paths, key, is_logged = self.unwrapped(raw)
        found, transcript = self.transcript(raw, row, key)
        dataset, turns, notes = self._dataset, self._dataset.turns or FORMATS[found].turns, set[str]()
        transcript = without_template(transcript, notes)
        if turns == "all" and not self._keeps_answers and agent_traces.has_observations(transcript.turns, found, row):
            notes.add("a user turn is a command's output, so one turn is generated, after the recorded actions")
            turns = "random"
        prompt, left_out = build_prompt(transcript, turns, dataset.seed, dataset.drop_system)
        logs.check_whole(prompt, row)
        read = [*(self.sought if self._template else [key]), *(name for name in transcript.columns if name in row)]
        unread = [name for name in row if name not in read and not (self._template and name.rstrip("?") in self.keys)]
        judged = filter(paths.__contains__, unread) if is_logged else unread  # A logger's own fields are metadata.
        if dataset.drop_system:
            judged = [name for name in judged if name not in SYSTEM_COLUMNS]
        return Reading(
            prompt=prompt,
            format=found,
            notes=notes | left_out,
            transcript=transcript,
            may_be_request=turns != "first" and found in ("messages", "prompt") and not transcript.is_text,
            fits_template=transcript.is_text and not paths and not self._template,
            read=list(map(paths.get, read, read)),
            unread=list(map(paths.get, unread, unread)),
            overlooked=[paths.get(name, name) for name in judged if may_be_in_prompt(name, row, transcript)],
        )

    def unwrapped(self, raw: Any) -> tuple[SourceRow, dict[str, str], str, bool]:
        """Lift a nested request's fields into the row.

        Return the row, the dotted names of those fields, the prompt's column, and whether a known logger wrote the row.
        """
        if not isinstance(raw, (dict, str)):
            raise raw if isinstance(raw, Unusable) else Unusable(NOT_OBJECT)
        row = lower_keys(raw) if isinstance(raw, dict) else {"prompt": raw}
        for name in self._ignored:
            row.pop(name, None)
        if self._formats.keys().isdisjoint(row):
            logs.check_not_one_message(row)
        record = logs.as_request(row)
        row, paths = record or row, dict[str, str]()
        if self._template:
            return row, paths, _CHOSEN, record is not None
        if (key := self._prompt_path(row)) and key not in row:
            fields, inner = locate(row, key)
            outer, key = key.removesuffix(f".{inner}"), inner
            row = {name: value for name, value in row.items() if name not in (outer, outer.partition(".")[0], key)}
            paths = {name: f"{outer}.{name}" for name in fields}
            row |= lower_keys({name: fields[name] for name in fields if self._ignored.isdisjoint((name, paths[name]))})
        if key is None or row.get(key) in _EMPTY:
            raise Unusable(NO_KNOWN_COLUMN)
        logs.check_is_chat(row, key, record is not None)
        return row, paths, key, record is not None

    def transcript(self, raw: Any, row: SourceRow, key: str) -> tuple[str, Transcript]:
        """Return the format's name and the conversation of a row that `unwrapped` gave."""
        taken = self.keys if self._template else (key,)
        others = {name: value for name, value in row.items() if name not in taken}
        check_no_media(others)
        if key != "input":  # `instructions` is a system message only in the Responses API, which has `input`.
            others.pop("instructions", None)
        if self._template:
            return "prompt", question_of(others, self._template.fill(raw if isinstance(raw, dict) else row))
        is_chosen = self._column and self._column.endswith(key)
        name, column = ((self._dataset.format or "prompt").lower(), _CHOSEN) if is_chosen else (self._formats[key], key)
        return name, FORMATS[name].parse({**others, column: row[key]}, column)

    def _key_in(self, row: SourceRow) -> str | None:
        for key in self._formats:
            if key in row and row[key] not in _EMPTY and (key not in WEAK_KEYS or are_messages(structured(row[key]))):
                return key
        return None

    def _prompt_path(self, row: SourceRow) -> str | None:
        """Return the prompt's column. It has dots if it is in a nested request."""
        key = self._column or self._key_in(row)
        if key and key not in WEAK_KEYS and not _holds_request(row[key] if key in row else look_up(row, key)):
            return key
        for outer in [self._column] if self._column else filter(row.__contains__, (*logs.WRAPPERS, key or "")):
            for path in (outer, *(f"{outer}.{inner}" for inner in logs.WRAPPERS)):
                if inner := self._key_in(fields_of(look_up(row, path))):
                    return f"{path}.{inner}"
        return key

    def of_file(self, rows: Rows) -> Rows:
        """Return a file's rows. If the file is one object with a list of rows, each row gets the other columns too."""
        rows = logs.with_spans_unpacked(rows)
        first = list(islice(rows, 2))
        whole = lower_keys(first[0][1]) if len(first) == 1 and isinstance(first[0][1], dict) else {}
        names = [] if self._has_prompt(whole) else [name for name in whole if self._listed_rows(whole, name)]
        if len(names) > 1:
            cure = f"name one with --column (`column:`), such as {names[0]}.COLUMN"
            first = [(first[0][0], Unusable(f"it holds several lists of rows ({', '.join(names):.80}): {cure}"))]
        elif names:
            first = [(f"row {number}", row) for number, row in enumerate(self._listed_rows(whole, names[0]), 1)]
        return chain(first, rows)

    def _listed_rows(self, whole: SourceRow, name: str) -> list[Any]:
        """Return the rows in the list `whole[name]`, if any has a prompt. The column `name.x` is each row's `x`."""
        if not isinstance(items := whole[name], list):
            return []
        others = {key: value for key, value in whole.items() if not isinstance(value, list) or key in COMMON_COLUMNS}
        if any(column.startswith(f"{name}.") for column in self.sought):
            items = [{name: item} for item in items]
        rows = [others | lower_keys(item) if isinstance(item, dict) else item for item in items]
        return rows if any(isinstance(row, dict) and self._has_prompt(row) for row in rows) else []

    def _has_prompt(self, row: SourceRow) -> bool:
        if self._user_named_columns:
            return all(look_up(row, column) is not MISSING for column in self.sought)
        return self._prompt_path(row) is not None

    def with_trees_joined(self, rows: Rows) -> Rows:
        """Yield the rows. OASST has a row for each message, so its rows are joined into conversations at the end."""
        replies: dict[str | None, list[tuple[str, SourceRow]]] = defaultdict(list)  # by the parent's id
        for place, raw in rows:
            is_node = isinstance(raw, dict) and not self._user_named_columns and "message_id" in map(str.lower, raw)
            if is_node and {"role", "text"} <= (row := lower_keys(raw)).keys() and self._key_in(row) is None:
                replies[str(row["parent_id"]) if row.get("parent_id") not in _EMPTY else None].append((place, row))
            else:
                yield place, raw
        stack: list[tuple[str | None, list[Any]]] = [(None, [])]
        while stack:
            parent, earlier = stack.pop()
            for place, row in replies.pop(parent, []):
                if str(row.get("deleted")).lower() == "true":
                    yield place, Unusable("the message is marked as deleted")
                    continue
                messages = [*earlier, {"role": row["role"], "content": row["text"]}]
                stack.append((str(row["message_id"]), messages))
                if str(row["role"]).strip().lower() != "assistant":  # Planning drops the starts of longer branches.
                    yield place, {"messages": messages}
        for place, _ in chain(*replies.values()):
            yield place, Unusable("the message's parent is missing or deleted")


def _holds_request(value: Any) -> bool:
    """Return whether a prompt's column holds a request. Other JSON text may be what the user wants to ask about."""
    if not isinstance(value, str) or not isinstance(fields := structured(value), dict):
        return isinstance(value, dict)
    is_chat = any(are_messages(look_up(fields, path)) for path in ("messages", "contents", "kwargs.messages"))
    return is_chat or {"model", "input"} <= fields.keys()
