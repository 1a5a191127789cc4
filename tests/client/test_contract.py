"""The same promises on the stand-in and on real SGLang."""

import asyncio
import json
import subprocess
import sys

import pytest

from lab import real
from lab.standin import language
from lab.standin.server import StandIn
from pipeline.client.connection import Connection
from pipeline.client.load import Load
from support import Project, command, questions, weather

KINDS = ["stand-in", pytest.param("real", marks=pytest.mark.slow)]
SHARED_KINDS = ["stand-in", pytest.param("real", marks=[pytest.mark.slow, pytest.mark.xdist_group("sglang")])]


@pytest.fixture(params=SHARED_KINDS)
def served(request, tmp_path):
    """A project at temperature 0, and its server's way from ids to text."""
    if request.param == "real":
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(real.toy_model() / "tokenizer.json"))
        project = Project(tmp_path, request.getfixturevalue("sglang"))
        yield project.configure(temperature=0), lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
    else:
        with StandIn(context=4096) as server:
            yield Project(tmp_path, server.url).configure(temperature=0), language.decode


def under_the_mask(row, decode, mask=1):
    return decode([token for token, bit in zip(row["input_ids"], row["loss_mask"], strict=True) if bit == mask])


def test_the_mask_covers_the_reasoning_the_answer_and_the_stop_token(served):
    project, decode = served
    project.prompts([{"prompt": "What is 2 plus 3?"}, {"prompt": "Say cat."}]).run()
    project.assert_complete(2)
    for row in project.rows():
        assert under_the_mask(row, decode) == f"{row['reasoning']}</think>{row['content']}<|im_end|>"
        assert under_the_mask(row, decode, 0).endswith("<think>")
        assert (
            decode(row["input_ids"][row["prompt_tokens"] :][: row["reasoning_tokens"]]) == row["reasoning"] + "</think>"
        )
        assert row["seq_len"] == len(row["input_ids"])


@pytest.mark.parametrize("cities", [pytest.param(["Oslo"], marks=pytest.mark.slow), ["Paris", "Lima"]])
def test_a_tool_call_gets_its_recorded_result_and_the_next_turn_is_generated(served, cities):
    project, decode = served
    project.prompts([weather(*cities, then="What is 2 plus 3?")]).run()
    call, answer, last = project.rows()
    calls = json.loads(call["tool_calls"])
    assert [json.loads(made["function"]["arguments"])["city"] for made in calls] == cities
    assert [(m["tool_call_id"], m["content"]) for m in json.loads(answer["new_messages"])] == [
        (f"functions.get_weather:{n}", f"{city}: 4") for n, city in enumerate(cities)
    ]
    assert f"{cities[-1]}: 4" in under_the_mask(answer, decode, 0)
    assert under_the_mask(call, decode).endswith("<|tool_calls_section_end|><|im_end|>")
    assert "the source's answer" not in under_the_mask(last, decode, 0)
    assert [(row["finish_reason"], row["ending"]) for row in (call, last)] == [
        ("tool_calls", None),
        ("stop", "complete"),
    ]


def test_a_truncated_reply_is_kept_with_no_stop_token(served):
    project, decode = served
    assert "truncated    1 rows" in project.prompts([{"prompt": "What is 2 plus 3?"}]).run("--max-tokens", 4).out
    (row,) = project.rows()
    assert (row["finish_reason"], row["content"], sum(row["loss_mask"])) == ("length", "", 4)
    assert under_the_mask(row, decode) == row["reasoning"]


def test_a_loop_is_tried_again_then_rejected(served):
    project, _ = served
    result = project.prompts([{"prompt": "Think forever."}, {"prompt": "Say cat."}]).run("--max-tokens", 250)
    assert "retried      1 (loop 1)" in result.out
    (reject,) = project.rejects()
    assert (reject["reason"], reject["last_message"]) == ("loop", "Think forever.")
    assert " wait wait wait" in reject["reasoning"]


def test_max_tokens_is_fitted_to_the_context_and_a_longer_prompt_is_rejected(served):
    project, _ = served
    project.prompts([{"prompt": "What is 2 plus 3?"}, {"prompt": "~" * 5000}]).run("--max-tokens", 16384)
    assert (project.status()["done"], project.status()["reasons"]) == (1, {"prompt_too_long": 1})


def test_reasoning_none_turns_thinking_off(served):
    project, decode = served
    project.configure(temperature=0, reasoning="none").prompts([{"prompt": "What is 2 plus 3?"}]).run()
    (row,) = project.rows()
    assert (row["reasoning"], row["reasoning_tokens"]) == ("", 0)
    assert under_the_mask(row, decode, 0).endswith("<think></think>")
    assert project("validate").code == 0


def test_the_load_endpoint_gives_the_size_of_the_kv_pool(served):
    async def load():
        connection = Connection(served[0].url)
        try:
            return Load.parse(await connection.get("/v1/loads"))
        finally:
            await connection.close()

    assert asyncio.run(load()).kv_tokens >= 65536


@pytest.mark.slow
def test_a_dataset_opens_without_torch(served):
    project, _ = served
    project.prompts([{"prompt": "What is 2 plus 3?"}]).run()
    script = "import sys, datasets; print(datasets.load_from_disk(sys.argv[1])[0]['content'], 'torch' in sys.modules)"
    opened = subprocess.run([sys.executable, "-c", script, project.out / "d"], capture_output=True, text=True)
    (row,) = project.rows()
    assert opened.stdout == f"{row['content']} False\n", opened.stderr


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("flags", "fault", "seen"),
    [
        ((), "no_parser", "has no reasoning parser"),
        (("--reasoning-parser", "kimi"), "wrong_parser", "wrong reasoning parser (kimi)"),
    ],
)
def test_a_server_that_loses_the_reasoning_is_refused_within_8_requests(
    tmp_path, monkeypatch, kind, flags, fault, seen
):
    sent, answer = [], Connection._as_failures
    monkeypatch.setattr(Connection, "_as_failures", lambda *arguments: sent.append(1) or answer(*arguments))
    with real.sglang(*flags) if kind == "real" else StandIn(faults={fault, "no_tool_parser"}) as server:
        project = Project(tmp_path, getattr(server, "url", server))
        result = project.prompts([{**row, "tools": weather()["tools"]} for row in questions(1000)]).run(code=3)
        assert 0 < len(sent) <= 8
        assert command("doctor", "--base-url", project.url).code == 3
    assert seen in result.err
    assert "Restart SGLang with: --reasoning-parser kimi_k2 --tool-call-parser kimi_k2" in result.err
    assert (project.status()["rows"], project.status()["pending"]) == (0, 1000)
