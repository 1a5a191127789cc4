"""Which source and licence each stored row came from, for the data set card.

A dataset's source can change between runs. settings.json therefore keeps a list of the dataset's sources, each with the
time from which rows were made from it.
"""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from pipeline.core.config import NO_LICENCE
from pipeline.store.older_formats import source_history
from pipeline.store.schema import Record


@dataclass(frozen=True)
class Source:
    name: str  # a Hub id, or the last part of a local path, since the card may be published
    licence: str = NO_LICENCE
    subset: str | None = None
    revision: str | None = None


UNKNOWN = Source("not recorded")


def note_source(about: dict[str, Any], source: Source, origin: str) -> None:
    """Record in a dataset's part of settings.json that rows of this origin come from `source` from now on."""
    history = about["sources"] = source_history(about)
    latest = next((entry for entry in reversed(history) if entry["origin"] == origin), None)
    if not latest or Source(**latest["source"]) != source:
        history.append({"source": asdict(source), "origin": origin, "since_ms": time.time_ns() // 1_000_000})


def source_of(about: dict[str, Any], first_turn: Record, is_superseded: bool) -> Source:
    """Return the source of a stored conversation. `about` is its dataset's part of settings.json."""
    history = [entry for entry in source_history(about) if entry["origin"] in (first_turn["origin"], None)]
    if not history:
        return UNKNOWN
    then = next((entry for entry in reversed(history) if entry["since_ms"] <= first_turn["created_ms"]), history[0])
    source, latest = Source(**then["source"]), Source(**history[-1]["source"])
    if is_superseded:
        return UNKNOWN if then["origin"] is None else source
    # If only the licence has changed since, the user has corrected it, and the correction applies to old rows too.
    return latest if replace(source, licence=latest.licence) == latest else source
