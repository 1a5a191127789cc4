"""A key or a password is neither sent, nor trained on, nor shown, unless the user opts in."""

import json
import random
import string
from dataclasses import replace

import pytest
import storing
from exporting import add_rows, arrow_rows, export, left_out, stored_rows

import pipeline
from pipeline.store.gate import Barred
from pipeline.store.layout import Folder
from support import WEATHER, asked, questions, weather

KEY = "ghp_" + "".join(random.Random(0).choices(string.ascii_letters + string.digits, k=36))


def with_key_in_result():
    row = weather("Oslo")
    row["messages"][2]["content"] = f"Signed in with {KEY}"
    return row


PLACES = {
    "a prompt": {"prompt": f"Question 9: why is {KEY} refused?"},
    "a later turn": {"turns": ["Question 9", f"Use\n{KEY}"]},
    "a system message": {"system": f"Your token is {KEY}.", "prompt": "Question 9"},
    "a tool": {"prompt": "Question 9", "tools": [{**WEATHER, "description": f"Send {KEY} as the token."}]},
    "a tool result": with_key_in_result(),
}


def files_with_key(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("place", storing.first_quick(reversed(PLACES), 2))
def test_a_prompt_with_a_key_is_skipped_and_counted(project, server, place):
    said = project.prompts([*questions(2), PLACES[place]]).run().text
    assert "skipped 1: it seems to hold a key or a password" in said
    assert (KEY in json.dumps(server.bodies), KEY in said, files_with_key(project.out)) == (False, False, [])
    project.assert_complete(2)


@pytest.mark.parametrize("column", storing.first_quick(["tool_calls", "reasoning", "content"]))
def test_a_key_in_a_reply_keeps_its_conversation_out_of_views_and_exports(project, column):
    project.prompts(questions(2)).run()
    plain = stored_rows(project, "d")[0]
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": json.dumps({"note": f"a\n{KEY}"})}}
    text = json.dumps([call]) if column == "tool_calls" else f"I found {KEY} in the file."
    add_rows(project, "d", [replace(plain, sample=1, completion=replace(plain.completion, **{column: text}))])
    assert len(project.rows()) == len(storing.viewed(project.out / "d")) == 2
    assert (project("validate").code, len(list(pipeline.open(project.out).conversations()))) == (0, 3)
    assert left_out(export(project, "set")) == {Barred.SECRET: 1}

    shown = project("show", f"{plain.prompt_id}.1").out
    assert project("report", "--to", project.folder / "report.html").code == 0
    for page in (shown, (project.folder / "report.html").read_text()):
        assert ("[secret]" in page, KEY in page) == (True, False)


def test_keep_secrets_opts_in_for_each_command(project, server):
    project.prompts([*questions(2), PLACES["a prompt"]]).run()
    assert "--keep-secrets has been turned on" in project.run("--keep-secrets").err
    assert (len(asked(server)), len(project.rows())) == (3, 2)
    assert left_out(export(project, "default")) == {Barred.SECRET: 1}
    export(project, "flag", "--keep-secrets")
    project.configure({"keep_secrets": True})
    export(project, "config")
    assert len(arrow_rows(project.folder / "flag")) == len(arrow_rows(project.folder / "config")) == 3
    assert KEY not in project("remove", "--matching", "refused").text


def test_a_frozen_plan_loses_its_prompts_with_keys_although_the_source_is_gone(project, server):
    project.prompts([*questions(2), PLACES["a prompt"]]).run("--keep-secrets", "--plan-only")
    project.source.unlink()
    assert "2 to generate" in project.run("--dry-run").out
    assert "1 planned prompts are skipped: they seem to hold a key" in project.run().err
    assert (sorted(asked(server)), files_with_key(project.out)) == (["Question 0", "Question 1"], [])
    project.assert_complete(2)


def test_a_reopened_conversation_that_gains_a_key_leaves_the_views(tmp_path):
    folder = Folder(tmp_path / "out", "d")
    storing.store(folder, [storing.row(0, ending="turn_failed"), storing.row(1)])
    later = storing.row(0, turn=1)

    async def add_a_turn(writer):
        writer.reopen([storing.row(0, ending="turn_failed")])
        await writer.add(replace(later, completion=replace(later.completion, content=f"It is {KEY}.")))

    storing.write(folder, add_a_turn)
    assert [row["prompt_id"] for row in storing.viewed(folder.out)] == [storing.name(1)]
    assert sorted(len(one["generated"]) for one in pipeline.open(folder.out).conversations()) == [1, 2]


def test_a_key_in_extra_body_reaches_neither_the_log_nor_an_export(project):
    project.prompts(questions(2)).run()
    project.configure(extra_body={"top_k": 20, "api_key": "hunter2", "user": KEY, "lora_path": "/private/lora"})
    said = project.prompts(questions(6)).run("--dry-run").text + project.run().text
    export(project, "set", "--holdout", 3)
    card, held_out = ((project.folder / "set" / name).read_text() for name in ("README.md", "holdout.jsonl"))
    for text in (said, card, held_out):
        assert ("top_k" in text, "hunter2" in text, KEY in text) == (True, False, False)
    assert "/private" not in card


def test_a_sample_is_filled_without_keys_and_counts_the_same_in_any_order_of_rows(project):
    rows = [*questions(40), *({"prompt": f"Question {number} about {KEY}"} for number in range(40))]
    project.configure({"count": 5})
    said = [project.prompts(order).run("--dry-run").out.splitlines()[0] for order in (rows, rows[::-1])]
    assert said[0] == said[1]
    assert ("5 prompts from 80 rows" in said[0], " 0 skipped" in said[0]) == (True, False)
    project.run("--plan-only")
    assert files_with_key(project.out) == []
