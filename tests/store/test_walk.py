"""The one walk over a dataset's conversations, and withholding beside other commands and after a kill."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from storing import cut_end_marker, name, plan_of, row, store, viewed

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.rules.overlap import Index
from pipeline.store import journal, views, withholding
from pipeline.store.exclusions import Exclusion, write_exclusions
from pipeline.store.gate import Gate
from pipeline.store.layout import Folder
from pipeline.store.quarantine import mend
from pipeline.store.verify import Inspector
from pipeline.store.walk import walk_conversations
from pipeline.store.withholding import sort_shards
from support import Project, flip, write_jsonl


def asking(number, **more):
    return replace(row(number, **more), new_messages=json.dumps([{"role": "user", "content": f"Question {number}"}]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Conversations 0 to 5, two to a shard."""
    monkeypatch.setattr(journal, "SYNC_GAP", 0)
    folder = Folder(tmp_path / "out", "d")
    store(folder, map(asking, range(6)), shard_rows=2)
    return folder


@pytest.fixture
def out(folder):
    return Project(folder.out.parent)


def exclude(folder, *numbers):
    write_exclusions(folder.out, [Exclusion("eval.jsonl", "digest", Index.of(()), frozenset(map(name, numbers)))])


def prompts_viewed(folder):
    return sorted(one["prompt_id"] for one in viewed(folder.out))


def names(*numbers):
    return sorted(map(name, numbers))


def test_only_the_shards_that_hold_a_wanted_conversation_are_opened(folder, monkeypatch):
    opened, read = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: opened.append(path) or read(path))
    assert [one.id for one in walk_conversations(folder, {name(3)})] == [name(3)]
    assert [path for path in opened if path.suffix == ".arrow"] == [folder.sealed()[1]]


def test_a_damaged_shard_gives_its_intact_conversations_and_is_an_error_for_the_others(folder):
    shard = folder.sealed()[0]
    flip(shard, shard.read_bytes().index(b"Question 1"))
    assert [one.id for one in walk_conversations(folder, {name(0)})] == [name(0)]
    with pytest.raises(PipelineError, match=shard.name):
        list(walk_conversations(folder, {name(1)}))


def test_remove_superseded_does_not_pass_over_a_conversation_that_it_cannot_read(folder, out):
    store(folder, [asking(6), asking(7, origin="retokenized")])
    plan_of(folder, range(6))
    shard = next(path for path in folder.sealed() if b"Question 6" in path.read_bytes())
    flip(shard, shard.read_bytes().index(b"Question 6"))
    result = out("remove", "--superseded", "--yes")
    assert (result.code, shard.name in result.err) == (1, True)


WALKS = {
    "conversations": lambda folder: (one.id for one in walk_conversations(folder)),
    "checked": lambda folder: (turns[0]["prompt_id"] for _, intact in Inspector(folder).walk() for turns in intact),
}


@pytest.mark.parametrize("walk", WALKS.values(), ids=WALKS)
def test_a_walk_finds_each_conversation_once_although_some_move_to_other_shards(folder, walk):
    walking = walk(folder)
    first = next(walking)
    exclude(folder, 1, 3)
    assert sort_shards(folder) == (2, 0)
    assert sorted([first, *walking]) == names(*range(6))


def test_a_shard_that_remove_replaces_during_a_move_is_still_sorted(folder, out, monkeypatch):
    exclude(folder, 1)
    lock = withholding.write_lock

    def remove_first(path):
        assert out("remove", name(0), "--yes").code == 0
        return lock(path)

    monkeypatch.setattr(withholding, "write_lock", remove_first)
    sort_shards(folder)
    assert prompts_viewed(folder) == names(2, 3, 4, 5)


def test_a_move_that_was_killed_before_it_wrote_the_views_is_finished_by_the_next(folder, monkeypatch):
    exclude(folder, 1)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(views, "refresh", lambda out: sys.exit())
        sort_shards(folder)
    sort_shards(folder)
    assert prompts_viewed(folder) == names(0, 2, 3, 4, 5)


def test_a_shard_that_a_killed_run_left_half_sealed_obeys_a_later_exclusion(folder):
    seal = folder.sealed()[0].with_suffix(".json")
    seal.rename(files.temporary_path(seal))
    exclude(folder, 1)
    sort_shards(folder)
    mend(folder, 1000)
    assert prompts_viewed(folder) == names(0, 2, 3, 4, 5)


def test_a_damaged_shard_that_cannot_be_sorted_is_named(folder, out):
    shard = folder.sealed()[0]
    cut_end_marker(shard)
    store(Folder(folder.out, "e"), [replace(asking(9), dataset="e")])
    evaluation = write_jsonl(out.folder / "eval.jsonl", [{"prompt": "Question 1"}])
    result = out("export", "--dataset", "e", "--exclude", evaluation, "--to", out.folder / "set")
    assert (result.code, f"{shard.name} is damaged" in result.err) == (0, True)


def test_a_move_asks_the_gate_once_about_each_conversation(folder, monkeypatch):
    asked, bars_rows = [], Gate.bars_rows
    monkeypatch.setattr(Gate, "bars_rows", lambda gate, turns: asked.append(turns[0]) or bars_rows(gate, turns))
    exclude(folder, 1, 3)
    sort_shards(folder)
    assert sorted(first["prompt_id"] for first in asked) == names(*range(6))


def test_an_exclusion_that_arrives_while_a_shard_is_being_written_applies_to_it(folder, monkeypatch):
    prepare = withholding.prepare_shard

    def exclude_meanwhile(shard, records):
        monkeypatch.setattr(withholding, "prepare_shard", prepare)
        exclude(folder, 7)
        prepare(shard, records)

    monkeypatch.setattr(withholding, "prepare_shard", exclude_meanwhile)
    store(folder, [asking(6), asking(7)])
    assert prompts_viewed(folder) == names(*range(7))


def test_a_withheld_shard_that_vanished_is_remembered_until_quarantine_records_it(folder, out):
    exclude(folder, 1)
    sort_shards(folder)
    for path in folder.shards.glob("*.withheld.*"):
        path.unlink()
    store(folder, [asking(6)])
    assert (out.problems(), out("status", "--check").code) == ({"missing_file"}, 1)
    out("validate", "--quarantine")
    assert (out("validate").code, len(out.rows())) == (0, 6)


def test_a_withheld_shard_that_remove_has_emptied_is_not_missed(folder, out):
    exclude(folder, 1)
    sort_shards(folder)
    assert [out(*arguments).code for arguments in (["remove", name(1), "--yes"], ["validate"])] == [0, 0]


def test_a_move_obeys_an_exclusion_that_arrives_before_it_has_the_lock(folder, monkeypatch):
    exclude(folder, 1)
    lock = withholding.write_lock

    def exclude_another_first(path):
        monkeypatch.setattr(withholding, "write_lock", lock)
        exclude(folder, 0, 1)
        return lock(path)

    monkeypatch.setattr(withholding, "write_lock", exclude_another_first)
    sort_shards(folder)
    assert prompts_viewed(folder) == names(2, 3, 4, 5)
