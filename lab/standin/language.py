"""The stand-in's tokenizer, chat template and replies. It answers the toy model's questions as the toy model does."""

import json
import math
import re
import zlib
from dataclasses import dataclass, field
from itertools import accumulate, repeat
from random import Random
from typing import Any

from lab import toy_language

TAGS = ["[PAD]", "<|im_end|>", "<think>", "</think>", "<|im_start|>", "<|tool_calls_section_begin|>"]
PAD, END, OPEN, CLOSE, START, CALLS = range(len(TAGS))
SPECIAL = (PAD, END, START)  # what `skip_special_tokens` leaves out of the text
FIRST_BYTE, FIRST_WORD = 16, 272
_TAG = re.compile("(" + "|".join(map(re.escape, TAGS)) + ")")
_random = Random(0)
WORDS = [" " + "".join(_random.choices("etaoinshrdlucmfwyp", k=_random.randint(1, 5))) for _ in range(30_000)]
# Long replies are slices of one prepared text, so that generating them takes almost no CPU time.
_PROSE_IDS = [FIRST_WORD + int(len(WORDS) ** _random.random()) - 1 for _ in range(100_000)]
_PROSE = "".join(WORDS[token - FIRST_WORD] for token in _PROSE_IDS)
_OFFSETS = [0, *accumulate(len(WORDS[token - FIRST_WORD]) for token in _PROSE_IDS)]
# Only gibberish uses these words: Cyrillic, Greek, Arabic, Thai, katakana, Chinese and Korean.
_SCRIPTS = [(0x430, 32), (0x3B1, 24), (0x628, 18), (0xE01, 46), (0x30A1, 86), (0x4E00, 9000), (0xAC00, 9000)]
_FOREIGN_WORDS = [
    chr(first + number % size) + chr(first + number // 7 % size) for number in range(3000) for first, size in _SCRIPTS
]
VOCABULARY = FIRST_WORD + len(WORDS) + len(_FOREIGN_WORDS)
_PIECES = {
    **{token: tag.encode() for token, tag in enumerate(TAGS)},
    **{FIRST_BYTE + byte: bytes([byte]) for byte in range(256)},
    **{token: word.encode() for token, word in enumerate(WORDS + _FOREIGN_WORDS, FIRST_WORD)},
}
_PLAIN_PIECES = {**_PIECES, **dict.fromkeys(SPECIAL, b"")}


def encode(text: str) -> list[int]:
    pieces = _TAG.split(text)
    return [t for p in pieces for t in ([TAGS.index(p)] if p in TAGS else [FIRST_BYTE + b for b in p.encode()])]


def to_bytes(ids: list[int], skip_special: bool = False) -> bytes:
    """Return the bytes of these tokens. An id outside the vocabulary is skipped."""
    pieces = _PLAIN_PIECES if skip_special else _PIECES
    return b"".join(map(pieces.get, ids, repeat(b"")))


def decode(ids: list[int], skip_special: bool = False) -> str:
    return to_bytes(ids, skip_special).decode(errors="replace")


def render(body: dict[str, Any], preamble: str, thinking: bool) -> list[int]:
    tools = "".join(tool["function"]["name"] for tool in body.get("tools") or ())
    turns = "".join(f"<|im_start|>{m['role']} {m.get('content') or ''}<|im_end|>" for m in body["messages"])
    return encode(f"{preamble}{tools}{turns}<|im_start|><think>{'' if thinking else '</think>'}")


def prompt_length(ids: list[int]) -> int:
    """Return the number of ids up to and including the <think> with which the template opens the reply.

    Any further ids are the </think> that turns thinking off, or output that is to be continued.
    """
    openings = (end for end in range(len(ids), 1, -1) if ids[end - 1] == OPEN and ids[end - 2] == START)
    return next(openings, len(ids))


def unrender(prompt: list[int], preamble: str) -> dict[str, Any]:
    """Return the messages and tools from which `prompt` was rendered, as far as the template preserves them."""
    head, *turns = decode(prompt).removeprefix(preamble).split("<|im_start|>")
    parts = [turn.removesuffix("<|im_end|>").partition(" ") for turn in turns[:-1]]
    if not parts:
        return {"messages": [{"role": "user", "content": head}]}
    messages = [{"role": role, "content": content} for role, _, content in parts]
    return {"messages": messages, **({"tools": [{"type": "function", "function": {"name": head}}]} if head else {})}


@dataclass
class Said:
    reasoning: str
    answer: str | None  # None: the reasoning is never closed
    calls: list[dict[str, Any]] = field(default_factory=list)
    ids: list[int] | None = None  # the reply's token ids, if they differ from the encoding of its text

    def text(self, thinking: bool) -> str:
        marked = toy_language.marked(self.calls) if self.calls else ""
        return self.reasoning if self.answer is None else f"{self.reasoning}</think>" * thinking + self.answer + marked


def reply_to(body: dict[str, Any], mean_tokens: int, spread: float) -> Said:
    last = body["messages"][-1]
    text = last["content"]
    if last["role"] == "tool":
        if mean_tokens:
            return _prose(
                "".join(message.get("content") or "" for message in body["messages"][:3]), mean_tokens, spread
            )
        return Said("The tool has answered.", "The weather is mild.")
    if text == "Think forever.":
        return Said(" wait" * 4096, None)
    if body.get("tools") and (found := re.search(r"Weather in (.+)\?", text)):
        calls = toy_language.calls(found[1].split(" and "))
        if not mean_tokens:
            return Said("Okay. I need the tool.", "", calls)
        said = _prose(text, mean_tokens, spread)
        ids = [*(said.ids or ())[:-1], *encode(toy_language.marked(calls)), END]
        return Said(said.reasoning, said.answer, calls, ids)
    if found := re.match(r"What is (\d+) plus (\d+)\?", text):
        return Said(f"Okay. I add {found[1]} and {found[2]}.", f"The answer is {int(found[1]) + int(found[2])}.")
    if not mean_tokens:
        return Said(f"Okay. This is about {json.dumps(text[:40].replace('<', ''))}.", "I think of a red cat.")
    return _prose(text, mean_tokens, spread)


def _prose(text: str, mean_tokens: int, spread: float) -> Said:
    random = Random(zlib.crc32(text.encode()))
    tokens = min(max(round(random.lognormvariate(math.log(mean_tokens) - spread**2 / 2, spread)), 8), 16_000) - 2
    start = random.randrange(len(_PROSE_IDS) - tokens)
    middle, end = start + tokens * 3 // 4, start + tokens
    # Among hundreds of prompts, two could draw the same slice. So each reply opens with three random words.
    opening = random.choices(range(FIRST_WORD, FIRST_WORD + len(WORDS)), k=3)
    ids = [*opening, *_PROSE_IDS[start + 3 : middle], CLOSE, *_PROSE_IDS[middle:end], END]
    reasoning = decode(opening) + _PROSE[_OFFSETS[start + 3] : _OFFSETS[middle]]
    return Said(reasoning, _PROSE[_OFFSETS[middle] : _OFFSETS[end]], ids=ids)


def prose_ids(random: Random, tokens: int) -> list[int]:
    start = random.randrange(len(_PROSE_IDS) - tokens)
    return _PROSE_IDS[start : start + tokens]
