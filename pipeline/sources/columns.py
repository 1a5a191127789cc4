"""Read the columns that the user names: a dotted path to a nested column, or a template of several columns."""

import json
import re
from string import Formatter
from typing import Any

from pipeline.core.errors import UsageError
from pipeline.sources.transcript import Unusable, check_depth, structured

MISSING: Any = object()


class Template:
    """A user message made of columns. It is plain substitution: neither the template nor the data is evaluated."""

    def __init__(self, text: str) -> None:
        if "\n" not in text:  # a shell passes \n on as two characters
            text = re.sub(r"\\(\\?)n", lambda found: "\\n" if found[1] else "\n", text)
        cure = "Write a column as {name} or {name.part}, and a brace as {{ or }}."
        try:
            pieces = list(Formatter().parse(text))
        except ValueError as error:
            raise UsageError(f"The template (--template, `template:`) cannot be read: {error}. {cure}") from None
        self._pieces = [(literal, name and name.strip().lower()) for literal, name, _, _ in pieces]
        self.columns = [name.removesuffix("?") for _, name in self._pieces if name]
        if not self.columns or any(name == "" or spec or conversion for _, name, spec, conversion in pieces):
            raise UsageError(f"The template (--template, `template:`) must name columns and do no more. {cure}")

    def fill(self, row: dict[str, Any]) -> str:
        """Return the message for a row. A null counts as empty text, and so does a missing column in {name?}."""
        texts = {}
        for name in filter(None, (name for _, name in self._pieces)):
            if_missing = look_up(row, name[:-1], None) if name.endswith("?") else MISSING
            if (value := look_up(row, name, if_missing)) is MISSING:
                raise Unusable(f"the template's column {name!r} is missing (write {{{name}?}} if it may be)")
            texts[name] = _as_text(value)
        if not any(text.strip() for text in texts.values()):
            raise Unusable("the template's columns are empty")
        return "".join(literal + texts.get(name or "", "") for literal, name in self._pieces)


def _as_text(value: Any) -> str:
    """Return a column's value as text: a line for each item of a list, and JSON for an object."""
    if value is None or isinstance(value, str):
        return value or ""
    check_depth(value)
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    if isinstance(value, bytes):
        raise Unusable("content is not text")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | bool) else str(value)


def locate(value: Any, path: str) -> tuple[dict[str, Any], str]:
    """Follow a dotted path. Return the innermost object and the key to take from it, which may itself have dots."""
    if value is None:
        return {path: None}, path
    value = structured(value)
    items = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
    fields = {str(key).strip().lower(): item for key, item in items}
    step, _, rest = path.partition(".")
    return (fields, path) if path in fields or step not in fields else locate(fields[step], rest)


def look_up(value: Any, path: str, default: Any = MISSING) -> Any:
    fields, key = locate(value, path)
    return fields.get(key, default)
