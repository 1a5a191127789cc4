"""The writer: unfinished replies, reopened conversations and rejects, with a kill at every write."""

import asyncio
import gc
import json
import os
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
from storing import first_quick, ids, kills, name, reject, reply, row, store, viewed, write

from pipeline.core.records import Share
from pipeline.planning.counts import count
from pipeline.store import journal, jsonl, unfinished, views
from pipeline.store import writer as writer_module
from pipeline.store.inventory import read_ended, take_inventory
from pipeline.store.layout import Folder, write_lock
from pipeline.store.quarantine import mend
from pipeline.store.rejects import read_rejects, retried_ids, retry_rejects
from pipeline.store.schema import to_record
from pipeline.store.unfinished import read_unfinished
from pipeline.store.validation import check
from pipeline.store.verify import Inspector
from pipeline.store.writer import Writer
from support import command, flip


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SYNC_GAP", 0)
    return Folder(tmp_path / "out", "d")


def lengths(folder):
    return {conversation: len(kept.output_ids) for conversation, kept in read_unfinished(folder).items()}


def shapes(rows):
    """Each conversation as its turns' lengths and endings."""
    found = {}
    for one in rows:
        found.setdefault(one["prompt_id"], []).append((one["completion_tokens"], one["ending"]))
    return found


def exported(folder):
    return [one for _, intact in Inspector(folder).walk() for turns in intact for one in turns]


def problems(folder):
    return [verdict for verdict in check(folder.out, [folder]) if verdict.problems]


def quarantine(folder, *flags):
    result = command("validate", "--out", folder.out, "--quarantine", *flags)
    assert result.code == 1, result.text


def keep(folder, *replies, **options):
    write(folder, lambda writer: writer.keep_unfinished(replies), **options)


def test_samples_of_one_prompt_are_conversations_of_their_own(folder):
    async def steps(writer):
        await writer.add(row(0, ending=None))
        await writer.add(row(0, sample=1, sampling='{"temperature": 0.6}', origin="retokenized"))
        await writer.add(row(0, sample=2))
        await writer.reject(reject(0, sample=3))

    write(folder, steps)
    inventory = take_inventory(folder)
    assert inventory.done == {f"{name(0)}.1", f"{name(0)}.2"}
    assert (list(inventory.unfinished), list(inventory.rejected)) == ([name(0)], [f"{name(0)}.3"])
    assert [(one["id"], one["sampling"]) for one in viewed(folder.out)] == [
        (f"d-{name(0)}.1-0", '{"temperature": 0.6}'),
        (f"d-{name(0)}.2-0", None),
    ]
    assert (count(folder).retokenized, problems(folder)) == (1, [])


@pytest.mark.parametrize("row_count", first_quick([2, 7]))
def test_a_kill_anywhere_loses_no_row_and_doubles_none(folder, monkeypatch, row_count):
    added = []

    async def steps(writer):
        rows = [row(0, ending=None), row(1), row(2), row(0, 1, None), row(3), row(0, 2), row(4, ending=None)]
        for one in rows[:row_count]:
            await writer.add(one)
            added.append(one.id)

    store(folder, [])
    with kills(folder.out, monkeypatch, lambda: set(added)) as copies:
        write(folder, steps, shard_rows=1)
    for out, durable in copies:
        killed = Folder(out, "d")
        assert mend(killed, 1000) == [], out
        going = [one for turns in take_inventory(killed).unfinished.values() for one in turns]
        found = [one["id"] for one in viewed(out) + going]
        assert len(found) == len(set(found)), out
        assert durable <= set(found), out


def test_a_kept_reply_comes_back_with_its_ids_and_reaches_no_trainer(folder):
    async def steps(writer):
        await writer.keep_unfinished([reply(0, 5), reply(1, 7)])
        await writer.keep_unfinished([reply(0, 20)])

    write(folder, steps)
    kept = read_unfinished(folder)
    assert kept[name(0)].output_ids.tolist() == ids(20).tolist()
    assert kept[name(1)].prompt_ids.tolist() == reply(1, 7).prompt_ids.tolist()
    assert (kept[name(1)].turn, kept[name(1)].made_by, kept[name(1)].server) == (0, "digest", "http://a")
    assert (viewed(folder.out), count(folder).rows) == ([], 0)


