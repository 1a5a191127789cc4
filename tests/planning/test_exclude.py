"""`exclude`: evaluation prompts stay out of the plan, the views and exports, until --forget-excludes."""

import json
from pathlib import Path

import pytest
import storing
from exporting import arrow_rows, export, generated, left_out

import pipeline
from pipeline.core.sameness import conversation_key, words_of
from pipeline.rules.overlap import Index, Matcher
from pipeline.sources.evaluation import evaluation_texts
from pipeline.store.gate import Barred
from pipeline.store.layout import Folder
from support import Project, asked, command, questions, write_jsonl

LONG = (
    "A ferry leaves the north pier every twenty minutes and a second one leaves the south pier every half hour; "
    "when do they first cast off together after noon?"
)
MEDIUM, SHORT, CHINESE = "Name three uses of a carpenter's square.", "Why is ice slippery?", "海水为什么每天涨落两次？"
NOWHERE = "http://127.0.0.1:1"  # for runs that have nothing to generate
PREAMBLE = "Read the following question with care and then give your final answer on a line of its own."
EVALUATION = [
    {"turns": [LONG, "Can you explain that again, please?"]},
    *({"prompt": text} for text in (MEDIUM, SHORT, CHINESE)),
    *({"prompt": f"{PREAMBLE} What is {number} squared?"} for number in range(10)),
]


@pytest.fixture(scope="module")
def exclusion(tmp_path_factory):
    source = str(write_jsonl(tmp_path_factory.mktemp("exclude") / "eval.jsonl", EVALUATION))
    return Matcher([Index.of(evaluation_texts(source))])


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


@pytest.mark.parametrize(
    "texts",
    [
        [LONG],
        [LONG.upper().replace(" ", " \n\u00a0")],
        [f"Help! {LONG} Thanks."],
        ["Hello", LONG[20:130]],
        [f"Quiz: {MEDIUM.replace(chr(39), '’')} Go."],
        [f"  {SHORT.lower()[:-1]}"],
        [f"请问{CHINESE}谢谢"],
        [f"Now: {PREAMBLE} What is 7 squared?"],
    ],
)
def test_an_evaluation_prompt_is_found_however_it_is_planted(exclusion, texts):
    assert exclusion.find(user(*texts))


@pytest.mark.parametrize(
    "texts",
    [
        [LONG[:50]],
        ["Name three uses of a carpenter's pencil."],
        [f"{SHORT} And why is snow not?"],
        ["What is a tide?", "Can you explain that again, please?"],
        [f"{PREAMBLE} Who built the pier?"],
        ["???"],
    ],
)
def test_stock_phrases_and_short_overlaps_remove_nothing(exclusion, texts):
    assert exclusion.find(user(*texts)) is None


def test_ascii_text_gives_the_same_words_as_other_text():
    text = "x".join(map(chr, range(128)))
    assert [*words_of(text), "é".encode()] == words_of(f"{text} é")


def test_a_question_with_several_variants_in_the_evaluation_set_is_no_boilerplate():
    variants = [LONG, *(f"{LONG} Give {number} reasons." for number in range(4))]
    assert Matcher([Index.of((f"line {n}", [text]) for n, text in enumerate(variants))]).find(user(f"Help! {LONG} Ta."))


def test_the_hashes_that_out_stores_never_change():
    index = Index.of([("line 1", [LONG])])
    pinned = (4246857119127056295, 16014696712892193519, 58602994466984875, "aaf20b05bf7b3523")
    assert (index.wholes[0], index.openings[0], index.ngrams[0], conversation_key(user(LONG, CHINESE))) == pinned


def test_count_is_taken_after_exclusion_and_each_file_is_named(project, server):
    write_jsonl(project.folder / "a.jsonl", questions(5))
    (project.folder / "b.txt").write_text("QUESTION  5\nQuestion 6")
    project.configure({"count": 10, "exclude": ["a.jsonl", "b.txt"]}).prompts(questions(17))
    assert 'for example: line 6 and line 1 of b.txt share "question 5"' in project.run("--dry-run").out
    said = project.run().err
    assert f"excluded 5: they match {project.folder / 'a.jsonl'}" in said
    assert f"excluded 2: they match {project.folder / 'b.txt'}" in said
    assert sorted(asked(server)) == sorted(row["prompt"] for row in questions(10, start=7))


