"""An export merges a generation into the row that it continues."""

import json
from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from exporting import arrow_rows, export, in_context, jsonl_rows
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.traffic import Log
from pipeline.export.training_set import rows_of, trim
from pipeline.store.schema import mask_of
from support import Project

# With only two tokens, histories often begin alike by chance.
TOKENS = st.lists(st.integers(0, 1), max_size=4)


@st.composite
def sessions(draw):
    """A session whose steps continue any earlier step, or only a start of one, as after a new user turn."""
    turns = []
    for _ in range(draw(st.integers(1, 8))):
        earlier = draw(st.sampled_from([turn["input_ids"].tolist() for turn in reversed(turns)] or [[1]]))
        history = earlier if draw(st.booleans()) else earlier[: draw(st.integers(1, len(earlier)))]
        prompt, reply = history + draw(TOKENS), [*draw(TOKENS), 1]
        lengths = {"prompt_tokens": len(prompt), "completion_tokens": len(reply), "seq_len": len(prompt + reply)}
        finish = draw(st.sampled_from(["stop", "length"]))
        turns.append({"input_ids": np.array(prompt + reply, np.int32), "finish_reason": finish, **lengths})
    return turns


@settings(max_examples=400)
@given(sessions(), st.none() | st.integers(2, 24), st.booleans())
def test_merging_keeps_each_loss_token_with_exactly_its_context(turns, max_length, drop_truncated):
    options = SimpleNamespace(
        format="speculators", merge=True, windows=False, max_length=max_length, drop_truncated=drop_truncated
    )
    rows = rows_of(trim(turns, options)[0], options)
    expected = Counter(
        tuple(turn["input_ids"][: at + 1].tolist())
        for turn in turns
        if not (drop_truncated and turn["finish_reason"] == "length")
        for at in range(turn["prompt_tokens"], min(turn["seq_len"], max_length or 999))
    )
    assert in_context((row["input_ids"].tolist(), mask_of(row)) for row in rows) == expected
    assert all(len(mask_of(row)) == len(row["input_ids"]) == row["seq_len"] <= (max_length or 999) for row in rows)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """A dataset `agents` of two tool loops with five steps each, and a dataset `chats` of two short requests."""
    project, log, random = Project(tmp_path_factory.mktemp("logged")), Log(), Random(0)
    for name, steps in {"agents": 5, "chats": 1}.items():
        requests = [one for _ in range(2) for one in log.tool_loop(random, steps, "You help.")]
        (project.folder / f"{name}.log").write_text("".join(log.lines(*requests)))
        assert project("ingest", project.folder / f"{name}.log", "--model", "m", "--dataset", name).code == 0
    return project


def written(folder, kind):
    read = {"speculators": arrow_rows, "specforge": jsonl_rows}.get(kind)
    rows = read(folder) if read else pq.read_table(folder / "train.parquet").to_pylist()
    return [(row["input_ids"], row["loss_mask"]) for row in rows]


@pytest.mark.parametrize("kind", ["speculators", "specforge", "torchspec"])
def test_every_format_with_ids_has_one_row_for_a_tool_loop_and_says_what_that_saved(logged, kind):
    result = export(logged, kind, "--format", kind, "--target-vocab-size", 163840)
    rows, stored = written(logged.folder / kind, kind), [(row["input_ids"], row["loss_mask"]) for row in logged.rows()]
    assert (len(rows), in_context(rows)) == (4, in_context(stored))
    tokens, unmerged = (sum(len(ids) for ids, _ in some) for some in (rows, stored))
    assert (f"{tokens:,}" in result.out, f"{unmerged:,}" in result.out) == (True, True)
    assert json.loads((logged.folder / kind / "export.json").read_text())["tokens"] == tokens


def test_no_merge_writes_a_row_for_each_generation(logged):
    export(logged, "apart", "--no-merge")
    assert sorted(written(logged.folder / "apart", "speculators")) == sorted(
        (row["input_ids"], row["loss_mask"]) for row in logged.rows()
    )


def test_export_and_report_say_for_each_dataset_what_a_length_would_cut(logged):
    agents = [row for row in logged.rows() if row["dataset"] == "agents"]
    lost = sum(sum(row["loss_mask"][600:]) for row in agents) / sum(row["completion_tokens"] for row in agents)
    dropped = sum(row["prompt_tokens"] >= 600 for row in agents) / len(agents)
    lines = {line.split()[0]: line for line in export(logged, "cut", "--max-length", 600).out.splitlines() if line}
    assert 0 < dropped < 1
    assert (f"{lost:.1%}" in lines["agents"], f"{lost:.1%}" in lines["chats"]) == (True, False)
    page = logged.folder / "report.html"
    assert logged("report", "--to", page, "--max-length", 600).code == 0
    assert f"{lost:.0%} / {dropped:.0%}" in page.read_text().partition("What each dataset costs")[2]
