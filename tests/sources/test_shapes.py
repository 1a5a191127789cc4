"""The shapes in which people keep prompts, and what is done about the columns that are not read."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from pipeline.core.config import Config
from pipeline.core.errors import UsageError
from pipeline.planning.plan import decode
from pipeline.planning.sampling import Sample
from pipeline.rules.overlap import Index
from pipeline.sources.census import Census
from pipeline.sources.evaluation import evaluation_texts
from pipeline.sources.loading import read_source
from pipeline.sources.tools import with_valid_schema
from pipeline.store.exclusions import Exclusion
from pipeline.store.gate import Gate
from support import FIXTURES, asked, write_jsonl

INPUTS = FIXTURES / "inputs"


def planned(source, **keys):
    dataset, census = Config().for_input(str(source)).model_copy(update=keys), Census()
    gate = Gate([Exclusion(name, "", Index.of(evaluation_texts(name))) for name in dataset.exclude])
    return list(map(decode, Sample(dataset, census, (), gate).lines(read_source(dataset, census), None))), census


@pytest.fixture
def plan(tmp_path):
    return lambda rows, **keys: planned(write_jsonl(tmp_path / "a.jsonl", rows), **keys)


def outline(prompt):
    """The prompt on one line. Exchanges are separated by |."""
    exchanges = [
        " ".join(
            [f"{message['role']}:{message['content']}" for message in exchange.messages]
            + [f"{result.name}{result.arguments}={result.content}" for result in exchange.results]
        )
        for exchange in prompt.exchanges
    ]
    return " | ".join(exchanges) + "".join(f" +{name}" for name in schemas(prompt))


def outlines(found):
    return sorted(map(outline, found[0]))


def schemas(prompt):
    return {tool["function"]["name"]: tool["function"]["parameters"] for tool in json.loads(prompt.tools or "[]")}


def rows_of(name):
    return [json.loads(line) for line in (INPUTS / name).read_text().splitlines()]


READINGS = {
    "01_alpaca_history.json": [
        "user:海水为什么每天涨落两次？ | user:能再说得简单一点吗？",
        "user:做馒头要放酵母吗？ | user:酵母在面团里起什么作用？ | user:能再说得简单一点吗？",
        "user:把这句话译成英文。\n\n末班渡船九点开。",
    ],
    "02_passage_options.jsonl": [
        "\n".join([f"user:{row['passage']}", "", row["question"], "", *row["options"]])
        for row in rows_of("02_passage_options.jsonl")
    ],
    "03_available_tools.jsonl": [
        'user:When is the next high tide at port KB7? tide-tables-next_high_tide{"port": "KB7"}={"time": "16:42"} '
        "+tide-tables-next_high_tide",
        "user:How many metres is a rope of 14 fathoms? "
        'unit-kit-convert_length{"value": 14, "source": "fathom", "target": "m"}=25.6 +unit-kit-convert_length',
    ],
    "04_system_message.jsonl": [
        "system:Answer in one sentence that a child could follow. user:Why does ice float?",
        "system:Answer as a chemistry textbook would, with figures. user:Why does ice float?",
        "user:Name three uses of a carpenter's square.",
    ],
    "05_responses_requests.jsonl": [
        "system:Reply with a shell command and nothing else. user:List the five largest files under this folder.",
        "system:You edit for brevity. user:Shorten: the kettle is at this point in time boiling.",
        "system:Check the stock before you promise anything. user:Can I have forty of hinge H-220? "
        'shelf_count{"part": "H-220"}={"count": 31} +shelf_count',
    ],
    "06_anthropic_requests.jsonl": [
        "system:You look after a greenhouse. user:Does bed 3 need water? +soil_moisture",
        "system:You look after a greenhouse. Give figures as percentages. user:How damp is bed 8? "
        'soil_moisture{"bed": 8}=0.41 +soil_moisture',
        "system:Keep to two sentences. user:When should tomato seedlings be moved outdoors?",
    ],
    "07_xlam.json": [
        "user:Show the next three trams from stop 114. +next_trams",
        "user:What is the median of 4.5, 9 and 2.25? +summarise",
    ],
    "08_value_parts.jsonl": [
        "user:What is the difference between a glaze and a slip?",
        "system:You run a pottery workshop. user:Is kiln B cool enough to open? "
        'kiln_temperature{"kiln": "B"}={"celsius": 310} +kiln_temperature',
    ],
    "09_openai_batch.jsonl": [
        "system:Label the review as praise, complaint or question. user:The zip broke on the second day.",
        "user:Write a regular expression for a time on the 24-hour clock.",
        "user:How many of bracket B-17 are left? +shelf_count",
    ],
    "10_one_a_line.txt": [
        "user:Explain why bridges have expansion joints.",
        "user:Sort these by weight, lightest first: oak, cork, granite.",
        'user:What does "idempotent" mean; and why does it matter for retries?',
    ],
    "11_gateway_log.jsonl": [
        "system:You give advice on bicycle repair. user:My bicycle chain skips on hills. Why? | "
        "user:How do I measure the wear? | user:It is an eighth of an inch over. | user:Must the cassette go too?"
    ],
    "12_oasst_flat.jsonl": [
        "user:How do bees tell each other where the flowers are? | user:Does that still work on a cloudy day?"
    ],
    "13_hermes.json": [
        'user:Is room 2C free at three this afternoon? room_is_free{"room": "2C", "hour": 15}={"free": true} '
        "+room_is_free",
        'user:What does meter W9 show? meter_reading{"meter": "W9"}={"litres": 48210} +meter_reading',
    ],
    "14_nemo_gym.jsonl": [
        "user:A tank fills at 12 litres a minute and leaks 3. How long until it holds 180 litres?",
        "system:Look figures up; do not guess. user:Are there enough of washer W-5 for 60 kits of two? +shelf_count",
    ],
    "15_required_on_property.jsonl": [
        "user:Print two labels that say FRAGILE. +print_label",
        "user:Add a mandatory postcode field to form 12. +add_field",
    ],
    "16_templated_prompts.jsonl": ["system:Be brief. user:Why is ice slippery?"],
    "17_think_in_history.jsonl": ["user:Is 21 prime? | user:And 23?"],
    "18_list_on_each_line.jsonl": ["user:Why do cats purr?", "user:Name a soft metal. | user:And a hard one?"],
    "19_wrapped_rows.json": ["user:What day follows Friday?", "user:What is half of 18?"],
    "20_turn_pairs.jsonl": ["user:Name a tall tree. | user:Where does it grow?"],
    "21_gemini_requests.jsonl": ["system:Be brief. user:Why do leaves fall?"],
}


@pytest.mark.parametrize("path", sorted(INPUTS.glob("*.*")), ids=lambda path: path.name)
def test_each_shape_gives_its_right_reading(path):
    prompts, census = found = planned(path, ignore_columns=("note",) * ("wrapped" in path.name))
    assert outlines(found) == sorted(READINGS[path.name])
    assert census.skipped == {}
    for schema in (schema for prompt in prompts for schema in schemas(prompt).values()):
        Draft202012Validator.check_schema(schema)
        assert schema["type"] == "object"


@pytest.mark.parametrize("name", list(READINGS)[15:])
def test_a_shape_excludes_its_prompts_as_plain_text(plan, name):
    question = READINGS[name][0].split("user:")[1].removesuffix(" | ")
    assert outlines(plan([{"prompt": question}, {"prompt": "Hi"}], exclude=(str(INPUTS / name),))) == ["user:Hi"]


TEMPLATED = {
    "Kimi": "<|im_system|>system<|im_middle|>S<|im_end|><|im_user|>user<|im_middle|>Q<|im_end|>"
    "<|im_assistant|>assistant<|im_middle|><think>",
    "Llama 3": "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
    "<|start_header_id|>user<|end_header_id|>\n\nQ<|eot_id|>",
    "Llama 2": "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nQ [/INST]",
    "DeepSeek": "<｜begin▁of▁sentence｜>S<｜User｜>Q<｜Assistant｜><think>\n",
    "Zephyr": "<|system|>\nS</s>\n<|user|>\nQ</s>\n<|assistant|>\nAn answer.</s>\n",
}


@pytest.mark.parametrize("text", TEMPLATED.values(), ids=TEMPLATED)
def test_a_rendered_chat_is_read_as_its_messages(plan, text):
    assert outlines(plan([{"prompt": text}])) == ["system:S user:Q"]


def test_a_mention_of_a_template_stays_text_and_one_that_cannot_be_read_is_skipped(plan):
    mentions = ["<|user|> and <|assistant|> mean what?", f"Explain this: {TEMPLATED['Kimi']}"]
    with_image = "<|im_start|>user\n<|image_pad|>What is this?<|im_end|>"
    found = plan([{"prompt": text} for text in (*mentions, with_image)])
    assert outlines(found) == [f"user:{text}" for text in mentions]
    assert ["holds a chat template" in reason for reason in found[1].skipped] == [True]


@pytest.mark.parametrize(
    ("said", "sent"),
    [
        ("<think>21 is 3 times 7.</think>No.", "No."),
        ("◁think▷21 is 3 times 7.◁/think▷No.", "No."),
        ("It is 3 times 7.\n</think>\n\nNo.", "No."),
        ("No. I end with `</think>`.", "No. I end with `</think>`."),
    ],
)
def test_another_models_reasoning_is_left_out_of_the_history(plan, said, sent):
    (row,) = rows_of("17_think_in_history.jsonl")
    row["messages"][1]["content"] = said
    assert outlines(plan([row], turns="last")) == [f"user:Is 21 prime? assistant:{sent} user:And 23?"]
    assert "3 times" not in str([outlines(plan([row], turns="random", seed=seed)) for seed in range(6)])


def test_an_array_is_one_conversation_only_if_its_items_are_nothing_but_messages(tmp_path):
    def read(value, **keys):
        (tmp_path / "a.json").write_text(json.dumps(value, indent=1))
        return outlines(planned(tmp_path / "a.json", **keys))

    first, second = rows_of("18_list_on_each_line.jsonl")
    assert read(second) == ["user:Name a soft metal. | user:And a hard one?"]
    assert read([first, second]) == sorted(READINGS["18_list_on_each_line.jsonl"])
    with pytest.raises(UsageError, match="each row is one message"):
        read(first, column="content")
    assert read([{"role": "user", "prompt": "A"}, {"role": "user", "prompt": "B"}]) == ["user:A", "user:B"]


def test_a_bad_line_among_lists_costs_only_itself(tmp_path):
    image = json.dumps([{"role": "user", "content": [{"type": "image"}]}])
    (tmp_path / "a.jsonl").write_text(f"{image}\n{(INPUTS / '18_list_on_each_line.jsonl').read_text()}{image[:9]}")
    prompts, census = planned(tmp_path / "a.jsonl")
    assert (len(prompts), census.skipped) == (2, {"content is not text (image)": 1, "not valid JSON": 1})


def test_a_pair_may_have_a_label_and_the_last_may_lack_its_answer(plan):
    pairs = [{"system": "S", "input": "A", "output": "B", "lang": "en"}, {"input": "C"}]
    assert outlines(plan([{"conversation": pairs}], turns="last")) == ["system:S user:A assistant:B user:C"]


def test_one_of_several_wrapped_lists_is_chosen_by_column(plan):
    whole = {"system": "S", "train": [{"question": "A"}], "test": [{"question": "B"}, {"question": "C"}]}
    with pytest.raises(UsageError, match=r"several lists of rows \(train, test\).*--column"):
        plan([whole])
    assert outlines(plan([whole], column="test.question")) == ["system:S user:B", "system:S user:C"]


@pytest.mark.parametrize(
    "rows",
    [
        [{"dialog": [{"question": "A"}, {"question": "And then?"}]}] * 2,
        [{"history": [{"user": "ann", "question": "A", "answer": "B"}]}] * 2,
        [{"contents": "A passage.", "history": "Unwell since May."}],
    ],
    ids=["a list in each row", "a pair with other text", "names with another meaning"],
)
def test_an_ambiguous_shape_is_refused_with_the_flag_that_settles_it(plan, rows):
    with pytest.raises(UsageError, match="--column"):
        plan(rows)


def test_geminis_calls_results_and_tools_are_read(plan):
    call = {"functionCall": {"name": "f", "args": {"a": 1}}}
    contents = [
        {"parts": [{"text": "Tide?"}]},
        {"role": "model", "parts": [{"text": "Hm.", "thought": True}, call]},
        {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"at": 4}}}]},
    ]
    tools = [{"functionDeclarations": [{"name": "f", "parameters": {"type": "OBJECT"}}]}]
    image = {"contents": [{"parts": [{"text": "What is it?"}, {"inlineData": {"data": "AAAA"}}]}]}
    rows = [{"contents": contents, "tools": tools, "generationConfig": {"topK": 1}}, image]
    (prompt,), census = plan(rows)
    assert (outline(prompt), schemas(prompt)) == ('user:Tide? f{"a": 1}={"at": 4} +f', {"f": {"type": "object"}})
    assert census.skipped == {"content is not text": 1}
    assert outlines(plan(rows, turns="last")) == ['user:Tide? assistant: tool:{"at": 4} +f']


def test_a_table_with_no_header_is_told_so():
    with pytest.raises(UsageError, match="no header line"):
        planned(INPUTS / "refused/no_header.tsv")


def schemas_in(name):
    return {tool: schema for prompt in planned(INPUTS / name)[0] for tool, schema in schemas(prompt).items()}


def test_a_map_of_parameters_becomes_a_schema():
    found = schemas_in("07_xlam.json")
    assert found["next_trams"]["required"] == ["stop"]
    types = {name: item["type"] for schema in found.values() for name, item in schema["properties"].items()}
    assert types == {"stop": "integer", "limit": "integer", "values": "array", "type": "string"}


def test_required_on_a_property_moves_to_its_parent():
    found = schemas_in("15_required_on_property.jsonl")
    properties = {"text": {"type": "string"}, "copies": {"type": "integer"}}
    assert found["print_label"] == {"type": "object", "properties": properties, "required": ["text"]}
    field = found["add_field"]["properties"]["field"]
    assert (field["required"], list(field["properties"])) == (["label"], ["label", "required"])


KEYWORDS = st.sampled_from(["type", "required", "properties", "items", "anyOf", "enum", "description", "minimum", "a"])
VALUES = st.sampled_from([None, True, False, 1, "", "a", "object", "string", "any", "List[int]", "dict"])
SCHEMAS = st.recursive(VALUES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYWORDS, inner, max_size=3))


@pytest.mark.slow
@given(st.dictionaries(KEYWORDS, SCHEMAS, max_size=3))
def test_a_repaired_schema_is_valid_and_a_valid_one_is_not_altered(inner):
    schema = {"type": "object", "properties": {"p": inner}}
    result = with_valid_schema({"function": {"name": "f", "parameters": schema}})["function"]["parameters"]
    Draft202012Validator.check_schema(result)
    if Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(schema):
        assert json.dumps(result) == json.dumps(schema)


def test_repairing_a_schema_keeps_the_prompts_id(plan):
    (prompt,), _ = plan([{"prompt": "Hi", "tools": [{"name": "f", "parameters": {"type": "dict"}}]}])
    assert (prompt.id, schemas(prompt)) == ("fc30e467b12ea18ba65cbcb2", {"f": {"type": "object"}})


def test_tool_markup_goes_and_the_rest_of_the_system_message_stays(plan):
    system = 'Be brief.\n\n# Tools\n\nSee <tools></tools>:\n<tools>\n{"name": "f", "parameters": {}}\n</tools>\nUse <tool_call>.'  # noqa: E501
    assert outlines(plan([{"system": system, "prompt": "Hi"}])) == ["system:Be brief. user:Hi +f"]
    about = "Explain <tools> and <tool_call> tags."
    assert outlines(plan([{"system": about, "prompt": "Hi"}])) == [f"system:{about} user:Hi"]


def test_a_template_substitutes_and_evaluates_nothing(plan):
    row = {"Text": "{q.ask} {0.__class__}", "q": {"ask": "Why?", "choices": ["a", 2]}, "hint": None, "system": "S"}
    found = plan([row], template=r"{text}\n{{{q.ask}}}{hint}\n{q.choices} {q.choices.0} \\neq")
    assert outlines(found) == ["system:S user:{q.ask} {0.__class__}\n{Why?}\na\n2 a \\neq"]
    with pytest.raises(UsageError, match=r"column 'text.__class__' is missing(.|\n)*Its columns are: 'Text'"):
        plan([row], template="{text.__class__}")


@pytest.mark.parametrize("template", ["{a", "{}", "a", "{a!r}", "{a:>9999999999}", '{"a": 1} {a}'])
def test_a_template_that_does_more_than_name_columns_is_refused(plan, template):
    with pytest.raises(UsageError, match="--template, `template:`"):
        plan([{"a": "x"}], template=template)


def test_a_template_reads_the_columns_of_a_csv(tmp_path):
    (tmp_path / "a.csv").write_text("Export\ntitle;body\nFog;Thick\nRain;\n")
    assert outlines(planned(tmp_path / "a.csv", template="{title}: {body}")) == ["user:Fog: Thick", "user:Rain: "]


def test_a_dotted_column_reads_a_nested_one_with_its_neighbours(plan):
    call = {"msgs": [{"role": "user", "content": "Hi"}], "system": "S", "doc": "Fog is thick."}
    for row in ({"log": {"call": call}, "msgs": "other"}, {"log": json.dumps({"call": call})}):
        with pytest.raises(UsageError, match=r"--ignore-column log\.call\.doc "):
            plan([row], column="log.call.msgs")
        assert outlines(plan([row], column="log.call.msgs", ignore_columns=("log.call.doc",))) == ["system:S user:Hi"]
    assert outlines(plan([{"a.b": "flat", "a": {"b": "nested"}}], column="a.b", ignore_columns=("a",))) == ["user:flat"]
    assert outlines(plan([{"a": {"b.c": "dotted"}}], column="a.b.c")) == ["user:dotted"]
    assert outlines(plan([{"a": ["x", "y"]}], column="a.1", ignore_columns=("a.0",))) == ["user:y"]


def chat(name, turns, answered=False):
    messages = []
    for turn in range(turns):
        messages += [{"role": "user", "content": f"Question {name}.{turn}"}, {"role": "assistant", "content": "Yes."}]
    return {"messages": messages if answered else messages[:-1]}


@pytest.mark.parametrize("answered", [False, True])
def test_count_is_taken_after_a_log_has_collapsed(plan, answered):
    log = [chat(name, turns, answered) for turns in (2, 1, 6, 3, 4, 5) for name in range(40)]
    prompts, census = plan(log, count=10)
    assert ([len(prompt.exchanges) for prompt in prompts], census.collapsed) == ([6] * 10, 200)
    assert prompts == plan([chat(name, 6) for name in range(40)], count=10)[0]


def test_chats_that_only_open_alike_stay_apart(plan):
    other_answer, other_tools = chat(0, 2), {**chat(0, 1), "tools": [{"name": "f", "parameters": {}}]}
    other_answer["messages"][1]["content"] = "No."
    assert len(plan([chat(0, 3), other_answer, other_tools])[0]) == 3


def test_turns_last_generates_one_answer_after_the_sources_history(project, server):
    project.configure({"turns": "last"}).prompts([chat(0, turns, turns == 3) for turns in (1, 2, 3)]).run()
    assert asked(server) == ["Question 0.2"]
    assert json.loads(project.rows()[0]["new_messages"]) == chat(0, 3)["messages"]


def test_turns_last_invents_no_earlier_answer(plan):
    with pytest.raises(UsageError, match="an earlier turn has no answer"):
        plan([{"turns": ["One", "Two"]}], turns="last")
