"""Questions with the source's own answers, taken from conversations in OpenAI or ShareGPT form."""

import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

LONGEST_QUESTION = 400  # characters; on a CPU a prompt token costs as much as a token that is trained on
ROLES = {"human": "user", "gpt": "assistant"}


def _turns(row: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for message in row.get("messages") or row["conversations"]:
        role = message.get("role") or message["from"]
        text = message.get("content") or message.get("value")
        yield ROLES.get(role, role), text if isinstance(text, str) else ""


def read_exchanges(path: Path) -> dict[str, str]:
    """Every short user message, as a prompt of its own, with the answer after it. Rows with tools are left out."""
    if not path.is_file():
        raise SystemExit(f"{path} is not a file. Check --conversations.")
    answers: dict[str, str] = {}
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            turns = [] if row.get("tools") not in (None, [], "", "[]") else list(_turns(row))
        except (ValueError, KeyError, AttributeError, TypeError):
            raise SystemExit(
                f"Line {number} of {path} is not a JSON conversation in OpenAI or ShareGPT form."
            ) from None
        for (asker, question), (answerer, answer) in pairwise(turns):
            if (asker, answerer) == ("user", "assistant") and answer.strip() and 0 < len(question) <= LONGEST_QUESTION:
                answers.setdefault(question.strip(), answer.strip())
    return answers
