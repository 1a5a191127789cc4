"""Replies that look sound: they run past their turn, are copies, or have a tool call that the server mishandled."""

import json
from dataclasses import replace

import numpy as np
import pytest
from ingesting import STAND_IN_TEMPLATE, ingest, save_tokenizer
from test_rules import STOP, call_with, cut_point, prose, reply

from lab.standin import language
from pipeline import check_reply
from pipeline.core.records import Reason
from pipeline.rules.copies import CopiedReplies
from pipeline.rules.markup import Markup, check_markup
from pipeline.run import samples
from support import (
    FIXTURES,
    WEATHER,
    Project,
    command,
    last_text,
    number_of,
    on_prompts,
    questions,
    weather,
    write_jsonl,
)

REPLIES = FIXTURES / "inputs" / "replies"
LONG_REASONING, LONG_ANSWER = prose(500), prose(1500, seed=1)


def bad_lines(path, *flags):
    (found,) = json.loads(command("validate", path, "--json", "--lines", *flags).out)["shards"]
    return found["lines"]


def on_first_try(text, *faults):
    """A `faults_of` for one prompt. Only a retry carries a cache salt."""
    return lambda body: faults if last_text(body) == text and "cache_salt" not in body else ()


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("runs_past_its_turn", {"runs_past_turn": [1]}),
        ("one_reply_for_many_prompts", {"copied_reply": [2, 3, 4]}),
        ("kimi_k3_raw_call", {"unparsed_tool_call": [1]}),
    ],
)
def test_validate_names_the_bad_lines_of_a_file(name, bad):
    assert bad_lines(REPLIES / f"{name}.jsonl") == bad


@pytest.mark.parametrize(
    "answer",
    [
        "Five.<|im_end|>\n<|im_start|>user\nThanks.",
        "```\nx = 5\n```<|im_end|>\n<|im_start|>user\nThanks.",
        'He said "five"<|eot_id|><|start_header_id|>user<|end_header_id|>',
        "Five.<｜end▁of▁sentence｜><｜User｜>Thanks.",
        "Five.<end_of_turn>\n<start_of_turn>user",
        "Five.<|end_of_msg|><|open|>message",
        "Five.<|endoftext|>Human: Thanks.",
    ],
)
def test_further_turns_are_found_in_each_models_markers_and_cut_while_they_grow(answer):
    assert check_reply("I add.", answer) == check_reply(answer, "Five.") == "runs_past_turn"
    assert cut_point(f"I add.</think>{answer} {prose(5000)}") == (1000, Reason.RUNS_PAST_TURN)


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("", "A turn ends with <|im_end|>, and the next starts with <|im_start|>."),
        ("", "Between turns stands `<|im_end|><|im_start|>user`."),
        ("", 'Between turns stands "<|im_end|><|im_start|>user", or <|im_end|><|im_user|> for Kimi.'),
        ("", "Like this:\n```\nHi<|im_end|>\n<|im_start|>assistant\n```"),
        ("", "Like this:\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>"),
        ("Go on from: <|im_start|>user\nHi", "there<|im_end|>\n<|im_start|>assistant"),
    ],
)
def test_a_reply_may_explain_a_chat_template(prompt, answer):
    assert check_reply("I recall.", answer, prompt=prompt) is None


@pytest.mark.simulated
@pytest.mark.parametrize("kind", [(), ("router",)], ids=["only the ids show it", "the text shows it"])
def test_run_generates_a_reply_that_ran_past_its_turn_again(project, server, kind):
    server.faults, server.faults_of = set(kind), on_first_try("Question 1", "runs_past_turn")
    assert "runs_past_turn 1" in project.prompts(questions(3)).run().out
    project.assert_complete(3)
    assert all(row["input_ids"][row["prompt_tokens"] :].count(language.END) == 1 for row in project.rows())


@pytest.mark.simulated
def test_run_stores_a_long_reply_for_only_one_prompt(project, server):
    server.faults_of = lambda body: {"another_prompts_reply"} if number_of(body) and "cache_salt" not in body else ()
    assert "copied_reply 3" in project.prompts(questions(5)).run().out
    project.assert_complete(5)
    assert [row["content"] for row in project.rows()].count("Two hours.") == 1


@pytest.mark.slow
@pytest.mark.simulated
def test_a_server_that_gives_every_prompt_the_same_reply_stops_the_run(project, server):
    server.faults_of = on_prompts(lambda number: True, "another_prompts_reply")
    assert "copied_reply" in project.prompts(questions(100)).run(code=1).err
    assert [project.status()[key] for key in ("done", "rejected")] == [1, 0]


