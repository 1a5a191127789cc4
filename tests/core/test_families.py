"""The table of model families, and that the rules and the client read every row of it."""

import ast
import asyncio
import re
from types import SimpleNamespace

import numpy as np
import pytest

from lab import environments
from pipeline import check_reply
from pipeline.client.client import SpecialTokens
from pipeline.client.probe.model_identity import find_special_tokens, render_template
from pipeline.client.request import NO_IDS
from pipeline.core.families import AUTO, DRAFTER_HOOKS, FAMILIES, THINK_TAGS, TOOL_MARKUPS, TURN_MARKERS, any_of
from pipeline.core.records import Reason
from pipeline.core.reply_text import split_reasoning
from pipeline.rules import calls, checks
from support import WEATHER


@pytest.mark.parametrize("tags", THINK_TAGS, ids=lambda tags: tags.end)
def test_the_rules_know_every_familys_think_tags(tags):
    assert check_reply("", f"I add.{tags.end}Five.") == Reason.UNSPLIT_REASONING
    assert check_reply("I add.", f"Five.{tags.end}Five.") == Reason.REPEATED_ANSWER
    assert checks.check_growing(f"{tags.start}\n{tags.end}Five.", NO_IDS, 0) == Reason.EMPTY_REASONING


@pytest.mark.parametrize("tags", THINK_TAGS, ids=lambda tags: tags.end)
def test_reasoning_is_split_without_the_server_only_if_the_answer_has_no_markup_of_its_own(tags):
    text = f"{tags.start}I add.{tags.end}Five."
    assert split_reasoning(text) == (("I add.", "Five.") if tags.answer_is_plain else ("", text))


def test_the_rules_know_every_familys_turn_markers():
    for markers in TURN_MARKERS:
        for answer in (f"Five.{end}{start}Thanks." for end in markers.ends for start in markers.starts):
            assert check_reply("I add.", answer) == Reason.RUNS_PAST_TURN, answer


def test_the_rules_know_every_familys_tool_markup():
    for markup in TOOL_MARKUPS:
        bodies = (' tool="f"', '<invoke name="f">', 'f{"a": 1}', '{"name": "f"}')
        body = next(body for body in bodies if re.match(markup.followed_by, body))
        call = f"{markup.call_start or ''}{body}{markup.call_end or ''}"
        assert check_reply("I call.", call, tools=[WEATHER]) == Reason.UNPARSED_TOOL_CALL, call
        assert calls.written(call * 2) == ([body] * 2 if markup.call_start and markup.call_end else []), call


@pytest.mark.parametrize(
    ("vocabulary", "special"),
    [
        (["</think>", "<|tool_calls_section_begin|>", "<|tool_call_begin|>"], SpecialTokens(9, 1, 2, 3)),
        (["</think>", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"], SpecialTokens(9, 1, 2, 3)),
        (["◁/think▷", "<tool_call>"], SpecialTokens(9, 1, 2)),
        (["[/THINK]", "[TOOL_CALLS]"], SpecialTokens(9, 1)),
    ],
    ids=["Kimi-K2", "DeepSeek", "tagged calls", "Mistral"],
)
def test_the_probe_finds_the_markers_that_are_single_tokens(vocabulary, special):
    async def render(request):
        tokens = re.findall(f"{any_of(vocabulary)}|.", request.messages[-1]["content"] + "!")
        return np.array([vocabulary.index(token) + 1 if token in vocabulary else ord(token) for token in tokens])

    route = SimpleNamespace(render=render)
    assert asyncio.run(find_special_tokens(route, asyncio.run(render_template(route)), 9)) == special


@pytest.mark.slow
def test_every_parser_and_tag_in_the_table_is_one_that_sglang_has():
    (source,) = environments.sglang().parents[1].glob("lib/*/site-packages/sglang/srt")
    reasoning = (source / "parser/reasoning_parser.py").read_text()
    tools = (source / "function_call/function_call_parser.py").read_text()
    detectors = reasoning + "".join(path.read_text() for path in (source / "function_call").glob("*.py"))
    for family in FAMILIES:
        for parser, registry in ((family.reasoning_parser, reasoning), (family.tool_parser, tools)):
            assert parser == AUTO or re.search(rf'"{parser}": \w+Detector', registry), family.name
    tags = [tag for each in THINK_TAGS for tag in (each.start, each.end)]
    tags += [
        tag for each in TOOL_MARKUPS for tag in (each.call_start, each.call_end, each.opener, each.arguments_start)
    ]
    # SGLang puts DeepSeek's DSML tags together from parts, so they do not appear whole in its source.
    assert [tag for tag in tags if tag and "DSML" not in tag and tag not in detectors] == []


@pytest.mark.slow
def test_the_hooks_for_drafters_are_those_in_sglangs_source():
    (models,) = environments.sglang("1.0.1").parents[1].glob("lib/*/site-packages/sglang/srt/models")
    classes = {}
    for path in models.glob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef):
                classes.setdefault(node.name, []).append(node)

    def methods(name):
        own = {getattr(item, "name", None) for node in classes.get(name, ()) for item in node.body}
        bases = {ast.unparse(base) for node in classes.get(name, ()) for base in node.bases} - {name}
        return own.union(*map(methods, bases))

    def hooks(name):
        assert name in classes
        return tuple(
            hook for hook in ("eagle3", "dflash", "dspark") if f"set_{hook}_layers_to_capture" in methods(name)
        )

    assert {name: hooks(name) for name in DRAFTER_HOOKS} == DRAFTER_HOOKS
    others = {family.architecture for family in FAMILIES} - {None, *DRAFTER_HOOKS}
    assert {hooks(name) for name in others} == {("eagle3", "dflash")}
