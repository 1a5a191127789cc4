"""Read a source from start to end, and yield every usable prompt in the source's order."""

import logging
import re
import shlex
import time
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import PurePosixPath

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.records import Prompt
from pipeline.core.text import storable
from pipeline.sources.census import MOST_COLUMNS, Census
from pipeline.sources.locating import is_on_hub, source_files
from pipeline.sources.logs import OneMessage
from pipeline.sources.parsing import NO_KNOWN_COLUMN, Reading, RowParser
from pipeline.sources.readers import READERS, Rows, read_rows, suffix_of
from pipeline.sources.transcript import COMMON_COLUMNS, Unusable
from pipeline.sources.versions import VERSIONS

PROGRESS_SECONDS = 20
HOPELESS_ROWS = 1000  # A Hub source is given up if none of its first rows has a known column.
LOOK_AHEAD = 1000  # rows that are read after the first unread column, so that one message names all such columns
log = logging.getLogger(__name__)


def load_prompts(dataset: Dataset, census: Census) -> Iterator[Prompt]:
    """Yield a source's prompts. Duplicates, starts of longer requests and excluded prompts are still among them."""
    return (reading.prompt for _, reading in read_source(dataset, census))


def read_source(dataset: Dataset, census: Census, files: dict[str, int] | None = None) -> Iterator[tuple[str, Reading]]:
    """Yield each usable row with its place in the file. Pass `files` to avoid listing the source again."""
    return refusing_unread_columns(dataset.source, _readings(dataset, census, files))


def _readings(dataset: Dataset, census: Census, files: dict[str, int] | None) -> Iterator[tuple[str, Reading]]:
    parser, on_hub = RowParser(dataset), is_on_hub(dataset)
    seen: list[str] = []  # the columns of skipped rows
    for place, row in parser.with_trees_joined(source_rows(dataset, parser, census, files or source_files(dataset))):
        try:
            reading = parser.read(row)
        except OneMessage as error:
            raise UsageError(f"{dataset.source}, {place}: {error}") from None
        except Unusable as error:
            census.mark(census.skipped, str(error), place)
            census.add_columns(seen, list(row) if isinstance(row, dict) else [])
            if on_hub and census.skipped.get(NO_KNOWN_COLUMN) == census.rows == HOPELESS_ROWS:
                break
            continue
        for note in reading.notes:
            census.mark(census.notes, note, place)
        census.add_columns(census.read, reading.read)
        census.add_columns(census.ignored, reading.unread)
        census.readers[reading.format] = VERSIONS[reading.format]
        yield place, reading
    if not census.read:
        raise UsageError(_why_nothing_is_usable(dataset, census, [*seen, *census.ignored], parser))


def source_rows(dataset: Dataset, parser: RowParser, census: Census, files: dict[str, int]) -> Rows:
    """Yield the rows of all of the files, and count them."""

    def wanted(names: list[str]) -> list[str]:
        needed = [name for name in names if parser.needs(name.strip().lower())]
        census.add_columns(census.ignored, [name.strip().lower() for name in names if name not in needed])
        return needed or names[:1]

    next_report = time.monotonic() + PROGRESS_SECONDS
    for number, name in enumerate(files, 1):
        prefix = f"{PurePosixPath(name).name!a:.80} " if len(files) > 1 else ""
        if reader := READERS.get(suffix_of(name)):
            census.readers[reader] = VERSIONS[reader]
        for place, row in parser.of_file(read_rows(name, parser.keys, wanted)):
            census.rows += 1
            if time.monotonic() > next_report:
                next_report = time.monotonic() + PROGRESS_SECONDS
                log.info("%s: %s rows read, in file %d of %d.", dataset.name, f"{census.rows:,}", number, len(files))
            yield prefix + place, row


def _why_nothing_is_usable(dataset: Dataset, census: Census, columns: list[str], parser: RowParser) -> str:
    if not census.rows:
        return f"{dataset.source} has no rows. Check the path; a CSV needs a header line, such as `prompt`."
    lines = [f"{dataset.source} has no usable row.", *census.lines()]
    if names := list(dict.fromkeys(columns))[:MOST_COLUMNS]:
        lines.append(f"Its columns are: {', '.join(f'{name!r:.40}' for name in names)}.")
    if NO_KNOWN_COLUMN in census.skipped:
        lines.append(
            f"Looked for: {', '.join(parser.sought)}. Name the prompt's column with --column (`column:`), "
            "with dots for a nested one, or build it from several with --template (`template:`)."
        )
    if "table" in census.readers:
        lines.append("If the table has no header line, add one that calls the prompts' column `prompt`.")
    return "\n".join(lines)


def refusing_unread_columns(source: str, readings: Iterator[tuple[str, Reading]]) -> Iterator[tuple[str, Reading]]:
    """Yield the readings, but raise UsageError at the first row with an unread column that may be in its prompt."""
    for earlier, (place, reading) in enumerate(readings):
        if reading.overlooked:
            later = (other for _, other in islice(readings, LOOK_AHEAD))
            raise UsageError(storable(f"{source}, {place}: {_advice_on_columns(reading, later, earlier)}"))
        yield place, reading


def _advice_on_columns(first: Reading, later: Iterator[Reading], rows: int) -> str:
    """Return a message that names the unread columns and both flags. A template is offered only if it is right."""
    unread, read, fits = Counter[str](), Counter({first.read[0]: rows}), True
    for reading in chain([first], later):
        rows, fits = rows + 1, fits and reading.fits_template
        unread.update(reading.overlooked)
        read.update(name for name in reading.read if name not in COMMON_COLUMNS)
    columns, cure = read + unread, "add their text to the prompt in the file, or to your template"
    if fits and not re.search(r"[{}:!\\]", "".join(columns)):
        labels = {name: f"{name.capitalize()}: " for name in unread if len(unread) > 1}
        fields = [f"{labels.get(name, '')}{{{name}{'?' * (count < rows)}}}" for name, count in columns.items()]
        template = shlex.quote("\\n\\n".join(fields))
        cure = f"pass --template {template} (`template:`), and no --column"
    return (
        f"these columns are not read, but may be part of the prompt: {', '.join(unread):.500}. If they are, {cure}. "
        f"If they are not, pass --ignore-column {shlex.join(unread):.2000} (`ignore_columns:`)."
    )
