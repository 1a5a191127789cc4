"""A reader cannot stall a run and still reads consistently, and locks that do not work stop a run."""

import errno
import fcntl
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
from storing import name, row, store, viewed, write

import pipeline
from pipeline.core.errors import PipelineError
from pipeline.store import journal, views
from pipeline.store.layout import Folder, write_lock
from pipeline.store.recovery import recover
from pipeline.store.schema import to_record
from pipeline.store.shards import read_rows
from pipeline.store.withholding import replace_shard
from support import Project, asked, questions


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SYNC_GAP", 0)
    return Folder(tmp_path / "out", "d")


def seal_and_replace(folder):
    """Do what a live run does to files that a reader may have listed. Fails if the reader holds a lock."""
    with (folder.out / ".lock").open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with write_lock(folder.out):
        (shard,) = folder.sealed()
        replace_shard(folder, shard, [record for record, _ in read_rows(shard.read_bytes())])
        recover(folder)


def show_has_every_conversation(project):
    shown = project("show", "--matching", "Five").out
    return all(name(number) in shown for number in range(3))


def export_has_the_sealed_rows(project):
    result = project("export", "--to", project.folder / "export")
    return result.code == 0 and len(viewed(project.folder / "export")) in (2, 3)


# Each reader, with whether its result is right for two conversations in a shard and one in a journal.
READERS = {
    "status": lambda project: project.status()["done"] == 3,
    "validate": lambda project: project("validate").code == 0,
    "show": show_has_every_conversation,
    "export": export_has_the_sealed_rows,
    "notebook": lambda project: len(list(pipeline.open(project.out).conversations())) == 3,
}


@pytest.mark.parametrize("step", [23, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_right", READERS.values(), ids=READERS)
def test_a_run_goes_on_wherever_a_reader_is_suspended_and_the_reader_is_right(folder, monkeypatch, is_right, step):
    store(folder, [row(0), row(1)])
    journal.write_journal(folder.journals / "20260101T000000_dead-00001.jsonl", [to_record(row(2))])
    suspended = []
    for position in itertools.count(step // 2, step):
        project = Project(shutil.copytree(folder.out, folder.out.with_name(f"copy{position}") / "out").parent)
        calls = itertools.count()

        def suspending(real, project=project, calls=calls, position=position):
            def call(path, *arguments, **options):
                if str(path).startswith(str(project.out)) and next(calls) == position:
                    seal_and_replace(Folder(project.out, "d"))
                    suspended.append(position)
                return real(path, *arguments, **options)

            return call

        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", suspending(Path.open))
            patch.setattr(os, "listdir", suspending(os.listdir))
            assert is_right(project), position
        if position not in suspended:
            break
    assert suspended


def unsupported(file, operation):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("flock", [lambda file, operation: None, unsupported], ids=["does nothing", "unsupported"])
def test_a_file_system_without_locks_stops_the_run_before_anything_is_generated(project, server, monkeypatch, flock):
    monkeypatch.setattr(fcntl, "flock", flock)
    assert "File locks (flock) do not work" in project.prompts(questions(2)).run(code=1).err
    assert asked(server) == []


def test_a_writer_that_another_node_took_for_dead_stops_and_stores_nothing_twice(folder, monkeypatch):
    async def steps(writer):
        await writer.add(row(0))
        with monkeypatch.context() as patch:  # that node does not see this node's locks
            patch.setattr(Folder, "live_writers", lambda self: {})
            recover(folder)

    with pytest.raises(PipelineError, match=r"flock\) do not work between nodes"):
        write(folder, steps)
    views.refresh(folder.out)
    assert len(viewed(folder.out)) == 1


def test_status_counts_while_a_frozen_run_holds_the_lock(folder):
    store(folder, [row(0)])
    with write_lock(folder.out):
        result = Project(folder.out.parent)("status", "--json")
    assert json.loads(result.out)["datasets"]["d"]["done"] == 1
