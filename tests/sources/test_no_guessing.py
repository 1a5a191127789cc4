"""Each file is read rightly or refused, and following the advice of a refusal gives the right prompts."""

import json
import re
import shlex
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_shapes import INPUTS, outlines, planned

from lab.sources import SHAPES
from pipeline.core.errors import UsageError
from pipeline.sources.evaluation import evaluation_texts
from support import asked, questions, write_jsonl

MISREAD = INPUTS / "misread"
RYE, CRACK, FREEZE = "How long should rye dough rest?", "Why did my loaf crack on one side?", "Can I freeze a starter?"
SCALE = "Scale this up:\n500 g flour\n350 g water"
BAKERS = "system:You advise home bakers."
CALL = "assistant: tool:3 recipes found"
HI = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}
CUT = "x" * 1024 + "..." + "y" * 1024


def users(*texts):
    return sorted(f"user:{text}" for text in texts)


def refusal(path, **keys):
    with pytest.raises(UsageError) as error:
        planned(path, **keys)
    return str(error.value)


def advised(said, flag):
    """The values that a refusal gives for a flag."""
    return shlex.split(re.search(rf"pass {flag} (.*?) \(`", said)[1])


@pytest.fixture
def saved(tmp_path):
    return lambda *rows: write_jsonl(tmp_path / "a.jsonl", rows)


@pytest.mark.parametrize(
    ("name", "keys", "prompts", "skipped"),
    [
        ("21_request_as_json_text.jsonl", {}, [f"{BAKERS} user:{RYE}", f"user:{CRACK} +find_recipe"], 0),
        (
            "21_request_as_json_text.jsonl",
            {"column": "input"},
            [f"{BAKERS} user:{RYE}", f"user:{CRACK} +find_recipe"],
            0,
        ),
        ("22_rows_that_are_not_chats.jsonl", {}, users(RYE, CRACK), 2),
        ("25a_cut_by_sglang.jsonl", {"column": "obj.messages"}, users(RYE), 1),
        ("25b_cut_by_litellm.jsonl", {}, users(RYE), 2),
        ("26a_tools_in_model_parameters.jsonl", {"turns": "last"}, [f"user:{RYE} {CALL} +find_recipe"], 0),
        ("26b_spend_log.jsonl", {}, users(RYE, CRACK), 0),
        (
            "33a_otel_genai_parts.jsonl",
            {},
            [f'{BAKERS} user:{RYE} find_recipe{{"dish": "rye loaf"}}=3 recipes found'],
            0,
        ),
        ("33a_otel_genai_parts.jsonl", {"turns": "last"}, [f"{BAKERS} user:{RYE} {CALL}"], 0),
        ("33b_dotted_key_in_an_object.jsonl", {"column": "attributes.gen_ai.input.messages"}, users(RYE, CRACK), 0),
        ("34_follow_up_without_history.jsonl", {}, users(RYE), 1),
        ("36b_json_array.txt", {}, users(RYE, SCALE, FREEZE), 0),
        ("37b_cell_taken_for_header.csv", {"column": "Text"}, users(RYE, CRACK, FREEZE), 0),
        ("38_pandas_messages.csv", {}, users(RYE, CRACK, FREEZE), 0),
    ],
)
def test_a_file_gives_its_right_prompts_and_counts_the_other_rows(name, keys, prompts, skipped):
    found = planned(MISREAD / name, **keys)
    assert (outlines(found), sum(found[1].skipped.values())) == (prompts, skipped)


SESSION = "lacks the system prompt and the tools. The server's request log has them"


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("24_server_log.txt", {}, "it is a server's log"),
        ("29a_claude_code_session.jsonl", {}, SESSION),
        ("29a_claude_code_session.jsonl", {"column": "message.content"}, SESSION),
        ("29a_claude_code_session.jsonl", {"template": "{message.content}"}, SESSION),
        ("30_codex_rollout.jsonl", {}, SESSION),
        ("37b_cell_taken_for_header.csv", {}, "Its columns are: 'No', 'Text', 'Type'."),
        ("39a_windows_ansi.csv", {}, 'save it as "CSV UTF-8"'),
        ("39b_unicode_text.txt", {}, 'save it as "CSV UTF-8"'),
    ],
)
def test_a_file_that_has_no_right_reading_is_refused_with_the_cause(name, keys, said):
    assert said in refusal(MISREAD / name, **keys)


def test_a_log_is_refused_under_any_name_and_no_renaming_is_advised(tmp_path):
    vllm = "(APIServer pid=7) INFO 03-04 10:00:02 [logger.py:41] Received request chatcmpl-1: prompt: 'Hi'\n"
    for name in ("server.log", "server.txt"):
        (tmp_path / name).write_text(f"Loading weights\n{vllm * 2}")
        assert ".txt" not in refusal(tmp_path / name).replace(str(tmp_path / name), "")


