"""Apply `exclude`: add the evaluation sets that a command names to the sets that OUT remembers.

An exclusion stays in force for later commands, and applies to every dataset in OUT. Only --forget-excludes lifts it.
"""

import glob
import logging
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import xxhash

from pipeline.core import files
from pipeline.core.text import one_line, storable
from pipeline.rules.overlap import Index
from pipeline.sources.evaluation import evaluation_texts
from pipeline.store.exclusions import Exclusion, write_exclusions
from pipeline.store.gate import read_gate
from pipeline.store.layout import EXCLUSIONS, all_folders, write_lock
from pipeline.store.older_formats import format_2_sources
from pipeline.store.settings import upgrade
from pipeline.store.withholding import sort_shards

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExclusionChange:
    """What one command does to the exclusions of an OUT."""

    named: Sequence[Exclusion] = ()
    forget_others: bool = False

    def applied_to(self, out: Path) -> list[Exclusion]:
        """Return the exclusions that OUT has after the change. Nothing is written."""
        kept = () if self.forget_others else read_gate(out).exclusions
        return distinct([*kept, *self.named])


def read_change(out: Path, sources: Iterable[str], forget_others: bool = False) -> ExclusionChange:
    """Read the evaluation sets at these paths. The file of a set that OUT remembers need not exist any more."""
    sources = list(sources)
    if not forget_others:  # Format 2 stored only the ids of the matches, so its sets are read again if they exist.
        sources += filter(_exists, format_2_sources(out))
    named = []
    for source in dict.fromkeys(sources):
        known = [] if _exists(source) else _remembered_from(out, source)
        named += known or [_read(source)]
    return ExclusionChange(named, forget_others)


def remember(out: Path, change: ExclusionChange, sorted_shards: Container[Path] = ()) -> None:
    """Record the change in OUT, and move stored conversations into or out of the shards that trainers load.

    The caller knows that the shards in `sorted_shards` are right already, so they are not read.
    """
    with write_lock(out):
        exclusions = change.applied_to(out)
        before = read_gate(out).digests if files.exists(out / EXCLUSIONS) and not change.forget_others else None
        if [one.digest for one in exclusions] != before and (exclusions or change.forget_others):
            upgrade(out)
            write_exclusions(out, exclusions)
    if earlier := [one.source for one in exclusions if one.source not in {named.source for named in change.named}]:
        log.info(
            "%s still excludes the prompts of %s. Only `run --forget-excludes` lifts that.",
            *(one_line(out), ", ".join(dict.fromkeys(earlier))),
        )
    for folder in all_folders(out):
        hidden, returned = sort_shards(folder, sorted_shards)
        if hidden:
            log.info(
                "%s: %s stored conversations are excluded or hold a secret. They have moved to shards that no trainer "
                "loads.",
                *(folder.name, f"{hidden:,}"),
            )
        if returned:
            log.info("%s: %s stored conversations may be trained on again.", folder.name, f"{returned:,}")


def distinct(exclusions: Iterable[Exclusion]) -> list[Exclusion]:
    """Return each evaluation set once, under the last path that it was given by."""
    return list({exclusion.digest: exclusion for exclusion in exclusions}.values())


def _read(source: str) -> Exclusion:
    index = Index.of(evaluation_texts(source))
    digest = xxhash.xxh3_64_hexdigest(index.wholes.tobytes() + index.lengths.tobytes())
    return Exclusion(storable(source), digest, index)


def _exists(source: str) -> bool:
    return Path(source).exists() or any(glob.iglob(source, recursive=True))  # noqa: PTH207


def _remembered_from(out: Path, source: str) -> list[Exclusion]:
    """Return the remembered sets that came from a file of this name.

    Only the file's name is compared, because OUT and its config may have moved to another folder.
    """
    name = Path(storable(source)).name
    return [one for one in read_gate(out).exclusions if name in (Path(path).name for path in one.source.split(", "))]
