"""Build the reply that the stand-in's model and parsers give to a request, with or without faults.

wire.py then formats that reply as a response.
"""

import json
import re
import zlib
from dataclasses import dataclass
from random import Random
from typing import Any

from lab.standin import language
from lab.standin.language import CLOSE, END, PAD, Said

CALLS_BEGIN = language.TAGS[language.CALLS]
LOOP_TOKENS = 60  # the length of the passage that the "late_loop" fault repeats
_CALL = re.compile(r"<\|tool_call_begin\|>(functions\.(.+?):\d+)<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end\|>")
# The faults of the model that replace its whole reply, each with what the model says instead.
SAYINGS = {
    "skips_thinking": Said("", "Five."),
    "blank_reasoning": Said("\n \n", "Five."),
    "empty_answer": Said("The answer is five.", ""),
    "loop": Said("Let me check that again. " * 40, "Five."),
    "bangs": Said("!" * 300, None),
    "replacement_characters": Said("Okay.", "\ufffd" * 20),
    "quotes_the_tag": Said("Okay.", "The block ends with </think>, as you see."),
    "runs_past_turn": Said("Okay.", "Five.<|im_end|><|im_start|>user Thanks.<|im_end|><|im_start|><think>Bye."),
    "calls_without_arguments": Said(
        "Okay.", "", [{"id": "functions.now:0", "function": {"name": "now", "arguments": "{}"}}]
    ),
    "another_prompts_reply": Said(" ".join(f"Loaf {n} rests for {n * n} minutes." for n in range(20)), "Two hours."),
    "thinks_long": Said(" ".join(f"Step {n} holds." for n in range(200)), "Five."),
}


@dataclass(frozen=True)
class Question:
    """A generation request, to chat or to /generate."""

    body: dict[str, Any]  # shaped like a chat request
    prompt: list[int]
    continued: list[int]  # output that the client already has
    thinking: bool
    max_tokens: int
    faults: set[str]


@dataclass(frozen=True)
class Reply:
    ids: list[int]  # the new tokens only, without the output that the request asked to continue
    finish: str  # "stop", "length" or "abort"
    spoken: list[int]  # the ids from which the text is decoded: `ids` without the stop token or any corruption


@dataclass(frozen=True)
class Message:
    """A reply's text, as the parsers split it."""

    reasoning: str
    content: str
    content_start: int  # the offset of `content` in the reply's text
    calls: list[dict[str, Any]]


def long_reply_to(text: str) -> Said:
    """Return a long reply that no other question gets, so that the rule against copied replies passes it."""
    return Said(" ".join([text, *(f"Step {n} holds." for n in range(200))]), "Five.")


def reply_to(question: Question, said: Said, fault_at: int) -> Reply:
    """Return the reply that results from applying the question's faults to `said`, the healthy reply.

    The reply does not depend on the server's state, so any server can continue it.
    """
    faults = question.faults
    said = next((SAYINGS[fault] for fault in faults if fault in SAYINGS), said)
    if "thinks_long_about_it" in faults:
        said = long_reply_to(question.body["messages"][-1]["content"])
    if said.ids and question.thinking:
        ids = said.ids
    else:
        ids = language.encode(said.text(question.thinking)) + ([] if said.answer is None else [END])
    if "eos_in_think" in faults:
        ids = [token for token in ids if token != CLOSE]
    if "no_reasoning" in faults:
        ids = [CLOSE, *(token for token in ids if token != CLOSE)]
    if faults & {"gibberish", "late_loop"}:
        ids = _degenerate(question, said, fault_at)
    # A real model does not recover when it is asked to continue a bad reply, so the stand-in does not either.
    if said.ids and ids[: len(question.continued)] != question.continued:
        ids = question.continued + _gibberish(Random(0), question.max_tokens)
    ids = ids[len(question.continued) :] or [END]
    finish = "stop" if ids[-1] == END and len(ids) <= question.max_tokens else "length"
    if "runs_past_turn" in faults:  # imitate a server that does not know the stop token
        ids, finish = ids[:-1], "length"
    if "abort" in faults:
        ids, finish = ids[:3], "abort"
    ids = ids[: question.max_tokens]
    return Reply(_corrupted(ids, faults), finish, ids[:-1] if ids[-1:] == [END] else ids)