def test_a_table_that_was_saved_as_text_is_read_once_it_is_renamed_as_advised(tmp_path):
    assert "rename it to .tsv" in refusal(MISREAD / "36a_excel_tab_delimited.txt")
    renamed = shutil.copy(MISREAD / "36a_excel_tab_delimited.txt", tmp_path / "a.tsv")
    assert outlines(planned(renamed)) == users(RYE, SCALE, FREEZE)


@pytest.mark.parametrize(
    "text", ["Prompt\nWhy?\n", f'Text\n"{SCALE}"\n', "id,prompt\n1,Why?\n", "My list\nA\tB\n1\tWhy?"]
)
def test_other_tables_under_the_name_txt_are_refused(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert "looks like a table" in refusal(tmp_path / "a.txt")


def test_two_possible_headers_are_named_and_either_cure_settles_it(tmp_path):
    said = refusal(MISREAD / "37a_line_above_header.csv")
    assert "both line 1 ('Input,,Output') and line 2 ('No,Prompt,Answer') could be the header" in said
    (path := tmp_path / "a.csv").write_bytes((MISREAD / "37a_line_above_header.csv").read_bytes().partition(b"\n")[2])
    assert outlines(planned(path)) == users(RYE, SCALE, FREEZE)
    path.write_text("Text,Type\nHi,Question\nBye,Task\n")
    assert "could be the header" in refusal(path)
    assert outlines(planned(path, column="Text")) == users("Hi", "Bye")
    path.write_text("Input,,Output\nNo,Text,Answer\n1,Why?,Yes\n")
    assert "could be the header" in refusal(path)


def test_a_short_prompt_beside_a_label_that_is_a_known_column_is_no_header(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,category\nName a colour.,chat\n")
    assert outlines(planned(tmp_path / "a.csv")) == users("Name a colour.")


def test_a_line_inside_a_cell_is_never_the_header(tmp_path):
    (tmp_path / "a.csv").write_text('id,text\n1,"Add two numbers.\nInput\n1 2"\n')
    assert "Its columns are: 'id', 'text'." in refusal(tmp_path / "a.csv")


@pytest.mark.parametrize("header", ["prompt,", "prompt,Prompt"])
def test_a_column_with_no_name_of_its_own_is_not_dropped(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"{header}\nWhy?,Think of tides.\n")
    template = advised(refusal(tmp_path / "a.csv"), "--template")[0]
    assert outlines(planned(tmp_path / "a.csv", template=template)) == users("Why?\n\nThink of tides.")


@pytest.mark.parametrize(
    ("others", "prompt"),
    [
        ({"choices": ["Fog", 2], "subject": "high school physics", "answer": 1}, "Why?\n\nA. Fog\nB. 2"),
        ({"choices": {"text": ["Fog", "Rain"], "label": ["1", "2"]}}, "Why?\n\n1. Fog\n2. Rain"),
        ({"options": {"A": "Fog", "B": "Rain"}}, "Why?\n\nA. Fog\nB. Rain"),
        ({"context": "It is foggy.", "title": "Fog", "answers": {"text": ["Fog"]}}, "It is foggy.\n\nWhy?"),
    ],
)
def test_a_question_gets_its_context_and_its_choices(saved, others, prompt):
    path = saved({"question": "Why?", **others})
    assert outlines(planned(path)) == users(prompt)
    assert outlines(planned(path, ignore_columns=tuple(others))) == users("Why?")
    assert [texts for _, texts in evaluation_texts(str(path))] == [[prompt], ["Why?"]]


@pytest.mark.parametrize(
    ("others", "added"),
    [
        ({"A": 4, "B": 5.5}, "A: 4\n\nB: 5.5"),
        ({"student_answer": "Fog"}, "Fog"),
        ({"answer1": "Fog"}, "Fog"),
        ({"history": "Nothing so far."}, "Nothing so far."),
        ({"instructions": "Boil it."}, "Boil it."),
        ({"title": "Fog in May"}, "Fog in May"),
        ({"背景": "雾"}, "雾"),
        ({"the user's note": "Fog"}, "Fog"),
        ({"task": "Translate into French"}, "Translate into French"),
        ({"docker_image": "debian"}, "debian"),
        ({"target_language": "French"}, "French"),
    ],
)
def test_an_unread_column_refuses_the_source_and_both_cures_work(saved, others, added):
    path = saved({"question": "Why?", **others})
    said = refusal(path)
    assert outlines(planned(path, template=advised(said, "--template")[0])) == users(f"Why?\n\n{added}")
    assert outlines(planned(path, ignore_columns=advised(said, "--ignore-column"))) == users("Why?")


def test_the_advised_template_keeps_every_column_that_was_read_and_the_rows_that_lack_one(saved):
    path = saved({"instruction": "Add.", "input": "1 2"}, {"instruction": "Go.", "input": "3", "hint": "Up."})
    found = planned(path, template=advised(refusal(path), "--template")[0])
    assert outlines(found) == users("Add.\n\n1 2\n\n", "Go.\n\n3\n\nUp.")


@pytest.mark.parametrize("row", [{"messages": HI}, {"body": {"system": "S", "prompt": "Hi"}}])
def test_no_template_is_advised_where_it_would_lose_part_of_the_prompt(saved, row):
    said = refusal(saved({**row, "document": "Fog is thick."}))
    assert "--template" not in said
    assert advised(said, "--ignore-column") == ["document"]


def test_a_column_that_first_shows_in_the_last_row_stops_the_run_before_any_request(project, server):
    project.prompts([*questions(1500), {"prompt": "Why?", "hint": "Think of tides."}])
    said = project.run("--limit", 2, code=2).err
    assert "line 1501: these columns are not read, but may be part of the prompt: hint." in said
    assert "tides" not in said
    assert asked(server) == []


def test_a_column_that_is_empty_at_first_is_still_noticed_in_parquet(tmp_path):
    rows = [{"question": f"Q{n}", "hint": "Look up." if n == 9 else None, "answer": "x"} for n in range(10)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=2)
    assert "row 10: these columns" in refusal(path)
    assert planned(path, ignore_columns=("Hint",))[1].columns() == "columns read: question; ignored: hint, answer"


OTHER_COLUMNS = {  # as the sources' cards list them
    "B2_opencodeinstruct": ["generation_algorithm", "llm_judgement", "unit_tests", "tests_execution_status"],
    "B6_ultrachat": ["prompt"],
    "B8_sweagent": ["model_name", "target", "exit_status", "generated_patch", "eval_logs"],
}


@pytest.mark.parametrize("name", SHAPES)
def test_no_shipped_source_needs_a_flag(saved, name):
    row = SHAPES[name]("Why?") | dict.fromkeys(OTHER_COLUMNS.get(name, ()), "Some text that is in no message.")
    assert len(planned(saved(row))[0]) == 1


def test_answers_metadata_and_copies_need_no_flag(saved):
    held_out = {"id": "x", "dataset": "d", "messages": HI, "tools": [], "generation": {}, "conversation_key": "k"}
    exported = {"id": "x", "dataset": "d", "messages": HI, "generated": [1], "tools": []}
    labelled = {
        "prompt": "Hi",
        "question": "Hi",
        "gold_answers": ["a"],
        "task": "chat",
        "weight": "0.5",
        "image": "nan",
    }
    assert planned(saved(held_out, exported, labelled))[1].lines() == []


OTEL = {
    "gen_ai.input.messages": json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Hi"}]}]),
    "gen_ai.system_instructions": json.dumps([{"type": "text", "content": "S"}]),
    "gen_ai.tool.definitions": json.dumps([TOOL]),
    "server.address": "a host",
}
REQUEST = {"messages": [{"role": "system", "content": "S"}, *HI], "tools": [TOOL]}
RECORDS = {
    "Langfuse trace": {"input": json.dumps(REQUEST), "bookmarked": False, "observations": ["o1"]},
    "Langfuse decorator": {"type": "GENERATION", "input": {"args": [], "kwargs": REQUEST}, "statusMessage": "All fine"},
    "LiteLLM": {
        "call_type": "completion",
        "messages": "{}",
        "proxy_server_request": json.dumps(REQUEST),
        "api_base": "u",
    },
    "OpenTelemetry": {"attributes": OTEL, "resource": {"service": "s"}},
    "OpenTelemetry, flat": {f"attributes.{key}": value for key, value in OTEL.items()},
    "OTLP": {"attributes": [{"key": key, "value": {"stringValue": value}} for key, value in OTEL.items()]},
    "JSON text": {"prompt": json.dumps(REQUEST)},
}


@pytest.mark.parametrize("name", RECORDS)
def test_a_logged_request_is_read_with_its_system_message_and_tools(saved, name):
    assert outlines(planned(saved(RECORDS[name]))) == ["system:S user:Hi +f"]


def typed(value):
    """Write a value as OTLP does, which names the type of every part."""
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": typed(item)} for key, item in value.items()]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))} if value else {}}
    kind = {str: "stringValue", bool: "boolValue", int: "intValue"}[type(value)]
    return {kind: str(value) if kind == "intValue" else value}


def otlp_span(attributes):
    return {"traceId": "ab", "name": "chat", "attributes": typed(attributes)["kvlistValue"]["values"]}


def test_attributes_that_are_not_json_text_give_the_same_prompt(saved):
    schema = {"type": "object", "required": [], "additionalProperties": False, "maxProperties": 3}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    structured = {"gen_ai.tool.definitions": tools, "gen_ai.system_instructions": [{"type": "text", "content": "S"}]}
    as_text = {name: json.dumps(value) for name, value in structured.items()}
    expected = planned(saved(otlp_span(OTEL | as_text)))[0]
    assert planned(saved(otlp_span(OTEL | structured)))[0] == expected


@pytest.mark.parametrize("lines", [1, 2])
def test_each_span_in_the_batches_of_an_opentelemetry_collector_is_a_row(saved, lines):
    def batch(*texts):
        chats = [{"gen_ai.input.messages": json.dumps([{"role": "user", "content": text}])} for text in texts]
        scopes = [{"spans": list(map(otlp_span, chats))}, {"spans": [otlp_span({"http.route": "/"})]}, {}]
        return {"resourceSpans": [{"resource": {}, "scopeSpans": scopes}]}

    found = planned(saved(*[batch(RYE, CRACK), batch(FREEZE)][:lines]))
    assert outlines(found) == users(*[RYE, CRACK, FREEZE][: lines + 1])
    assert found[1].skipped == {"not a chat request": lines}


def test_a_request_as_json_text_is_read_from_a_csv(tmp_path):
    (tmp_path / "a.csv").write_text('id,input\n1,"{}"\n'.format(json.dumps(REQUEST).replace('"', '""')))
    assert outlines(planned(tmp_path / "a.csv")) == ["system:S user:Hi +f"]


def test_json_that_a_user_asks_about_stays_text(saved):
    texts = ['{"query": "fog"}', f"{json.dumps(HI)} Is this a valid request?"]
    assert outlines(planned(saved(*({"input": text} for text in texts)))) == users(*texts)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"question": "Why?", "image_url": "a.png"}, "content is not text (image_url)"),
        ({"messages": [{**HI[0], "images": ["AAAA"]}]}, "content is not text (images)"),
        ({"body": {"input": "Why?", "previous_response_id": "r"}}, "earlier turns are not in the row"),
        ({"url": "/v1/embeddings", "body": {"input": "fog"}}, "not a chat request"),
        ({"call_type": "aembedding", "messages": HI}, "not a chat request"),
        ({"bookmarked": False, "input": '{"args": [3], "kwargs": {}}'}, "not a chat request"),
        ({"input": json.dumps(REQUEST)[:70]}, "messages that are cut off"),
        ({"prompt": "[{'role': 'user', 'content': 'A'}\n {'role': 'user', 'content': 'B'}]"}, "are not JSON"),
        ({"messages": HI, "tools": [{"name": "f", "description": CUT}]}, "a logger has cut"),
        ({"messages": HI, "system": [{"type": "text", "text": text} for text in ("S", CUT)]}, "a logger has cut"),
    ],
)
def test_a_row_that_is_not_a_whole_chat_request_is_skipped_and_counted(saved, row, reason):
    found = planned(saved({"prompt": "Good"}, row))
    assert outlines(found) == users("Good")
    assert [reason in said for said in found[1].skipped] == [True]


def test_a_call_whose_arguments_were_cut_is_not_sent_as_history(saved):
    call = {"id": "c", "function": {"name": "f", "arguments": f'{{"a":"{CUT[6:-2]}"}}'}}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done."}]
    assert "a logger has cut" in refusal(saved({"messages": messages}), turns="last")


def test_an_evaluation_set_loses_no_question(saved):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "C"}]
    path = saved(
        {"question": "A", "hint": "Look up.", "image": "a.png"},
        {"input": "B", "previous_response_id": "r"},
        {"messages": [{"role": "user", "content": parts}], "tools": "broken"},
        {"prompt": CUT},
    )
    assert [texts for _, texts in evaluation_texts(str(path))] == [["A"], ["B"], ["C"], [CUT]]
    path.with_name("more.txt").write_text("D")
    assert list(evaluation_texts(str(path.parent)))[-1] == ("'more.txt' line 1", ["D"])


def test_an_evaluation_row_that_cannot_be_read_is_an_error(saved):
    with pytest.raises(UsageError, match=r"line 2 cannot be read: .* Fix that row, or remove it"):
        list(evaluation_texts(str(saved({"question": "A"}, {"text": "B"}))))
