"""The proof's prompts, as chat requests or rows for `run`: general prompts from files, and coding tasks as traffic."""

import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from lab import toy_language

LONGEST_QUESTION = 800  # characters; on a CPU a prompt token costs as much as a token that is trained on
Row = dict[str, Any]


def questions_of(path: Path) -> list[Row]:
    """Return each short user message of a file in OpenAI's or ShareGPT's form as a prompt of its own."""
    if not path.is_file():
        raise SystemExit(f"{path} is not a file. Check --conversations.")
    questions: list[str] = []
    for number, line in enumerate(path.read_bytes().splitlines(), start=1):
        try:
            questions += _user_messages(json.loads(line)) if line.strip() else []
        except (ValueError, KeyError, AttributeError, TypeError):
            raise SystemExit(f"Line {number} of {path} is not a conversation in OpenAI or ShareGPT form.") from None
    return [{"prompt": question} for question in dict.fromkeys(questions) if 0 < len(question) <= LONGEST_QUESTION]


def _user_messages(row: Row) -> Iterator[str]:
    for message in row.get("messages") or row["conversations"]:
        text = message.get("content") or message.get("value")
        if (message.get("role") or message["from"]) in ("user", "human") and isinstance(text, str):
            yield text.strip()


def coding_tasks(count: int) -> list[Row]:
    """Return requests to write a function of Python's standard library from its signature and its docstring."""
    tasks = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef):
                summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
                if 30 <= len(summary) <= 200:
                    tasks[summary] = f"Write the Python function `{node.name}({ast.unparse(node.args)})`. {summary}"
    return [{"messages": [{"role": "user", "content": task}]} for task in Random(0).sample(list(tasks.values()), count)]


def toy_prompts(count: int) -> tuple[list[Row], list[Row]]:
    """Return two lists of prompts: those that the toy model answers exactly, and those that it answers vaguely."""
    random = Random(1)
    exact: list[Row] = []
    vague: list[Row] = []
    for _ in range(count):
        messages, tools, _, answer = toy_language.lesson(random)
        if answer is not None:  # the others loop on purpose
            first_turn = messages[: 1 + [message["role"] for message in messages].index("user")]
            is_exact = first_turn[-1]["content"].startswith(("What is ", "Say ", "Weather in "))
            (exact if is_exact else vague).append({"messages": first_turn, "tools": tools})
    return exact, vague
