"""Which rows an export takes: the holdout, --mix, --loss-tokens, superseded ones and several --out."""

import json
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import groupby

import pytest
import storing
from exporting import (
    add_rows,
    another_sample,
    arrow_rows,
    by_hand,
    copy_of,
    export,
    generated,
    jsonl_rows,
    left_out,
    resumed,
    stored_rows,
    with_settings,
)

from pipeline.store.layout import Folder
from support import WEATHER, command, questions


def sources(count):
    """Return three datasets of `count` conversations each."""
    numbers = range(100, 100 + count)
    return {
        "chat": [{"turns": [f"Question {n}", f"And then {then}?"]} for n in range(count // 2) for then in "ab"],
        # The prompts of `other` again, in another case and spacing, after a system prompt and with a tool.
        "tools": [{"system": "Be brief.", "prompt": f"QUESTION  {n}!", "tools": [WEATHER]} for n in numbers],
        "other": questions(count, start=100),
    }


GENERATION = {"temperature": 0.6, "top_p": 0.9, "max_tokens": 500, "extra_body": {"top_k": 20}}


@pytest.fixture(scope="module")
def first_part(tmp_path_factory):
    return generated(tmp_path_factory.mktemp("begun"), sources(14), flags=("--limit", 4), generation=GENERATION)


@pytest.fixture
def begun(first_part, tmp_path_factory):
    """A copy, since an export leaves its holdout in OUT."""
    return copy_of(first_part, tmp_path_factory.mktemp("begun"))


@pytest.fixture(scope="module")
def finished(tmp_path_factory, first_part):
    return resumed(copy_of(first_part, tmp_path_factory.mktemp("finished")))


@pytest.fixture
def stored(finished, tmp_path):
    return copy_of(finished, tmp_path)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Enough conversations that a mix can come close to any share."""
    datasets = {**sources(60), "chat": sources(40)["chat"]}
    return generated(tmp_path_factory.mktemp("large"), datasets, generation=GENERATION)


@pytest.fixture
def many(large, tmp_path):
    return copy_of(large, tmp_path)


def held_out(project, name, *flags):
    export(project, name, "--holdout", 2, *flags)
    return jsonl_rows(project.folder / name, "holdout.jsonl")


def loss_tokens(rows):
    tokens = Counter()
    for row in rows:
        tokens[row["dataset"]] += sum(row["loss_mask"])
    return tokens


def test_exactly_the_conversations_that_equal_a_held_out_one_leave_training(stored):
    held = held_out(stored, "set")
    assert Counter(line["dataset"] for line in held) == {"chat": 2, "tools": 2, "other": 2}
    said = defaultdict(str)
    for row in stored.rows():
        said[row["prompt_id"]] += json.loads(row["new_messages"])[-1]["content"].split()[-1].strip("!")
    unseen = {said[line["id"]] for line in held}
    expected = [row["id"] for row in stored.rows() if said[row["prompt_id"]] not in unseen]
    assert sorted(row["id"] for row in arrow_rows(stored.folder / "set")) == sorted(expected)


def test_a_held_out_prompt_has_its_request_and_is_a_valid_input(stored):
    held = held_out(stored, "set", "--dataset", "tools")
    for line in held:
        assert [message["role"] for message in line["messages"]] == ["system", "user"]
        assert line["tools"][0]["function"] == WEATHER
        assert line["generation"] == {**GENERATION, "reasoning": "required"}
    again = stored.folder / "again"
    result = command("run", "--input", stored.folder / "set/holdout.jsonl", "--out", again, "--plan-only")
    assert result.code == 0, result.text
    assert {line["id"] for line in jsonl_rows(again / "holdout", "plan.jsonl")} == {line["id"] for line in held}


def test_the_holdout_follows_the_seed_and_not_the_other_flags_or_the_growth_of_out(begun, stored):
    held = held_out(stored, "a")
    assert held == held_out(stored, "b", "--format", "messages", "--max-length", 150, "--mix", "chat=0.5")
    assert held == held_out(begun, "early")
    assert len(begun.rows()) < len(stored.rows()) / 3
    assert held != held_out(stored, "d", "--seed", 1, "--new-holdout")


def test_the_samples_of_a_prompt_stay_together_and_on_one_side_of_the_holdout(stored):
    before = held_out(stored, "before", "--dataset", "other")
    add_rows(stored, "other", map(another_sample, stored_rows(stored, "other")))
    assert held_out(stored, "set", "--dataset", "other") == before
    rows = arrow_rows(stored.folder / "set")
    assert [len(list(samples)) for _, samples in groupby(rows, lambda row: row["prompt_id"])] == [2] * 12
    assert not {row["prompt_id"] for row in rows} & {line["id"] for line in before}
    export(stored, "text", "--dataset", "other", "--format", "messages")
    assert len({row["id"] for row in jsonl_rows(stored.folder / "text")}) == 2 * 12


def test_a_held_out_prompt_has_the_sampling_of_its_own_row(stored):
    own = {"temperature": 0.1, "top_p": 1.0, "max_tokens": 7, "extra_body": {}}
    rows = [replace(row, dataset="copy", sampling=json.dumps(own)) for row in stored_rows(stored, "other")]
    add_rows(stored, "copy", rows)
    held = held_out(stored, "set", "--dataset", "copy")
    assert [line["generation"] for line in held] == [{**own, "reasoning": "required"}] * 2


def test_every_stored_row_is_exported_or_counted_as_left_out(begun, stored):
    flags = ("--out", begun.out, "--holdout", 2, "--mix", "other=0.8", "--max-length", 60)
    result = export(stored, "set", *flags)
    assert len(left_out(result)) == 5
    assert len(arrow_rows(stored.folder / "set")) + sum(left_out(result).values()) == len(stored.rows() + begun.rows())
    card = (stored.folder / "set/README.md").read_text()
    assert all(reason in card for reason in left_out(result))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "shares", "limit"),
    [
        (["chat=0.2", "tools=0.2", "other=0.6"], {"chat": 0.2, "tools": 0.2, "other": 0.6}, "other"),
        (["chat=3", "other=1"], {"chat": 0.75, "other": 0.25}, "chat"),
        (["chat=0", "other=70%"], {"tools": 0.3, "other": 0.7}, "other"),
    ],
)
def test_mix_gives_the_shares_of_loss_tokens_and_uses_the_scarcest_dataset_whole(many, mix, shares, limit):
    said = export(many, "set", "--mix", *mix).out
    rows = arrow_rows(many.folder / "set")
    tokens = loss_tokens(rows)
    assert {name: count / tokens.total() for name, count in tokens.items()} == pytest.approx(shares, abs=0.015)
    assert len({row["id"] for row in rows}) == len(rows)
    assert tokens[limit] == loss_tokens(many.rows())[limit]
    assert f"The mix is limited by {limit}" in said


@pytest.mark.slow
def test_mix_counts_the_tokens_that_are_left_after_the_cut(many):
    export(many, "set", "--mix", "chat=0.5", "other=0.5", "--max-length", 60)
    tokens = loss_tokens(arrow_rows(many.folder / "set"))
    assert tokens["chat"] / tokens.total() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["chta=0.5"], "Did you mean chat?"),
        (["chat"], "NAME=SHARE"),
        (["chat=half"], "is not a share"),
        (["chat=nan"], "is not a share"),
        (["chat=-0.5"], "is not a share"),
        (["chat=0.2", "chat=0.3"], "twice"),
        (["chat=70"], "as 0.3 or 30%"),
        (["chat=0.8", "other=0.8"], "add up to 160%"),
        (["chat=0.2", "tools=0.2", "other=0.2"], "add up to 60%"),
        (["tools=0.5", "other=0.5", "--max-length", 40], "tools, which has no rows"),
    ],
)
def test_a_mix_that_cannot_be_met_is_refused_with_the_cause(finished, flags, said):
    assert said in export(finished, "refused", "--mix", *flags, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("mix", [(), ("--mix", "chat=0.2", "other=0.8")])
def test_a_smaller_set_is_the_first_rows_of_a_larger_one_in_the_same_proportions(many, mix):
    export(many, "all", *mix)
    whole = loss_tokens(arrow_rows(many.folder / "all"))
    larger = None
    for wanted in (whole.total(), whole.total() // 2, whole.total() // 4):
        result = export(many, str(wanted), "--loss-tokens", wanted, *mix)
        rows = arrow_rows(many.folder / str(wanted))
        tokens = loss_tokens(rows)
        assert (tokens.total(), result.err) == (pytest.approx(wanted, rel=0.05), "")
        assert all(
            tokens[name] / tokens.total() == pytest.approx(whole[name] / whole.total(), abs=0.04) for name in whole
        )
        assert rows == (larger or rows)[: len(rows)]
        assert len(rows) + sum(left_out(result).values()) == len(many.rows())
        larger = rows


def test_mix_and_loss_tokens_are_met_exactly_by_rows_of_one_length(tmp_path):
    project = by_hand(tmp_path, "m", prompts=6)
    add_rows(project, "e", [replace(row, dataset="e") for row in stored_rows(project, "d")])
    mix = ("--mix", "d=3", "e=1", "--max-length", 4)
    assert "The mix is limited by d" in export(project, "all", *mix).out
    export(project, "half", *mix, "--loss-tokens", 8)
    whole, half = arrow_rows(tmp_path / "all"), arrow_rows(tmp_path / "half")
    assert (loss_tokens(whole), loss_tokens(half)) == ({"d": 12, "e": 4}, {"d": 6, "e": 2})


def test_more_loss_tokens_than_there_are_give_them_all_with_a_warning(tmp_path):
    assert "asks for 100, and there are only 24" in export(by_hand(tmp_path, "m"), "set", "--loss-tokens", 100).err


def test_holdout_from_keeps_an_earlier_holdout_out_of_a_grown_out_whatever_the_seed(begun, stored):
    first = stored.folder / "first"
    assert command("export", "--out", begun.out, "--holdout", 2, "--to", first).code == 0
    export(stored, "same", "--holdout", 2)
    assert export(stored, "second", "--holdout-from", first, "--seed", 5).err == ""
    assert (stored.folder / "second/holdout.jsonl").read_bytes() == (first / "holdout.jsonl").read_bytes()
    second, same = ({row["id"] for row in arrow_rows(stored.folder / name)} for name in ("second", "same"))
    assert second == same


def test_holdout_from_needs_an_export_with_a_holdout_and_excludes_a_number(tmp_path):
    project = by_hand(tmp_path, "m")
    assert "has no holdout.jsonl" in export(project, "none", "--holdout-from", project.out, code=2).err
    assert (
        "not allowed with" in export(project, "both", "--holdout-from", tmp_path / "first", "--holdout", 1, code=2).err
    )


def test_superseded_conversations_stop_an_export_until_the_user_drops_or_keeps_them(tmp_path):
    project = by_hand(tmp_path, "m")
    storing.plan_of(Folder(project.out, "d"), range(2, 6))
    refusal = export(project, "all", "--holdout", 1, code=2).err
    assert all(part in refusal for part in ("2 rows are superseded", "--drop-superseded", "--keep-superseded"))
    assert not (project.out / "holdout.json").exists()
    assert export(project, "all", "--keep-superseded").out.startswith("2 superseded conversations are included")
    assert "2 superseded conversations" in (tmp_path / "all/README.md").read_text()
    assert project("report", "--to", tmp_path / "r.html").code == 0
    assert "2 conversations are superseded" in (tmp_path / "r.html").read_text()
    result = export(project, "current", "--drop-superseded")
    assert (left_out(result), "are included" in result.out) == ({"their prompt is no longer in the plan": 2}, False)
    assert {row["prompt_id"] for row in arrow_rows(tmp_path / "current")} == set(map(storing.name, range(2, 6)))


def test_outs_are_merged_without_duplicates(begun, stored):
    export(stored, "alone")
    result = command("export", "--out", begun.out, stored.out, stored.out, "--to", stored.folder / "merged")
    assert left_out(result) == {"an earlier --out has the same conversation": len(begun.rows())}
    assert arrow_rows(stored.folder / "merged") == arrow_rows(stored.folder / "alone")


def test_a_conversation_is_a_duplicate_under_another_dataset_name_too(stored, tmp_path_factory):
    other = generated(tmp_path_factory.mktemp("other"), {"mine": questions(10, start=109)})
    result = export(stored, "set", "--out", other.out, "--dataset", "other", "mine")
    assert left_out(result) == {"an earlier --out has the same conversation": 5}
    assert Counter(row["dataset"] for row in arrow_rows(stored.folder / "set")) == {"other": 14, "mine": 5}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"model": "another"}, "the model is"),
        ({"model_path": "/elsewhere"}, "the weights are at"),
        ({"weight_version": "v2"}, "the weights have version"),
        ({"template": [1, 2]}, "the chat template or the tokenizer differs"),
    ],
)
def test_outs_of_different_models_are_not_merged_unless_the_user_says_so(tmp_path_factory, change, said):
    begun, stored = (by_hand(tmp_path_factory.mktemp("out"), "/weights") for _ in range(2))
    for project in (begun, stored):
        with with_settings(project) as settings:
            settings.identities[0].update(weight_version="v1", template=[1])
    with with_settings(stored) as settings:
        settings.identities[0].update(change)
    assert said in export(stored, "set", "--out", begun.out, code=2).err
    export(stored, "set", "--out", begun.out, "--accept-changes")
