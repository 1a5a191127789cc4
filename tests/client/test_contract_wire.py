"""The stand-in words its replies as real SGLang does."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
from raw_http import chat, events, generate, post, posted, prompt_ids

from lab import real
from lab.processes import get_json
from lab.standin.engine import Hardware
from lab.standin.server import CHAT, StandIn
from support import WEATHER, until

TOOLS = [{"type": "function", "function": WEATHER}]
STREAM_WITH_IDS = {
    "stream": True,
    "stream_options": {"include_usage": True},
    "return_input_ids_in_sglext": True,
    "return_output_ids_in_sglext": True,
}


@pytest.fixture(params=["stand-in", pytest.param("real", marks=[pytest.mark.slow, pytest.mark.xdist_group("sglang")])])
def url(request):
    if request.param == "real":
        yield request.getfixturevalue("sglang")
    else:
        with StandIn(Hardware(speed=5000), context=4096) as server:
            yield server.url


def whole_chat(url, text, **more):
    return post(url, CHAT, chat(text, return_token_ids=True, **more))["choices"][0]


@pytest.mark.parametrize("more", [{}, {"tools": TOOLS}, {"chat_template_kwargs": {"thinking": False}}])
def test_tokenize_and_generate_give_the_ids_of_chat(url, more):
    choice, prompt = whole_chat(url, "Weather in Oslo?", **more), prompt_ids(url, "Weather in Oslo?", **more)
    last = events(url, "/generate", generate(prompt))[-1]
    assert (prompt, last["output_ids"]) == (choice["prompt_token_ids"], choice["response_token_ids"])
    assert last["meta_info"]["finish_reason"] == {"type": "stop", "matched": last["output_ids"][-1]}
    assert last["text"] == post(url, "/detokenize", {"model": "m", "tokens": last["output_ids"]})["text"]


def test_a_generate_stream_is_cumulative_and_keeps_its_interval(url):
    prompt = prompt_ids(url, "Think forever.")
    chunks = events(url, "/generate", generate(prompt, max_new_tokens=40, stream_interval=16))
    lengths = [len(chunk["output_ids"]) for chunk in chunks]
    # A busy SGLang sends only the newest of the chunks that have piled up.
    assert set(lengths) <= {1, 17, 33, 40}
    assert len(lengths) > 1
    for earlier, later in pairwise(chunks):
        assert later["text"].startswith(earlier["text"])
        assert later["output_ids"][: len(earlier["output_ids"])] == earlier["output_ids"]
        assert earlier["meta_info"]["finish_reason"] is None
    assert [chunk["meta_info"]["completion_tokens"] for chunk in chunks] == lengths
    meta = chunks[-1]["meta_info"]
    assert meta["finish_reason"] == {"type": "length", "length": 40}
    assert meta["prompt_tokens"] == len(prompt)
    assert meta["weight_version"] == get_json(f"{url}/get_model_info")["weight_version"] == "default"


def test_prompt_ids_and_the_output_so_far_continue_a_reply(url):
    prompt = prompt_ids(url, "What is 2 plus 3?")
    whole = post(url, "/generate", generate(prompt, stream=False))["output_ids"]
    for cut in (3, len(whole) - 3):  # in the reasoning, and in the answer
        rest = events(url, "/generate", generate(prompt + whole[:cut]))[-1]
        assert rest["output_ids"] == whole[cut:]
        assert rest["meta_info"]["prompt_tokens"] == len(prompt) + cut


def test_the_parser_endpoints_split_as_chat_does(url):
    message = whole_chat(url, "Weather in Paris and Lima?", tools=TOOLS)["message"]
    prompt = prompt_ids(url, "Weather in Paris and Lima?", tools=TOOLS)
    text = post(url, "/generate", generate(prompt, stream=False, skip_special_tokens=False))["text"]
    unopened = post(url, "/separate_reasoning", {"text": text, "reasoning_parser": "kimi_k2"})
    assert unopened == {"reasoning_text": "", "text": text}
    split = post(url, "/separate_reasoning", {"text": f"<think>{text}", "reasoning_parser": "kimi_k2"})
    assert split["reasoning_text"] == message["reasoning_content"]
    parsed = post(url, "/parse_function_call", {"text": split["text"], "tools": TOOLS, "tool_call_parser": "kimi_k2"})
    calls = [{"name": call["name"], "arguments": call["parameters"]} for call in parsed["calls"]]
    assert calls == [call["function"] for call in message["tool_calls"]]
    assert len(calls) == 2


@pytest.mark.parametrize(("text", "more"), [("What is 2 plus 3?", {}), ("Weather in Oslo?", {"tools": TOOLS})])
def test_a_chat_stream_adds_up_to_the_whole_reply_and_ends_with_its_ids(url, text, more):
    choice = whole_chat(url, text, **more)
    *chunks, ids, usage = events(url, CHAT, chat(text, **STREAM_WITH_IDS, **more))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    for key in ("reasoning_content", "content"):
        assert "".join(delta.get(key) or "" for delta in deltas) == (choice["message"][key] or "")
    arguments = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls") or ()]
    assert "".join(arguments) == ('{"city": "Oslo"}' if more else "")
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    assert ids["sglext"] == {"input_ids": choice["prompt_token_ids"], "output_ids": [choice["response_token_ids"]]}
    assert usage["usage"]["completion_tokens"] == len(choice["response_token_ids"])


def test_a_chat_stream_refuses_return_token_ids(url):
    refusal = post(url, CHAT, chat("Say cat.", stream=True, return_token_ids=True), status=400)
    assert "return_token_ids is not supported with streaming" in refusal["message"]


def test_a_prompt_that_is_too_long_is_a_400_on_chat_and_an_event_on_generate(url):
    assert "longer than the model's context" in post(url, CHAT, chat("~" * 5000, stream=True), status=400)["message"]
    (event,) = events(url, "/generate", generate(prompt_ids(url, "~" * 5000)))
    assert event["error"]["code"] == 400
    assert "longer than the model's context" in event["error"]["message"]


def load(url):
    (found,) = get_json(f"{url}/v1/loads")["loads"]
    return found["num_running_reqs"], found["num_waiting_reqs"]


@pytest.fixture(scope="module", params=["stand-in", pytest.param("real", marks=pytest.mark.slow)])
def one_slot(request):
    """A server with room for one running request and one waiting."""
    if request.param == "real":
        with real.sglang(*real.PARSERS, "--max-running-requests", "1", "--max-queued-requests", "1") as url:
            yield url
    else:
        with StandIn(Hardware(slots=1, speed=10, max_queue=1)) as server:
            yield server.url


@pytest.mark.xdist_group("one_slot")
def test_a_full_queue_is_told_inside_the_stream_and_a_closed_connection_frees_its_slot(one_slot):
    url = one_slot
    endless = generate(prompt_ids(url, "Think forever."), max_new_tokens=4000, ignore_eos=True)
    with ThreadPoolExecutor() as pool, posted(url, "/generate", endless) as running:
        assert json.loads(running.readline().removeprefix(b"data: "))["meta_info"]["finish_reason"] is None
        queued = pool.submit(events, url, "/generate", generate(endless["input_ids"], max_new_tokens=2))
        until(lambda: load(url) == (1, 1))
        assert events(url, CHAT, chat("Say cat.", stream=True))[0]["error"]["code"] == 503
        finish = events(url, "/generate", endless)[0]["meta_info"]["finish_reason"]
        assert (finish["type"], finish["status_code"], finish["message"]) == (
            "abort",
            503,
            "The request queue is full.",
        )
        assert not queued.done()
    assert len(queued.result()[-1]["output_ids"]) == 2
