"""What `validate FILE` and `ingest` say about the bad rows, and what to do next."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.core.families import KIMI_K2_5, THINK, family_of
from pipeline.core.records import Reason
from pipeline.core.text import one_line
from pipeline.validate.audit import MEANINGS, Audit, BadPrompts, Flaw

SHOWN_PLACES = 10


def as_json(audit: Audit, with_lines: bool) -> dict[str, Any]:
    found = {"path": str(audit.path), "rows": audit.rows, "bad_rows": audit.bad_rows, "problems": audit.problems}
    lines = {reason: [_number(place) for place in places] for reason, places in audit.places.items()}
    return {**found, "lines": lines} if with_lines else found


def describe(audit: Audit, all_lines: bool, model: str | None = None) -> Iterator[str]:
    """Yield the lines that report one file's bad rows. `model` is the model that wrote the rows, if it is known."""
    yield f"{one_line(audit.path)}: {audit.bad_rows:,} of {audit.rows:,} rows are bad."
    for reason, places in audit.places.items():
        shown = places if all_lines else places[:SHOWN_PLACES]
        unit = places[0].split()[0] + "s" * (len(places) > 1)
        more = f" and {len(places) - len(shown):,} more (--lines lists them)" if len(shown) < len(places) else ""
        yield f"  {reason} {len(places):,}: {MEANINGS[reason]}"
        yield f"    {unit} {', '.join(str(_number(place)) for place in shown)}{more}"
        if reason == Flaw.UNREADABLE_ROW:
            yield from (f"    {count:,}: {cause}" for cause, count in audit.unreadable.most_common(SHOWN_PLACES))
    yield from _advice_on_reasoning(audit, model)


def _advice_on_reasoning(audit: Audit, model: str | None) -> Iterator[str]:
    """Yield advice if the bad rows suggest that the server which wrote them did not separate the reasoning."""
    unsplit = audit.problems[Reason.UNSPLIT_REASONING]
    lacking = unsplit + audit.problems[Reason.EMPTY_REASONING]
    if not unsplit and 2 * lacking <= audit.rows:
        return
    family = family_of(model, audit.model) or KIMI_K2_5
    if not family.reasons and not unsplit:
        yield f"{lacking:,} rows have no reasoning, and {family.name} writes none. Pass --reasoning none."
        return
    cause = "was missing or wrong" if unsplit else "was missing, or thinking was off"
    yield f"{lacking:,} rows have no reasoning: the server's reasoning parser {cause}."
    if unsplit:
        yield f"To keep a row whose content is REASONING{THINK.end}ANSWER, put {THINK.start} in front of its content."
    else:
        yield "If their reasoning is in another column, the rows may be good: rename it to `reasoning_content`."
    yield (
        f"Before you generate them again, restart SGLang with --reasoning-parser {family.reasoning_parser} "
        f"(for {family.name})."
    )


def next_steps(bad: BadPrompts | None, run_flags: Sequence[str]) -> Iterator[str]:
    """Yield lines on how to generate the bad rows again. `run_flags` are this command's flags that `run` needs too."""
    if bad is None:
        yield "To generate only the bad rows again, add --write-bad bad.jsonl, and then run:"
        yield f"  {shlex.join(['python', '-m', 'pipeline.run', '--input', 'bad.jsonl', *run_flags])}"
        return
    yield f"Wrote {len(bad.lines):,} rows to {one_line(bad.path)}."
    if bad.without_prompt:
        yield (
            f"{bad.without_prompt:,} bad rows have no prompt in a known column. If another column has it, give `run` "
            "--column. Otherwise take those prompts from their source."
        )
    if len(bad.turns) > 1:
        yield "Some rows need --turns last and others do not. Without that flag, every user turn gets a new answer."
    turns = ["--turns", *bad.turns] if len(bad.turns) == 1 and "all" not in bad.turns else []
    if bad.lines:
        yield "To generate them again:"
        yield f"  {shlex.join(['python', '-m', 'pipeline.run', '--input', str(bad.path), *run_flags, *turns])}"


def _number(place: str) -> int:
    return int(place.split()[1])
