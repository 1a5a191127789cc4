import base64
import json
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import pytest

from pipeline.core.records import Completion, Reason
from pipeline.rules import checks
from support import FIXTURES

STOP = 9
CALL = '[{"id": "functions.f:0", "type": "function", "function": {"name": "f", "arguments": "{}"}}]'
PARAGRAPH = (
    "First I compare the two sums. They differ by one, so a step must be wrong. Let me start over, and be careful.\n\n"
)
# Replies of HuggingFaceTB/SmolLM2-135M-Instruct (Apache 2.0), sampled for this test with top_p 1.
SMALL_MODEL = [json.loads(line) for line in (FIXTURES / "small_model_replies.jsonl").open(encoding="utf-8")]
NO_IDS = np.empty(0, np.int32)
LATIN, CYRILLIC, GREEK, ARABIC = (0x61, 26), (0x430, 32), (0x3B1, 24), (0x628, 18)
CHINESE, KANA, KOREAN = (0x4E00, 3000), (0x30A1, 86), (0xAC00, 2000)
SCRIPTS = (LATIN, CYRILLIC, GREEK, ARABIC, CHINESE, KANA, KOREAN)
RAW_CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
STEPS = "".join(f"Is 9973 divisible by {n}? No, the remainder is {9973 % n}.\n" for n in range(2, 200))
ANSWER = "The sum of two and three is five, because counting on three from two gives three, four and five."


def words(count, *scripts, seed=0):
    """Made-up words, each in one of `scripts`."""
    random = Random(seed)
    chosen = random.choices(scripts or [LATIN], k=count)
    return ["".join(chr(first + random.randrange(size)) for _ in range(random.randint(2, 7))) for first, size in chosen]


