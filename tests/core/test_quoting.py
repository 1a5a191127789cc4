import json
from dataclasses import replace

import pytest
from storing import row, store

from pipeline.store.layout import Folder
from support import command

MOJIBAKE = "\ufffd" * 10


@pytest.mark.parametrize(("question", "code"), [(f"What is {MOJIBAKE}?", 0), ("What is this?", 1)])
def test_validate_lets_a_stored_reply_quote_an_earlier_turn_of_its_prompt(tmp_path, question, code):
    first, second = row(0, ending=None), row(0, turn=1)
    first = replace(first, new_messages=json.dumps([{"role": "user", "content": question}]))
    second = replace(second, completion=replace(second.completion, content=f"{MOJIBAKE} is mojibake."))
    store(Folder(tmp_path, "d"), [first, second])
    assert command("validate", "--out", tmp_path).code == code
