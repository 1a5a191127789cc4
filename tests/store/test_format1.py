"""An OUT that commit 8c5f3f0 wrote opens whole, with every command. See format1/README.md."""

import fcntl
import json
import shutil

import pytest
from storing import copy_of_fixture, first_quick, viewed

from pipeline.core import files
from pipeline.core.records import conversation_id
from pipeline.export import FORMATS
from pipeline.store import hashes
from pipeline.store.journal import read_journal
from pipeline.store.schema import to_record, to_row
from pipeline.store.shards import read_rows
from support import FIXTURES, Project, command, last_text, snapshot

FIXTURE = FIXTURES / "format1"
# Printed by commit 8c5f3f0. If one of these fails, the code is wrong and the literal is right.
PROMPT_IDS = {
    "Question 0.0": "7810591bb1c5cef9322e59c3",
    "Question 3.0": "9365971a1006b07a34a20432",
    "Question 你好 🙂": "fe87ad4e8f7b67ad667b1387",
    "Weather in Lima and Rome?": "a16c5e51416117be65ec5ade",
    "Weather in Hanoi?": "7cb1c649baf3aa5d4e5511e6",
}
CHECKSUMS = {
    "chat-7810591bb1c5cef9322e59c3-0": "42e18a2bc40d6a41",
    "chat-7810591bb1c5cef9322e59c3-1": "972721959105a2f6",
    "chat-c09a3e0bf81c4e313e4d4108-0": "8234c925837fcc47",
    "chat-eac77ca1b30f47f796ab85e5-0": "e8a8c631a44ea91e",
    "chat-fe87ad4e8f7b67ad667b1387-0": "c4a3c35e3943c6e8",
    "tools-91bca76d2690eacdda3db389-0": "76aee895a63360bb",
    "tools-a16c5e51416117be65ec5ade-0": "e1f228006b8aca8c",
}
SELF_CHECKSUMS = {"settings.json": "c6a635189d3c3b52", "chat/plan.json": "040f73c6efe6d983"}
STATUS = {
    "chat": {"planned": 12, "done": 10, "rejected": 1, "pending": 1, "rows": 17, "completion_tokens": 1059},
    "tools": {"planned": 6, "done": 4, "rejected": 0, "pending": 2, "rows": 9, "unsealed": 1, "running": False},
}
SEALED_ROWS = 23
# What is pending, in the words that the server gets.
PENDING = ["Hanoi: 4", "Question 3.0", "Question 3.1", "Question after the tools", "Rome: 4", "Weather in Hanoi?"]


@pytest.fixture
def old(tmp_path, server):
    return copy_of_fixture("format1", Project(tmp_path, server.url))


def old_records():
    shards = sorted(FIXTURE.glob("out/*/shards/*.arrow"))
    records = [record for shard in shards for record, _ in read_rows(shard.read_bytes())]
    return records + [record for path in FIXTURE.glob("out/*/journals/*.jsonl") for record in read_journal(path)]


def asked_of_the_job(server):
    known = "".join(path.read_text() for path in FIXTURE.glob("*.jsonl"))
    known = known.replace("Weather in Oslo?", "")  # the probe asks this too
    return sorted(text for text in map(last_text, server.bodies) if json.dumps(text) in known)


def test_row_ids_and_checksums_are_frozen():
    records = old_records()
    again = {record["id"]: record["checksum"] for record in (to_record(to_row(record)) for record in records)}
    assert again == {record["id"]: record["checksum"] for record in records}
    assert (len(again), CHECKSUMS.items() <= again.items()) == (SEALED_ROWS + 3, True)


def test_the_ids_and_checksums_of_format_2_are_frozen():
    added = {"sample": 2, "sampling": '{"top_p": 1}', "origin": "retokenized", "revision": 1, "continued_from": "[]"}
    assert hashes.checksum({**old_records()[0], **added}) == "7166c5fc246666eb"
    assert (hashes.row_id("d", "ab", 2, 1), conversation_id("ab", 2)) == ("d-ab.2-1", "ab.2")


def test_self_checksums_are_frozen():
    for name, known in SELF_CHECKSUMS.items():
        assert files.with_checksum(files.read_checked(FIXTURE / "out" / name))["self_xxh3"] == known


def test_the_frozen_plans_still_hold(old):
    before = {path: path.read_bytes() for path in old.out.glob("*/plan.jsonl")}
    for source in old.folder.glob("*.jsonl"):
        source.unlink()
    old.run("--plan-only")
    assert {path: path.read_bytes() for path in before} == before


