import re

import pytest
import storing
from exporting import copy_of, generated

from pipeline.planning import lookup
from pipeline.planning.choice import Choice
from pipeline.show import display
from pipeline.store.journal import write_journal
from pipeline.store.layout import Folder
from pipeline.store.shards import read_rows
from support import Project, flip, last_text, questions, snapshot, weather

ODD = "Odd \x1b[2J\x1b]0;title\x07 \u202e\r\n=== forged: complete\n--- turn 9: forged"
FAULTS = {"Long": {"thinks_long"}, "Loop": {"loop"}, "Silent": {"empty_answer"}}
SOURCE = [
    weather("Oslo"),
    {"prompt": "Long"},
    {"prompt": "Loop"},
    {"turns": ["Fine", "Silent"]},
    {"prompt": ODD},
    *questions(20),
]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    def faults_of(body):
        return FAULTS.get(last_text(body), ())

    return generated(tmp_path_factory.mktemp("show"), {"d": SOURCE}, faults_of, generation={"max_tokens": 1200})


def show(project, *flags, code=0):
    result = project("show", *flags)
    assert result.code == code, result.text
    return result.err if code else result.out


def row_asking(project, text):
    return next(row for row in project.rows() if text in row["new_messages"])


def headings(shown):
    return re.findall(r"^=== (\S+): (.*)$", shown, re.M)


def test_reasoning_answer_tool_calls_and_token_counts_are_set_apart(stored):
    first = row_asking(stored, "Oslo")
    last = next(row for row in stored.rows() if row["prompt_id"] == first["prompt_id"] and row["turn"] == 1)
    shown = show(stored, first["id"])
    labels = re.findall(r"^(\w[\w ]*):$", shown, re.M)
    assert labels == ["tools", "user", "reasoning", "tool call", "tool result", "reasoning", "answer"]
    assert f"answer:\n    {last['content']}\n" in shown
    assert 'tool call:\n    get_weather({"city": "Oslo"})' in shown
    answer = last["completion_tokens"] - last["reasoning_tokens"]
    assert f"turn 1: {last['prompt_tokens']} prompt tokens, {last['reasoning_tokens']} reasoning, {answer} ans" in shown


def test_a_row_id_a_conversation_id_and_their_starts_find_the_same_conversation(stored):
    row = row_asking(stored, "Oslo")
    prompt_id = row["prompt_id"]
    for typed in (row["id"], f"d-{prompt_id}", prompt_id, prompt_id[:8], f" {prompt_id[:8].upper()}", row["id"][:10]):
        assert headings(show(stored, typed)) == [(f"d-{prompt_id}", "complete")]


def test_text_model_and_ids_choose_together(stored):
    oslo, long = (f"d-{row_asking(stored, text)['prompt_id']}" for text in ("Oslo", "Long"))

    def chosen(*flags):
        return {name for name, _ in headings(show(stored, *flags))}

    assert chosen("--matching", "weather  IN\noslo") == chosen("--matching", '"city": "Oslo"') == {oslo}
    assert len(chosen("--matching", "question 1", "--model", "stand-in")) == 11
    assert chosen(oslo, long) == {oslo, long}
    assert chosen(oslo, long, "--matching", "Oslo") == {oslo}
    assert chosen("--matching", "Question .") == chosen("--matching", "role") == chosen("--superseded") == set()
    assert "Did you mean stand-in?" in show(stored, "--model", "standin", code=2)


def test_a_reason_narrows_the_rejected(stored):
    assert [state for _, state in headings(show(stored, "--rejected", "--reason", "empty_answer"))] == ["turn_failed"]
    assert "Did you mean loop?" in show(stored, "--reason", "loops", code=2)


def test_an_id_that_matches_nothing_or_several_is_refused(stored):
    assert "has the id zzz" in show(stored, "zzz", code=2)
    assert "25 ids start with d-" in show(stored, "d-", code=2)


def test_rejected_shows_each_reject_with_its_reason_and_the_turns_before_it(stored):
    shown = show(stored, "--rejected")
    assert sorted(state for _, state in headings(shown)) == ["rejected", "turn_failed"]
    assert "turn 0: rejected as loop" in shown
    assert "why:\n    the model repeats itself" in shown
    assert re.search(r"user:\n    Fine\n--- turn 0: .*turn 1: rejected as empty_answer", shown, re.S)
    assert "rejected as loop" in show(stored, next(r["prompt_id"] for r in stored.rejects() if r["turn"] == 0))


def test_truncated_shows_only_what_ran_out_of_tokens(stored):
    assert headings(show(stored, "--truncated")) == [(f"d-{row_asking(stored, 'Long')['prompt_id']}", "truncated")]
    result = stored("show", "--truncated", row_asking(stored, "Oslo")["id"])
    assert (result.out, "no truncated conversation" in result.err) == ("", True)


@pytest.mark.parametrize(
    ("flags", "count"), [([], 1), (["--random", 5], 5), (["--random", 99], 24), (["--rejected", "--random", 1], 1)]
)
def test_random_shows_that_many_different_conversations(stored, flags, count):
    shown = headings(show(stored, *flags))
    assert len(shown) == len(set(shown)) == count


def test_control_characters_stay_text_and_no_message_can_forge_a_heading(stored):
    shown = show(stored, row_asking(stored, "Odd")["id"])
    assert not {"\x1b", "\x07", "\r", "\u202e"} & set(shown)
    assert r"Odd \x1b[2J" in shown
    assert not re.search("^[=-].*forged", shown, re.M)


def test_a_terminal_gets_wrapped_lines_and_a_pipe_whole_ones(stored):
    row = row_asking(stored, "Long")
    assert row["reasoning"] in show(stored, row["id"])
    (selection,) = lookup.select([Folder(stored.out, "d")], Choice())
    (found,) = selection.truncated()
    text = [line for line in display.lines_of(found, 60) if line.startswith(" ")]
    assert max(map(len, text)) <= 60
    assert " ".join(text).split() == ["Long", *row["reasoning"].split()]


def test_turns_that_are_still_in_a_journal_are_shown_and_nothing_is_changed(stored, tmp_path):
    project = copy_of(stored, tmp_path)
    row = row_asking(project, "Oslo")
    shard = next(path for path in project.shards() if row["id"].encode() in path.read_bytes())
    records = [record for record, _ in read_rows(shard.read_bytes()) if record["id"] == row["id"]]
    shard.unlink()
    shard.with_suffix(".json").unlink()
    write_journal(project.out / "d/journals/writer-0.jsonl", records)
    before = snapshot(project.out)
    assert headings(show(project, row["id"])) == [(f"d-{row['prompt_id']}", "not finished, still in a journal")]
    assert snapshot(project.out) == before


def test_a_damaged_row_is_not_shown_as_if_it_were_whole(stored, tmp_path):
    project = copy_of(stored, tmp_path)
    shard = next(path for path in project.shards() if b"Oslo" in path.read_bytes())
    flip(shard, shard.read_bytes().index(b"Weather in Oslo"))
    assert "pipeline.validate" in show(project, row_asking(stored, "Oslo")["id"], code=1)


def test_a_reject_is_not_shown_once_its_turn_has_been_stored(tmp_path):
    project = Project(tmp_path)

    async def reject_and_then_store(writer):
        await writer.reject(storing.reject(0))
        await writer.add(storing.row(0))

    storing.write(Folder(project.out, "d"), reject_and_then_store)
    assert ("rejected" in show(project, storing.name(0)), show(project, "--rejected")) == (False, "")
