"""`exclude`: evaluation prompts stay out of the plan and out of exports."""

import json

import pytest

from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.planning.exclusion import Exclusion, words_of
from pipeline.planning.plan import excluded_ids
from support import asked, questions, write_jsonl

LONG = (
    "A ferry leaves the north pier every twenty minutes and a second one leaves the south pier every half hour; "
    "when do they first cast off together after noon?"
)
MEDIUM, SHORT, CHINESE = "Name three uses of a carpenter's square.", "Why is ice slippery?", "海水为什么每天涨落两次？"
PREAMBLE = "Read the following question with care and then give your final answer on a line of its own."
EVALUATION = [
    {"turns": [LONG, "Can you explain that again, please?"]},
    *({"prompt": text} for text in (MEDIUM, SHORT, CHINESE)),
    *({"prompt": f"{PREAMBLE} What is {number} squared?"} for number in range(10)),
]


@pytest.fixture(scope="module")
def exclusion(tmp_path_factory):
    source = str(write_jsonl(tmp_path_factory.mktemp("exclude") / "eval.jsonl", EVALUATION))
    return Exclusion(Config(exclude=source).for_input(source))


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
    assert exclusion.match(user(*texts))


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
    assert exclusion.match(user(*texts)) is None


def test_ascii_text_gives_the_same_words_as_other_text():
    text = "x".join(map(chr, range(128)))
    assert [*words_of(text), "é"] == words_of(f"{text} é")


def test_count_is_taken_after_exclusion_and_each_file_is_named(project, server):
    write_jsonl(project.folder / "a.jsonl", questions(5))
    (project.folder / "b.txt").write_text("QUESTION  5\nQuestion 6")
    project.configure({"count": 10, "exclude": ["a.jsonl", "b.txt"]}).prompts(questions(17))
    assert 'for example: line 6 and line 1 of b.txt share "question 5"' in project.run("--dry-run").out
    said = project.run().err
    assert f"excluded 5: they match {project.folder / 'a.jsonl'}" in said
    assert f"excluded 2: they match {project.folder / 'b.txt'}" in said
    assert sorted(asked(server)) == sorted(row["prompt"] for row in questions(10, start=7))


def test_added_later_it_keeps_the_stored_rows_and_leaves_them_out_of_exports(project):
    project.prompts(questions(6)).run()
    write_jsonl(project.folder / "eval.jsonl", questions(2))
    project.configure({"exclude": "eval.jsonl"}).prompts(questions(5, start=1))  # Question 0 has left the source
    assert "2 excluded prompts were generated earlier" in project.run().err
    assert len(project.rows()) == 6
    assert project("export", "--format", "messages", "--to", project.folder / "export").code == 0
    exported = "".join(path.read_text() for path in (project.folder / "export").glob("*.jsonl"))
    assert [f'"Question {number}"' in exported for number in range(6)] == [False] * 2 + [True] * 4


def test_a_changed_file_or_a_damaged_list_is_noticed(project):
    write_jsonl(project.folder / "eval.jsonl", questions(1))
    project.configure({"exclude": "eval.jsonl"}).prompts(questions(6)).run("--plan-only")
    write_jsonl(project.folder / "eval.jsonl", questions(3))
    project.run("--plan-only")
    assert len(excluded_ids(project.out / "d")) == 3
    (project.out / "d/excluded.json").write_text("{")
    with pytest.raises(PipelineError, match="damaged"):
        excluded_ids(project.out / "d")
    project.run("--plan-only")
    assert len(excluded_ids(project.out / "d")) == 3
    project.configure().run("--plan-only")
    assert excluded_ids(project.out / "d") == set()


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