@pytest.mark.simulated
def test_one_question_may_get_one_reply_under_two_system_prompts_and_in_each_sample(project, server):
    server.mean_tokens, server.spread = 300, 0
    (question,) = [{"role": "user", "content": row["prompt"]} for row in questions(1)]
    rows = [{"messages": [{"role": "system", "content": system}, question]} for system in ("Be brief.", "Be kind.")]
    project.prompts(rows).run("--samples", 2, "--temperature", 0)
    project.assert_complete(4)
    assert len({row["reasoning"] for row in project.rows()}) == 1


@pytest.mark.parametrize(
    ("reasoning", "answer", "copies"),
    [
        (LONG_REASONING, "Five.", [False, True, True, True]),
        ("", LONG_ANSWER, [False, False, True, True]),
        ("I must refuse.", f"I am sorry, but I cannot help with that. {prose(500)}", [False] * 4),
        ("Let me think.", json.dumps([[0] * 50] * 50), [False] * 4),
    ],
    ids=["long reasoning", "long answer", "stock refusal", "grid of zeros"],
)
def test_only_a_reply_that_no_question_can_fix_in_advance_is_a_copy(reasoning, answer, copies):
    seen = CopiedReplies()
    assert [seen.is_copy(f"Question {number}", reasoning, answer) for number in range(4)] == copies
    assert not seen.is_copy("question  0?", reasoning, answer)


def test_validate_compares_the_turns_of_conversations_by_their_own_questions(tmp_path):
    def conversation(*asked):
        said = {"role": "assistant", "reasoning_content": LONG_REASONING, "content": "Five."}
        return {"messages": [message for text in asked for message in ({"role": "user", "content": text}, said)]}

    rows = [conversation("One"), conversation("One", "One"), conversation("One", "Two")]
    assert bad_lines(write_jsonl(tmp_path / "old.jsonl", rows)) == {"copied_reply": [3]}


K3_CALL = '<|open|>call tool="f" index="1"<|sep|><|close|>call<|sep|>'


@pytest.mark.parametrize(
    ("reasoning", "answer", "reason"),
    [
        ("I call.", K3_CALL, "unparsed_tool_call"),
        (K3_CALL, "Done.", "unparsed_tool_call"),
        ("I call.", '<minimax:tool_call>\n<invoke name="f">', "unparsed_tool_call"),
        ("I call.", '[TOOL_CALLS] [{"name": "f"}]', "unparsed_tool_call"),
        ("I call.", '<|python_tag|>{"name": "f"}', "unparsed_tool_call"),
        ("I recall.", "Kimi-K3 writes `<|open|>tools<|sep|>` and `<|open|>call`, and Mistral [TOOL_CALLS].", None),
    ],
)
def test_a_raw_call_is_found_in_other_models_markup(reasoning, answer, reason):
    assert check_reply(reasoning, answer, tools=[WEATHER]) == reason


@pytest.mark.simulated
def test_a_call_whose_arguments_the_stream_lost_is_generated_again(project, server):
    city = "Llanfairpwllgwyngyll"
    server.faults, server.faults_of = {"router"}, on_first_try(f"Weather in {city}?", "stream_drops_arguments")
    assert "lost_tool_arguments 1" in project.prompts([weather(city), *questions(2)]).run().out
    assert [city in row["tool_calls"] for row in project.rows() if row["tool_calls"]] == [True]


@pytest.mark.simulated
@pytest.mark.parametrize("faults", [(), ("stream_drops_arguments",)], ids=["streamed as {}", "streamed as nothing"])
def test_a_call_that_has_no_arguments_is_kept(project, server, faults):
    server.faults, server.faults_of = {"router"}, on_prompts(lambda number: True, "calls_without_arguments", *faults)
    project.prompts([{**row, "tools": [WEATHER]} for row in questions(1)]).run()
    assert json.loads(project.rows()[0]["tool_calls"])[0]["function"]["arguments"] == "{}"


