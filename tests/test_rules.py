from dataclasses import replace
from random import Random

import numpy as np
import pytest

from pipeline import rules
from pipeline.records import Completion, Reason

STOP = 9
CALL = '[{"id": "functions.f:0", "type": "function", "function": {"name": "f", "arguments": "{}"}}]'
PARAGRAPH = (
    "First I compare the two sums. They differ by one, so a step must be wrong. Let me start over, and be careful.\n\n"
)


def reply(output=(5, 6, STOP), **changes):
    ids = np.array(output, np.int32)
    good = Completion(np.array([1, 2], np.int32), ids, 2, len(ids), "I add.", "Five.", None, "stop", STOP, True, None)
    return replace(good, **changes)


def cut(**changes):
    return reply((5, 6), finish_reason="length", stop_token=None, **changes)


BAD = {
    "no parser": (reply(reasoning="", content="I add.</think>Five."), Reason.UNSPLIT_REASONING),
    "no parser, cut inside the block": (cut(reasoning="", content="I add"), Reason.EMPTY_REASONING),
    "thinking off": (reply(reasoning=""), Reason.EMPTY_REASONING),
    "only white space": (reply(reasoning="\n \u3000"), Reason.EMPTY_REASONING),
    "eos inside the block": (reply(content=""), Reason.EMPTY_ANSWER),
    "abort": (reply((5,), finish_reason="abort", stop_token=None), Reason.ABORTED),
    "nan": (reply(finish_reason=rules.NAN), Reason.GARBAGE),
    "bangs": (cut(reasoning="Okay" + "!" * 60, content=""), Reason.GARBAGE),
    "token 0": (reply((5, *[0] * 20, STOP)), Reason.GARBAGE),
    "U+FFFD": (reply(content="a" + "\ufffd" * 12), Reason.GARBAGE),
    "two-token loop": (cut(reasoning="So" + " wait no" * 40, content=""), Reason.LOOP),
    "paragraph loop": (reply(reasoning="Start. " + PARAGRAPH * 8 + "Done."), Reason.LOOP),
    "loop in the answer": (reply(content="I am sorry. " * 100), Reason.LOOP),
    "loop in Chinese": (reply(reasoning="让我再想一想。" * 120), Reason.LOOP),
    "code loop until the cut": (cut(content="```\n" + "    x = f(x);\n" * 200), Reason.LOOP),
    "tokens after the stop": (reply((5, STOP, 6)), Reason.TOKENS_AFTER_STOP),
    "stop token left out": (reply((5, 6)), Reason.TOKEN_MISMATCH),
    "output miscounted": (reply(completion_tokens=4), Reason.TOKEN_MISMATCH),
    "prompt miscounted": (reply(prompt_tokens=1), Reason.TOKEN_MISMATCH),
    "no ids": (reply(()), Reason.NO_TOKEN_IDS),
    "raw tool markers": (reply(content="<|tool_calls_section_begin|>", tools="[]"), Reason.UNPARSED_TOOL_CALL),
    "reasoning that was turned off": (reply(thinking=False), Reason.UNEXPECTED_REASONING),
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
}


@pytest.mark.parametrize(("completion", "reason"), BAD.values(), ids=BAD)
def test_a_bad_reply_breaks_its_rule(completion, reason):
    assert rules.check(completion) == reason


@pytest.mark.parametrize("completion", GOOD.values(), ids=GOOD)
def test_a_good_look_alike_passes(completion):
    assert rules.check(completion) is None


def test_a_loop_is_found_whatever_its_period_and_place():
    random = Random(0)

    def prose(words):
        return "".join(f"{''.join(random.choices('abcdefghij', k=random.randint(2, 7)))} " for _ in range(words))

    for _ in range(200):
        before, unit, after = prose(random.randrange(600)), prose(random.randint(1, 200)), prose(random.randint(1, 300))
        assert rules.check(reply(reasoning=before + unit + after)) is None
        assert rules.check(reply(reasoning=before + unit * max(8, 900 // len(unit)) + after)) == Reason.LOOP