def test_a_reply_that_starts_again_is_not_joined_to_the_old_one(folder):
    other = replace(reply(0, 9), output_ids=ids(9) + 1)

    async def steps(writer):
        await writer.keep_unfinished([reply(0, 5)])
        await writer.keep_unfinished([other])

    write(folder, steps)
    assert read_unfinished(folder)[name(0)].output_ids.tolist() == other.output_ids.tolist()


@pytest.mark.slow
def test_a_kill_anywhere_keeps_each_reply_until_its_row_reject_or_drop(folder, monkeypatch):
    keep(folder, *(reply(number, 4) for number in range(4)))
    monkeypatch.setattr(unfinished, "SLACK_BYTES", 0)
    finished = []

    async def steps(writer):
        for step in (
            lambda: writer.keep_unfinished([reply(number, 6) for number in range(4)]),
            lambda: writer.add(row(1)),
            lambda: writer.reject(reject(2)),
            lambda: writer.drop_unfinished(name(3)),
        ):
            await step()
            finished.append(step)

    with kills(folder.out, monkeypatch, lambda: len(finished)) as copies:
        write(folder, steps)
    for out, steps_done in copies:
        killed = Folder(out, "d")
        before = lengths(killed)
        store(killed, [])
        assert lengths(killed) == before, out
        assert before[name(0)] >= (6 if steps_done else 4), out
        assert (name(1) in before) != (name(1) in take_inventory(killed).done), out
        for number in (2, 3):
            assert name(number) in before or steps_done >= number, out
            assert name(number) not in before or steps_done <= number, out
        assert not killed.quarantine.exists(), out


def test_ranks_take_over_only_their_own_replies(folder):
    keep(folder, *(reply(number, 4) for number in range(8)))
    share = Share(1, 2)
    own = [number for number in range(8) if share.owns(name(number))]
    assert sorted(read_unfinished(folder, share)) == sorted(map(name, own))
    keep(folder, *(reply(number, 9) for number in own), share=share)
    assert lengths(folder) == {name(number): 9 if number in own else 4 for number in range(8)}


def test_a_damaged_line_costs_its_reply_the_ids_from_there_on_and_is_kept(folder):
    async def steps(writer):
        for length in (4, 8, 12):
            await writer.keep_unfinished([reply(0, length), reply(1, length)])

    store(folder, [row(9)])
    write(folder, steps)
    (log,) = folder.unfinished.iterdir()
    flip(log, log.read_bytes().index(b'"start":4') + 20)
    damaged = log.read_bytes()
    assert [list(verdict.problems) for verdict in problems(folder)] == [["unreadable_lines"]]
    store(folder, [])
    assert lengths(folder) == {name(0): 4, name(1): 12}
    assert (folder.quarantine / log.name).read_bytes() == damaged


def test_keeping_a_reply_again_writes_only_its_new_ids(folder):
    async def steps(writer):
        for length in range(500, 16_001, 500):
            await writer.keep_unfinished([reply(0, length)])

    write(folder, steps)
    (log,) = folder.unfinished.iterdir()
    assert log.stat().st_size < 1.5 * ids(16_000).nbytes


def test_the_log_does_not_grow_with_the_replies_that_have_ended(folder, monkeypatch):
    monkeypatch.setattr(unfinished, "SLACK_BYTES", 0)

    async def steps(writer):
        for number in range(1, 30):
            await writer.keep_unfinished([reply(0, 1000 + number), reply(number, 1000)])
            await writer.add(row(number, length=1001))
        assert sum(path.stat().st_size for path in folder.unfinished.iterdir()) < 8 * ids(1000).nbytes

    write(folder, steps)
    assert lengths(folder) == {name(0): 1029}


def test_discarded_tokens_add_up_over_runs_and_are_durable_at_the_next_keep(folder):
    async def steps(writer):
        before = count(folder).tokens_discarded.get("loop", 0)
        writer.discard("loop", 100)
        await writer.keep_unfinished([])
        assert count(folder).tokens_discarded["loop"] == before + 100
        writer.discard("silent", 7)

    write(folder, steps)
    write(folder, steps)
    assert count(folder).tokens_discarded == {"loop": 200, "silent": 14}


OLD = {name(0): [(8, None), (8, "truncated")], name(1): [(8, "complete")], name(2): [(8, "turn_failed")]}
NEW = {**OLD, name(0): [(8, None), (20, None), (5, "complete")], name(2): [(8, None), (6, "complete")]}


@pytest.fixture
def ended(folder):
    store(folder, [row(0, 0, None), row(0, 1, "truncated"), row(1), row(2, 0, "turn_failed")])
    return folder


