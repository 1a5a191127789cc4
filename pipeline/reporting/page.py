"""The report's sections."""

from collections.abc import Iterator, Sequence
from importlib.resources import files
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from pipeline.records import Reject
from pipeline.reporting import charts
from pipeline.reporting.markup import Html, join, table, tag
from pipeline.reporting.survey import Survey
from pipeline.store.schema import Record
from pipeline.store.settings import Settings
from pipeline.text import counted

LENGTHS = (2048, 4096, 8192, 16384, 32768)
SHOWN_CHARACTERS = 2000  # of one text
SHOWN_TURNS = 4
SHOWN_MESSAGES = 4  # before each turn
SHOWN_FILES = 100
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def render(surveys: Sequence[Survey], settings: Settings, max_length: int | None) -> str:
    rows = np.concatenate([survey.rows for survey in surveys])
    title = f"EAGLE-3 training data: {', '.join(settings.models) or 'nothing generated yet'}"
    body = [tag("h1", title), *_mix(surveys)]
    if len(rows):
        body += [*_lengths(rows), *_cuts(rows, max_length)]
        body += [tag("h2", "Throughput"), charts.throughput(rows["created_ms"], rows["output"])]
    body += [*_rejects(surveys), *_quarantine(surveys), *_samples(surveys)]
    style = Html(files(__package__).joinpath("style.css").read_text("utf-8"))
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return f"<!doctype html>{tag('html', head, tag('body', *body), lang='en')}"


def _mix(surveys: Sequence[Survey]) -> Iterator[Html]:
    counts = [survey.counts for survey in surveys]
    tokens = sum(c.completion_tokens for c in counts)
    tiles = {
        f"prompts done, of {sum(c.planned for c in counts):,}": f"{sum(c.done for c in counts):,}",
        "rows": f"{sum(c.rows for c in counts):,}",
        "tokens in the loss": f"{tokens:,}",
        "prompts rejected": f"{sum(c.rejected for c in counts):,}",
    }
    yield tag("div", *(tag("div", tag("b", figure), label) for label, figure in tiles.items()), class_="tiles")
    if bad := sum(survey.bad_shards for survey in surveys):
        yield tag("p", f"{bad:,} shards are bad. Run python -m pipeline.validate.", class_="alarm")
    yield tag("h2", "The mix")
    header = ("dataset", "share of tokens", "planned", "done", "rejected", "pending", "rows", "reasoning", "truncated")
    lines = [
        (
            survey.name,
            join(
                [
                    tag("meter", value=c.completion_tokens, max=tokens or 1),
                    f" {c.completion_tokens / (tokens or 1):.0%}",
                ]
            ),
            *(c.planned, c.done, c.rejected, c.pending, c.rows),
            *("-" if c.reasoning_share is None else f"{c.reasoning_share:.0%}", c.truncated),
        )
        for survey, c in zip(surveys, counts, strict=True)
    ]
    yield table(header, lines, words=2)


def _lengths(rows: NDArray[Any]) -> Iterator[Html]:
    split = rows[rows["reasoning"] >= 0]
    lengths = {
        "Prompt": rows["prompt"],
        "Reasoning": split["reasoning"],
        "Answer": split["output"] - split["reasoning"],
    }
    yield tag("h2", "Lengths")
    yield tag("div", *(charts.histogram(title, values) for title, values in lengths.items()), class_="charts")


def _cuts(rows: NDArray[Any], max_length: int | None) -> Iterator[Html]:
    lines = []
    for length in sorted({*LENGTHS, max_length or LENGTHS[0]}):
        kept = np.clip(length - rows["prompt"], 0, rows["output"])
        cut, dropped = int(((kept > 0) & (kept < rows["output"])).sum()), int((kept == 0).sum())
        label = tag("b", f"{length:,}") if length == max_length else length
        lines.append((label, cut, dropped, f"{1 - kept.sum() / rows['output'].sum():.1%}"))
    yield tag("h2", "What a --max-length would cut")
    yield table(("--max-length", "rows cut", "rows dropped", "loss tokens lost"), lines)


def _rejects(surveys: Sequence[Survey]) -> Iterator[Html]:
    yield tag("h2", "Rejects and early endings")
    lines = [
        (
            s.name,
            counted(s.counts.reasons) or "-",
            counted({k: n for k, n in s.counts.endings.items() if k != "complete"}) or "-",
        )
        for s in surveys
    ]
    yield table(("dataset", "rejected prompts", "conversations that ended early"), lines, words=3)
    yield from (_reject(survey.name, reject) for survey in surveys for reject in survey.rejects)


def _reject(name: str, reject: Reject) -> Html:
    texts = {
        "why": reject.detail,
        "last message": reject.last_message,
        "reasoning": reject.reasoning,
        "answer": reject.content,
    }
    parts = (_text(label, text) for label, text in texts.items() if text)
    return tag("details", tag("summary", f"{name}, turn {reject.turn}: {reject.reason}"), *parts)


def _quarantine(surveys: Sequence[Survey]) -> Iterator[Html]:
    lines = [
        (survey.name, reason["file"], counted(reason["problems"]), reason["rows"], reason["bad_rows"])
        for survey in surveys
        for reason in survey.quarantined
    ]
    yield tag("h2", "Quarantine")
    yield tag("p", f"Files in quarantine: {len(lines):,}." + f" The first {SHOWN_FILES}:" * (len(lines) > SHOWN_FILES))
    if lines:
        yield table(("dataset", "file", "reasons", "rows", "bad rows"), lines[:SHOWN_FILES], words=3)


def _samples(surveys: Sequence[Survey]) -> Iterator[Html]:
    yield tag("h2", "Sample conversations")
    yield tag("p", "The drafter is trained on the ", tag("mark", "marked parts"), ". The rest is only its context.")
    for survey in surveys:
        for number, turns in enumerate(survey.samples):
            summary = tag(
                "summary", f"{survey.name}: {turns[0]['prompt_id']}, {len(turns)} generated ({turns[-1]['ending']})"
            )
            yield tag("details", summary, *_conversation(turns), **({} if number else {"open": ""}))


def _conversation(turns: list[Record]) -> Iterator[Html]:
    if turns[0]["tools"]:
        yield _text("tools", turns[0]["tools"])
    for record in turns[:SHOWN_TURNS]:
        messages = orjson.loads(record["new_messages"])
        if len(messages) > SHOWN_MESSAGES:
            yield tag("p", f"({len(messages) - SHOWN_MESSAGES} earlier messages)")
        yield from (_text(message["role"], message["content"]) for message in messages[-SHOWN_MESSAGES:])
        parts = {"reasoning": record["reasoning"], "answer": record["content"], "tool calls": record["tool_calls"]}
        yield from (_text(label, text, "mark") for label, text in parts.items() if text)
    if len(turns) > SHOWN_TURNS:
        yield tag("p", f"({len(turns) - SHOWN_TURNS} more turns)")


def _text(label: str, text: str, element: str = "span") -> Html:
    half = SHOWN_CHARACTERS // 2
    if len(text) > SHOWN_CHARACTERS:
        text = f"{text[:half]}\n[... {len(text) - 2 * half:,} characters ...]\n{text[-half:]}"
    return tag("div", tag("i", label), tag(element, text, dir="auto"), class_="turn")
