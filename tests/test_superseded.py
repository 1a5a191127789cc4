"""Stored conversations whose prompt has left the plan."""

import pytest
from storing import name, plan_of, row, store

from pipeline.core.errors import PipelineError
from pipeline.planning.superseded import superseded_ids
from pipeline.store.layout import Folder


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "out", "d")


def test_only_generated_conversations_outside_the_plan_are_superseded(folder):
    ingested = [row(number, origin="retokenized") for number in (4, 5, 6)]
    store(folder, [row(0), row(1), row(1, sample=1), row(2), row(3), *ingested], shard_rows=2)
    assert superseded_ids(folder, strict=True) == set()
    plan_of(folder, [0, 9], excluded=[2])
    assert superseded_ids(folder) == {name(1), f"{name(1)}.1", name(3)}


@pytest.mark.parametrize("file", ["plan.json", "plan.jsonl"])
def test_a_damaged_plan_supersedes_nothing(folder, file):
    store(folder, [row(0), row(1)])
    plan_of(folder, [0])
    (folder.path / file).write_bytes(b"")
    assert superseded_ids(folder) == set()
    with pytest.raises(PipelineError, match="--plan-only"):
        superseded_ids(folder, strict=True)
