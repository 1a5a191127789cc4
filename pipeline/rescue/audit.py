"""Hold another tool's JSONL to the rules that need no token ids. The file is only read."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline import rules
from pipeline.errors import UsageError
from pipeline.prompts.readers import read_rows
from pipeline.prompts.transcript import Unusable, listed, lower_keys, text_of, turn_of
from pipeline.records import Reason
from pipeline.store.verify import Verdict

UNREADABLE_ROW, NO_REPLY = "unreadable_row", "no_reply"
MEANINGS = {
    UNREADABLE_ROW: "the line is not a JSON object of text: the writer may have been killed",
    NO_REPLY: "the row has no `content`, and no assistant turn in `conversations` or `messages`",
}
_REPLY_KEYS = {"content", "reasoning", "reasoning_content"}


def audit(path: Path) -> Verdict:
    if not path.is_file():
        cure = f"To check an output folder, pass --out {path}." if path.is_dir() else "Check the path."
        raise UsageError(f"{path} is not a file. {cure}")
    verdict = Verdict(path)
    columns: dict[str, None] = {}
    for _, row in read_rows(str(path.absolute()), _REPLY_KEYS, None):
        verdict.rows += 1
        if problem := _problem(row):
            verdict.bad_rows += 1
            verdict.problems[problem] += 1
        if problem == NO_REPLY and len(columns) < 30:
            columns.update(dict.fromkeys(row))
    if verdict.problems[NO_REPLY] == verdict.rows:
        has = f"Its columns are {', '.join(map(ascii, columns))}" if columns else "It is empty"
        raise UsageError(
            f"{path} holds no replies to check. {has}; a row needs `content`, `conversations` or `messages`."
        )
    return verdict


def _problem(row: Any) -> str | None:
    if not isinstance(row, dict):
        return UNREADABLE_ROW
    try:
        problems = [_check(reply) for reply in _replies(lower_keys(row))]
    except Unusable:
        return UNREADABLE_ROW
    return next(filter(None, problems), None) if problems else NO_REPLY


def _replies(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if _REPLY_KEYS & set(row):
        yield row
        return
    for message in listed(row.get("conversations", row.get("messages", [])), "messages"):
        if turn_of(message).role == "assistant" and isinstance(message, dict):
            yield lower_keys(message)


def _check(reply: dict[str, Any]) -> Reason | None:
    finish_reason = str(reply.get("finish_reason", "stop"))
    return rules.check_finish(finish_reason) or rules.check_text(
        text_of(reply.get("reasoning_content") or reply.get("reasoning")),
        text_of(reply.get("content", reply.get("value"))),
        called=bool(reply.get("tool_calls")),
        cut=finish_reason == "length",
    )
