"""`validate FILE` and `ingest`."""

import itertools
import json
import shlex
import string
from pathlib import Path
from random import Random

import pytest
from ingesting import STAND_IN_TEMPLATE, ingest, save_tokenizer

from lab import real, toy_language
from lab.standin import language
from support import FIXTURES, WEATHER, Project, asked, command, questions, snapshot, weather, write_jsonl

# As in Qwen's templates, the model opens the block itself, white space surrounds the tags, and a call is JSON.
SPACED_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content and loop.last %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ '\\n' }}<tool_call>{{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KIMI_LIKE_TEMPLATE = Path(toy_language.__file__).with_name("toy_template.jinja").read_text()
MODEL = "stand-in"
REPLIES = FIXTURES / "inputs" / "replies"
SAID = {"reasoning_content": "I add.", "content": "Five."}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer") / MODEL, STAND_IN_TEMPLATE)


def answered(count, empty=()):
    return [
        {**row, **SAID, **({"reasoning_content": ""} if n in empty else {})} for n, row in enumerate(questions(count))
    ]


def user(text):
    return {"role": "user", "content": text}


def assistant(**changes):
    return {"role": "assistant", **SAID, **changes}


def output(row):
    return language.decode(
        [token for token, in_loss in zip(row["input_ids"], row["loss_mask"], strict=True) if in_loss]
    )


def advised_run(result):
    """The arguments of the `run` command that a result ends with."""
    return shlex.split(result.out.splitlines()[-1])[3:]


def test_validate_gives_the_line_of_each_bad_row(tmp_path):
    path = write_jsonl(tmp_path / "old.jsonl", answered(40, empty=range(0, 40, 3)))
    path.write_text("\n" + path.read_text() + "{cut")
    said = command("validate", path).out
    assert "lines 2, 5, 8, 11, 14, 17, 20, 23, 26, 29 and 4 more" in said
    assert "line 42" in said
    (found,) = json.loads(command("validate", path, "--json", "--lines").out)["shards"]
    assert found["lines"] == {"empty_reasoning": list(range(2, 42, 3)), "unreadable_row": [42]}


def problems(path, *flags):
    (found,) = json.loads(command("validate", path, "--json", *flags).out)["shards"]
    return found["problems"]


PROBLEMS = {
    **{name: {} for name in ("worked_steps", "letter_data", "asked_to_repeat", "quoted_mojibake", "matrix_at_the_cut")},
    **{name: {} for name in ("inline_think", "other_tools_replies")},
    "repeated_call": {"loop": 1},
    "counting_loop_in_answer": {"loop": 1},
    "../18_list_on_each_line": {"empty_reasoning": 2},
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_validate_gives_each_kind_of_reply_its_right_verdict(name):
    assert problems(REPLIES / f"{name}.jsonl") == PROBLEMS[name]


@pytest.mark.parametrize(
    ("model", "advice"),
    [
        ("Qwen/Qwen3-8B", "--reasoning-parser qwen3 (for Qwen3)"),
        ("default", "--reasoning-parser kimi_k2 (for Kimi-K2.5 and later)"),
        ("moonshotai/Kimi-K2-Instruct", "Kimi-K2-Instruct writes none. Pass --reasoning none."),
    ],
)
def test_the_advice_on_missing_reasoning_fits_the_model_that_the_rows_name(tmp_path, model, advice):
    path = write_jsonl(tmp_path / "old.jsonl", [{"prompt": "Add.", "content": "Five.", "model": model}])
    assert advice in command("validate", path).out


def test_a_think_block_in_the_content_is_reasoning_also_when_none_is_wanted():
    assert problems(REPLIES / "inline_think.jsonl", "--reasoning", "none") == {"unexpected_reasoning": 2}


def test_a_finish_reason_of_another_api_is_no_abort(tmp_path):
    reasons = ["end_turn", "MAX_TOKENS", {"type": "stop", "matched": 9}, {"type": "abort"}]
    rows = [{"prompt": "a", **SAID, "finish_reason": reason} for reason in reasons]
    assert problems(write_jsonl(tmp_path / "a.jsonl", rows)) == {"aborted": 1}


def test_an_answer_that_is_not_read_is_not_called_empty(tmp_path):
    rows = [{"prompt": "a", "reasoning": "I add.", "final": "Five."}, {"reasoning": "I", "finish_reason": "length"}]
    elsewhere = command("validate", write_jsonl(tmp_path / "a.jsonl", rows), "--write-bad", tmp_path / "bad.jsonl")
    not_text = command("validate", REPLIES / "unreadable_message.jsonl")
    assert (elsewhere.code, not_text.code, (tmp_path / "bad.jsonl").exists()) == (2, 2, False)
    assert "'final'" in elsewhere.err
    assert "content is not text" in not_text.err

    rows += [{"prompt": "b", "reasoning": "I add.", "content": None}, {"prompt": "c", "generation": ["One.", "Two."]}]
    mixed = write_jsonl(tmp_path / "b.jsonl", rows)
    assert problems(mixed) == {"no_reply": 1, "empty_answer": 1, "unreadable_row": 1}
    assert "1: generation is not text" in command("validate", mixed).out


@pytest.mark.slow
def test_a_reply_is_ingested_alike_wherever_its_row_keeps_the_reasoning(tmp_path, tokenizer):
    inline = "<think>I add.</think>Five."
    parts = [{"type": "thinking", "thinking": "I add."}, {"type": "text", "text": "Five."}]
    rows = [
        {"conversations": [user("a"), {"role": "assistant", "content": inline}]},
        {"messages": [user("b"), {"role": "assistant", "content": parts}]},
        {"messages": [user("c"), {"role": "assistant", "content": "Hi."}, user("d")], "generation": inline},
        {"prompt": "e", "reasoning": "I add.", "content": inline},
    ]
    ingest(project := Project(tmp_path), rows, tokenizer)
    assert [output(row) for row in project.rows()] == ["I add.</think>Five.<|im_end|>"] * 4


def test_ingest_refuses_an_unread_column_before_it_stores_any_row(project, tokenizer):
    rows = answered(70, empty=(69,))
    rows[-1]["hint"] = "Think of tides."
    assert "--ignore-column hint" in ingest(project, rows, tokenizer, code=2).err
    assert not project.rows()
    result = ingest(project, rows, tokenizer, "--ignore-column", "hint", "--write-bad", project.folder / "bad.jsonl")
    assert command("run", *advised_run(result), "--base-url", project.url).code == 0
    assert len(project.rows()) == 70


def test_validate_judges_the_replies_whatever_other_columns_there_are(tmp_path):
    rows = [{**row, "hint": "Think of tides."} for row in answered(3, empty=(1,))]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert problems(path, "--write-bad", tmp_path / "bad.jsonl") == {"empty_reasoning": 1}


def test_ingest_keeps_a_reply_that_quotes_its_prompt(tmp_path, tokenizer):
    row = json.loads((REPLIES / "quoted_mojibake.jsonl").read_text(encoding="utf-8"))
    assert "garbage 1" in ingest(project := Project(tmp_path), [row, {**row, "prompt": "Why?"}], tokenizer).out
    assert [stored["content"] for stored in project.rows()] == [row["content"]]


def test_write_bad_holds_the_bad_prompts_and_replaces_no_other_file(tmp_path):
    old, bad = write_jsonl(tmp_path / "old.jsonl", answered(5, empty=(1, 3))), tmp_path / "bad.jsonl"
    for _ in range(2):
        assert command("validate", old, "--write-bad", bad).code == 1
        assert [json.loads(line) for line in bad.open()] == [{"prompt": "Question 1"}, {"prompt": "Question 3"}]
    other = write_jsonl(tmp_path / "prompts.jsonl", questions(2))
    before = snapshot(tmp_path)
    for target in (old, other, tmp_path / "missing/bad.jsonl", tmp_path / "bad.csv"):
        assert command("validate", old, "--write-bad", target).code == 2
    assert snapshot(tmp_path) == before


def test_a_file_is_made_whole_by_generating_only_its_bad_rows(project, server, tokenizer):
    result = ingest(project, answered(10, empty=(2, 5, 7)), tokenizer, "--write-bad", project.folder / "bad.jsonl")
    assert project("validate").code == 0
    assert command("run", *advised_run(result), "--base-url", server.url).code == 0
    project.prompts(questions(10)).run()
    assert sorted(asked(server)) == ["Question 2", "Question 5", "Question 7"]
    project.assert_complete(10)
    assert sorted(row["origin"] for row in project.rows()) == ["generated"] * 3 + ["retokenized"] * 7
    assert "retokenized: 7 rows" in project("status").out


@pytest.mark.slow
def test_a_reply_beside_a_history_is_generated_again_on_that_history(project, server, tokenizer):
    def row(number, **reply):
        return {
            "messages": [user("Hi"), {"role": "assistant", "content": "Hello"}, user(f"Question {number}")],
            **reply,
        }

    rows = [row(0, **SAID), row(1, reasoning="", content="Five.")]
    result = ingest(project, rows, tokenizer, "--write-bad", project.folder / "bad.jsonl")
    assert command("run", *advised_run(result), "--base-url", server.url).code == 0
    project.configure({"turns": "last"}).prompts([row(0), row(1)]).run()
    assert asked(server) == ["Question 1"]
    project.assert_complete(2)


@pytest.mark.parametrize("reasoning", ["required", pytest.param("none", marks=pytest.mark.slow)])
def test_exported_text_is_ingested_as_the_rows_that_it_was(tmp_path, project, monkeypatch, tokenizer, reasoning):
    project.configure(reasoning=reasoning).prompts([*questions(2), {"turns": ["One", "Two é中"]}]).run()
    # The second samples get another reply, since an export leaves copies out.
    monkeypatch.setattr(language, "reply_to", lambda *_: language.Said("Okay. I think again.", "It is a dog."))
    project.run("--samples", 2)
    assert project("export", "--format", "messages", "--to", tmp_path / "text").code == 0
    (tmp_path / "again").mkdir()
    again = Project(tmp_path / "again").configure(reasoning=reasoning)
    ingest(again, map(json.loads, (tmp_path / "text/train.jsonl").open()), tokenizer)
    same = ("id", "input_ids", "loss_mask", "reasoning_tokens", "stop_token", "new_messages", "ending", "model")
    before, after = (sorted([row[name] for name in same] for row in each.rows()) for each in (project, again))
    assert before == after
    assert len(after) == 8


def call(arguments='{"city":"Oslo"}'):
    return [{"id": "call_x", "function": {"name": "get_weather", "arguments": arguments}}]


KIMI_CALL = toy_language.marked([{**call()[0], "id": "functions.get_weather:0"}])
WRITTEN = {
    "a template that drops finished reasoning": (KIMI_LIKE_TEMPLATE, SAID, "I add.</think>Five.<|im_end|>"),
    "tags kept in the reasoning": (
        KIMI_LIKE_TEMPLATE,
        {**SAID, "reasoning_content": "<think>I add.</think>"},
        "I add.</think>Five.<|im_end|>",
    ),
    "cut in the reasoning": (KIMI_LIKE_TEMPLATE, {"reasoning": "I a", "finish_reason": "length"}, "I a"),
    "cut in the answer": (KIMI_LIKE_TEMPLATE, {**SAID, "finish_reason": "length"}, "I add.</think>Five."),
    "Kimi's call": (
        KIMI_LIKE_TEMPLATE,
        {"reasoning": "Ask.", "tool_calls": call()},
        f"Ask.</think>{KIMI_CALL}<|im_end|>",
    ),
    "white space stripped": (SPACED_TEMPLATE, SAID, "<think>\nI add.\n</think>\n\nFive.<|im_end|>"),
    "white space kept": (
        SPACED_TEMPLATE,
        {"reasoning": "\nI add.\n", "content": "\n\nFive."},
        "<think>\nI add.\n</think>\n\nFive.<|im_end|>",
    ),
    "a call whose arguments the template takes apart": (
        SPACED_TEMPLATE,
        {"reasoning": "Ask.", "tool_calls": call({"city": "Oslo"})},
        "<think>\nAsk.\n</think>\n\n<tool_call>get_weather city=Oslo</tool_call><|im_end|>",
    ),
}


@pytest.mark.parametrize(("template", "reply", "expected"), WRITTEN.values(), ids=WRITTEN)
def test_the_loss_covers_the_reply_as_the_model_would_have_written_it(tmp_path, template, reply, expected):
    project = Project(tmp_path)
    ingest(project, [{"prompt": "Hi", "tools": [WEATHER], **reply}], save_tokenizer(tmp_path / "model", template))
    assert [output(row) for row in project.rows()] == [expected]
    assert project("validate").code == 0


def test_rows_that_cannot_be_stored_rightly_are_named_and_left_out(tmp_path, tokenizer):
    rows = {
        "loop": {"prompt": "a", **SAID, "content": "I am sorry. " * 400},
        "tokens_after_stop": {"prompt": "b", **SAID, "content": "One.<|im_end|>Two."},
        "bad_tool_arguments": {"prompt": "c", **SAID, "tool_calls": call("{'city'")},
        "not_rendered": {"prompt": "d", **SAID, "content": "\ud83d"},
        "other_model": {"prompt": "e", **SAID, "model": "gpt-4o"},
        "no_prompt": {"id": 7, **SAID},
        "unclear_turns": {"turns": ["f", "g"], **SAID},
    }
    project = Project(tmp_path)
    said = ingest(project, rows.values(), tokenizer, code=1).out
    assert [line.split()[0] for line in said.splitlines()[1:15:2]] == list(rows)
    assert project.rows() == []


def test_replies_that_do_not_line_up_with_their_questions_are_left_out(tmp_path, tokenizer):
    rows = [
        {"messages": [user("a"), assistant(), assistant()]},
        {"messages": [assistant(), user("a"), assistant(), user("b")]},
    ]
    rows.append({"messages": [user(" "), assistant(), user("a"), assistant(), user("b")]})
    assert "unclear_turns 3" in ingest(Project(tmp_path), rows, tokenizer, code=1).out


def test_a_prompt_that_a_file_repeats_is_stored_once(tmp_path, tokenizer):
    project = Project(tmp_path)
    assert "2 more were left out" in ingest(project, answered(2) * 2, tokenizer).out
    assert len(project.rows()) == 2


def test_ingesting_again_adds_nothing_and_keeps_generated_rows(project, tokenizer):
    project.prompts(questions(2)).run()
    for already in (2, 4):
        assert f"{already} more were left out" in ingest(project, answered(4), tokenizer).out
    assert sorted(row["origin"] for row in project.rows()) == ["generated"] * 2 + ["retokenized"] * 2


def test_ingest_does_not_bring_an_erased_prompt_back(tmp_path, tokenizer):
    project = Project(tmp_path)
    ingest(project, answered(3), tokenizer)
    assert project("remove", "--matching", "Question 1", "--yes").code == 0
    assert "1 were left out, because their prompt was erased" in ingest(project, answered(3), tokenizer).out
    assert len(project.rows()) == 2


def test_ingest_leaves_out_secrets_unless_told_to_keep_them(tmp_path, tokenizer):
    key = "ghp_" + "".join(Random(0).choices(string.ascii_letters + string.digits, k=36))
    rows = answered(3)
    rows[0]["prompt"], rows[1]["content"] = f"Is {key} valid?", f"Use {key} here."
    project = Project(tmp_path)
    assert "2 were left out, because they seem to hold a key" in ingest(project, rows, tokenizer).out
    assert len(project.rows()) == 1
    assert "Ingested 2 conversations" in ingest(project, rows, tokenizer, "--keep-secrets").out
    assert any(".withheld" in shard.name for shard in project.shards())
    assert len(project.rows()) == 1


def test_ingest_leaves_out_what_a_top_level_exclude_matches(tmp_path, tokenizer):
    project = Project(tmp_path)
    write_jsonl(tmp_path / "evaluation.jsonl", questions(1))
    project.config.write_text("{exclude: evaluation.jsonl, datasets: {d: {source: d.jsonl}}}")
    assert "1 were left out, because their prompt matches" in ingest(project, answered(3), tokenizer).out
    assert len(project.rows()) == 2


def test_an_ingest_that_was_stopped_within_a_conversation_goes_on(tmp_path, tokenizer, monkeypatch):
    from pipeline.store.writer import Writer

    add = Writer.add

    async def fails_at_the_second_turn(writer, row):
        if row.turn:
            raise OSError(5, "Input/output error")
        await add(writer, row)

    project, rows = Project(tmp_path), [{"messages": [user("a"), assistant(), user("b"), assistant()]}]
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "add", fails_at_the_second_turn)
        ingest(project, rows, tokenizer, code=1)
    assert (project.status()["rows"], project.status()["done"]) == (1, 0)
    ingest(project, rows, tokenizer)
    project.assert_complete(2)


def test_another_models_rows_do_not_mix_into_out(project, tmp_path, tokenizer):
    project.prompts(questions(1)).run()
    before = snapshot(project.out)
    other_template = save_tokenizer(tmp_path / "a" / MODEL, SPACED_TEMPLATE)
    other_name = save_tokenizer(tmp_path / "other-model", STAND_IN_TEMPLATE)
    assert "chat template" in ingest(project, answered(3), other_template, code=2).err
    assert f"--model {MODEL}" in ingest(project, answered(3), other_name, code=2).err
    assert "reasoning: none" in ingest(project, answered(3), tokenizer, "--reasoning", "none", code=2).err
    assert snapshot(project.out) == before
    ingest(project, answered(3), other_name, "--model", MODEL)
    project.assert_complete(3)


def test_run_holds_its_server_to_the_model_that_was_ingested(project, tokenizer):
    ingest(project, answered(1), tokenizer, "--model", "someone/other-model")
    assert "not someone/other-model" in project.prompts(questions(2)).run(code=2).err


@pytest.mark.slow
def test_the_first_run_completes_the_identity_that_ingest_recorded(project, server, tokenizer):
    ingest(project, answered(1), tokenizer, "--model", f"someone/{MODEL.upper()}")
    project.prompts(questions(2)).run()
    project.assert_complete(2)
    server.model_path = "/other/weights"
    assert "the weights are at" in project.prompts(questions(3)).run(code=2).err


def test_a_template_with_no_known_end_of_turn_is_refused_before_out_is_made(tmp_path):
    project = Project(tmp_path)
    tokenizer = save_tokenizer(tmp_path / "model", "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}")
    assert "how the model stops" in ingest(project, answered(1), tokenizer, code=2).err
    assert not project.out.exists()


def toy_prompts(count):
    """Distinct prompts of the kinds that the toy model knows: one turn, two turns, and tool calls."""
    random, prompts = Random(0), {}
    while len(prompts) < count:
        question = toy_language.in_words(random)[0].strip() or "Hi"
        cities = random.choice([["Oslo"], ["Paris", "Lima"]])
        kinds = [{"turns": [question, "Say cat."]}, weather(*cities, then=question), *[{"prompt": question}] * 18]
        prompts.setdefault(question, random.choice(kinds))
    return list(prompts.values())


@pytest.mark.slow
def test_on_sglang_exported_text_is_ingested_with_the_stored_ids(tmp_path, sglang, record_property):
    made, again = Project(tmp_path, sglang), Project(tmp_path, sglang)
    again.out = tmp_path / "again"
    made.configure(max_tokens=128).prompts(toy_prompts(300)).run()
    assert made("export", "--format", "messages", "--force", "--to", tmp_path / "text").code == 0
    ingest(again, map(json.loads, (tmp_path / "text/train.jsonl").open()), real.toy_model())
    stored = {row["id"]: row for row in made.rows() if row["finish_reason"] != "length"}
    rows = again.rows()
    assert {row["id"] for row in rows} == set(stored)
    assert sum(bool(row["tool_calls"]) for row in rows) >= 5
    same = sum(all(row[name] == stored[row["id"]][name] for name in ("input_ids", "loss_mask")) for row in rows)
    record_property("same_ids", f"{same} of {len(rows)}")
    assert same >= 0.99 * len(rows)

    from tokenizers import Tokenizer

    decode = Tokenizer.from_file(str(real.toy_model() / "tokenizer.json")).decode
    for row in rows:
        assert decode(row["input_ids"][row["loss_mask"].index(1) :]).startswith(row["reasoning"] + "</think>")


@pytest.mark.slow
def test_on_sglang_1000_rows_with_300_empty_are_made_whole_with_300_generations(tmp_path, sglang):
    phrases = itertools.product(toy_language.WORDS, repeat=3)  # of words that the toy model knows
    prompts = [{"prompt": f"Can {' '.join(words)}?"} for words in itertools.islice(phrases, 1000)]
    rows = [{**row, **SAID, **({"reasoning_content": None} if n % 10 < 3 else {})} for n, row in enumerate(prompts)]
    project = Project(tmp_path, sglang).configure(temperature=0, max_tokens=128)
    result = ingest(project, rows, real.toy_model(), "--write-bad", tmp_path / "bad.jsonl")
    assert command("run", *advised_run(result), "--base-url", sglang).code == 0
    project.prompts(prompts).run()
    project.assert_complete(1000)
    assert sum(row["origin"] == "generated" for row in project.rows()) == 300
    assert not any(project.status()["tokens_discarded"].values())


def test_a_gateways_records_are_validated_and_ingested(project, tokenizer):
    def record(number, **message):
        choice = {"message": assistant(**message), "finish_reason": "stop"}
        return {"request": {"messages": [user(f"Question {number}")]}, "response": {"choices": [choice]}}

    parts = [{"type": "thinking", "thinking": "I add."}, {"type": "text", "text": "Five."}]
    anthropic = {**record(2), "response": {"role": "assistant", "content": parts, "stop_reason": "end_turn"}}
    rows = [record(0), record(1, reasoning_content=""), anthropic]
    assert problems(write_jsonl(project.folder / "gateway.jsonl", rows)) == {"empty_reasoning": 1}
    ingest(project, rows, tokenizer)
    stored = {json.loads(row["new_messages"])[0]["content"]: output(row) for row in project.rows()}
    assert stored.keys() == {"Question 0", "Question 2"}
    assert all(text.startswith("I add.</think>Five.") for text in stored.values())
