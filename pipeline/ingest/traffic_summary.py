"""What `ingest` prints after it has read a server's log."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.core.records import Reason
from pipeline.core.text import one_line
from pipeline.ingest.log_reader import Skipped
from pipeline.ingest.traffic import Ingested
from pipeline.rules import checks
from pipeline.store.gate import Barred

# What some broken rules mean for a request of the log.
_MEANINGS: dict[Reason, str] = {
    Reason.TRUNCATED: "the reply ran out of tokens, and the config's `on_truncation` is drop",
    Reason.NO_TOKEN_IDS: "the client sent plain text, for which SGLang logs no token ids",
    Reason.TOKEN_MISMATCH: (
        "the logged ids disagree with the server's counts. With --incremental-streaming-output, SGLang logs only the "
        "last chunk of a streamed reply"
    ),
    Reason.UNPARSED_TOOL_CALL: "a tool call is malformed, or is in another markup than Kimi-K2's or Qwen3's",
}


def describe(result: Ingested, folder: Path) -> Iterator[str]:
    """Yield the lines that `ingest` prints."""
    yield (
        f"Ingested {result.rows:,} requests into {one_line(folder)}, as logged rows of {one_line(result.model)}. They "
        f"begin {result.new_sessions:,} conversations, and continue {result.grown_sessions:,} that were stored."
    )
    if result.already_there:
        yield f"{result.already_there:,} more requests were there already."
    if result.skipped:
        yield "Left out:"
    for why, number in result.skipped.most_common():
        if isinstance(why, Barred):
            yield f"  {number:,} requests, with their whole sessions: {why}"
        elif isinstance(why, Skipped):
            yield f"  {number:,} {why}"
        else:
            yield f"  {number:,} {why}: {(checks.MEANINGS | _MEANINGS)[Reason(why)]}"