async def redo(writer, added=None):
    """What is left to do of turning OLD into NEW."""
    wanted = {name(0): [row(0, 1, None, 20, "http://b", 2000), row(0, 2, length=5)], name(2): [row(2, 1, length=6)]}
    for ending in ("truncated", "turn_failed"):
        for rows in list(read_ended(writer.folder, ending)):
            writer.reopen(rows)
            for one in wanted[rows[0].prompt_id][rows[-1].ending is None :]:
                await writer.add(one)
                if added is not None:
                    added.append(one.id)


def test_a_reopened_conversation_replaces_the_stored_one_and_leaves_its_neighbours_alone(ended):
    (neighbour,) = [one for one in viewed(ended.out) if one["prompt_id"] == name(1)]
    write(ended, redo)
    assert shapes(viewed(ended.out)) == NEW
    assert neighbour in viewed(ended.out)
    assert (count(ended).rows, count(ended).endings, problems(ended)) == (6, {"complete": 3}, [])
    assert (len(list(ended.shards.iterdir())), list(ended.journals.iterdir())) == (2, [])


@pytest.mark.slow
def test_a_kill_anywhere_in_a_redo_shows_one_version_and_loses_no_turn(ended, monkeypatch):
    added = []
    with kills(ended.out, monkeypatch, lambda: set(added)) as copies:
        write(ended, lambda writer: redo(writer, added), shard_rows=1)
    for out, durable in copies:
        killed, again = Folder(out, "d"), []
        for rows in (viewed(out), viewed(killed.path), exported(killed)):
            assert all(shapes(rows)[one] in (OLD[one], NEW[one]) for one in OLD), out
        assert problems(killed) == mend(killed, 1000) == [], out
        write(killed, lambda writer, again=again: redo(writer, again))
        assert shapes(viewed(out)) == NEW, out
        assert durable.isdisjoint(again), out


def test_a_half_redone_conversation_keeps_its_stored_version_and_its_new_turns(ended):
    async def half(writer):
        writer.reopen(next(read_ended(ended, "truncated")))
        await writer.add(row(0, 1, None, 20))
        await writer.keep_unfinished([reply(0, 3, turn=2)])

    write(ended, half)
    assert shapes(viewed(ended.out)) == OLD
    (rows,) = read_ended(ended, "truncated")
    assert [(one.completion.completion_tokens, one.ending) for one in rows] == [(8, None), (20, None)]
    assert lengths(ended) == {name(0): 3}


def test_a_conversation_can_be_reopened_before_it_is_sealed_and_more_than_once(folder):
    async def steps(writer):
        await writer.add(row(0, 0, "truncated"))
        for length, ending in ((20, "truncated"), (30, "complete")):
            writer.reopen(next(read_ended(folder, "truncated")))
            await writer.add(row(0, 0, ending, length))

    write(folder, steps)
    assert shapes(viewed(folder.out)) == {name(0): [(30, "complete")]}


def test_an_export_that_listed_a_shard_before_it_was_replaced_reads_the_new_version(ended):
    inspector = Inspector(ended)
    (path,) = inspector.paths()
    write(ended, redo)
    verdict, conversations = inspector.check_rows(path)
    assert (shapes(one for turns in conversations for one in turns), verdict.problems) == (NEW, {})


def test_a_shard_that_is_damaged_during_a_redo_keeps_the_new_turns(ended):
    async def steps(writer):
        await redo(writer)
        (shard,) = ended.sealed()
        shard.write_bytes(shard.read_bytes()[:-8])

    write(ended, steps)
    assert [list(verdict.problems) for verdict in mend(ended, 1000)] == [["cut_short"]]
    assert shapes(viewed(ended.out)) == NEW


def test_quarantine_takes_the_chosen_servers_unfinished_replies(folder):
    store(folder, [row(9, server="http://c")])
    keep(folder, reply(0, 4), reply(1, 4), reply(2, 4, server="http://b"))
    keep(folder, reply(1, 9, server="http://b"))
    quarantine(folder, "--server", "http://a")
    assert lengths(folder) == {name(2): 4}
    quarantine(folder, "--all", "--dataset", "d")
    assert lengths(folder) == {}


