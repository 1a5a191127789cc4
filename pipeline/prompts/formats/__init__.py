"""One file per format, named as `format:` names it. A new file here is found by itself.

A format has KEYS (the columns that identify it), ORDER (who wins when a row fits two), and `parse`. It may have
OPTIONAL (further columns that it reads) and TURNS (its default for `turns:`).
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module

from pipeline.errors import UsageError, suggest
from pipeline.prompts.transcript import SourceRow, Transcript


@dataclass(frozen=True)
class Format:
    name: str
    keys: tuple[str, ...]  # any one of them
    optional: tuple[str, ...]
    turns: str
    parse: Callable[[SourceRow, str], Transcript]  # given the row and the key that it has


@cache
def all_formats() -> dict[str, Format]:
    modules = {found.name: import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)}
    return {
        name: Format(name, module.KEYS, getattr(module, "OPTIONAL", ()), getattr(module, "TURNS", "all"), module.parse)
        for name, module in sorted(modules.items(), key=lambda item: item[1].ORDER)
    }


def candidates(name: str | None, column: str | None) -> dict[str, Format]:
    """By column, in order of preference, the formats that a dataset's rows may have."""
    formats = all_formats()
    if name is not None and name.lower() not in formats:
        raise UsageError(f"There is no format named {name}. {suggest(name, formats)}")
    if column is not None:
        return {column.strip().lower(): formats[(name or "prompt").lower()]}
    return {key: found for found in ([formats[name.lower()]] if name else formats.values()) for key in found.keys}
