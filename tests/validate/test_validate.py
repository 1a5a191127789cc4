import json
import shutil
from datetime import UTC, datetime
from random import Random

import numpy as np
import pyarrow as pa
import pytest
import storing

from lab.standin.server import StandIn
from pipeline.store import hashes, schema, shards, views
from pipeline.store.layout import Folder
from support import Project, asked, command, dialogues, flip, last_text, questions, snapshot, until, write_jsonl


@pytest.fixture
def stored(project, server):
    """Twelve conversations of two turns, in three shards."""
    project.prompts(dialogues(12)).run("--shard-rows", 8)
    server.bodies.clear()
    return project


@pytest.fixture
def two_rows(tmp_path):
    project = Project(tmp_path)
    storing.store(Folder(project.out, "d"), map(storing.row, range(2)))
    return project


def flip_a_token(project):
    shard = project.shards()[0]
    ids = np.array(pa.ipc.open_stream(shard.read_bytes()).read_all()["input_ids"][3].as_py(), np.int32)
    flip(shard, shard.read_bytes().index(ids.tobytes()) + ids.nbytes - 12)


def rewrite(project, change):
    """As a faulty writer would: with checksums that match."""
    shard = project.shards()[0]
    records = [record for record, _ in shards.read_rows(shard.read_bytes())]
    change(records)
    shards.prepare_shard(shard, [{**record, "checksum": hashes.checksum(record)} for record in records])
    shards.publish_shard(shard)


def copy_a_shard(project):
    records = [record for record, _ in shards.read_rows(project.shards()[0].read_bytes())]
    copy = project.shards()[0].with_name("99990101T000000_copy-00001.arrow")
    shards.prepare_shard(copy, records)
    shards.publish_shard(copy)
    views.refresh(project.out)


def seal_of(project):
    return project.shards()[0].with_suffix(".json")


