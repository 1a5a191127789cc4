import json
from itertools import groupby

import pyarrow as pa
import pytest

from support import dialogues, flip, last_text, snapshot, weather


@pytest.fixture
def stored(project):
    project.configure({"licence": "CC-BY-4.0"}).prompts(dialogues(30)).run()
    return project


def export(project, name, *flags, code=0):
    result = project("export", "--to", project.folder / name, *flags)
    assert result.code == code, result.text
    return result


def arrow_rows(folder):
    (path,) = folder.glob("*.arrow")
    return pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist()


def jsonl_rows(folder):
    return [json.loads(line) for line in (folder / "train.jsonl").read_text().splitlines()]


def test_an_export_is_shuffled_by_conversation_with_its_seed(stored):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        export(stored, name, "--seed", seed)
    a, b, c = (arrow_rows(stored.folder / name) for name in "abc")
    assert a == b != c
    assert [[row["turn"] for row in turns] for _, turns in groupby(c, lambda row: row["prompt_id"])] == [[0, 1]] * 30
    assert {(r["id"], *r["input_ids"], *r["loss_mask"]) for r in c} == {
        (r["id"], *r["input_ids"], *r["loss_mask"]) for r in stored.rows()
    }


@pytest.mark.parametrize(("kind", "read"), [("speculators", arrow_rows), ("specforge", jsonl_rows)])
def test_max_length_cuts_rows_and_drops_those_left_with_no_loss(stored, kind, read):
    said = export(stored, "cut", "--format", kind, "--max-length", 40, "--target-vocab-size", 300).out
    assert "Rows cut at 40 tokens: 30. Rows dropped, as nothing whole was left to learn: 30." in said
    full = {row["id"]: row for row in stored.rows()}
    for row in read(stored.folder / "cut"):
        assert (row["input_ids"], row["loss_mask"]) == (
            full[row["id"]]["input_ids"][:40],
            full[row["id"]]["loss_mask"][:40],
        )


def test_the_card_and_the_output_tell_model_sampling_licence_coverage_and_command(stored):
    said = export(stored, "set", "--draft-vocab-size", 1).out
    tokens = [t for row in stored.rows() for t, bit in zip(row["input_ids"], row["loss_mask"], strict=True) if bit]
    coverage = f"covers {max(map(tokens.count, set(tokens))) / len(tokens):.2%} of the loss tokens"
    card = (stored.folder / "set/README.md").read_text()
    assert all(text in said and text in card for text in (coverage, "speculators train"))
    assert all(
        text in card for text in ("models/stand-in", '"temperature": 1.0', "| d | d.jsonl | CC-BY-4.0 | 30 | 60 |")
    )


def test_messages_are_whole_conversations_with_reasoning_and_tools(project, server):
    server.faults_of = lambda body: {"thinks_long"} if last_text(body) == "Long" else ()
    project.configure(max_tokens=600).prompts([weather("Oslo", then="Long")]).run()
    assert "drop the reasoning" in export(project, "text", "--format", "messages").out
    (row,) = jsonl_rows(project.folder / "text")
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert all(row["messages"][index]["reasoning_content"] for index in row["generated"])
    assert row["tools"][0]["function"]["name"] == row["messages"][1]["tool_calls"][0]["function"]["name"]


def test_an_export_is_never_overwritten(stored):
    export(stored, "set")
    before = snapshot(stored.folder)
    assert "Remove it, or pass another --to" in export(stored, "set", "--seed", 1, code=2).err
    assert snapshot(stored.folder) == before


@pytest.mark.parametrize(
    ("flags", "code", "said"),
    [
        (["--max-length", 2], 1, "Raise --max-length"),
        (["--format", "specforge"], 2, "Pass --target-vocab-size"),
        (["--format", "specforge", "--target-vocab-size", 20], 2, "Check --target-vocab-size"),
    ],
)
def test_a_failed_export_leaves_nothing(stored, flags, code, said):
    before = set(stored.folder.iterdir())
    assert said in export(stored, "set", *flags, code=code).err
    assert set(stored.folder.iterdir()) == before


def test_bad_shards_are_not_exported(stored):
    flip(stored.shards()[-1], 3000)
    assert "--quarantine" in export(stored, "set", code=1).err
    assert not (stored.folder / "set").exists()


def test_status_counts_the_reasoning_from_the_ids(stored):
    rows = stored.rows()
    reasoning = sum(len(row["reasoning"]) + 1 for row in rows)  # a byte is a token here, and the server reports 0
    share = reasoning / sum(sum(row["loss_mask"]) for row in rows)
    assert stored.status()["reasoning_share"] == pytest.approx(share)
    assert f"{share:.0%}" in stored("status").out
