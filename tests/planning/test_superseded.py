"""Stored conversations whose prompt has left the plan."""

import pytest
from storing import name, plan_of, row, store

from pipeline.core import files
from pipeline.core.config import load_config
from pipeline.core.errors import PipelineError
from pipeline.planning.sampling import read_prompts
from pipeline.planning.superseded import superseded_ids
from pipeline.sources.census import Census
from pipeline.store.layout import Folder
from support import asked, dialogues, weather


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


def test_fixing_a_typo_in_the_system_prompt_is_seen_before_anything_is_spent(project, server):
    project.configure({"system": "Be helpfull."}).prompts(dialogues(3)).run()
    project.configure({"system": "Be helpful."})
    warning = "3 prompts are new, and 3 stored conversations (6 rows) are superseded"
    assert warning in project.run("--dry-run").out
    said = project.run().err
    assert said.index("`system` has changed") < said.index(warning) < said.index(" is well")
    assert (project.status()["done"], project.status()["superseded"]) == (6, 3)
    assert "d superseded: 3 stored conversations" in project("status").out
    shown = project("show", "--superseded").out
    assert (shown.count("Be helpfull."), shown.count("Be helpful.")) == (3, 0)

    assert project("remove", "--superseded", "--yes").code == 0
    assert not any(b"helpfull" in path.read_bytes() for path in project.out.rglob("*") if path.is_file())
    project.assert_complete(6)
    server.bodies.clear()
    project.configure({"system": "Be very helpful."}).run()  # the user's messages were not what was removed
    assert len(asked(server)) == 6


def test_lowering_count_supersedes_nothing_although_the_plan_is_drawn_again(project, server):
    project.configure({"count": 8}).prompts(dialogues(10, turns=1)).run()
    project.configure({"count": 2}).prompts(dialogues(20, turns=1)).run()
    assert (project.status()["done"], project.status()["superseded"], len(asked(server))) == (8, 0, 8)
    assert project("export", "--to", project.folder / "set").code == 0


def test_a_plan_is_drawn_again_after_its_reader_was_corrected_unless_its_source_is_gone(project, server):
    project.prompts(dialogues(2, turns=1)).run("--plan-only")
    header = files.read_checked(project.out / "d/plan.json")
    del header["census"]["readers"]  # as in a plan of an earlier release
    files.write_json(project.out / "d/plan.json", files.with_checksum(header))
    moved = project.source.rename(project.folder / "elsewhere.jsonl")
    assert "Reading" not in project.run().err
    moved.rename(project.source)
    said = project.run().err
    assert ("an earlier release misread" in said, "0 prompts are new" in said, len(asked(server))) == (True, True, 2)
    assert "Reading" not in project.run().err


def test_the_system_key_gives_the_prompts_that_the_same_message_in_the_source_would(project):
    def prompts(in_source, keys):
        rows = [weather("Oslo", then="Thanks."), {"messages": [{"role": "user", "content": "Hi"}]}]
        project.configure(keys).prompts([{**one, "system": in_source} for one in rows])
        return [one.prompt for _, one in read_prompts(load_config(project.config).datasets["d"], Census(), None)]

    assert prompts("Theirs.", {"system": "Ours."}) == prompts("Ours.", {}) != prompts("Theirs.", {})
