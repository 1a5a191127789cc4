"""A run exits 0 only if all its work is in OUT."""

import pytest

from pipeline.run import runner
from pipeline.store.settings import read_settings
from support import command, questions, write_jsonl


def before_the_run_ends(monkeypatch, action):
    run = runner._Run.run

    async def run_and_act(self):
        await run(self)
        monkeypatch.setattr(runner._Run, "run", run)
        await runner.asyncio.to_thread(action)

    monkeypatch.setattr(runner._Run, "run", run_and_act)


def test_shards_that_are_deleted_during_a_run_are_missed(project, monkeypatch):
    before_the_run_ends(monkeypatch, lambda: [path.unlink() for path in project.out.glob("d/shards/*00001.*")])
    assert "4 conversations of d are not in" in project.prompts(questions(8)).run("--shard-rows", 4, code=1).err
    project.run()
    project.assert_complete(8)


@pytest.mark.parametrize(("change", "said"), [("source", "added prompts"), ("config", "same config and flags")])
def test_a_plan_that_another_rank_draws_again_is_noticed(project, monkeypatch, change, said):
    def start_the_other_rank():
        project.prompts(questions(16)) if change == "source" else project.configure({"system": "Be brief."})
        assert command("run", *project.flags("--rank", 1, "--world-size", 2, "--plan-only")).code == 0

    before_the_run_ends(monkeypatch, start_the_other_rank)
    assert said in project.prompts(questions(4)).run("--rank", 0, "--world-size", 2, code=1).err


def test_a_run_of_another_dataset_does_not_make_out_forget_an_unmounted_one(project):
    project.prompts(questions(2)).run()
    (project.out / "d").rename(project.folder / "disk")
    project.run("--input", write_jsonl(project.folder / "e.jsonl", questions(1)), "--plan-only")
    assert "d" in read_settings(project.out).datasets
