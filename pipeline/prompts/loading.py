"""Every usable prompt of a source, with a count of what was skipped and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import PurePosixPath
from typing import Any

from pipeline.config import Dataset
from pipeline.errors import UsageError
from pipeline.prompts.build import build_prompt
from pipeline.prompts.formats import Format, candidates
from pipeline.prompts.readers import read_rows
from pipeline.prompts.sources import hub_errors, is_on_hub, local_files, source_files
from pipeline.prompts.transcript import COMMON_COLUMNS, Unusable, lower_keys
from pipeline.records import Prompt

PLACES = 10  # kept for each reason
NO_KNOWN_COLUMN = "no known column, or it is empty"


@dataclass
class Census:
    rows: int = 0
    duplicates: int = 0
    skipped: dict[str, int] = field(default_factory=Counter)
    notes: dict[str, int] = field(default_factory=Counter)
    places: dict[str, list[str]] = field(default_factory=dict)

    def mark(self, counts: dict[str, int], reason: str, place: str) -> None:
        reason = reason.encode(errors="replace").decode()
        counts[reason] += 1
        if counts[reason] <= PLACES:
            self.places.setdefault(reason, []).append(place)

    def summary(self, size: int, count: int | None) -> list[str]:
        short = f", fewer than the {count:,} that `count` asks for" if count and size < count else ""
        dropped = f"{self.duplicates:,} duplicates dropped, {sum(self.skipped.values()):,} skipped"
        return [f"{size:,} prompts from {self.rows:,} rows ({dropped}){short}", *self.lines()]

    def lines(self) -> list[str]:
        return [
            f"{kind} {count:,}: {reason} ({', '.join(self.places[reason])}{', ...' if count > PLACES else ''})"
            for kind, counts in (("skipped", self.skipped), ("changed", self.notes))
            for reason, count in counts.items()
        ]


def load_prompts(dataset: Dataset, census: Census) -> Iterator[Prompt]:
    formats = candidates(dataset.format, dataset.column)
    columns = {*formats, *COMMON_COLUMNS, *(name for found in formats.values() for name in found.optional)}
    seen: dict[str, None] = {}
    usable = False
    names = source_files(dataset)
    with hub_errors(dataset):
        for name in names:
            prefix = f"{PurePosixPath(name).name!a:.80} " if len(names) > 1 else ""
            for place, row in read_rows(name, formats, columns):
                census.rows += 1
                try:
                    prompt, notes = _prompt_of(row, formats, dataset)
                except Unusable as error:
                    census.mark(census.skipped, str(error), prefix + place)
                    if isinstance(row, dict) and len(seen) < 30:
                        seen.update(dict.fromkeys(row))
                    continue
                for note in notes:
                    census.mark(census.notes, note, prefix + place)
                usable = True
                yield prompt
    if not usable:
        raise UsageError(_nothing_usable(dataset, census, list(seen), list(formats)))


def may_declare_tools(dataset: Dataset) -> bool:
    """Judged without the network: a local source by its first prompts, and any other by its format."""
    if is_on_hub(dataset) or not local_files(dataset):
        return dataset.format == "glaive"
    return any(prompt.tools for prompt in islice(load_prompts(dataset, Census()), 1000))


def _prompt_of(raw: Any, formats: dict[str, Format], dataset: Dataset) -> tuple[Prompt, set[str]]:
    if isinstance(raw, Unusable):
        raise raw
    if not isinstance(raw, dict | str):
        raise Unusable("not an object")
    row = lower_keys(raw if isinstance(raw, dict) else {"prompt": raw})
    if (key := next((key for key in formats if row.get(key) not in (None, "", [])), None)) is None:
        raise Unusable(NO_KNOWN_COLUMN)
    found = formats[key]
    return build_prompt(found.parse(row, key), dataset.turns or found.turns, dataset.seed, dataset.drop_system)


def _nothing_usable(dataset: Dataset, census: Census, columns: list[str], known: list[str]) -> str:
    if not census.rows:
        return f"{dataset.source} has no rows. Check the path; a CSV needs a header line, such as `prompt`."
    lines = [f"{dataset.source} has no usable row.", *census.lines()]
    if columns:
        lines.append(f"Its columns are: {', '.join(f'{name!r:.40}' for name in columns[:30])}.")
    if NO_KNOWN_COLUMN in census.skipped:
        lines.append(
            f"Looked for: {', '.join(known)}. Name the prompt's column with --column, or `column:` in the config."
        )
    return "\n".join(lines)