def test_quarantine_takes_the_reply_that_follows_a_chosen_turn(folder):
    async def steps(writer):
        await writer.add(row(0, 0, None))
        await writer.keep_unfinished([reply(0, 4, turn=1, server="http://b")])

    write(folder, steps)
    assert lengths(folder) == {name(0): 4}
    quarantine(folder, "--server", "http://a")
    store(folder, [row(0, 0, None, server="http://b")])
    assert lengths(folder) == {}


def test_quarantine_takes_a_row_that_the_chosen_server_began(folder):
    keep(folder, reply(0, 4), reply(1, 4))
    afresh = row(1, server="http://b")
    afresh = replace(afresh, completion=replace(afresh.completion, output_ids=ids(8) + 1))
    store(folder, [row(0, server="http://b"), afresh])
    quarantine(folder, "--server", "http://a")
    assert list(shapes(viewed(folder.out))) == [name(1)]


def test_a_reply_from_one_server_in_one_run_has_no_earlier_parts(folder):
    async def steps(writer):
        await writer.keep_unfinished([reply(0, 2)])
        await writer.keep_unfinished([reply(0, 4)])
        await writer.add(row(0))

    write(folder, steps)
    assert viewed(folder.out)[0]["continued_from"] is None


@pytest.mark.parametrize("choice", [("--server", "http://a"), ("--until", "1970-01-01T00:00:01.5Z")])
@pytest.mark.slow
def test_a_kill_anywhere_in_a_redo_leaves_no_way_back_for_quarantined_tokens(folder, monkeypatch, choice):
    async def steps(writer):
        writer.reopen(next(read_ended(folder, "truncated")))
        await writer.keep_unfinished([reply(0, 12, server="http://b")])
        await writer.add(row(0, 0, None, 20, "http://b", 2000))
        await writer.add(row(0, 1, "complete", 5, "http://b", 3000))

    store(folder, [row(0, 0, "truncated"), row(1, server="http://b", created_ms=2000)])
    with kills(folder.out, monkeypatch) as copies:
        write(folder, steps)
    for out, _ in copies:
        killed = Folder(out, "d")
        quarantine(killed, *choice)
        mend(killed, 1000)
        assert (list(shapes(viewed(out))), lengths(killed), killed.journal_files()) == ([name(1)], {}, []), out


def test_quarantining_a_replacement_does_not_bring_back_the_version_before_it(ended):
    before = {path: path.read_bytes() for path in ended.shards.iterdir()}
    write(ended, redo)
    (shard,) = ended.sealed()
    shard.write_bytes(shard.read_bytes()[:-8])
    for path, data in before.items():
        path.write_bytes(data)
    mend(ended, 1000)
    assert shapes(viewed(ended.out)) == NEW


def test_retrying_moves_the_rejects_of_every_turn_and_keeps_what_it_cannot_read(folder):
    async def steps(writer):
        await writer.reject(reject(0))
        await writer.reject(reject(1, turn=2, sample=1))

    write(folder, steps)
    strange = b'{"prompt_id": "from a later version", "new": 1}\n\xff not JSON\n[1]\n'
    folder.rejects.write_bytes(strange + folder.rejects.read_bytes())
    retry_rejects(folder, Share())
    assert folder.rejects.read_bytes() == strange
    assert retried_ids(folder) == {name(0), f"{name(1)}.1"}


def test_a_withdrawn_reject_is_pending_and_was_never_retried(folder, monkeypatch):
    async def steps(writer):
        for number in range(3):
            await writer.reject(reject(number))

    write(folder, steps)
    with kills(folder.out, monkeypatch) as copies:
        write(folder, lambda writer: writer.withdraw_rejects([name(0), name(2)]))
    for out, _ in copies:
        assert len(list(read_rejects(Folder(out, "d")))) in (1, 3)
    assert (list(take_inventory(folder).rejected), retried_ids(folder)) == ([name(1)], set())


def test_add_returns_only_once_its_row_has_been_synced(folder, monkeypatch):
    synced = {}  # the size of each file at its last fsync, by inode

    def slow_fsync(descriptor):
        before = os.fstat(descriptor)
        time.sleep(0.002)
        synced[before.st_ino] = before.st_size

    async def add(writer, number):
        await asyncio.sleep(number / 1000)  # some rows arrive during another's fsync
        await writer.add(row(number))
        (path,) = folder.journal_files()
        assert row(number).id.encode() in path.read_bytes()[: synced.get(path.stat().st_ino, 0)]
        assert folder.journals.stat().st_ino in synced

    monkeypatch.setattr(os, "fsync", slow_fsync)
    write(folder, lambda writer: asyncio.gather(*(add(writer, number) for number in range(8))))


