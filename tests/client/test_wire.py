"""Replies recorded from real servers, played back through the real client."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Loopback

from pipeline.client.chat import ChatRoute, parse_chat
from pipeline.client.client import Client, refit
from pipeline.client.connection import Connection
from pipeline.client.load import Load
from pipeline.client.native import LocalTokenizer, NativeRoute, StreamKind, _GenerateReply
from pipeline.client.probe.advice import Problem
from pipeline.client.probe.diagnosis import examine
from pipeline.client.probe.requirements import Requirements
from pipeline.client.request import Progress, Request
from pipeline.client.splitting import Splitter
from pipeline.core.config import Generation
from pipeline.core.records import Failure, Reason
from pipeline.core.reply_text import split_calls, split_reasoning
from support import FIXTURES

REQUEST = Request([{"role": "user", "content": "What is 2 plus 3?"}], None, Generation(), 64)


def recording(name):
    return json.loads((FIXTURES / "wire" / f"{name}.json").read_text())


def replay(use, *names):
    """Each recording answers its own path, and any other path is a 404."""
    recordings = {found["request"]["path"]: found for found in map(recording, names)}

    async def handle(request):
        found = recordings.get(request.path, {"body": "", "status": 404})
        if "event-stream" in found.get("content_type", ""):
            return web.Response(text=found["body"], content_type="text/event-stream")
        return web.json_response(found["body"], status=found["status"])

    async def main():
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", handle)
        async with Loopback(app, host="127.0.0.1") as server:
            connection = Connection(f"http://127.0.0.1:{server.port}")
            try:
                return await use(connection)
            except Failure as failure:
                return failure
            finally:
                await connection.close()

    return asyncio.run(main())


def complete(name):
    def use(connection):
        route = ChatRoute(connection, "m", is_vllm="vllm" in name, streams="/stream_" in name)
        return Client(route, "m").complete(REQUEST, Progress())

    return replay(use, name)


def send(name):
    return replay(lambda connection: ChatRoute(connection, "m").send(REQUEST, Progress()), name)


WITH_IDS = [
    *("sglang-0.5.23/chat_return_token_ids", "sglang-0.5.23/chat_sglext_ids", "sglang-1.0.1/chat_return_token_ids"),
    *("sglang-router-0.3.2-worker-id-flags/chat_return_token_ids", "smg-1.13.0/chat_return_token_ids"),
    "vllm-0.32.0/chat_thinking_true",
]


@pytest.mark.parametrize("name", WITH_IDS)
def test_each_dialect_gives_its_ids_and_passes_the_probe(name):
    c = complete(name)
    assert (len(c.prompt_ids), len(c.output_ids), c.prompt_ids[-1], c.output_ids[-1], c.stop_token) == (
        14,
        15,
        457,
        452,
        452,
    )
    assert c.reasoning.startswith("Okay. I add")
    assert c.content.startswith("The answer is")
    diagnosis = replay(
        lambda c: examine(c, Requirements([Generation()], False)), name, f"{name.partition('/')[0]}/v1_models"
    )
    assert (diagnosis.findings, diagnosis.capabilities.client.route.name) == ((), "chat")


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("sglang-0.5.23-parser-off/chat_thinking_true", Problem.NO_REASONING_PARSER),
        ("sglang-0.5.23-parser-off/chat_truncated_in_think", Problem.NO_REASONING_PARSER),
        ("sglang-0.5.23-wrong-parser/chat_thinking_true", Problem.WRONG_REASONING_PARSER),
        ("sglang-0.5.23/chat_thinking_false", Problem.THINKING_OFF),
        ("sglang-0.5.23/auth_wrong", Problem.WRONG_KEY),
        ("sglang-0.5.23/chat_tools", Problem.NO_TOOL_PARSER),
        ("sglang-0.5.9/chat_return_token_ids", Problem.NO_TOKEN_IDS),
        ("sglang-router-0.3.2/chat_return_token_ids", Problem.NO_TOKEN_IDS),
    ],
)
def test_the_probe_tells_the_problem_from_replies_alone(name, problem):
    needs = Requirements([Generation()], problem == Problem.NO_TOOL_PARSER, ids_from="chat")
    diagnosis = replay(lambda c: examine(c, needs), name, f"{name.partition('/')[0]}/v1_models")
    assert diagnosis.findings[0].problem == problem


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("sglang-0.5.23/chat_aborted", Reason.ABORTED),
        ("sglang-0.5.23/chat_aborted_while_queued", Reason.ABORTED),
        ("sglang-0.5.23/chat_eos_in_think", Reason.EMPTY_ANSWER),
        ("sglang-0.5.23/queue_full", Reason.BUSY),
        ("sglang-0.5.23/stream_queue_full", Reason.BUSY),
        ("sglang-0.5.23/stream_aborted", Reason.ABORTED),
        ("sglang-0.5.23/stream_err_prompt_too_long", Reason.PROMPT_TOO_LONG),
        ("sglang-router-0.3.2/stream_sglext_ids", Reason.NO_TOKEN_IDS),
        ("sglang-0.5.23/err_bad_role", Reason.BAD_REQUEST),
        ("sglang-0.5.23/err_prompt_too_long", Reason.PROMPT_TOO_LONG),
        ("sglang-0.5.23/chat_prompt_507_no_max_tokens", Reason.PROMPT_TOO_LONG),
        ("sglang-1.0.1/err_prompt_too_long", Reason.PROMPT_TOO_LONG),
        ("sglang-0.5.9/chat_truncated_in_think", Reason.NO_TOKEN_IDS),
        ("smg-1.13.0/chat_wrong_model", Reason.SERVER_ERROR),
        ("vllm-0.32.0/chat_tools", Reason.BAD_REQUEST),
    ],
)
def test_a_failure_has_its_reason_and_a_plain_message(name, reason):
    failure = complete(name)
    assert failure.reason == reason
    assert not failure.detail.partition(": ")[2].startswith("{")


@pytest.mark.parametrize(
    "name",
    [
        *(
            "sglang-0.5.23/chat_truncated_in_think",
            "sglang-0.5.23/chat_truncated_in_answer",
            "sglang-0.5.23/chat_whitespace",
        ),
        *("sglang-0.5.23/chat_truncated_at_think_close", "sglang-0.5.23/chat_eos_on_last_allowed_token"),
        "sglang-0.5.23-tool-parser-api-key/chat_tools",
    ],
)
def test_a_good_reply_is_kept_untrimmed(name):
    assert complete(name).reasoning == recording(name)["body"]["choices"][0]["message"]["reasoning_content"]


@pytest.mark.parametrize(
    ("streamed", "whole"),
    [
        ("sglang-0.5.23/stream_sglext_ids", "sglang-0.5.23/chat_return_token_ids"),
        ("sglang-1.0.1/stream_sglext_ids", "sglang-1.0.1/chat_return_token_ids"),
        ("smg-1.13.0/stream_sglext_ids", "smg-1.13.0/chat_return_token_ids"),
        ("vllm-0.32.0/stream_return_token_ids", "vllm-0.32.0/chat_thinking_true"),
    ],
)
def test_each_dialects_stream_gives_the_same_row_as_its_whole_reply(streamed, whole):
    one, other = (
        (c.prompt_ids.tolist(), c.output_ids.tolist(), c.reasoning, c.content, c.stop_token)
        for c in map(complete, (streamed, whole))
    )
    assert one == other


def test_vllm_gets_the_reasoning_of_the_history_under_both_names():
    sent = []

    async def post(path, body, *_):
        sent.extend(body["messages"])
        return recording("vllm-0.32.0/chat_thinking_true")["body"]

    history = [{"role": "assistant", "content": "", "reasoning_content": "I need the tool."}]
    route = ChatRoute(SimpleNamespace(post=post), "m", is_vllm=True)
    asyncio.run(route.send(Request(history, None, Generation(), 64), Progress()))
    assert sent[0]["reasoning"] == sent[0]["reasoning_content"] == "I need the tool."


def test_sglang_0_5_17_names_the_output_ids_token_ids():
    body = recording("sglang-0.5.23/chat_return_token_ids")["body"]
    body["choices"][0]["token_ids"] = ids = body["choices"][0].pop("response_token_ids")
    assert parse_chat(body, REQUEST).output_ids.tolist() == ids


@pytest.mark.parametrize(
    ("name", "asked", "fitted"),
    [
        ("sglang-0.5.23/err_max_tokens_over_context", 9999, 512),
        ("sglang-1.0.1/err_max_tokens_over_context", 9999, 512),
        ("sglang-0.5.23/err_prompt_plus_max_tokens", 505, 498),
        ("sglang-0.5.9/chat_prompt_plus_max_tokens", 505, 498),
        ("sglang-1.0.1/err_prompt_plus_max_tokens", 505, 498),
    ],
)
def test_max_tokens_is_fitted_from_each_wording(name, asked, fitted):
    assert refit(send(name), asked) == fitted


@pytest.mark.parametrize("server", ["sglang-0.5.23", "sglang-0.5.9", "sglang-router-0.3.2"])
def test_generate_keeps_the_ids_that_went_in_and_came_out(server):
    recorded = recording(f"{server}/generate_input_ids")
    ids = recorded["request"]["body"]["input_ids"]
    renderer = SimpleNamespace(render=lambda _: (ids, "<think>"))

    def use(connection):
        route = NativeRoute(connection, "m", LocalTokenizer(renderer), Splitter(connection, None, None), {}, False)
        return Client(route, "m").complete(REQUEST, Progress())

    c = replay(use, f"{server}/generate_input_ids")
    assert (c.prompt_ids.tolist(), c.output_ids.tolist()) == (ids, recorded["body"]["output_ids"])
    assert f"{c.reasoning}</think>{c.content}" == recorded["body"]["text"]


@pytest.mark.parametrize(
    ("text", "call_id"),
    [
        ("<|tool_calls_section_begin|>", "functions.f:1"),
        ("<|open|>tools<|sep|>", "f:1"),
        ("<tool_call>", "call_000000000000000000000001"),
    ],
)
def test_a_call_from_generate_gets_the_id_that_chat_gives_it_after_the_earlier_calls(text, call_id):
    async def post(path, *_):
        replies = {
            "/generate": {"text": text, "output_ids": [5], "meta_info": {"finish_reason": {"type": "stop"}}},
            "/parse_function_call": {"calls": [{"name": "f", "parameters": {}}]},
        }
        return replies[path]

    connection, tokenizer = SimpleNamespace(post=post), LocalTokenizer(SimpleNamespace(render=lambda _: ([1], "")))
    route = NativeRoute(connection, "m", tokenizer, Splitter(connection, None, "parser"), {}, False)
    request = Request([{"role": "assistant", "tool_calls": [{}]}], "[]", Generation(), 64)
    assert json.loads(asyncio.run(route.send(request, Progress())).tool_calls)[0]["id"] == call_id


def test_a_call_that_does_not_close_the_block_is_split_locally():
    text = recording("sglang-0.5.23/chat_tools")["body"]["choices"][0]["message"]["content"]
    reasoning, content = split_reasoning(f"<think>I need it.{text}")
    assert (reasoning, split_calls(content)) == ("I need it.", ("", [("get_weather", '{"city": "Oslo"}')]))
    assert split_calls('Sure.\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>') == (
        "Sure.",
        [("f", '{"a": 1}')],
    )


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("sglang-0.5.23/v1_loads_kv_pressure", Load(2, 2, 670, 1400, 4)),
        ("sglang-0.5.9/v1_loads", Load(0, 0, 0, 8192, 4096)),
        ("sglang-0.5.9/get_load", Load(0, 0, 0, 0, 0)),
    ],
)
def test_each_load_endpoint_is_understood(name, load):
    assert Load.parse(recording(name)["body"]) == load


@pytest.mark.parametrize(
    ("arguments", "calls"), [('{"zone": "CET"}', [("get_time", '{"zone": "CET"}')]), ('{"a": 1, "b": 2}', [])]
)
def test_a_kimi_call_with_a_bare_counter_gets_the_tool_that_its_arguments_fit(arguments, calls):
    tools = [
        {"function": {"name": name, "parameters": {"properties": {key: {}}}}}
        for name, key in (("get_weather", "city"), ("get_time", "zone"))
    ]
    text = f"<|tool_calls_section_begin|><|tool_call_begin|>3<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
    assert split_calls(text, json.dumps(tools))[1] == calls
    assert split_calls(text, json.dumps(tools[:1]))[1] == [("get_weather", arguments)]


def test_an_incremental_stream_that_opens_with_one_token_twice_keeps_both():
    lines = (FIXTURES / "wire/incremental_stream.sse").read_text().splitlines()
    reply = _GenerateReply(Progress(), StreamKind())
    for line in (line for line in lines if line.startswith("data: {")):
        reply.add(json.loads(line.removeprefix("data: ")))
    assert (reply.ids.tolist()[:3], len(reply.ids), reply.text[:3]) == ([16, 16, 374], 9, "11 ")