def visible(project):
    """The numbers of the questions that a trainer finds in OUT."""
    return sorted(int(json.loads(row["new_messages"])[0]["content"].split()[1]) for row in project.rows())


def evaluation(project, name, *numbers):
    return write_jsonl(project.folder / name, [{"prompt": f"Question {number}"} for number in numbers])


def test_rows_that_are_excluded_later_move_unchanged_out_of_the_views_and_stay_readable(project):
    project.prompts(questions(6)).run()
    before, conversations = project.rows(), list(pipeline.open(project.out).conversations())
    evaluation(project, "eval.jsonl", 0, 1)
    project.configure({"exclude": "eval.jsonl"}).prompts(questions(5, start=1))  # Question 0 has left the source
    assert "2 stored conversations are excluded or hold a secret" in project.run().err
    assert (visible(project), len(storing.viewed(project.out / "d"))) == ([2, 3, 4, 5], 4)
    assert all(row in before for row in project.rows())
    assert sorted(map(str, pipeline.open(project.out).conversations())) == sorted(map(str, conversations))
    assert "Checked 6 rows" in project("validate").out
    assert project("show", "--matching", "Question 1").out.count("===") == 1
    assert left_out(export(project, "set")) == {Barred.EXCLUDED: 2}


def test_exclusions_last_and_add_up_until_they_are_forgotten(project, server):
    project.configure({"count": 6}).prompts(questions(6)).run()
    project.prompts(questions(7)).run("--exclude", evaluation(project, "a.jsonl", 0))
    (project.folder / "a.jsonl").unlink()
    assert "still excludes the prompts of" in project.run("--exclude", evaluation(project, "b.jsonl", 1)).err
    project.run()
    assert visible(project) == [2, 3, 4, 5, 6]
    assert not any(b"Question" in path.read_bytes() for path in project.out.glob("*.json"))

    server.bodies.clear()
    assert "0 to generate" in project.run("--forget-excludes", "--dry-run").out
    project.run("--forget-excludes", "--exclude", project.folder / "b.jsonl")
    assert visible(project) == [0, 2, 3, 4, 5, 6]
    project.run("--forget-excludes")
    assert (visible(project), asked(server), project.status()["superseded"]) == (list(range(7)), [], 0)
    assert (left_out(export(project, "set")), project("validate").code) == ({}, 0)


@pytest.mark.parametrize("way", ["flag", pytest.param("config", marks=pytest.mark.slow)])
def test_an_exclusion_that_export_is_given_lasts_and_stops_pending_prompts_without_the_source(project, server, way):
    project.prompts(questions(6)).run("--limit", 3)
    stored, file = visible(project), project.folder / "eval.jsonl"
    pending = sorted(set(range(6)) - set(stored))
    evaluation(project, "eval.jsonl", stored[0], pending[0])
    project.configure({"exclude": "eval.jsonl"} if way == "config" else {})
    assert left_out(export(project, "set", *(["--exclude", file] if way == "flag" else []))) == {Barred.EXCLUDED: 1}
    assert visible(project) == stored[1:]
    project.configure().source.unlink()
    project.run()
    assert (visible(project), len(asked(server))) == (sorted(stored[1:] + pending[1:]), 5)
    assert (project.status()["pending"], project.status()["superseded"], project("validate").code) == (0, 0, 0)


@pytest.mark.slow
def test_an_exclusion_applies_to_the_other_datasets_of_out(tmp_path):
    project = generated(tmp_path, {"a": questions(3), "b": [{"system": "Hi.", **row} for row in questions(3)]})
    project.run(
        "--dataset", "a", "--exclude", evaluation(project, "eval.jsonl", 0), "--plan-only", "--base-url", NOWHERE
    )
    assert [len(storing.viewed(project.out / name)) for name in "ab"] == [2, 2]
    export(project, "set")
    assert len(arrow_rows(tmp_path / "set")) == 4


