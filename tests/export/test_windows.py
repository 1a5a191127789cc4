"""`export --long-rows window`."""

from collections import Counter

import numpy as np
import pytest
from exporting import arrow_rows, by_hand, export, in_context, logged_sessions
from hypothesis import given
from hypothesis import strategies as st

from pipeline.export.windows import windows_of
from support import command


@given(st.lists(st.booleans(), max_size=60), st.integers(2, 20))
def test_windows_hold_each_loss_token_once_and_with_context_before_it(in_loss, length):
    mask = bytes([0, *in_loss, 1])
    ids = np.arange(len(mask), dtype=np.int32)
    windows = list(windows_of({"input_ids": ids, "loss_mask": mask}, length))
    trained = Counter(int(one["input_ids"][at]) for one in windows for at in np.flatnonzero(list(one["loss_mask"])))
    assert trained == Counter(np.flatnonzero(list(mask)).tolist())
    for one in windows:
        assert len(one["input_ids"]) == len(one["loss_mask"]) == one["seq_len"] == min(length, len(ids))
        assert [*one["context_ids"], *one["input_ids"]] == list(range(one["input_ids"][-1] + 1))
        assert one["loss_mask"].index(1) >= (max(length // 4, 1) if len(one["context_ids"]) else 1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return logged_sessions(tmp_path_factory.mktemp("sessions"), [1, 6, 9])


def test_no_loss_token_is_lost_and_each_keeps_its_whole_context_for_capture(project):
    result = export(project, "set", "--max-length", 256, "--long-rows", "window")
    rows = arrow_rows(project.folder / "set")
    whole = [(r["context_ids"] + r["input_ids"], [0] * len(r["context_ids"]) + r["loss_mask"]) for r in rows]
    assert in_context(whole) == in_context((row["input_ids"], row["loss_mask"]) for row in project.rows())
    assert max(row["seq_len"] for row in rows) == 256
    assert "Rows made into windows of 256 tokens: 2." in result.out
    assert " --on-missing raise " in result.out.splitlines()[-1]
    assert command("validate", "--out", project.folder / "set").code == 0


@pytest.mark.parametrize("flags", [(), ("--max-length", 256, "--format", "torchspec")])
def test_windows_need_a_length_and_the_format_that_capture_serves(project, flags):
    assert "--long-rows window needs" in export(project, "refused", "--long-rows", "window", *flags, code=2).err


def test_another_path_for_the_model_must_name_the_same_model(project, tmp_path):
    assert "pass --force" in export(project, "other", "--model", tmp_path / "another", code=2).err
    moved = tmp_path / "target"
    moved.symlink_to(project.folder / "target")
    assert f"pipeline.serve --model {moved} --capture" in export(project, "moved", "--model", moved).out


def test_the_trainer_is_told_to_skip_no_row_even_if_the_models_config_is_not_found(tmp_path):
    result = export(by_hand(tmp_path, "/no/such/model"), "set")
    assert " --on-missing raise --num-workers 2 " in result.out.splitlines()[-1]
