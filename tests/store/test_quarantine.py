"""What `validate --quarantine` replaces, what it withholds, and what it refuses."""

import json
from dataclasses import replace

import pytest
from storing import cut_end_marker, kills, name, reply, row, store, viewed, write

from pipeline.core import files
from pipeline.core.records import Share
from pipeline.store import journal, shards, views
from pipeline.store.gate import Gate
from pipeline.store.layout import Folder
from pipeline.store.quarantine import mend, quarantine_recent
from pipeline.store.unfinished import read_unfinished
from support import Project, flip, snapshot

KEY = "ghp_" + "x7Kq2LmN9pRs4TvW8yZa3BcD6eFg1HjK5uQo"


@pytest.fixture
def out(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SYNC_GAP", 0)
    return Project(tmp_path)


@pytest.fixture
def folder(out):
    return Folder(out.out, "d")


def prompts_viewed(folder):
    return sorted(one["prompt_id"] for one in viewed(folder.out))


def names(numbers):
    return sorted(map(name, numbers))


@pytest.mark.parametrize("repair", [lambda out, _: out("validate", "--quarantine"), lambda _, folder: mend(folder, 9)])
def test_each_bad_shard_is_replaced_before_the_next_is_touched(out, folder, monkeypatch, repair):
    store(folder, map(row, range(6)), shard_rows=2)
    for shard in folder.sealed():
        cut_end_marker(shard)
    waiting, move = [], Folder.move_to_quarantine

    def count_then_move(self, path):
        waiting.append(len(journal.read_journals(self.journal_files()).conversations))
        move(self, path)

    monkeypatch.setattr(Folder, "move_to_quarantine", count_then_move)
    repair(out, folder)
    assert (max(waiting), prompts_viewed(folder), out("validate").code) == (2, names(range(6)), 0)


def store_twice_and_damage_both(folder):
    """The first copy has lost one conversation, and the second copy has lost the other."""
    store(folder, [row(0), row(1)])
    (first,) = folder.sealed()
    second = first.with_name("99990101T000000_copy-00001.arrow")
    shards.prepare_shard(second, [record for record, _ in shards.read_rows(first.read_bytes())])
    shards.publish_shard(second)
    views.refresh(folder.out)
    flip(first, first.read_bytes().index(b"Okay."))
    flip(second, second.read_bytes().rindex(b"Okay."))


def test_a_conversation_that_is_intact_in_one_of_two_bad_shards_is_kept_once(out, folder):
    store_twice_and_damage_both(folder)
    out("validate", "--quarantine")
    assert (prompts_viewed(folder), out("validate").code) == (names([0, 1]), 0)


@pytest.mark.slow
def test_a_kill_anywhere_in_a_quarantine_loses_no_intact_row_and_doubles_none(out, folder, monkeypatch):
    store_twice_and_damage_both(folder)
    store(folder, [row(2), row(3)])
    cut_end_marker(folder.sealed()[1])
    with kills(folder.out, monkeypatch) as copies:
        out("validate", "--quarantine")
    for killed in (Folder(copy, "d") for copy, _ in copies):
        mend(killed, 1000)
        assert prompts_viewed(killed) == names(range(4)), killed.out


def test_remove_gives_a_damaged_shard_no_new_checksum(out, folder):
    store(folder, [row(0), row(1), row(2)])
    (shard,) = folder.sealed()
    flip(shard, shard.read_bytes().rindex(b"Okay."))
    out("remove", name(0), "--yes")
    assert name(0) not in prompts_viewed(folder)
    # The start of a run compares only the file with its checksum, so a new checksum would let the changed row stay.
    assert [verdict.path for verdict in mend(folder, 1000)] == [shard]
    assert prompts_viewed(folder) == [name(1)]


def test_a_long_reply_under_three_questions_is_kept_once_across_shards(out, folder):
    def copied(number):
        plain, asked = row(number), json.dumps([{"role": "user", "content": f"Question {number}"}])
        reasoning = " ".join(f"Step {step} gives {step * step}." for step in range(40))
        return replace(plain, new_messages=asked, completion=replace(plain.completion, reasoning=reasoning))

    store(folder, map(copied, range(3)), shard_rows=1)
    assert out.problems() == {"copied_reply"}
    out("validate", "--quarantine")
    assert (prompts_viewed(folder), out("validate").code) == ([name(0)], 0)


def test_a_choice_that_would_miss_a_live_runs_rows_is_refused(out, folder):
    store(folder, [row(0, server="http://bad")])

    async def steps(writer):
        await writer.add(row(1, server="http://bad"))
        before = snapshot(out.out)
        result = out("validate", "--quarantine", "--server", "http://bad")
        assert (result.code, "Stop the run" in result.err, snapshot(out.out)) == (2, True, before)
        assert out("validate", "--quarantine", "--server", "http://other").code == 0

    write(folder, steps)


def test_a_choice_without_quarantine_shows_the_rows_in_journals_too(out, folder):
    store(folder, [row(0), row(1, ending=None, server="http://bad")])
    assert out.problems("--server", "http://bad") == {"selected"}


def test_a_servers_recent_work_is_quarantined_for_one_share_only(folder):
    share = Share(1, 2)
    rows = [row(n, created_ms=2000) for n in range(6)] + [row(n, created_ms=1000) for n in range(6, 12)]

    async def steps(writer):
        for one in rows:
            await writer.add(one)
        await writer.keep_unfinished([reply(n, 4) for n in range(12, 18)])

    write(folder, steps, shard_rows=6)
    quarantine_recent(folder, share, "http://a", 1500)
    kept = [n for n in range(18) if 6 <= n < 12 or not share.owns(name(n))]
    assert sorted([*prompts_viewed(folder), *read_unfinished(folder)]) == names(kept)
    assert 6 < len(kept) < 18


@pytest.fixture
def leaking(out, folder, monkeypatch):
    """An OUT whose views list a conversation with a key, as after a release that recognises more kinds of key."""
    with monkeypatch.context() as patch:
        patch.setattr(Gate, "bars_rows", lambda self, turns: None)
        store(folder, [row(0), replace(row(1), new_messages=json.dumps([{"role": "user", "content": KEY}]))])
    return out


def test_a_barred_conversation_in_the_views_is_a_problem_whose_cure_costs_no_row(leaking, folder):
    result = leaking("validate")
    assert (result.code, "not_withheld" in result.out, "0 bad" in result.out) == (1, True, True)
    assert leaking("validate", "--quarantine").code == 0
    assert (prompts_viewed(folder), folder.quarantine.exists()) == ([name(0)], False)
    assert (leaking.status()["done"], leaking.status()["withheld"]) == (2, 1)
    for result in (leaking("validate"), leaking("status")):
        assert (result.code, "d withheld: 1 stored conversations" in result.out) == (0, True)


def test_an_older_format_opens_whole_and_is_told_what_its_views_list(leaking):
    settings = leaking.out / "settings.json"
    files.write_json(settings, files.with_checksum({**files.read_checked(settings), "format": 2}))
    before = snapshot(leaking.out)
    result = leaking("validate")
    assert (result.code, "The views list 1 conversations" in result.out, snapshot(leaking.out)) == (0, True, before)
    assert json.loads(leaking("validate", "--json").out)["ok"]
