import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.records import ToolResult
from pipeline.planning.plan import decode, encode
from pipeline.sources import glaive
from pipeline.sources.formats import FORMATS
from pipeline.sources.prompt_building import build_prompt
from pipeline.sources.transcript import Unusable
from support import WEATHER, weather

SYSTEM = (
    f"SYSTEM: Use these -\n{json.dumps(WEATHER, indent=4)}\n\n{json.dumps({'name': 'f', 'parameters': {}}, indent=4)}\n"
)
CHAT = (
    'USER: Weather in Oslo?\n\n\nASSISTANT: <functioncall> {"name": "get_weather", "arguments": \'{"city": "Oslo"}\'} '
    '<|endoftext|>\n\n\nFUNCTION RESPONSE: {"celsius": 4}\n\n\nASSISTANT: Cold. <|endoftext|>\n\nUSER: Thanks.\n\n\n'
)


def prompt_of(name, row, turns="all", seed=0):
    found = FORMATS[name]
    return build_prompt(found.parse(row, found.keys[0]), turns, seed, False)


def texts(prompt):
    return [[message["content"] for message in exchange.messages] for exchange in prompt.exchanges]


def test_glaive_gives_the_tools_the_user_turns_and_the_recorded_results():
    prompt, notes = prompt_of("glaive", {"system": SYSTEM, "chat": CHAT})
    assert (texts(prompt), notes) == ([["Use these", "Weather in Oslo?"], ["Thanks."]], set())
    assert [tool["function"] for tool in json.loads(prompt.tools)] == [WEATHER, {"name": "f", "parameters": {}}]
    assert prompt.exchanges[0].results == (ToolResult("get_weather", '{"city": "Oslo"}', '{"celsius": 4}'),)
    assert decode(encode(prompt)) == prompt


@pytest.mark.parametrize(
    ("call", "arguments"),
    [
        ("""{"name": "f", "arguments": '{"a": "it's"}'}""", {"a": "it's"}),
        ("""{"name": "f", "arguments": '{"a": "it\\'s"}'}""", {"a": "it's"}),
        ("""{"name": "f", "arguments": '{\n  "a": 1\n}'}}""", {"a": 1}),
        ("""{"name": "f", "arguments": {"a": 1}}""", {"a": 1}),
        ("""{"name": "f", "arguments": null}""", {}),
        ("""{"name": "f"}""", {}),
        ("""{"name": "f", "arguments": '[1]'}""", None),
        ("""{"name": "f", "arguments": '{"a": Infinity}'}""", None),
        ("""{"name": "f", "arguments": '{"a": """, None),
    ],
)
def test_a_damaged_glaive_call_still_names_its_tool(call, arguments):
    (_, turn) = glaive.parse(
        {"chat": f"USER: Go.\n\nASSISTANT: Sure. <functioncall> {call} <|endoftext|>"}, "chat"
    ).turns
    (found,) = turn.calls
    assert (turn.text, found.name, found.arguments and json.loads(found.arguments)) == ("Sure.", "f", arguments)


def test_what_is_left_out_of_a_row_is_noted():
    chat = "ASSISTANT: Hello.\n\nUSER: One.\n\nUSER: Two.\n\nFUNCTION RESPONSE: {}\n\nUSER: Three.\nUSER: Still three."
    prompt, notes = prompt_of("glaive", {"system": SYSTEM + json.dumps(WEATHER), "chat": chat})
    assert texts(prompt) == [["Use these", "One.", "Two."], ["Three.\nUSER: Still three."]]
    assert (len(notes), len(json.loads(prompt.tools))) == (3, 2)


PIECES = st.sampled_from(
    [
        "USER: ",
        "\n\nASSISTANT: ",
        "\n\nFUNCTION RESPONSE: ",
        "<functioncall>",
        "{",
        "}",
        "'",
        '"',
        "\\",
        "\ud83d",
        "NaN",
        "[" * 2000,
        "",
    ]
)
EDITS = st.lists(st.tuples(st.integers(0, 300), st.integers(0, 40), PIECES | st.text(max_size=4)), max_size=6)


