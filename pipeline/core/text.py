"""Plain text for people: tables, counts, commands to copy, and outside text made safe to show."""

import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

DEFAULT_OUT = Path("data/out")
DEFAULT_MODEL = "moonshotai/Kimi-K2.5"
# Control characters other than tab and line feed, and the marks that reverse the direction of text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey: an escape becomes the four characters \\x1b."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(value: object) -> str:
    """Return `printable` text with its line breaks and tabs spelled out too, for a table cell or a name."""
    return printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def command_line(name: str, out: Path, *flags: str) -> str:
    """Return a pipeline command on `out`, quoted so that the user can paste it into a shell."""
    where = () if out == DEFAULT_OUT else ("--out", str(out))
    return shlex.join(["python", "-m", f"pipeline.{name}", *where, *flags])


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return a text table in which numbers are aligned to the right and words to the left."""
    cells = [
        list(header),
        *([f"{cell:,}" if isinstance(cell, int) else one_line(cell) for cell in row] for row in rows),
    ]
    columns = list(zip(*cells, strict=True))
    pads = [str.rjust if all(c[:1] in "-0123456789" for c in column[1:]) else str.ljust for column in columns]
    widths = [max(map(len, column)) for column in columns]
    return "\n".join(
        "  ".join(pad(cell, width) for cell, pad, width in zip(row, pads, widths, strict=True)).rstrip()
        for row in cells
    )


def counted(counts: Mapping[str, int]) -> str:
    """Return counts as text, the largest first: "loop 12, garbage 3"."""
    return ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items(), key=lambda item: -item[1]))


def storable(text: str) -> str:
    """Return text from outside the program on one line, and as valid Unicode."""
    return one_line(text.encode(errors="replace").decode())