@pytest.mark.parametrize(
    ("written", "returned", "is_lost"),
    [
        ([1], ["{}"], False),
        ([5], ["{}"], True),
        ([90, 2], ['{"a": 1}', "{}"], False),
        ([2, 5], ["{}", "{ }"], True),
        ([90, 2], ["{}"], False),  # The first call is only planned in the reasoning.
    ],
)
def test_kimis_markers_show_even_the_shortest_lost_arguments(written, returned, is_lost):
    markup = Markup(arguments_begin=3, call_end=4)
    ids = [token for tokens in written for token in (3, *range(100, 100 + tokens), 4)]
    completion = reply([*ids, STOP], tool_calls=call_with(*returned))
    assert check_markup(completion, markup, None, "") == (Reason.LOST_TOOL_ARGUMENTS if is_lost else None)
    assert check_markup(replace(completion, finish_reason="length"), markup, None, "") is None


def test_a_reply_whose_text_quotes_the_next_turn_may_have_its_ids():
    quoting = reply(np.array([5, 6, 7, 8, STOP]), content="It is `<|im_end|><|im_start|>`.")
    assert check_markup(quoting, Markup(next_turn=(6, 7)), None, "") is None
    assert check_markup(replace(quoting, content="Five."), Markup(next_turn=(6, 7)), None, "") == Reason.RUNS_PAST_TURN


@pytest.mark.parametrize(
    ("ids", "answer", "reason"),
    [
        ((5, 6, 7, 7, 8, STOP), "Five. More", Reason.RUNS_PAST_TURN),
        ((5, 6, 7, 7, 8, STOP), "Five.<|im_end|> More", Reason.RUNS_PAST_TURN),
        ((5, 6, 7, 7, 8, STOP), "It is `<|im_end|>`, you see.", None),
        ((5, 6, STOP), "Five.", None),
    ],
)
def test_the_ids_may_not_go_on_after_the_end_of_the_turn_unless_it_is_quoted(ids, answer, reason):
    assert check_markup(reply(ids, content=answer), Markup(turn_end=6), None, "") == reason


@pytest.mark.slow
@pytest.mark.parametrize("route", ["generate", "chat"])
def test_nothing_is_stored_from_a_real_server_that_does_not_stop_at_the_end_of_a_turn(tmp_path, sglang, route):
    project = Project(tmp_path, sglang).configure(temperature=0, max_tokens=64, extra_body={"ignore_eos": True})
    assert "runs_past_turn" in project.prompts(questions(2)).run("--ids-from", route, code=1).err
    assert project.rows() == []


@pytest.mark.simulated
def test_run_says_that_the_samples_are_identical_and_why(project, server):
    server.mean_tokens, server.spread = 300, 0  # the stand-in's reply depends on nothing but the prompt
    said = project.prompts(questions(3)).run("--samples", 4).out
    assert "9 of 9 further samples are identical" in said
    assert "decodes greedily" in said


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("tokens", "flags", "samples_differ"),
    [(0, (), False), (300, ("--temperature", 0), False), (300, (), True)],
    ids=["short replies", "temperature 0", "samples that differ"],
)
def test_samples_that_may_well_be_alike_or_are_not_raise_no_alarm(project, server, tokens, flags, samples_differ):
    def faults_of(body):
        server.mean_tokens += samples_differ
        return ()

    server.mean_tokens, server.spread, server.faults_of = tokens, 0, faults_of
    assert "identical" not in project.prompts(questions(3)).run("--samples", 4, *flags).text


@pytest.mark.simulated
def test_run_stops_paying_for_samples_that_are_all_copies(project, server, monkeypatch):
    monkeypatch.setattr(samples, "STOP_AFTER", 10)
    server.mean_tokens, server.spread = 200, 0
    assert "--samples 1" in project.prompts(questions(4)).run("--samples", 10, "--concurrency", 2, code=3).err
    assert project.status()["pending"] >= 20


@pytest.mark.simulated
def test_a_deterministic_server_gets_another_seed_for_each_sample(project, server):
    server.faults = {"deterministic"}
    project.prompts(questions(1)).run("--samples", 3)
    assert {body.get("seed") for body in server.bodies if number_of(body) == 0} == {None, 43, 44}


@pytest.mark.slow
def test_ingest_leaves_out_each_kind_of_bad_row(project, tmp_path):
    names = ("runs_past_its_turn", "one_reply_for_many_prompts", "kimi_k3_raw_call")
    rows = [json.loads(line) for name in names for line in (REPLIES / f"{name}.jsonl").read_text().splitlines()]
    del rows[1]  # the stand-in's tokenizer would turn the marker that this row quotes into its stop token
    said = ingest(project, rows, save_tokenizer(tmp_path / "stand-in", STAND_IN_TEMPLATE)).out
    assert all(found in said for found in ("runs_past_turn 1", "copied_reply 3", "unparsed_tool_call 1"))
    assert len(project.rows()) == 1
