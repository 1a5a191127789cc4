"""Read the rows of a CSV or TSV file, whose header may stand below a title."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from typing import Any, NamedTuple

from pipeline.sources import size_limits
from pipeline.sources.size_limits import TOO_LONG, BrokenFile
from pipeline.sources.transcript import Unusable

_SENTENCE = re.compile(r"(?:\S+ ){4}|[?？。]| \w+[.!]$")  # marks a cell as data, and not as the name of a column
_TOP_ROWS = 20  # The header must be among this many rows at the top.


class _Line(NamedTuple):
    number: int
    cells: list[str]
    filled: int  # how many cells are not empty
    is_names: bool  # The cells could be column names: no cell is a sentence, and the first is not a number.
    is_header: bool  # The cells could be column names, and one of them is a column that is looked for.


def table_rows(lines: Iterator[str | None], head: str, keys: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row with its place. `head` is the start of the file, and None stands for a line that is too long."""
    csv.field_size_limit(size_limits.MAX_ROW)
    delimiter, (above, header, *_) = _find_header(head, keys)
    written = [cell.strip(' "') for cell in header]
    lower = [name.lower() for name in written]
    names = [name if name and lower.index(lower[at]) == at else f"column {at + 1}" for at, name in enumerate(written)]
    reader = csv.reader(
        ('"too long"!\n' if line is None else line for line in islice(lines, above, None)),  # This raises csv.Error.
        delimiter=delimiter if len(header) > 1 else "\x1f",  # in a file of one column a comma is part of the text
        skipinitialspace=len(header) > 1 and all(name.startswith(" ") for name in header[1:]),
        strict=True,
    )
    while True:
        start = above + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if above + reader.line_num > start:  # An open quote has swallowed other rows.
                raise BrokenFile(f"a quote in the row at line {start} is not closed or not doubled. Fix it.") from None
            yield f"line {start}", Unusable(f"a quote is not closed or not doubled, or the row is {TOO_LONG}")
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            yield f"line {start}", Unusable(f"more cells than the header: put quotes around text with {delimiter!r}")
        elif any(cell.strip() for cell in cells) and cells not in (header, ["```"]):  # ``` ends a Markdown code block
            yield f"line {start}", {name: cell or None for name, cell in zip(names, cells, strict=False)}


def _find_header(head: str, keys: Collection[str]) -> tuple[str, _Line]:
    """Return the delimiter and the header, which is the fullest line of names that has one of `keys`."""
    tops = {delimiter: list(_top(head, delimiter, keys)) or [_Line(0, [], 0, False, False)] for delimiter in ",;\t|"}
    best = {mark: max((it.is_header and it.filled > 1, it.is_names, it.filled) for it in tops[mark]) for mark in tops}
    delimiter = max(best, key=best.__getitem__)
    header = max(tops[delimiter], key=lambda line: (line.is_header * line.filled, line.filled > 1))
    for line in tops[delimiter] if header.is_header else ():
        # Another line could be the header if it has a key too, fills the header's gaps, or is as full and just above.
        has_key = line.is_header and line.filled >= min(2, header.filled)
        fills_gaps = line.filled > header.filled and len(line.cells) == len(header.cells)
        is_above = line.number == header.number - 1 and line.filled == header.filled > 1
        if line.is_names and line.cells != header.cells and (has_key or fills_gaps or is_above):
            first, second = (f"line {it.number} ({delimiter.join(it.cells)!r:.60})" for it in sorted((line, header)))
            raise BrokenFile(
                f"both {first} and {second} could be the header. If the second is, delete the lines above it. If the "
                "first is, give each of its columns a name, and name the prompt's column with --column (`column:`)."
            )
    return delimiter, header


def _top(head: str, delimiter: str, keys: Collection[str]) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(head), delimiter=delimiter)
    for cells in islice(reader, _TOP_ROWS):
        if names := [name for cell in cells if (name := cell.strip(' "').lower())]:
            is_names = not names[0].isdigit() and not any(_SENTENCE.search(name[:200]) for name in {*names} - {*keys})
            yield _Line(reader.line_num, cells, len(names), is_names, is_names and any(name in keys for name in names))
