import asyncio
import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from pipeline.core import files
from pipeline.core.config import PACKAGED, load_config
from pipeline.planning import plan
from pipeline.planning.child import ChildDied, in_child
from pipeline.store.gate import Gate
from support import ROOT, asked, questions, snapshot, weather


def numbers(server):
    return [int(text.split()[1]) for text in asked(server)]


def test_the_sample_is_seeded_and_spread_over_the_source(project):
    def sample(seed, rows):
        project.out = project.folder / f"out-{seed}-{rows[0]['prompt']}"
        project.configure({"count": 100, "seed": seed}).prompts(rows).run("--plan-only")
        return set(map(int, re.findall(r"Question (\d+)", (project.out / "d/plan.jsonl").read_text())))

    first = sample(0, questions(600))
    assert {number // 60 for number in first} == set(range(10))
    assert sample(0, questions(600)[::-1]) == first != sample(1, questions(600))


def test_count_is_of_usable_distinct_prompts(project):
    said = project.configure({"count": 8}).prompts([*questions(10) * 5, *[{"prompt": ""}] * 20]).run().err
    assert "8 prompts from 70 rows (40 duplicates dropped, 20 skipped)" in said
    project.assert_complete(8)


def test_a_higher_count_or_limit_generates_only_what_is_new(project, server):
    project.configure({"count": 10}).prompts(questions(100)).run("--limit", 4)
    project.run("--limit", 7)
    project.run("--limit", 2)
    assert project.status()["planned"] == 7
    project.configure({"count": 30, "seed": 5}).run()
    assert len(asked(server)) == 30
    project.assert_complete(30)


def test_adding_to_or_reordering_a_file_generates_only_what_is_new(project, server):
    project.prompts(questions(10)).run()
    project.prompts(questions(15)[::-1]).run()
    assert sorted(numbers(server)) == list(range(15))


@pytest.mark.slow
def test_a_longer_file_does_not_replace_a_finished_sample(project, server):
    project.configure({"count": 10}).prompts(questions(20)).run()
    project.prompts(questions(500)).run()
    assert len(asked(server)) == 10


def test_a_damaged_plan_is_drawn_again(project, server):
    project.prompts(questions(10)).run("--limit", 4)
    plan = project.out / "d/plan.jsonl"
    plan.write_text(plan.read_text().replace("Question", "Qeustion"))
    project.run()
    assert sorted(numbers(server)) == list(range(10))


def test_a_dry_run_needs_no_server_and_writes_nothing(project, dead_url):
    before = snapshot(project.prompts([*questions(5), {"other": 1}]).folder)
    headline, columns, skipped, *_, sample = project.run(
        "--dry-run", "--limit", 3, "--base-url", dead_url
    ).out.splitlines()
    assert headline == "d: 5 prompts from 6 rows (0 duplicates dropped, 1 skipped). 3 to generate."
    assert columns == "  columns read: prompt; ignored: none"
    assert "(line 6)" in skipped
    assert json.loads(sample.partition("request: ")[2])["chat_template_kwargs"]["thinking"] is True
    assert (snapshot(project.folder), project.out.exists()) == (before, False)


@pytest.mark.slow
def test_a_dry_run_prints_any_text_in_any_locale(project):
    child = project.prompts([{"prompt": "中"}]).start("--dry-run", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert "\\u4e2d" in child.communicate()[0]
    assert child.returncode == 0


@pytest.mark.slow
def test_a_source_that_fails_late_lets_the_planned_datasets_finish(project):
    (project.folder / "e.json").write_text(json.dumps(questions(100))[:-20])
    project.prompts(questions(500)).config.write_text("datasets: {d: {source: d.jsonl}, e: {source: e.json}}")
    assert "cut short" in project.run(code=2).err
    project.assert_complete(500)


def test_a_wrong_source_is_found_before_any_generation(project, server):
    project.prompts(questions(5)).config.write_text("datasets: {d: {source: d.jsonl}, e: {source: typo.jsonl}}")
    assert "typo.jsonl does not exist" in project.run(code=2).err
    assert not server.requests


def dataset_of(project):
    return load_config(project.config).datasets["d"]


def test_the_plans_lines_order_and_key_are_those_of_the_first_release(project):
    rows = [*questions(8), weather("Oslo", "Lima", then="Thanks.")]
    for turns, digest in (("all", "1b111fd7399fc6ab"), ("random", "709970d2fb605547")):
        project.configure({"turns": turns, "seed": 3}).prompts(rows).run("--plan-only")
        frozen = plan.read_plan(project.out / "d")
        assert frozen.xxh3 == digest
        unset = dict.fromkeys(("subset", "revision", "format", "column"))
        expected = {"source": "d.jsonl", "split": "train", "turns": turns, "seed": 3, "drop_system": False}
        assert frozen.settings == unset | expected


def test_a_first_release_plan_of_sharegpt_stays_although_the_config_now_names_its_file(tmp_path):
    shipped = load_config(PACKAGED).datasets["B7_sharegpt"]
    plan.freeze(tmp_path, shipped.model_copy(update={"data_files": ()}), [b"{}\n"], dict)
    assert not plan.current_plan(tmp_path, shipped, Gate())
    header = files.read_checked(tmp_path / "plan.json")
    first_fields = ("settings", "files", "size", "planned", "whole_source", "has_tools", "xxh3", "census")
    files.write_json(tmp_path / "plan.json", files.with_checksum({name: header[name] for name in first_fields}))
    assert plan.changes(tmp_path, shipped, Gate()) == []
    plan.ask_for(tmp_path, shipped, None)
    assert plan.current_plan(tmp_path, shipped, Gate())
    assert not plan.current_plan(tmp_path, shipped.model_copy(update={"data_files": ("other.json",)}), Gate())


def test_each_change_since_the_last_run_is_told_with_what_follows(project):
    project.configure({"count": 5}).prompts(questions(9)).run("--plan-only")

    def told(**keys):
        return " ".join(plan.changes(project.out / "d", dataset_of(project.configure({"count": 5, **keys})), Gate()))

    assert told() == ""
    assert "`seed` was 0 and is now 1. The plan is drawn again" in told(seed=1)
    assert "`template` was not set and is now '{prompt}!'" in told(template="{prompt}!")
    assert "`count` was 5 and is now 7. The source is read again" in told(count=7)
    assert "`count` was 5 and is now 2. Prompts beyond it" in told(count=2)
    assert "`samples` was 1 and is now 3. Only the added samples" in told(samples=3)
    project.prompts(questions(10))
    assert "the source's files have changed" in told()


def test_samples_multiply_what_counts_as_planned(project):
    project.configure({"samples": 2}).prompts(questions(5)).run("--plan-only", "--limit", 2)
    first, again, *rest = plan.planned_ids(project.out / "d")
    assert (again, len(rest)) == (f"{first}.1", 2)


def test_a_dry_run_counts_conversations_and_shows_the_variants(project):
    variants = [{"share": 0.5, "generation": {"reasoning": "none"}}]
    said = project.configure({"samples": 3, "variants": variants}).prompts(questions(40)).run("--dry-run").out
    assert "120 conversations (3 for each prompt) to generate." in said
    rest = re.search(r"no variant: (\d+) prompts, reasoning required", said)[1]
    assert f"variant 1 (share 0.5): {40 - int(rest)} prompts, reasoning none" in said


SCRIPT = """
import multiprocessing, sys
from pipeline.run import main
print("the script ran", flush=True)
with multiprocessing.get_context("fork").Pool(1) as pool:
    codes = [pool.apply(main, [sys.argv[1:]])]
sys.exit(max(*codes, main([*sys.argv[1:], "--out", "second"])))
"""


@pytest.mark.slow
def test_planning_works_from_a_script_with_no_main_guard_and_from_a_pool(project):
    (project.folder / "scripts").mkdir()
    (script := project.folder / "scripts/mine.py").write_text(SCRIPT)
    (project.folder / "pipeline.py").write_text("print('the script ran')")  # in the current folder
    line = [sys.executable, script, *project.prompts(questions(3)).flags("--plan-only")]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(line, capture_output=True, text=True, cwd=project.folder, env=environment, check=False)
    assert (done.returncode, done.stdout.count("the script ran")) == (0, 1), done.stderr
    assert done.stderr.count("3 prompts from 3 rows") == 2


@pytest.mark.slow
def test_a_child_may_print_and_its_death_is_an_error():
    async def received():
        values = []
        with pytest.raises(ChildDied):
            async for value in in_child(print_then_die):
                values.append(value)
        return values

    assert asyncio.run(received()) == ["before"]


def print_then_die():
    print("not a message", flush=True)
    yield "before"
    os._exit(9)


@pytest.mark.slow
def test_the_planner_ends_when_its_parent_is_killed(project):
    os.mkfifo(project.source)
    parent = project.start("--plan-only")
    with project.source.open("w"):  # this returns once a child has opened the other end, where it then waits
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
        parent.communicate()  # this returns once no child holds the parent's output
    assert children


@pytest.mark.slow
def test_planning_goes_on_after_the_launcher_of_its_children_was_killed(project):
    project.prompts(questions(2)).run("--plan-only")
    for launcher in psutil.Process().children():
        if "pipeline.planning.child" in launcher.cmdline():
            launcher.kill()
            launcher.wait()
    assert "3 prompts from 3 rows" in project.prompts(questions(3)).run("--plan-only").err
