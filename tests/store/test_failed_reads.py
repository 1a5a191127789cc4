"""A read that fails stops the command and moves nothing. Only bytes that were read can be damage."""

import errno
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
from storing import first_quick, name, plan_of, reject, reply, row, write

from pipeline.store import journal
from pipeline.store.layout import Folder
from support import Project, asked, questions, snapshot


@pytest.fixture
def filled(tmp_path, monkeypatch):
    """An OUT with a file of every kind."""
    monkeypatch.setattr(journal, "SYNC_GAP", 0)
    project = Project(tmp_path)

    async def steps(writer):
        for one in (row(0), row(1), row(2, ending=None)):
            await writer.add(one)
        await writer.reject(reject(3))
        await writer.keep_unfinished([reply(4, 5)])

    write(Folder(project.out, "d"), steps)
    plan_of(Folder(project.out, "d"), range(5))
    return project


@contextmanager
def unreadable(monkeypatch, paths, number):
    """Make opening or listing these paths fail. Permissions would not do, since root ignores them."""

    def failing(real):
        def call(path, *arguments, **options):
            if not isinstance(path, int) and Path(path) in paths:
                raise OSError(number, os.strerror(number))
            return real(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for owner, attribute in ((Path, "open"), (os, "listdir"), (os, "scandir")):
            patch.setattr(owner, attribute, failing(getattr(owner, attribute)))
        yield


@pytest.mark.parametrize("number", first_quick([errno.EIO, errno.EACCES, errno.ESTALE]))
def test_a_run_that_cannot_read_its_shards_stops_and_pays_for_nothing(project, server, monkeypatch, number):
    project.prompts(questions(2)).run()
    server.bodies.clear()
    before = snapshot(project.out / "d/shards")
    with unreadable(monkeypatch, project.shards(), number):
        assert os.strerror(number) in project.run(code=1).err
    assert (snapshot(project.out / "d/shards"), asked(server)) == (before, [])
    assert not (project.out / "d/quarantine").exists()


@pytest.mark.parametrize(
    "pattern",
    ["shards/*.arrow", "shards/*.json", "shards", "journals/*.jsonl", "journals", "unfinished/*", "unfinished"],
)
@pytest.mark.parametrize("number", first_quick([errno.EIO, errno.EACCES]))
def test_validate_takes_no_failed_read_for_damage_or_absence(filled, monkeypatch, pattern, number):
    paths = list(filled.out.glob(f"d/{pattern}"))
    before = snapshot(filled.out)
    with unreadable(monkeypatch, paths, number):
        results = [filled("validate"), filled("validate", "--quarantine")]
    for result in results:
        assert (result.code, os.strerror(number) in result.err) == (1, True), result.text
    assert sorted(snapshot(filled.out).values()) == sorted(before.values())
    assert not (filled.out / "d/quarantine").exists()


@pytest.mark.parametrize("pattern", ["shards/*.arrow", "journals", "unfinished"])
def test_remove_does_not_end_before_it_has_read_every_file(filled, monkeypatch, pattern):
    with unreadable(monkeypatch, list(filled.out.glob(f"d/{pattern}")), errno.EACCES):
        result = filled("remove", name(0), "--yes")
    assert (result.code, "Permission denied" in result.err, "Erased" in result.out) == (1, True, False)


def test_the_message_names_the_file_that_could_not_be_read(filled, monkeypatch):
    with unreadable(monkeypatch, filled.shards(), errno.EIO):
        assert f"({filled.shards()[0]}). What was stored is safe. Check the disk" in filled("validate").err


@pytest.mark.parametrize("pattern", ["shards", "shards/*.arrow"])
def test_a_link_to_a_disk_that_is_not_mounted_is_no_damage(filled, pattern):
    (path,) = filled.out.glob(f"d/{pattern}")
    disk = filled.folder / "disk"
    path.rename(filled.folder / "unmounted")
    path.symlink_to(disk)
    result = filled("validate", "--quarantine")
    assert (result.code, "Mount the disk" in result.err) == (1, True)
    (filled.folder / "unmounted").rename(disk)
    assert (filled("validate").code, len(filled.rows())) == (0, 2)
