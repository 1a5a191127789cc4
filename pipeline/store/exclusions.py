"""exclusions.json: the evaluation sets that OUT keeps out of training, as hashes.

OUT needs the evaluation files only once. They may be moved or deleted afterwards, and OUT holds none of their text.
"""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.core.text import one_line
from pipeline.rules.overlap import Index
from pipeline.store.layout import EXCLUSIONS

_ARRAYS = [member.name for member in fields(Index) if member.name != "places"]


@dataclass(frozen=True, eq=False)
class Exclusion:
    """One evaluation set, as it was when a command named it."""

    source: str  # the path of the evaluation set
    digest: str  # a hash of its messages, so that the same set is remembered once under any name
    index: Index
    prompt_ids: frozenset[str] = frozenset()  # format 2 recorded only which prompts had matched


def read_exclusions(out: Path) -> list[Exclusion] | None:
    """Return the exclusions that OUT remembers, or None if it has no such file."""
    if body := files.read_checked(out / EXCLUSIONS):
        return [_decode(entry) for entry in body["exclusions"]]
    if files.exists(out / EXCLUSIONS):
        raise unknown_exclusions(out / EXCLUSIONS)
    return None


def unknown_exclusions(path: Path) -> PipelineError:
    return PipelineError(
        f"{one_line(path)} is damaged or missing, so it is not known which prompts are excluded. Restore it from a "
        "copy, or repeat your `run` command with --plan-only, --forget-excludes and every --exclude that you need."
    )


def write_exclusions(out: Path, exclusions: Sequence[Exclusion]) -> None:
    """Replace the file. Call this under `write_lock`."""
    files.write_json(out / EXCLUSIONS, files.with_checksum({"exclusions": list(map(_encode, exclusions))}))


def _encode(exclusion: Exclusion) -> dict[str, Any]:
    arrays = {name: getattr(exclusion.index, name).astype("<u8").tobytes() for name in _ARRAYS}
    return {
        "source": exclusion.source,
        "digest": exclusion.digest,
        "prompt_ids": sorted(exclusion.prompt_ids),
        "places": "\n".join(exclusion.index.places),
        **{name: base64.b64encode(data).decode() for name, data in arrays.items()},
    }


def _decode(entry: dict[str, Any]) -> Exclusion:
    arrays = {name: np.frombuffer(base64.b64decode(entry[name]), "<u8") for name in _ARRAYS}
    index = Index(entry["places"].split("\n"), **arrays)
    return Exclusion(entry["source"], entry["digest"], index, frozenset(entry["prompt_ids"]))
