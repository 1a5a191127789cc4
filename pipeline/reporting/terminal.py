"""A conversation as plain text for a terminal or a pipe.

Headings start at the margin and all other text is indented, so nothing that a model wrote can pass for a heading.
"""

import textwrap
from collections.abc import Iterable, Iterator

from pipeline.core.records import Origin
from pipeline.core.text import one_line, printable
from pipeline.reporting import transcript
from pipeline.reporting.lookup import Found
from pipeline.reporting.transcript import Piece
from pipeline.store.schema import Record

INDENT = "    "


def lines_of(found: Found, width: int | None) -> Iterator[str]:
    """With a `width`, long lines are wrapped."""
    yield f"=== {one_line(found.location.full_id)}: {_state(found)}"
    if found.turns:
        yield from _pieces(transcript.tools_of(found.turns), width)
    for record in found.turns:
        yield from _pieces(transcript.context_of(record), width)
        yield f"--- turn {record['turn']}: {_figures(record)}"
        yield from _pieces(transcript.reply_of(record), width)
    if reject := found.reject:
        yield f"--- turn {reject.turn}: rejected as {one_line(reject.reason)}, on {one_line(reject.server)}"
        yield from _pieces(transcript.of_reject(reject), width)
    yield ""


def _state(found: Found) -> str:
    if not found.turns:
        return "rejected"
    ending = found.turns[-1]["ending"] or "not finished"
    return ending if found.location.shard else f"{ending}, still in a journal"


def _figures(record: Record) -> str:
    output, reasoning = record["completion_tokens"], record["reasoning_tokens"]
    figures = [f"{record['prompt_tokens']:,} prompt tokens"]
    if record["thinking"] and reasoning is not None:
        figures += [f"{reasoning:,} reasoning", f"{output - reasoning:,} answer"]
    else:
        figures.append(f"{output:,} output")
    if not record["thinking"]:
        figures.append("thinking off")
    if record["finish_reason"] == "length":
        figures.append("truncated")
    if record["origin"] == Origin.RETOKENIZED:
        figures.append("retokenized")
    return ", ".join(figures)


def _pieces(pieces: Iterable[Piece], width: int | None) -> Iterator[str]:
    for piece in pieces:
        yield f"{one_line(piece.label)}:"
        for line in printable(piece.text.strip("\n")).split("\n"):
            wrapped = textwrap.wrap(line, width - len(INDENT), break_on_hyphens=False) if width else [line]
            yield from (INDENT + part if part else "" for part in wrapped or [""])