def edited(text, edits):
    for start, length, piece in edits:
        text = text[:start] + piece + text[start + length :]
    return text


@pytest.mark.slow
@given(EDITS, EDITS, st.sampled_from(["all", "first", "random"]))
def test_a_damaged_glaive_row_gives_a_prompt_or_a_reason(system_edits, chat_edits, turns):
    for system in (SYSTEM, edited(SYSTEM, system_edits)):
        with suppress(Unusable):
            prompt, _ = prompt_of("glaive", {"system": system, "chat": edited(CHAT, chat_edits)}, turns)
            assert decode(encode(prompt)) == prompt
            assert all(exchange.messages[-1]["role"] != "assistant" for exchange in prompt.exchanges)


KEYS = st.sampled_from(
    ["role", "content", "from", "value", "text", "type", "tool_calls", "function", "name", "arguments"]
)
LEAVES = st.sampled_from([None, True, 1, 2**70, "", "x", "{}", "user", "assistant", "tool", "system", "function_call"])
ANY_JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4))
MESSAGES = st.lists(st.fixed_dictionaries({"role": LEAVES, "content": LEAVES}, optional={"tool_calls": ANY_JSON}))


@pytest.mark.slow
@given(ANY_JSON | MESSAGES, ANY_JSON, st.sampled_from(["all", "first", "random"]))
def test_no_format_crashes_on_any_json(value, tools, turns):
    for name, found in FORMATS.items():
        for row in ({found.keys[0]: value}, {found.keys[0]: value, "tools": tools}):
            with suppress(Unusable):
                assert prompt_of(name, row, turns)[0].exchanges


def test_turns_random_keeps_the_sources_history_up_to_a_seeded_turn():
    row = weather("Oslo", "Lima", then="Thanks.")
    histories = [prompt_of("messages", row, "random", seed)[0].exchanges[0].messages for seed in range(30)]
    assert {len(history) for history in histories} == {1, 4, 6}
    assert prompt_of("messages", row, "random", 3) == prompt_of("messages", row, "random", 3)
    _, called, *results = max(histories, key=len)[:4]
    ids = ["functions.get_weather:0", "functions.get_weather:1"]
    assert [call["id"] for call in called["tool_calls"]] == [result["tool_call_id"] for result in results] == ids


@pytest.mark.parametrize("key", ["tool_call_id", "name"])
def test_results_that_come_in_another_order_are_matched_to_their_own_calls(key):
    calls = [{"id": f"call {name}", "function": {"name": name, "arguments": "{}"}} for name in ("rain", "tide")]
    results = [
        {"role": "tool", key: f"call {name}" if key == "tool_call_id" else name, "content": f"About {name}."}
        for name in ("tide", "rain")
    ]
    row = {"messages": [{"role": "user", "content": "Sail?"}, {"role": "assistant", "tool_calls": calls}, *results]}
    recorded = prompt_of("messages", row)[0].exchanges[0].results
    assert [(result.name, result.content) for result in recorded] == [("tide", "About tide."), ("rain", "About rain.")]
    history = prompt_of("messages", row, "last")[0].exchanges[0].messages
    assert [message["tool_call_id"] for message in history[2:]] == ["functions.tide:1", "functions.rain:0"]


def test_the_id_does_not_depend_on_the_format_or_the_sources_answer():
    rows = {
        "messages": {
            "messages": [{"Role": "USER", "Content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}]
        },
        "sharegpt": {"conversations": [{"from": "Human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        "glaive": {"chat": "USER: Hi"},
        "swe_agent": {"trajectory": [{"role": "user", "text": "Hi"}]},
        "turns": {"turns": ["Hi"]},
        "alpaca": {"instruction": "Hi", "input": ""},
        "prompt": {"prompt": [[{"role": "user", "content": "Hi"}]]},
    }
    assert set(rows) == set(FORMATS)
    # Stored rows are found by this value, so it may never change.
    assert {prompt_of(name, row)[0].id for name, row in rows.items()} == {"e3c7cd1df9f120f7fbc4618f"}
