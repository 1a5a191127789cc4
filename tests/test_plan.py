import json
import os

from support import asked, questions, snapshot


def numbers(server):
    return [int(text.split()[1]) for text in asked(server)]


def test_the_sample_is_seeded_and_spread_over_the_source(project, server):
    project.configure({"count": 100}).prompts(questions(2000)).run()
    first = set(numbers(server))
    assert {number // 200 for number in first} == set(range(10))
    for seed, same in ((0, True), (1, False)):
        server.bodies.clear()
        project.out = project.folder / f"seed-{seed}"
        project.configure({"count": 100, "seed": seed}).prompts(questions(2000)[::-1]).run()
        assert (set(numbers(server)) == first) == same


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
    headline, skipped, sample = project.run("--dry-run", "--limit", 3, "--base-url", dead_url).out.splitlines()
    assert headline == "d: 5 prompts from 6 rows (0 duplicates dropped, 1 skipped). 3 to generate."
    assert "(line 6)" in skipped
    assert json.loads(sample.partition("request: ")[2])["chat_template_kwargs"]["thinking"] is True
    assert (snapshot(project.folder), project.out.exists()) == (before, False)


def test_a_dry_run_prints_any_text_in_any_locale(project):
    child = project.prompts([{"prompt": "中"}]).start("--dry-run", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert "\\u4e2d" in child.communicate()[0]
    assert child.returncode == 0


def test_a_source_that_fails_late_lets_the_planned_datasets_finish(project):
    (project.folder / "e.json").write_text(json.dumps(questions(100))[:-20])
    project.prompts(questions(500)).config.write_text("datasets: {d: {source: d.jsonl}, e: {source: e.json}}")
    assert "cut short" in project.run(code=2).err
    project.assert_complete(500)


def test_a_wrong_source_is_found_before_any_generation(project, server):
    project.prompts(questions(5)).config.write_text("datasets: {d: {source: d.jsonl}, e: {source: typo.jsonl}}")
    assert "typo.jsonl does not exist" in project.run(code=2).err
    assert not server.requests
