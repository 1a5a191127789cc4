"""What `Client` makes of a request and of its streamed reply, on a route that needs no server."""

import asyncio
import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

from pipeline.client.chat import ToolCall, calls_json
from pipeline.client.client import Client, SpecialTokens
from pipeline.client.request import Progress, Request
from pipeline.core.config import Generation
from pipeline.core.records import Completion, Failure, Reason, Unfinished
from pipeline.core.reply_text import split_calls, split_reasoning
from pipeline.rules import calls, checks
from support import FIXTURES

REPLIES = FIXTURES / "inputs" / "replies"
TAGS = ["<|im_end|>", "</think>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>"]
SPECIAL = SpecialTokens(1, 2, 3, 4)  # the ids of TAGS
TOKEN = re.compile(r"</think>|<\|\w+\|>|\s?\w{1,4}|.", re.S)


@dataclass
class Scripted:
    """A route whose model writes `text`, in chunks of 64 tokens."""

    text: str = ""
    stops: bool = True
    streams = continues = True

    async def send(self, request, progress):
        tokens, numbers = TOKEN.findall(self.text), {tag: number for number, tag in enumerate(TAGS, 1)}
        ids = [numbers.setdefault(token, len(numbers) + 1) for token in tokens]
        for start in range(0, len(ids), 64):
            chunk = np.array(ids[start : start + 64], np.int32)
            progress.add("".join(tokens[start : start + 64]), chunk, len(chunk))
        ids = np.array(ids + [SPECIAL.stop] * self.stops, np.int32)
        reasoning, content = split_reasoning(f"<think>{self.text}")
        content, made = split_calls(content)
        tool_calls = calls_json([ToolCall("id", *call) for call in made])
        finish = "stop" if self.stops else "length"
        return Completion(ids[:1], ids, 1, len(ids), reasoning, content, tool_calls, finish, None, True, request.tools)


def rows(name):
    return [json.loads(line) for line in (REPLIES / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def raw_reply(row):
    marked = "".join(
        "<|tool_call_begin|>{id}<|tool_call_argument_begin|>{function[arguments]}<|tool_call_end|>".format(**call)
        for call in row.get("tool_calls", ())
    )
    section = marked and f"<|tool_calls_section_begin|>{marked}<|tool_calls_section_end|>"
    return row.get("raw_reply") or f"{row['reasoning']}</think>{row['content']}{section}"


def streamed(row, is_last_try):
    """The completion or the reason of its failure, and how far the reply came."""
    client = Client(Scripted(raw_reply(row), row.get("finish_reason") != "length"), "m", special=SPECIAL)
    tools = json.dumps(row["tools"]) if "tools" in row else None
    request = Request([{"role": "user", "content": row["prompt"]}], tools, Generation(), 9999, is_last_try=is_last_try)
    progress = Progress()
    try:
        return asyncio.run(client.complete(request, progress)), progress
    except Failure as failure:
        return failure.reason, progress


@pytest.mark.parametrize("name", ["worked_steps", "letter_data", "asked_to_repeat", "matrix_at_the_cut"])
def test_a_good_reply_that_repeats_is_kept_on_the_last_try(name):
    for row in rows(name):
        completion, progress = streamed(row, is_last_try=True)
        assert (completion.reasoning, completion.content) == (row["reasoning"], row["content"])
        assert progress.check() is None  # had it been interrupted, it would be continued
        assert checks.check(completion, row["prompt"]) is None


def test_a_suspected_reply_is_cut_on_an_earlier_try():
    row = rows("worked_steps")[0]
    reason, progress = streamed(row, is_last_try=False)
    assert reason == progress.check() == Reason.LOOP
    assert len(progress.text) < len(row["reasoning"])


@pytest.mark.parametrize("is_last_try", [False, True])
def test_a_quoted_run_of_replacement_characters_is_no_garbage(is_last_try):
    (row,) = rows("quoted_mojibake")
    row["content"] += " ".join(f"Line {n * n} is fine." for n in range(60))  # long enough to be checked as it grows
    assert streamed(row, is_last_try)[0].content == row["content"]
    assert streamed({**row, "prompt": "Why is my log odd?"}, is_last_try)[0] == Reason.GARBAGE


@pytest.mark.parametrize("is_last_try", [False, True])
def test_a_repeated_call_is_cut_on_every_try(is_last_try):
    (row,) = rows("repeated_call")
    reason, progress = streamed(row, is_last_try)
    assert reason == Reason.LOOP
    assert progress.text.count("<|tool_call_end|>") < 50 < len(row["tool_calls"])


@pytest.mark.parametrize("is_last_try", [False, True])
def test_a_counter_that_runs_until_the_tokens_do_is_a_loop_on_every_try(is_last_try):
    assert streamed(*rows("counting_loop_in_answer"), is_last_try)[0] == Reason.LOOP


def test_each_call_that_the_model_wrote_must_be_parsed_even_if_its_tool_is_unknown():
    dropped, in_think_block, undeclared = (streamed(row, False)[0] for row in rows("raw_replies_with_bad_calls"))
    assert (dropped, in_think_block) == (Reason.DROPPED_TOOL_CALL, Reason.UNPARSED_TOOL_CALL)
    assert calls.count_undeclared(undeclared.tool_calls, undeclared.tools) == 1
    assert calls.count_undeclared(undeclared.tool_calls.replace("browse", "lookup"), undeclared.tools) == 0


def test_a_reply_is_continued_only_in_the_thinking_mode_that_began_it():
    client, ids = Client(Scripted(), "m", weights="w"), np.arange(5, dtype=np.int32)
    start = Unfinished("c", 0, ids, ids, client.signature(Generation()))

    def is_continued(start, **settings):
        return client.adapt(Request([], None, Generation(**settings), 64, start)).start is not None

    assert is_continued(start)
    assert not is_continued(start, reasoning="none")
    without_the_mode = "b3030da20464028c1bffa6cd4d6ef7b79e6b28a282509220"  # as earlier releases stored it
    assert is_continued(replace(start, made_by=without_the_mode))


def test_a_partial_reply_is_shortened_so_that_a_lower_max_tokens_leaves_room_for_one_token():
    client, ids = Client(Scripted(), "m"), np.arange(50, dtype=np.int32)
    start = Unfinished("c", 0, ids, ids, client.signature(Generation()))
    assert client.adapt(Request([], None, Generation(), 20, start)).start.output_ids.tolist() == list(range(19))