def _degenerate(question: Question, said: Said, fault_at: int) -> list[int]:
    """Return ids that start as normal reasoning and then turn into gibberish or a loop.

    The change comes after `fault_at` tokens, or where a long reply's reasoning ends if that is sooner.
    """
    random = Random(zlib.crc32(language.to_bytes(question.prompt)))
    start = said.ids[: min(said.ids.index(CLOSE), fault_at)] if said.ids else language.prose_ids(random, fault_at)
    tokens = len(question.continued) + question.max_tokens
    if "gibberish" in question.faults:
        return start + _gibberish(random, tokens)
    return start + language.prose_ids(random, LOOP_TOKENS) * (tokens // LOOP_TOKENS + 1)


def _gibberish(random: Random, tokens: int) -> list[int]:
    return random.choices(range(language.FIRST_WORD, language.VOCABULARY), k=tokens)


def _corrupted(ids: list[int], faults: set[str]) -> list[int]:
    if "tokens_after_stop" in faults:
        return [*ids, 100]
    if "zeros" in faults:
        return [PAD] * 32 + ids
    if faults & {"bad_id", "huge_id"}:
        return [-1 if "bad_id" in faults else 2**31 - 1, *ids[1:]]
    return ids


def split_reasoning(text: str) -> tuple[str, str]:
    reasoning, _, content = text.partition("</think>")
    return reasoning, content


def split_calls(content: str, faults: set[str]) -> tuple[str, list[dict[str, Any]]]:
    calls = [
        {
            "id": call_id,
            "type": "function",
            "function": {"name": name, "arguments": json.loads(given) if "object_arguments" in faults else given},
        }
        for call_id, name, given in _CALL.findall(content)
    ]
    if not calls or "no_tool_parser" in faults:
        return content, []
    return content.partition(CALLS_BEGIN)[0], calls


def message_of(question: Question, reply: Reply) -> Message:
    text = language.decode(reply.spoken)
    reasoning, content = "", text
    if question.thinking and not question.faults & {"no_parser", "wrong_parser"}:
        reasoning, content = split_reasoning(text)
    answer, calls = split_calls(content, question.faults) if reply.finish == "stop" else (content, [])
    return Message(reasoning, answer, len(text) - len(content), calls)


class Parsers:
    """The endpoints /separate_reasoning and /parse_function_call.

    As in SGLang, they use the parser that the request names, regardless of the parser that the server was started with.
    If a single /generate request has a parser fault, the fault takes effect when the client sends that reply's text to
    these endpoints.
    """

    def __init__(self) -> None:
        self._faults_by_text: dict[str, set[str]] = {}

    def expect(self, spoken: list[int], faults: set[str]) -> None:
        if faults & {"no_parser", "wrong_parser", "no_tool_parser", "object_arguments"}:
            self._faults_by_text[language.decode(spoken)] = faults
        elif self._faults_by_text:
            self._faults_by_text.pop(language.decode(spoken), None)

    def separate_reasoning(self, body: dict[str, Any]) -> dict[str, Any]:
        text = body["text"].removeprefix("<think>")
        is_broken = self._faults_for(text) & {"no_parser", "wrong_parser"}
        if text == body["text"] or body["reasoning_parser"] != "kimi_k2" or is_broken:
            return {"reasoning_text": "", "text": body["text"]}
        reasoning, content = split_reasoning(text)
        return {"reasoning_text": reasoning, "text": content}

    def parse_function_call(self, body: dict[str, Any], faults: set[str]) -> dict[str, Any]:
        faults = (faults & {"object_arguments"}) | self._faults_for(body["text"])
        if body["tool_call_parser"] != "kimi_k2":
            faults.add("no_tool_parser")
        content, calls = split_calls(body["text"], faults)
        shaped = [
            {"tool_index": index, "name": call["function"]["name"], "parameters": call["function"]["arguments"]}
            for index, call in enumerate(calls)
        ]
        return {"normal_text": content, "calls": shaped}

    def _faults_for(self, ending: str) -> set[str]:
        return next((faults for text, faults in self._faults_by_text.items() if text.endswith(ending)), set())