def prose(characters, seed=0):
    return " ".join(words(characters // 4, seed=seed))[: characters - 2] + ". "


def call_with(*arguments):
    return json.dumps([{"id": "c", "function": {"name": "f", "arguments": each}} for each in arguments])


def pages(count):
    return [json.dumps({"page": page}) for page in range(count)]


def reply(output=(5, 6, STOP), **changes):
    ids = np.array(output, np.int32)
    good = Completion(np.array([1, 2], np.int32), ids, 2, len(ids), "I add.", "Five.", None, "stop", STOP, True, None)
    return replace(good, **changes)


def cut(output=(5, 6), **changes):
    return reply(output, finish_reason="length", stop_token=None, **changes)


def byte_ids(text):
    """The ids of a tokenizer that knows only bytes."""
    return np.frombuffer(text.encode(), np.uint8).astype(np.int32) + 16


def cut_point(text, step=1000, with_ids=False, **options):
    """Where a growing reply is ended and why, or None."""
    for checked in range(0, len(text), step):
        so_far = text[: checked + step]
        if reason := checks.check_growing(so_far, byte_ids(so_far) if with_ids else NO_IDS, checked, **options):
            return len(so_far), reason
    return None


BAD = {
    "no parser": (reply(reasoning="", content="I add.</think>Five."), Reason.UNSPLIT_REASONING),
    "no parser, cut inside the block": (cut(reasoning="", content="I add"), Reason.EMPTY_REASONING),
    "thinking off": (reply(reasoning=""), Reason.EMPTY_REASONING),
    "only white space": (reply(reasoning="\n \u3000"), Reason.EMPTY_REASONING),
    "eos inside the block": (reply(content=""), Reason.EMPTY_ANSWER),
    "abort": (reply((5,), finish_reason="abort", stop_token=None), Reason.ABORTED),
    "nan": (reply(finish_reason=checks.NAN), Reason.GARBAGE),
    "bangs": (cut(reasoning="Okay" + "!" * 60, content=""), Reason.GARBAGE),
    "token 0": (reply((5, *[0] * 20, STOP)), Reason.GARBAGE),
    "U+FFFD": (reply(content="a" + "\ufffd" * 12), Reason.GARBAGE),
    "two-token loop": (cut(reasoning="So" + " wait no" * 40, content=""), Reason.LOOP),
    "paragraph loop": (reply(reasoning="Start. " + PARAGRAPH * 8 + "Done."), Reason.LOOP),
    "loop in the answer": (reply(content="I am sorry. " * 400), Reason.LOOP),
    "loop in Chinese": (reply(reasoning="让我再想一想。" * 120), Reason.LOOP),
    "code loop until the cut": (cut(content="```\n" + "    x = f(x);\n" * 200), Reason.LOOP),
    "tokens after the stop": (reply((5, STOP, 6)), Reason.TOKENS_AFTER_STOP),
    "stop token left out": (reply((5, 6)), Reason.TOKEN_MISMATCH),
    "output miscounted": (reply(completion_tokens=4), Reason.TOKEN_MISMATCH),
    "prompt miscounted": (reply(prompt_tokens=1), Reason.TOKEN_MISMATCH),
    "no ids": (reply(()), Reason.NO_TOKEN_IDS),
    "raw tool markers": (reply(content="<|tool_calls_section_begin|>", tools="[]"), Reason.UNPARSED_TOOL_CALL),
    "reasoning that was turned off": (reply(thinking=False), Reason.UNEXPECTED_REASONING),
    "id -1": (reply((5, -1, STOP)), Reason.BAD_TOKEN_ID),
    "id 2^31-1": (reply((5, 2**31 - 1, STOP)), Reason.BAD_TOKEN_ID),
    "id -1 in the prompt": (reply(prompt_ids=np.array([1, -1], np.int32)), Reason.BAD_TOKEN_ID),
    "id 2^31-1 in the prompt": (reply(prompt_ids=np.array([1, 2**31 - 1], np.int32)), Reason.BAD_TOKEN_ID),
    "white space after the answer": (reply(content="Five." + "\n" * 300), Reason.WHITESPACE_FLOOD),
    "a few emoji until the cut": (cut([7, 8, 6] * 90, content="Yes " + "🦩" * 90), Reason.LOOP),
    "a special token that has no text": (reply([5, *[7] * 600, STOP]), Reason.LOOP),
    "a long period, cut in its third round": (cut(reasoning=(prose(20_000) * 3)[:41_000], content=""), Reason.LOOP),
    "arguments that are not JSON": (reply(tool_calls=call_with("{'city': Oslo")), Reason.BAD_TOOL_ARGUMENTS),
    "arguments that are no object": (reply(tool_calls=call_with('"Oslo"')), Reason.BAD_TOOL_ARGUMENTS),
    "dropped call": (reply(calls_in_ids=1, tools="[]"), Reason.DROPPED_TOOL_CALL),
    "dropped call, no content": (reply(content="", calls_in_ids=1, tools="[]"), Reason.DROPPED_TOOL_CALL),
    "unparsed call": (reply(content="<tool_call>{", calls_in_ids=1, tools="[]"), Reason.UNPARSED_TOOL_CALL),
    "one of two calls dropped": (reply(tool_calls=CALL, calls_in_ids=2, tools="[]"), Reason.DROPPED_TOOL_CALL),
    "one of two calls unparsed": (reply(content=RAW_CALL, tool_calls=CALL, tools="[]"), Reason.UNPARSED_TOOL_CALL),
    "call in the think block": (reply(reasoning=RAW_CALL, calls_in_ids=1, tools="[]"), Reason.UNPARSED_TOOL_CALL),
    "bad call before the one that was cut": (cut(tool_calls=call_with("{Oslo}", '{"c')), Reason.BAD_TOOL_ARGUMENTS),
    "two calls in turn": (reply(tool_calls=call_with(*["{}", '{"a": 1}'] * 20)), Reason.LOOP),
    "calls that count until the cut": (cut(tool_calls=call_with(*pages(400))), Reason.LOOP),
    "table that counts until the cut": (cut(content="".join(f"| {n} | {3 * n} |\n" for n in range(400))), Reason.LOOP),
    "data that no answer needs": (reply(content="CAG" * 6000), Reason.LOOP),
    "short answer twice": (reply(content="Five.\n</think>\n\nFive."), Reason.REPEATED_ANSWER),
    "more thought, then the answer twice": (reply(content="Hm.\nFive.</think>Five."), Reason.REPEATED_ANSWER),
}
GOOD = {
    "plain": reply(),
    "tool call with no content": reply(content="", tool_calls=CALL, finish_reason="tool_calls"),
    "tool call with no closing tag": reply((5, STOP), content="", tool_calls=CALL, finish_reason="tool_calls"),
    "quotes the tag": reply(content="It ends with </think>."),
    "explains tool markers": reply(content="Qwen writes <tool_call>."),
    "cut inside the block": cut(content=""),
    "cut inside a character": cut(content="中\ufffd"),
    "thinking off, as asked": reply(reasoning="", thinking=False),
    "table": reply(content="| a | b |\n|---|---|\n" + "| yes | no |\n" * 200),
    "rule": reply(content="Title\n" + "=" * 600 + "\nText"),
    "matrix": reply(content="[" + "[0, 0, 0, 0, 0, 0, 0, 0],\n" * 100 + "]"),
    "repetitive code": reply(content="```\n" + "forward ten\nturn left\n" * 60 + "```"),
    "numbered code": reply(content="".join(f"assert f({n}) == {n * n}\n" for n in range(300))),
    "banner": reply(content="# " + "!" * 70 + "\n# do not edit"),
    "refrain": reply(content="".join(f"Verse {n} goes here.\n{PARAGRAPH}" for n in range(8))),
    "Kimi's last id": reply((5, 163_839, STOP)),
    "parsed call": reply(content="", tool_calls=CALL, calls_in_ids=1, tools="[]"),
    "call drafted, then made": reply(reasoning=RAW_CALL, tool_calls=CALL, calls_in_ids=2, tools="[]"),
    "twenty rolls of a die": reply(tool_calls=call_with(*["{}"] * 20)),
    "a call for each page": reply(tool_calls=call_with(*pages(100))),
    "computed table until the cut": cut(content="".join(f"| {n} | {n * n} |\n" for n in range(400))),
    "worked steps, and an answer that was cut": cut(reasoning=STEPS),
    "call that was cut": cut(content="", calls_in_ids=1, tools="[]"),
    "arguments that were cut": cut(tool_calls=call_with('{"city": "Os')),
    "thinks about the call's token": reply(reasoning="No <tool_call> is needed.", calls_in_ids=1, tools="[]"),
    "quotes the tag in backticks": reply(content="`</think>`"),
    "shows a reply and its answer": reply(content=f"To get {ANSWER}, strip <think>Hm.</think>{ANSWER}"),
    "a long table row is many ids": reply([*range(20, 32)] * 99 + [STOP], content=f"| {ANSWER} |\n" * 99),
}

# Each of these goes on for 16,000 characters or more.
DEGENERATE = {
    "paragraph loop": (PARAGRAPH * 200, Reason.LOOP),
    "page loop": (prose(2500) * 8, Reason.LOOP),
    "run-on loop": ("x = 157.5 (but they think it is 105, " * 500, Reason.LOOP),
    "dots": (".\n\n" * 6000, Reason.LOOP),
    "one Chinese character": ("哈" * 16_000, Reason.LOOP),
    "counter": ("".join(f"Step {n}: let me check the result again.\n" for n in range(500)), Reason.LOOP),
    "counter in Chinese": ("".join(f"第{n}步：让我再检查一下这个结果是否正确。" for n in range(900)), Reason.LOOP),
    "changing word": ("".join(f"Or it is about {word}. {PARAGRAPH}" for word in words(150)), Reason.LOOP),
    "mixed scripts": (" ".join(words(3000, *SCRIPTS)), Reason.GIBBERISH),
    "white space": (" \n\t" * 6000, Reason.WHITESPACE_FLOOD),
    "bangs": ("!" * 16_000, Reason.GARBAGE),
}
NOISE = Random(0).randbytes(6000)
HEALTHY = {
    "table": "".join(f"| {n} | The value is within range. | yes |\n" for n in range(500)),
    "table in Chinese": "| 是 | 否 |\n" * 300,
    "CSV": "".join(f"2026-03-01,{n},north,ok\n" for n in range(900)),
    "JSON": json.dumps([{"id": n, "note": "to be filled in"} for n in range(500)]),
    "log": "".join(f"12:{n // 60:02}:{n % 60:02} INFO worker finished the batch\n" for n in range(500)),
    "code": "```python\n"
    + "".join(f"def test_{n}():\n    # It holds. Again.\n    f({n})\n" for n in range(400))
    + "```",
    "real code": (Path(checks.__file__).parents[1] / "core/config.py").read_text(encoding="utf-8"),
    "base64": base64.b64encode(NOISE).decode(),
    "base64 of zeros": base64.b64encode(bytes(6000)).decode(),
    "hex dump": NOISE.hex(" "),
    "digits": "".join(str(byte % 10) for byte in NOISE),
    "a recurring decimal": "1/7 = 0." + "142857" * 1000,
    "counting": ", ".join(map(str, range(4000))),
    "a search by hand": "".join(
        f"Try {n}: its square is {n * n}, which leaves {n * n % 97}. No.\n" for n in range(300)
    ),
    "Chinese": "，".join(words(1500, CHINESE)),
    "Chinese with no punctuation": "".join(words(1500, CHINESE)),
    "Japanese with English terms": "、".join(words(1500, CHINESE, KANA, LATIN)),
    "Korean": " ".join(words(1500, KOREAN)),
    "translations, one a line": "\n".join(words(1500, *SCRIPTS)),
    "translations with their languages": "".join(map("{}: {}\n".format, words(900), words(900, *SCRIPTS))),
    "words with only spaces between": " ".join(words(1500)),
    "camelCase names": " ".join(a + b.title() for a, b in zip(words(700), words(700, seed=1), strict=True)),
    "a draft, and the draft again": f"Draft: {prose(5000)} Once more: {prose(5000)} Done.",
}


@pytest.mark.parametrize(("completion", "reason"), BAD.values(), ids=BAD)
def test_a_bad_reply_breaks_its_rule(completion, reason):
    assert checks.check(completion) == reason


@pytest.mark.parametrize("completion", GOOD.values(), ids=GOOD)
def test_a_good_look_alike_passes(completion):
    assert checks.check(completion) is None


def test_a_loop_is_found_whatever_its_period_and_place():
    random = Random(0)

    def babble(count):
        return "".join(f"{''.join(random.choices('abcdefghij', k=random.randint(2, 7)))} " for _ in range(count))

    for _ in range(60):
        before, unit, after = (babble(random.randint(1, most)) for most in (600, 200, 300))
        assert checks.check(reply(reasoning=before + unit + after)) is None
        loop = unit * max(8, 900 // len(unit))
        assert checks.check(cut(reasoning=before + loop + after, content="")) == Reason.LOOP


@pytest.mark.parametrize("period", [10_000, 20_000])
def test_a_loop_of_many_pages_is_ended_in_its_third_round(period):
    text = "Start. " + prose(period) * 4
    length, reason = cut_point(text)
    assert reason == checks.check(reply(reasoning=text)) == Reason.LOOP
    assert 2 * period < length <= 2 * period + 4000


@pytest.mark.parametrize(("tail", "reason"), DEGENERATE.values(), ids=DEGENERATE)
def test_a_degenerate_tail_is_ended_within_8000_characters_and_rejected_whole(tail, reason):
    start = prose(3333, seed=1)
    length, found = cut_point(start + tail)
    assert found == reason == checks.check(cut(reasoning=start + tail, content=""))
    assert len(start) < length <= len(start) + 8000


@pytest.mark.parametrize("text", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_text_passes_as_reasoning_and_as_the_answer_at_every_prefix(text):
    raw = f"{text}</think>{text}"
    assert cut_point(raw, with_ids=True) is None
    assert checks.check(reply([*byte_ids(raw), STOP], reasoning=text, content=text)) is None


ENDING = {
    "worked steps": STEPS,
    "grid of words": ("black " * 13 + "black\n") * 14,
    "grid of letters and dots": ".XX..X.\n" * 200,
    "DNA": "CAG" * 1000,
    "the prompt's sentence": "I will close the gate.\n" * 300,
    "emoji": "🦩" * 300,
}


@pytest.mark.parametrize("text", ENDING.values(), ids=ENDING)
def test_repetition_that_may_be_wanted_is_a_loop_only_if_it_never_ends(text):
    raw, prompt = f"{text}</think>{text}", 'Write "I WILL close the gate" 300 times.'
    assert cut_point(raw, with_ids=True, suspect=False, prompt=prompt) is None
    assert checks.check(reply([*byte_ids(raw), STOP], reasoning=text, content=text), prompt) is None
    assert checks.check(cut(byte_ids(text), reasoning=text, content=""), prompt) == Reason.LOOP


@pytest.mark.parametrize("tail", [tail for tail, _ in DEGENERATE.values()], ids=DEGENERATE)
def test_the_last_try_is_cut_only_if_the_reply_would_be_rejected_however_it_ends(tail):
    _, reason = cut_point(tail, suspect=False) or (0, None)
    assert reason == checks.check(reply(reasoning=tail))


def test_a_part_that_has_ended_is_no_longer_suspected():
    assert checks.check_growing(STEPS, NO_IDS, 0) == Reason.LOOP
    assert checks.check_growing(f"{STEPS}</think>Yes", NO_IDS, 0) is None


@pytest.mark.parametrize(
    "quote",
    ["\ufffd" * 10, "!" * 300, " " * 2000, " ".join(words(700, *SCRIPTS))],
    ids=["U+FFFD", "!", "space", "jumble"],
)
def test_a_reply_may_quote_its_prompt_but_not_an_earlier_reply(quote):
    content, said = f"You wrote '{quote}'.", {"content": f"What is '{quote}'?"}
    for role, passes in (("user", True), ("tool", True), ("assistant", False)):
        prompt = checks.prompt_text([{"role": role, **said}])
        assert (checks.check(reply(content=content), prompt) is None) == passes
        assert (cut_point(f"Hm.</think>{content}", prompt=prompt) is None) == passes


def test_a_small_model_passes_at_usual_temperatures_and_its_gibberish_does_not():
    verdicts = {
        (sample["temperature"] >= 2, checks.check(cut(reasoning=sample["text"], content=""))) for sample in SMALL_MODEL
    }
    assert verdicts == {(False, None), (True, Reason.GIBBERISH)}


def test_a_counting_song_passes_as_an_answer_but_not_as_reasoning():
    song = "".join(f"{n} green bottles hang on the wall. Take one down and pass it around.\n" for n in range(99))
    assert cut_point(f"Sure.</think>{song}") is None
    assert cut_point(song, thinking=False) is None
    assert cut_point(song)[1] == Reason.LOOP


def test_a_tool_call_may_write_repetitive_text():
    arguments = json.dumps({"text": "All work and no play. " * 100})
    assert cut_point(f"I write it.<|tool_calls_section_begin|>{arguments}") is None
    assert checks.check(reply(tool_calls=call_with(arguments))) is None


def test_a_second_answer_is_ended_as_it_begins():
    answer = ANSWER + prose(3000)
    length, reason = cut_point(f"I add.</think>{answer}</think>{answer}", step=100)
    assert reason == checks.check(reply(content=f"{answer}</think>{answer}")) == Reason.REPEATED_ANSWER
    assert length < len(answer) + 200


@pytest.mark.parametrize("start", ["</think>", "\n\n</think>", "<think>\n\n</think>"])
def test_an_empty_think_block_ends_a_growing_reply_unless_thinking_is_off(start):
    assert cut_point(start + prose(700), step=64) == (64, Reason.EMPTY_REASONING)
    assert cut_point(start + prose(700), step=64, thinking=False) is None
    assert cut_point(f"<think>I add.{start}{prose(700)}", step=64) is None


def test_ids_end_a_growing_reply_before_its_text_would():
    assert cut_point("Yes " + "🦩" * 300, step=64) is None
    assert cut_point("Yes " + "🦩" * 300, step=64, with_ids=True)[1] == Reason.LOOP
    assert checks.check_growing("Yes", np.array([5, -1], np.int32), 0) == Reason.BAD_TOKEN_ID


@pytest.mark.parametrize("step", [7, 250, 5000])
@pytest.mark.parametrize("fault", ["I am sorry. " * 400, " " * 1024, "!" * 200], ids=["loop", "flood", "bangs"])
def test_the_verdict_does_not_depend_on_how_the_reply_is_chunked(step, fault):
    answer = f"{prose(700)}{fault}{prose(700, seed=1)}"
    assert cut_point(f"I add.</think>{answer}", step)[1] == checks.check(reply(content=answer))