# What is done to the files, the reason that validate gives, and the requests that mending costs.
DAMAGE = {
    "one bit of a token": (flip_a_token, "changed_bytes", 2),
    "cut in the end marker": (lambda p: p.shards()[0].write_bytes(p.shards()[0].read_bytes()[:-8]), "cut_short", 0),
    "emptied": (lambda p: p.shards()[0].write_bytes(b""), "cut_short", 8),
    "shard deleted": (lambda p: p.shards()[0].unlink(), "missing_file", 8),
    "shard and checksum deleted": (lambda p: (seal_of(p).unlink(), p.shards()[0].unlink()), "missing_file", 8),
    "checksum file deleted": (lambda p: seal_of(p).unlink(), "bad_checksum_file", 0),
    "checksum file changed": (lambda p: flip(seal_of(p), 200), "bad_checksum_file", 0),
    "foreign arrow file": (lambda p: (p.out / "d/shards/other.arrow").write_bytes(b"hello"), "foreign_file", 0),
    "foreign text file": (lambda p: (p.out / "d/shards/notes.txt").write_text("hello"), "foreign_file", 0),
    "state.json damaged": (lambda p: (p.out / "state.json").write_text("{"), "bad_state", 0),
    "state.json deleted": (lambda p: (p.out / "d/state.json").unlink(), "bad_state", 0),
    "dataset_info.json deleted": (lambda p: (p.out / "dataset_info.json").unlink(), "bad_state", 0),
    "shard stored twice": (copy_a_shard, "duplicate_id", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("quarantine_first", [False, True])
@pytest.mark.parametrize(("damage", "reason", "cost"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_found_and_a_run_regenerates_just_what_is_missing(
    stored, server, damage, reason, cost, quarantine_first
):
    damage(stored)
    before = snapshot(stored.out)
    result = stored("validate")
    assert (result.code, f"\n{reason}: " in result.out) == (1, True), result.text
    assert snapshot(stored.out) == before
    if quarantine_first:
        stored("validate", "--quarantine")
        assert stored("validate").code == 0
    stored.run()
    stored.assert_complete(24)
    assert len(asked(server)) == cost
    assert {data for path, data in before.items() if path.parent.name == "shards"} <= set(snapshot(stored.out).values())


@pytest.mark.slow
def test_a_shard_cut_at_a_batch_boundary_keeps_its_whole_batches(project, server):
    project.prompts(questions(100)).run("--shard-rows", 100)
    (shard,) = project.shards()
    source = pa.BufferReader(shard.read_bytes())
    pa.ipc.open_stream(source).read_next_batch()
    shard.write_bytes(shard.read_bytes()[: source.tell()])
    assert len(project.rows()) == 64  # a trainer would see no error
    assert project.problems() == {"cut_short"}
    project.run()
    assert len(asked(server)) == 136


def test_a_row_that_breaks_a_rule_is_quarantined_with_its_reason(stored, server):
    rewrite(stored, lambda records: records[1].update(reasoning="", content="So.</think>Five."))
    assert "--reasoning-parser" in stored("validate", "--quarantine").out
    (reason,) = (stored.out / "d/quarantine").glob("*.reason.json")
    assert json.loads(reason.read_text())["problems"] == {"unsplit_reasoning": 1, "broken_conversation": 1}
    stored.run()
    assert len(asked(server)) == 2


def test_a_shard_with_a_model_that_out_does_not_know_is_foreign(two_rows):
    rewrite(two_rows, lambda records: records[0].update(model="other"))
    assert two_rows.problems() == {"foreign_file"}


def test_a_shifted_mask_is_found(two_rows, monkeypatch):
    right = schema.mask_of
    with monkeypatch.context() as patch:
        patch.setattr(schema, "mask_of", lambda record: right(record)[1:] + b"\0")
        rewrite(two_rows, lambda records: None)
    assert two_rows.problems() == {"wrong_mask"}


@pytest.mark.slow
def test_a_shard_of_another_model_is_foreign(stored, tmp_path):
    (tmp_path / "other").mkdir()
    with StandIn(model="other") as server:
        other = Project(tmp_path / "other", server.url).prompts(questions(2))
        other.run()
    shutil.copytree(other.out / "d/shards", stored.out / "d/shards", dirs_exist_ok=True)
    assert "foreign_file" in stored.problems()
    stored.run()
    stored.assert_complete(24)


@pytest.mark.slow
def test_the_cache_files_of_datasets_are_no_problem(stored):
    import datasets

    datasets.load_from_disk(stored.out / "d").filter(lambda row: row["turn"] == 0)
    assert any(path.name.startswith("cache-") for path in stored.shards())
    assert stored("validate").code == 0


@pytest.mark.slow
def test_random_damage_is_always_noticed_and_mended(stored):
    random = Random(0)
    for _ in range(60):
        shard = random.choice(stored.shards())
        path = shard if random.random() < 0.85 else shard.with_suffix(".json")
        data = path.read_bytes()
        at, junk = random.randrange(len(data) - 2), random.randbytes(random.choice([1, 8, 300]))
        flipped = data[:at] + bytes([data[at] ^ 1 << random.randrange(8)]) + data[at + 1 :]
        changed = random.choice(
            [flipped, data[:at], data[:at] + junk + data[at:], data[:at] + b"\xff" * 9 + data[at + 9 :]]
        )
        path.write_bytes(changed)
        assert stored("validate").code == 1
        stored.run("--shard-rows", 8)
        stored.assert_complete(24)


@pytest.mark.slow
def test_no_flipped_bit_makes_a_changed_row_pass_or_the_reader_crash(stored):
    data, random = stored.shards()[0].read_bytes(), Random(0)
    original = {record["checksum"] for record, _ in shards.read_rows(data)}
    for position in [*range(3000), *random.sample(range(len(data)), 1000)]:
        changed = bytearray(data)
        changed[position] ^= 1 << random.randrange(8)
        passing = {r["checksum"] for r, _ in shards.read_rows(bytes(changed)) if r["checksum"] == hashes.checksum(r)}
        assert passing <= original


def test_the_rows_of_one_server_a_time_span_or_a_dataset_can_be_quarantined(project, server):
    project.prompts(questions(10)).run("--limit", 6)
    between = datetime.now(UTC).isoformat()
    with StandIn() as bad:
        project.run("--base-url", bad.url)
    assert "4 bad" in project("validate", "--since", between).out
    assert "6 bad" in project("validate", "--until", between).out
    project("validate", "--quarantine", "--server", f"{bad.url}/v1")
    assert {row["server"] for row in project.rows()} == {server.url}
    assert project.status()["pending"] == 4
    assert project("validate", "--quarantine", "--all").code == 2
    project("validate", "--quarantine", "--all", "--dataset", "d")
    assert (project.rows(), project.status()["pending"]) == ([], 10)
    project.run()
    project.assert_complete(10)


@pytest.mark.slow
def test_quarantine_by_server_takes_the_rows_in_a_dead_runs_journal_too(project, server):
    server.faults_of = lambda body: {"hold"} if last_text(body) == "Question 0.1" else ()
    child = project.prompts(dialogues(2)).start()
    until(lambda: project.status().get("rows") == 3)
    child.kill()
    child.communicate()
    project("validate", "--quarantine", "--server", server.url)
    assert project.status()["rows"] == 0


@pytest.mark.slow
def test_quarantine_beside_a_live_run_is_mended_by_that_run(project, server):
    server.faults_of = lambda body: {"hold"} if last_text(body) == "Question 0.1" else ()
    child = project.prompts(dialogues(12)).start("--shard-rows", 8)
    until(lambda: len(project.rows()) == 16)
    assert project("validate").code == 0
    flip_a_token(project)
    project("validate", "--quarantine")
    server.faults_of = lambda body: ()
    assert "generated again" in child.communicate()[0]
    project.assert_complete(24)


def test_a_file_made_with_the_parser_off_is_told_so(tmp_path):
    rows = [{"id": n, "reasoning": None, "content": "I add.</think>Five."} for n in range(1000)]
    path = write_jsonl(tmp_path / "raw_responses.jsonl", rows)
    before, result = snapshot(tmp_path), command("validate", path)
    assert result.code == 1
    for said in ("1,000 of 1,000 rows are bad", "--reasoning-parser kimi_k2", "python -m pipeline.run"):
        assert said in result.out
    assert snapshot(tmp_path) == before


def test_other_tools_rows_are_read_at_the_top_or_inside_a_conversation(tmp_path):
    good = {"role": "assistant", "reasoning_content": "I add.", "content": "Five."}
    rows = [
        {"Reasoning": "I add.", "Content": "Five."},
        {"messages": [{"role": "user", "content": "?"}, good]},
        {"conversations": [good, {"from": "gpt", "value": "Five."}]},
        {"conversations": [{**good, "content": None, "tool_calls": [{"function": {"name": "f"}}]}]},
        {"other": 1},
    ]
    path = write_jsonl(tmp_path / "theirs.jsonl", rows)
    path.write_text(path.read_text() + '{"content": "cut sh')
    problems = {"empty_reasoning": 1, "no_reply": 1, "unreadable_row": 1}
    assert json.loads(command("validate", path, "--json").out) == {
        "ok": False,
        "shards": [{"path": str(path), "rows": 6, "bad_rows": 3, "problems": problems}],
    }