def test_seals_that_fail_together_end_in_one_error_and_no_traceback(folder, monkeypatch, caplog):
    def full(descriptor):
        raise OSError("No space left on device")

    async def add_to_a_full_disk(writer):
        monkeypatch.setattr(os, "fsync", full)
        writer.shard_rows = 1
        await asyncio.gather(*(writer.add(row(number)) for number in range(3)), return_exceptions=True)

    with pytest.raises(OSError, match="No space"):
        write(folder, add_to_a_full_disk)
    gc.collect()  # asyncio logs an exception that nobody retrieved when its task is freed
    assert not caplog.records


@pytest.mark.parametrize("before", [b'{"id":"1"}\n{"id":"to', b'\n{"id":"1"}\n{"id":"to', b'\n{"id":"1"}'])
def test_a_line_that_follows_a_torn_one_or_an_earlier_releases_is_whole(tmp_path, before):
    (path := tmp_path / "log.jsonl").write_bytes(before)
    jsonl.append(path, [b'{"id":"2"}'])
    assert [line for line in jsonl.lines_of(path) if b"to" not in line] == [b'{"id":"1"}\n', b'{"id":"2"}\n']


def test_waiting_for_the_lock_leaves_the_event_loop_free(folder):
    async def while_locked(coroutine):
        held, release = threading.Event(), threading.Event()

        def hold():
            with write_lock(folder.out):
                held.set()
                return release.wait(20)

        holder = asyncio.create_task(asyncio.to_thread(hold))
        await asyncio.to_thread(held.wait)
        task = asyncio.create_task(coroutine)
        await asyncio.sleep(0.1)
        assert not task.done()
        release.set()
        assert await holder
        return await task

    async def whole():
        writer = await while_locked(Writer.open(folder, Share()))
        await while_locked(writer.close())

    folder.out.mkdir()
    asyncio.run(whole())


def test_long_conversations_are_not_copied_at_every_seal(folder, monkeypatch):
    copied, real = [], writer_module.write_journal

    def counting(path, records, edits):
        copied.extend(records)
        real(path, records, edits)

    monkeypatch.setattr(writer_module, "write_journal", counting)
    store(folder, [row(n, ending=None) for n in range(20)] + [row(n) for n in range(20, 60)], shard_rows=1)
    assert 0 < len(copied) <= 60
    assert len(take_inventory(folder).unfinished) == 20


def test_with_many_shards_the_views_lag_a_little_and_are_whole_at_the_end(folder, monkeypatch):
    refreshes, real = [], views.refresh
    monkeypatch.setattr(views, "refresh", lambda out: refreshes.append(out) or real(out))
    monkeypatch.setattr(writer_module, "VIEW_LAG", 0.5)

    async def steps(writer):
        for number in range(30):
            await writer.add(row(number))
        while writer.unsealed_bytes:
            await asyncio.sleep(0.01)
        assert 20 <= len(viewed(folder.out)) < 30
        assert problems(folder) == []

    write(folder, steps, shard_rows=1)
    assert (len(refreshes) < 12, len(viewed(folder.out))) == (True, 30)


@pytest.mark.parametrize(
    "change", [{"sample": 1}, {"sampling": "{}"}, {"origin": "retokenized"}, {"revision": 1}, {"continued_from": "[]"}]
)
def test_each_added_column_is_covered_by_the_checksum(folder, change):
    store(folder, [row(0, ending=None)])
    (path,) = folder.journal_files()
    path.write_text(json.dumps({**json.loads(path.read_text()), **change}))
    assert list(journal.read_journal(path)) == []


def test_a_stored_token_id_out_of_range_is_bad(folder):
    bad = row(0)
    store(folder, [replace(bad, completion=replace(bad.completion, output_ids=np.full(8, -1, np.int32)))])
    assert [verdict.problems for verdict in problems(folder)] == [{"bad_token_id": 1}]


def test_an_edit_is_not_applied_if_the_edit_before_it_was_lost():
    stored = [to_record(row(0, 0, None)), to_record(row(0, 1, "truncated"))]
    lost, later = to_record(row(0, 1, None, 20, revision=1)), to_record(row(0, 2, revision=2))
    assert [turn["completion_tokens"] for turn in journal.edited(stored, [lost, later])] == [8, 20, 8]
    assert [turn["ending"] for turn in journal.edited(stored, [later])] == [None, "truncated"]
