"""One file per format, named as `format:` names it, and listed in ORDER.

A format has KEYS (the columns that identify it) and `parse`. It may have OPTIONAL (further columns that it reads) and
TURNS (its default for `turns:`).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from pipeline.core.errors import UsageError, suggest
from pipeline.prompts.formats import alpaca, glaive, messages, prompt, sharegpt, swe_agent, turns
from pipeline.prompts.transcript import SourceRow, Transcript

# A row that fits several formats is read by the first.
ORDER = (messages, sharegpt, swe_agent, glaive, turns, alpaca, prompt)


@dataclass(frozen=True)
class Format:
    name: str
    keys: tuple[str, ...]  # any one of them
    optional: tuple[str, ...]
    turns: str
    parse: Callable[[SourceRow, str], Transcript]  # given the row and the key that it has


@cache
def all_formats() -> dict[str, Format]:
    formats = {}
    for module in ORDER:
        name = module.__name__.rpartition(".")[2]
        optional, default_turns = getattr(module, "OPTIONAL", ()), getattr(module, "TURNS", "all")
        formats[name] = Format(name, module.KEYS, optional, default_turns, module.parse)
    return formats


def candidates(name: str | None, column: str | None) -> dict[str, Format]:
    """By column, in order of preference, the formats that a dataset's rows may have."""
    formats = all_formats()
    if name is not None and name.lower() not in formats:
        raise UsageError(f"There is no format named {name}. {suggest(name, formats)}")
    if column is not None:
        return {column.strip().lower(): formats[(name or "prompt").lower()]}
    return {key: found for found in ([formats[name.lower()]] if name else formats.values()) for key in found.keys}