def test_planning_again_gives_the_same_prompts_with_the_same_ids(old):
    shutil.rmtree(old.out)
    old.run("--plan-only")
    prompts = []
    for name in ("chat/plan.jsonl", "tools/plan.jsonl"):
        assert (old.out / name).read_bytes() == (FIXTURE / "out" / name).read_bytes()
        prompts += map(json.loads, (old.out / name).read_bytes().splitlines())
    found = {prompt["exchanges"][0]["messages"][0]["content"]: prompt["id"] for prompt in prompts}
    assert PROMPT_IDS.items() <= found.items()


def test_every_command_that_reads_opens_it_and_changes_nothing(old):
    before = snapshot(old.out)
    for name, wanted in STATUS.items():
        assert wanted.items() <= old.status(name).items()
    assert "bad_request" in old("status").out
    result = old("validate")
    assert (result.code, f"Checked {SEALED_ROWS} rows" in result.out) == (0, True)
    assert "Question 0.1" in old("show", PROMPT_IDS["Question 0.0"]).out
    assert "Lima" in old("show", PROMPT_IDS["Weather in Lima and Rome?"]).out
    assert "Question that is refused" in old("show", "--rejected").out
    assert "Question that runs long" in old("show", "--truncated").out
    assert old("report", "--to", old.folder / "report.html").code == 0
    assert "changed_bytes" in (old.folder / "report.html").read_text()
    assert command("doctor", "--config", old.config, "--base-url", old.url).code == 0
    old.run("--dry-run")
    assert snapshot(old.out) == before


@pytest.mark.parametrize("kind", first_quick(FORMATS))
def test_it_is_exported_in_each_format(old, kind):
    result = old("export", "--format", kind, "--target-vocab-size", 31000, "--to", old.folder / "export")
    assert result.code == 0, result.text
    # A conversation whose reply is truncated cannot be rendered again, so `messages` leaves it out.
    assert f"{SEALED_ROWS - (kind == 'messages')} rows" in result.out


@pytest.mark.parametrize("first", first_quick(["nothing", "quarantine", "the sources are touched"]))
def test_a_resume_keeps_every_old_row_and_generates_nothing_twice(old, server, first):
    kept = {path: data for path, data in snapshot(old.out).items() if path.parent.name in ("shards", "quarantine")}
    if first == "quarantine":
        assert old("validate", "--quarantine").code == 0
    elif first == "the sources are touched":
        for source in old.folder.glob("*.jsonl"):
            source.touch()
    old.run()
    assert asked_of_the_job(server) == PENDING
    assert kept.items() <= snapshot(old.out).items()
    rows = {row["id"]: row for row in old.rows()}
    assert len(rows) == len(old.rows()) == len(old_records()) + len(PENDING)
    for record in old_records():
        row = rows.pop(record["id"])
        assert (row["checksum"], row["input_ids"]) == (record["checksum"], record["input_ids"].tolist())
    sampling = {row["dataset"]: json.loads(row["sampling"]) for row in rows.values()}
    assert sampling["tools"] == {"temperature": 0.6, "top_p": 0.95, "max_tokens": 512, "extra_body": {}}
    assert old("validate").code == 0
    # Commit 8c5f3f0 refuses an OUT whose settings name a later format.
    assert files.read_checked(old.out / "settings.json")["format"] == 3


def test_it_is_not_upgraded_under_a_live_run_of_the_old_version(old):
    with next(old.out.glob("tools/journals/*.lock")).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "An earlier version" in old.run("--dataset", "chat", code=2).err
    assert files.read_checked(old.out / "settings.json")["format"] == 1


@pytest.mark.slow
def test_datasets_opens_old_and_new_shards_together(old):
    import datasets

    old.run("--dataset", "chat")
    stored = viewed(old.out / "chat")
    assert {"sampling" in row for row in stored} == {False, True}
    wanted = [{**dict.fromkeys(hashes.ADDED_COLUMNS), **row} for row in stored]
    rows = datasets.load_from_disk(old.out / "chat")
    assert list(rows) == [rows[index] for index in range(len(rows))] == wanted
    assert rows[-4:]["input_ids"] == [row["input_ids"] for row in wanted[-4:]]
    assert list(rows.filter(lambda row: row["sampling"] is not None)) == wanted[-2:]
    assert list(rows.select(range(3))) == wanted[:3]


@pytest.mark.slow
def test_speculators_opens_old_and_new_shards_together(old):
    from lab.commands import with_trainers

    old.run()
    script = (
        "import json, sys; from speculators.train.data import ArrowDataset\n"
        "options = dict(max_len=4096, datapath=sys.argv[1], on_missing='raise', train_ratio=0.9)\n"
        "parts = [ArrowDataset(**options, split=split).data for split in ('train', 'val')]\n"
        "print(json.dumps([[r['input_ids'].tolist(), r['loss_mask'].tolist()] for part in parts for r in part]))"
    )
    assert with_trainers("-c", script, old.out) == [[row["input_ids"], row["loss_mask"]] for row in old.rows()]
