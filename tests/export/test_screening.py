"""An export applies the gate to every part of a stored row, with what each of its OUTs remembers."""

import json
from dataclasses import replace

import storing
from exporting import KEY, add_rows, arrow_rows, by_hand, export, left_out

from pipeline.store.gate import Barred
from support import WEATHER, questions, write_jsonl


def test_a_key_in_a_stored_tool_keeps_its_conversation_out_of_the_export(tmp_path):
    project = by_hand(tmp_path, "m")
    tools = json.dumps([{"type": "function", "function": {**WEATHER, "description": f"Send {KEY} as the token."}}])
    row = storing.row(9)
    add_rows(project, "d", [replace(row, completion=replace(row.completion, tools=tools))])
    assert left_out(export(project, "set")) == {Barred.SECRET: 1}


def test_what_one_out_excludes_is_left_out_of_the_others(tmp_path_factory):
    first, second = (by_hand(tmp_path_factory.mktemp("out"), "m") for _ in range(2))
    export(second, "set", "--exclude", write_jsonl(second.folder / "eval.jsonl", questions(1)))
    export(first, "merged", "--out", second.out)
    assert {row["prompt_id"] for row in arrow_rows(first.folder / "merged")} == set(map(storing.name, range(1, 6)))
