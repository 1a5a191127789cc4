"""Every usable prompt of a source, in the source's order."""

import logging
import re
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import PurePosixPath

from pipeline.core.config import Dataset
from pipeline.core.errors import UsageError
from pipeline.core.records import Prompt
from pipeline.prompts import hub
from pipeline.prompts.census import MOST_COLUMNS, Census
from pipeline.prompts.columns import is_answer_or_metadata
from pipeline.prompts.parsing import NO_KNOWN_COLUMN, Reading, RowParser
from pipeline.prompts.readers import READERS, TABLES, Rows, kind_of, read_rows
from pipeline.prompts.sources import is_on_hub, local_files, source_files
from pipeline.prompts.transcript import Unusable
from pipeline.prompts.versions import VERSIONS

__all__ = ["Census", "RowParser", "describe_cost", "load_prompts", "may_declare_tools", "read_source"]
PROGRESS_SECONDS = 20
HOPELESS_ROWS = 1000  # a Hub source is not streamed further if none of these has a known column
_SENTENCE = re.compile(r"(?:\S+ ){4}|[?？。]")  # in what should be a column's name
log = logging.getLogger(__name__)


def load_prompts(dataset: Dataset, census: Census) -> Iterator[Prompt]:
    """Duplicates, prefixes of longer requests and prompts that `exclude` matches are still among them."""
    return (reading.prompt for _, reading in read_source(dataset, census))


def may_declare_tools(dataset: Dataset) -> bool:
    """Judged without the network: a local source by its first prompts, and any other by its format."""
    if is_on_hub(dataset) or not local_files(dataset):
        return dataset.format == "glaive"
    return any(prompt.tools for prompt in islice(load_prompts(dataset, Census()), 1000))


def read_source(dataset: Dataset, census: Census, files: dict[str, int] | None = None) -> Iterator[tuple[str, Reading]]:
    """Each usable row with its place. `files` spares listing the source again."""
    parser, on_hub = RowParser(dataset), is_on_hub(dataset)
    files = files or source_files(dataset)
    source = _Source(dataset, parser, census, files)
    seen: dict[str, None] = {}  # the columns of skipped rows
    for place, row in parser.with_trees_joined(source.rows()):
        try:
            reading = parser.read(row)
        except Unusable as error:
            census.mark(census.skipped, str(error), place)
            if isinstance(row, dict) and len(seen) < MOST_COLUMNS:
                seen.update(dict.fromkeys(row))
            if on_hub and census.skipped.get(NO_KNOWN_COLUMN) == census.rows == HOPELESS_ROWS:
                break
            continue
        for note in reading.notes:
            census.mark(census.notes, note, place)
        census.add_columns(census.read, reading.read)
        census.add_columns(census.ignored, reading.unread)
        census.add_columns(census.overlooked, reading.overlooked)
        census.readers[reading.format] = VERSIONS[reading.format]
        source.judged.update(reading.judged)
        yield place, reading
    if not census.read:
        is_table = all(kind_of(name)[0] in TABLES for name in files)
        raise UsageError(_nothing_usable(dataset, census, [*seen, *census.ignored], parser, is_table))


def describe_cost(files: dict[str, int]) -> str:
    """What planning a source on the Hub downloads."""
    size = sum(files.values())
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    where = f"in {len(files):,} file{'s' * (len(files) != 1)} from the Hub"
    if any(name.endswith(".parquet") for name in files):
        return f"planning streams the needed columns of {amount} {where}, once, whatever --limit is"
    return f"planning streams {amount} {where}, once, whatever --limit is"


class _Source:
    def __init__(self, dataset: Dataset, parser: RowParser, census: Census, files: dict[str, int]) -> None:
        self._dataset = dataset
        self._parser = parser
        self._census = census
        self._files = files
        self.judged: set[str] = set()  # unread columns that have shown what they hold

    def rows(self) -> Rows:
        next_report = time.monotonic() + PROGRESS_SECONDS
        for number, name in enumerate(self._files, 1):
            prefix = f"{PurePosixPath(name).name!a:.80} " if len(self._files) > 1 else ""
            if reader := READERS.get(kind_of(name)[0]):
                self._census.readers[reader] = VERSIONS[reader]
            try:
                for place, row in self._parser.of_file(read_rows(name, self._parser.keys, self._wanted)):
                    self._census.rows += 1
                    if time.monotonic() > next_report:
                        next_report = time.monotonic() + PROGRESS_SECONDS
                        progress = f"{self._census.rows:,} rows read, in file {number} of {len(self._files)}"
                        log.info("%s: %s.", self._dataset.name, progress)
                    yield prefix + place, row
            except hub.HubError as error:
                raise hub.explained(error, self._dataset) from None

    def _wanted(self, names: list[str]) -> list[str]:
        """The columns that a format reads, and each unknown one until it has shown what it holds."""
        wanted, left_out = [], []
        for name in names:
            key = name.strip().lower()
            if key in self._parser.columns or not (is_answer_or_metadata(key) or key in self.judged):
                wanted.append(name)
            else:
                left_out.append(key)
        self._census.add_columns(self._census.ignored, left_out)
        return wanted or names[:1]


def _nothing_usable(dataset: Dataset, census: Census, columns: list[str], parser: RowParser, is_table: bool) -> str:
    if not census.rows:
        return f"{dataset.source} has no rows. Check the path; a CSV needs a header line, such as `prompt`."
    if is_table and (text := next((name for name in columns if _SENTENCE.search(name[:200])), None)):
        return (
            f"{dataset.source} seems to have no header line: its first line has {text!r:.60}. Add a line above it that "
            "names each column, and calls the prompts' column `prompt`. Name the prompt's column with --column "
            "(`column:`) if that line is the header."
        )
    lines = [f"{dataset.source} has no usable row.", *census.lines()]
    if names := list(dict.fromkeys(columns))[:MOST_COLUMNS]:
        lines.append(f"Its columns are: {', '.join(f'{name!r:.40}' for name in names)}.")
    if NO_KNOWN_COLUMN in census.skipped:
        lines.append(
            f"Looked for: {', '.join(parser.sought)}. Name the prompt's column with --column (`column:`), "
            "with dots for a nested one, or build it from several with --template (`template:`)."
        )
    return "\n".join(lines)
