"""Before a command that reads OUT reports success, it checks that what OUT should hold is there."""

import shutil
from dataclasses import replace

import pytest
from storing import first_quick, plan_of, row, store

import pipeline
from pipeline.core import files
from pipeline.store import journal
from pipeline.store.layout import Folder
from support import Project, asked, flip, questions


@pytest.fixture
def two(tmp_path, monkeypatch):
    """The datasets d and e, each with two shards of one row, and with no plan, as `ingest` leaves them."""
    monkeypatch.setattr(journal, "SYNC_GAP", 0)
    project = Project(tmp_path)
    for dataset in "de":
        store(Folder(project.out, dataset), [replace(row(n), dataset=dataset) for n in range(2)], shard_rows=1)
    return project


def unmount(project, how):
    folder = project.out / "d"
    folder.rename(project.folder / "disk")
    if how == "empty":
        folder.mkdir()
    if how == "dangling":
        folder.symlink_to(project.folder / "nowhere")


def mount(project):
    if (project.out / "d").is_symlink():
        (project.out / "d").unlink()
    (project.folder / "disk").rename(project.out / "d")


def delete_a_shard(project):
    shard = project.shards()[0]
    shard.unlink()
    shard.with_suffix(".json").unlink()


def add_to_e(project):
    store(Folder(project.out, "e"), [replace(row(7), dataset="e")])


@pytest.mark.parametrize("how", first_quick(["empty", "missing", "dangling"]))
def test_no_command_passes_over_a_dataset_that_is_not_mounted(two, how):
    unmount(two, how)
    add_to_e(two)
    for arguments in (["export"], ["validate"], ["validate", "--quarantine"], ["status", "--check"], ["show"]):
        result = two(*arguments)
        assert (result.code, "should hold the dataset d" in result.err) == (1, True), result.text
    assert two("validate", "--dataset", "e").code == 0
    mount(two)
    assert (two("validate").code, len(two.rows())) == (0, 5)


@pytest.mark.slow
def test_a_run_pays_again_for_a_missing_dataset_only_after_it_was_forgotten(project, server):
    project.prompts(questions(2)).run()
    server.bodies.clear()
    unmount(project, "empty")
    (project.out / "state.json").unlink()  # settings.json alone knows the dataset
    assert "--quarantine --dataset d" in project.run(code=1).err
    assert (asked(server), list((project.out / "d").iterdir())) == ([], [])
    assert project("validate", "--quarantine", "--dataset", "d").code == 0
    project.run()
    project.assert_complete(2)


def test_a_dataset_that_was_deleted_on_purpose_can_be_forgotten(two):
    shutil.rmtree(two.out / "d")
    assert "has forgotten the dataset d" in two("validate", "--quarantine", "--dataset", "d").out
    assert (two("validate").code, [one["dataset"] for one in two.rows()]) == (0, ["e", "e"])


def test_a_renamed_dataset_is_not_forgotten(two):
    (two.out / "d").rename(two.out / "f")
    assert "Rename the folder back" in two("validate", "--quarantine", "--dataset", "d").err


@pytest.mark.parametrize("also_the_view", first_quick([True, False]))
def test_a_shard_that_vanished_is_remembered_until_quarantine_records_it(two, also_the_view):
    delete_a_shard(two)
    if also_the_view:
        (two.out / "d/state.json").unlink()
    add_to_e(two)
    assert two.problems() == {"missing_file"}
    assert "1 shards are missing" in two("status", "--check").out
    assert [two(*arguments).code for arguments in (["status", "--check"], ["export"], ["show"])] == [1, 1, 1]
    with pytest.raises(pipeline.PipelineError, match="missing"):
        list(pipeline.open(two.out).conversations())
    two("validate", "--quarantine")
    assert (two("validate").code, two("status", "--check").code, len(two.rows())) == (0, 0, 4)


def test_a_dataset_whose_every_shard_vanished_is_not_passed_over(two):
    shutil.rmtree(two.out / "d/shards")
    assert (two.problems(), two("status", "--check").code) == ({"missing_file"}, 1)


def test_a_plan_that_was_cut_short_is_not_taken_for_finished_work(two):
    plan_of(Folder(two.out, "d"), range(4))
    lines = two.out / "d/plan.jsonl"
    lines.write_bytes(b"".join(lines.read_bytes().splitlines(keepends=True)[:2]))
    assert two.problems() == two.problems("--quarantine") == {"bad_plan"}
    assert "All good" not in two("validate").out
    for result in (two("status"), two("status", "--check")):
        assert (result.code, "plan" in result.err, result.out) == (1, True, "")


def test_a_deleted_plan_is_noticed_and_the_next_run_draws_it_again(project, server):
    project.prompts(questions(3)).run("--limit", 2)
    for path in project.out.glob("d/plan.json*"):
        path.unlink()
    assert (project.problems(), project("status", "--check").code) == ({"bad_plan"}, 1)
    project.run()
    project.assert_complete(3)
    assert len(asked(server)) == 3


@pytest.mark.parametrize("record", ["exclusions", "holdout"])
def test_a_damaged_record_of_what_must_not_be_trained_on_is_found(two, record):
    path = two.out / f"{record}.json"
    files.write_json(path, files.with_checksum({"exclusions": [], "prompts": [], "size": 1, "seed": 0}))
    assert two("validate").code == 0
    flip(path, 6)
    assert (two("validate").code, two.problems()) == (1, {f"bad_{record}"})
    assert two("validate", "--quarantine").code == 1
