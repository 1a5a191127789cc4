"""Counts what reading a source found: the rows that were skipped or changed and why, and the columns."""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from pipeline.core.text import storable

PLACES = 10  # line numbers that are kept for each reason
MOST_COLUMNS = 30  # names that are kept in each list of columns


@dataclass
class Census:
    """The counts for one source. They are stored in plan.json, so a new field needs a default."""

    rows: int = 0
    duplicates: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    places: dict[str, list[str]] = field(default_factory=dict)
    collapsed: int = 0  # requests that were dropped because a longer request starts with them
    read: list[str] = field(default_factory=list)  # the names of the columns that were read
    ignored: list[str] = field(default_factory=list)
    excluded: dict[str, int] = field(default_factory=dict)  # how many prompts each file of `exclude` removed
    examples: dict[str, list[str]] = field(default_factory=dict)  # a few matches for each file of `exclude`
    readers: dict[str, int] = field(default_factory=dict)  # the version of each reader that was used

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        """Return the census that a plan.json holds, without the fields that only other releases know."""
        return cls(**{known.name: body[known.name] for known in fields(cls) if known.name in body})

    def mark(self, counts: dict[str, int], reason: str, place: str) -> None:
        reason = storable(reason)
        counts[reason] = counts.get(reason, 0) + 1
        if len(places := self.places.setdefault(reason, [])) < PLACES:
            places.append(place)

    def add_columns(self, listing: list[str], names: list[str]) -> None:
        for name in names:
            if name not in listing and len(listing) < MOST_COLUMNS and (shown := storable(name)[:80]) not in listing:
                listing.append(shown)

    def summary(self, size: int, count: int | None) -> list[str]:
        """Return the lines to log for a plan of `size` prompts: a headline, and then the details."""
        dropped = [f"{self.duplicates:,} duplicates dropped", f"{sum(self.skipped.values()):,} skipped"]
        if self.collapsed:
            dropped.append(f"{self.collapsed:,} collapsed into a longer request")
        if self.excluded:
            dropped.append(f"{sum(self.excluded.values()):,} excluded")
        short = f", fewer than the {count:,} that `count` asks for" if count and size < count else ""
        return [f"{size:,} prompts from {self.rows:,} rows ({', '.join(dropped)}){short}", *self.lines()]

    def lines(self) -> list[str]:
        lines = [
            f"{kind} {count:,}: {reason} ({', '.join(self.places[reason])}{', ...' if count > PLACES else ''})"
            for kind, counts in (("skipped", self.skipped), ("changed", self.notes))
            for reason, count in counts.items()
        ]
        return lines + [f"excluded {count:,}: they match {source}" for source, count in self.excluded.items()]

    def columns(self) -> str:
        ignored = [name for name in self.ignored if name not in self.read]
        return f"columns read: {', '.join(self.read)}; ignored: {', '.join(ignored) or 'none'}"