@pytest.mark.slow
def test_a_changed_file_adds_to_what_it_excluded_before(project):
    evaluation(project, "eval.jsonl", 0)
    project.configure({"exclude": "eval.jsonl"}).prompts(questions(4)).run("--plan-only")
    evaluation(project, "eval.jsonl", 1)
    project.run()
    assert visible(project) == [2, 3]


@pytest.mark.parametrize(
    "damage", [lambda path: path.write_text("{"), pytest.param(Path.unlink, marks=pytest.mark.slow)]
)
def test_a_lost_record_of_the_exclusions_stops_run_and_export_and_its_cure_works(project, damage):
    project.prompts(questions(3)).run()
    project.run("--exclude", evaluation(project, "eval.jsonl", 0))
    damage(project.out / "exclusions.json")
    for result in (project.run(code=1), export(project, "set", code=1)):
        assert "exclusions.json is damaged or missing" in result.err
    project.run("--plan-only", "--forget-excludes", "--exclude", project.folder / "eval.jsonl")
    assert left_out(export(project, "set")) == {Barred.EXCLUDED: 1}


@pytest.mark.slow
def test_a_kill_at_any_write_of_the_move_loses_no_row_and_stores_none_twice(tmp_path, monkeypatch):
    project = generated(tmp_path, {"d": questions(4)})
    file = evaluation(project, "eval.jsonl", 0, 1)
    with storing.kills(project.out, monkeypatch) as copies:
        export(project, "set", "--exclude", file)
    for out, _ in copies[::2]:
        killed = Project(tmp_path)
        killed.out = out
        assert len(list(pipeline.open(out).conversations())) == 4
        assert command("run", *killed.flags("--exclude", file, "--base-url", NOWHERE)).code == 0
        assert (visible(killed), killed("validate").code, len(Folder(out, "d").sealed())) == ([2, 3], 0, 2)


@pytest.mark.slow
def test_an_exclusion_that_format_2_recorded_lasts_although_its_file_is_gone(project, server):
    old = storing.copy_of_fixture("format2", project)
    (excluded,) = json.loads((old.out / "chat/excluded.json").read_text())["prompt_ids"]
    (old.folder / "eval.jsonl").unlink()
    old.config.write_text("".join(line for line in old.config.read_text().splitlines(True) if "exclude" not in line))
    assert left_out(export(old, "set", "--keep-superseded"))[Barred.EXCLUDED] == 2
    old.run()
    assert excluded not in {row["prompt_id"] for row in old.rows()}
    assert left_out(export(old, "again", "--keep-superseded"))[Barred.EXCLUDED] == 2
    old.run("--forget-excludes")
    assert excluded in {row["prompt_id"] for row in old.rows()}


@pytest.mark.parametrize(("name", "said"), [("typo.jsonl", "does not exist"), ("eval.jsonl", "file of --exclude")])
def test_an_exclude_file_that_cannot_be_read_stops_the_dataset(project, server, name, said):
    write_jsonl(project.folder / "eval.jsonl", [{"title": "Question 1"}])
    assert said in project.configure({"exclude": name}).prompts(questions(3)).run(code=2).err
    assert not asked(server)


def test_a_dataset_may_be_excluded_whole(project, server):
    project.configure({"exclude": "d.jsonl"}).prompts(questions(3))
    assert "0 to generate" in project.run("--dry-run").out
    assert "3 excluded" in project.run().err
    assert not asked(server)


def test_two_datasets_that_share_prompts_are_named(project):
    write_jsonl(project.folder / "e.jsonl", questions(5, start=3))
    datasets = {name: {"source": f"{name}.jsonl"} for name in "de"}
    project.prompts(questions(5)).config.write_text(json.dumps({"datasets": datasets}))
    assert "2 of its prompts are also in d" in project.run("--dry-run").out
    assert project.run("--plan-only").err.count("2 of its prompts are also in") == 1
