"""Checks of what a finished job has left in OUT. The rows are read as a trainer reads them, through `state.json`."""

import contextlib
import io
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

import pyarrow as pa

from lab.simulator.scenario import SPREAD, Scenario
from lab.standin import language
from pipeline import validate
from pipeline.core.config import Generation
from pipeline.planning.counts import count
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_rejects


def read_view(out: Path) -> list[dict[str, Any]]:
    names = [entry["filename"] for entry in json.loads((out / "state.json").read_text())["_data_files"]]
    return [row for name in names for row in pa.ipc.open_stream(os.fspath(out / name)).read_all().to_pylist()]


def check_rejects(scenario: Scenario, dataset: Folder) -> set[str]:
    """Check that exactly the bad prompts were rejected.

    A random fault may get good turns rejected too. Those turns are allowed, and are returned.
    """
    rejected = Counter(reject.last_message for reject in read_rejects(dataset))
    unlucky = set(rejected) - scenario.bad_turns if scenario.has_random_faults else set()
    bad = (scenario.bad_turns | unlucky) - _turns_after(scenario, unlucky)
    assert rejected == Counter(bad), f"wrongly rejected: {set(rejected) - bad}; not rejected: {bad - set(rejected)}"
    return unlucky


def check_rows(scenario: Scenario, dataset: Folder, unlucky: set[str]) -> int:
    """Check that each good turn is stored once, with the right ids and mask. Return the rows' output tokens.

    The expected rows depend only on the prompts, so a job that was stopped must end with the same rows as a job that
    ran without a break.
    """
    rows = read_view(dataset.out)
    texts = [json.loads(row["new_messages"])[-1]["content"] for row in rows]
    expected = set(scenario.all_turns) - scenario.bad_turns - unlucky - _turns_after(scenario, unlucky)
    assert Counter(texts) == Counter(expected), "a turn is missing, or is stored twice"
    assert count(dataset).rows == len(rows), "a row is stored twice"
    by_text = dict(zip(texts, rows, strict=True))
    for conversation in scenario.rows():
        history: list[dict[str, Any]] = []
        for text in filter(by_text.__contains__, conversation["turns"]):
            row = by_text[text]
            history.append({"role": "user", "content": text})
            prompt = language.render({"messages": history}, "", row["thinking"])
            output = healthy_reply(text, scenario.mean_tokens, row["thinking"])
            assert row["input_ids"][: row["prompt_tokens"]] == prompt, f"{text} has other prompt ids"
            assert row["input_ids"][row["prompt_tokens"] :] == output, f"{text} has other output ids"
            assert row["loss_mask"] == [0] * len(prompt) + [1] * len(output), f"{text} has another loss mask"
            history.append({"role": "assistant", "content": _said(text, scenario.mean_tokens).answer})
    return sum(row["completion_tokens"] for row in rows)


def check_validate_passes(out: Path) -> None:
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        code = validate.main(["--out", os.fspath(out)])
    assert code == 0, f"validate exits {code}:\n{said.getvalue()}"


def healthy_reply(text: str, mean_tokens: int, thinking: bool) -> list[int]:
    """Return the output ids that a server without faults generates for this user message."""
    said = _said(text, mean_tokens)
    ids = said.ids if said.ids and thinking else [*language.encode(said.text(thinking)), language.END]
    return ids[: Generation().max_tokens]


def _said(text: str, mean_tokens: int) -> language.Said:
    return language.reply_to({"messages": [{"role": "user", "content": text}]}, mean_tokens, SPREAD)


def _turns_after(scenario: Scenario, failed: set[str]) -> set[str]:
    """Return the turns that are never asked, because an earlier turn of their conversation was rejected."""
    conversations = (row["turns"] for row in scenario.rows())
    return {turn for turns in conversations for first in failed & set(turns) for turn in turns if turn > first}
