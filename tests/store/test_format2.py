"""An OUT that commit bad2494 wrote opens whole. See format2/README.md."""

import pytest
from storing import copy_of_fixture, first_quick

import pipeline
from pipeline.store.layout import Folder
from pipeline.store.unfinished import read_unfinished
from support import Project, snapshot

STATUS = {
    "chat": {"planned": 14, "done": 12, "rejected": 2, "pending": 0, "rows": 14, "superseded": 2},
    "tools": {"planned": 3, "done": 1, "rejected": 0, "pending": 2, "rows": 4, "unsealed": 1},
}


@pytest.fixture
def old(tmp_path, server):
    return copy_of_fixture("format2", Project(tmp_path, server.url))


def test_the_commands_that_read_open_it_and_change_nothing(old):
    before = snapshot(old.out)
    for name, wanted in STATUS.items():
        assert wanted.items() <= old.status(name).items()
    assert "Checked 14 rows in 4 shards: 0 bad" in old("validate").out
    assert old("show", "--superseded").out.count("user:\n    Question that leaves the source") == 2
    assert len(list(pipeline.open(old.out).conversations())) == 13
    assert len(read_unfinished(Folder(old.out, "tools"))) == 1
    said = old("export", "--to", old.folder / "export", "--keep-superseded").out
    assert all(
        rows in said for rows in ("6 rows from", "2 rows (chat 2): their prompt matches", "6 rows (chat 6): another")
    )
    assert snapshot(old.out) == before


@pytest.mark.parametrize("has_sources", first_quick([True, False]))
def test_a_resume_keeps_every_row_and_finishes_the_rest(old, has_sources):
    rows = old.rows()
    for source in () if has_sources else list(old.folder.glob("*.jsonl")):
        source.unlink()
    assert ("Reading" in old.run().err) == has_sources
    assert sum(row in old.rows() for row in rows) == len(rows) - 2  # the two excluded rows have left the views
    assert (old.status("tools")["done"], len(old.rows()), old("validate").code) == (3, 18, 0)
    assert (old.status("chat")["done"], old.status("chat")["superseded"]) == (12, 2)
