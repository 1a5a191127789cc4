"""What the pipeline cannot read or did not write, it does not delete, pass or skip."""

import hashlib
import json
import shutil

import pyarrow as pa
import pytest
from storing import first_quick, row, store, viewed

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.records import Share
from pipeline.store.layout import Folder
from pipeline.store.writer import Writer
from support import asked, command, questions, snapshot

SAVED_BY_DATASETS = json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}], "_fingerprint": "1"})


@pytest.fixture
def stored(project, server):
    project.prompts(questions(4)).run()
    server.bodies.clear()
    return project


@pytest.fixture
def folder(tmp_path):
    """Two conversations in a shard, and the first turns of two more in a journal."""
    made = Folder(tmp_path / "out", "d")
    store(made, [row(0), row(1), row(2, ending=None), row(3, ending=None)])
    return made


def validate(folder, *flags):
    return command("validate", "--out", folder.out, *flags)


def resave(path, **changes):
    files.write_json(path, files.with_checksum({**files.read_checked(path), **changes}))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("state.json", SAVED_BY_DATASETS),
        ("state.json", "not JSON"),
        ("settings.json", '{"editor.tabSize": 4}'),
        ("settings.json", ""),
        ("dataset_info.json", '{"description": "mine"}'),
        ("d/state.json", SAVED_BY_DATASETS),
        ("d/plan.json", '{"steps": []}'),
        ("d/plan.jsonl", '{"step": 1}'),
        ("d/shards/part-0.arrow", "mine"),
        ("d/journals/monday.jsonl", '{"mood": "fine"}'),
        ("d", "a file"),
    ],
)
def test_another_programs_file_is_refused_with_nothing_touched(project, server, name, text):
    path = project.out / name
    path.parent.mkdir(parents=True)
    path.write_text(text)
    before = sorted(project.out.rglob("*"))
    assert "was not written by this pipeline" in project.prompts(questions(2)).run(code=2).err
    assert (sorted(project.out.rglob("*")), path.read_text(), server.requests) == (before, text, 0)


def test_another_programs_folder_inside_out_is_left_alone(folder):
    for name in ("plan.json", "state.json", "shards/part-0.arrow", "journals/monday.jsonl"):
        (folder.out / "theirs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder.out / "theirs" / name).write_text("{}")
    before = snapshot(folder.out / "theirs")
    assert validate(folder, "--quarantine").code == 0
    assert snapshot(folder.out / "theirs") == before


@pytest.mark.parametrize("name", first_quick(["state.json", "settings.json", "d/state.json", "d/dataset_info.json"]))
def test_an_unrecognised_file_beside_our_rows_is_backed_up_before_it_is_written_again(stored, name):
    (stored.out / name).write_text('["mine"]')
    stored.run("--accept-changes")
    stored.assert_complete(4)
    assert [path.read_text() for path in stored.out.glob(f"{name}.*.bak")] == ['["mine"]']


@pytest.mark.parametrize("position", [0, 28])
def test_a_shard_with_one_more_column_is_bad_and_its_rows_are_salvaged(folder, position):
    (shard,) = folder.sealed()
    table = pa.ipc.open_stream(shard.read_bytes()).read_all().add_column(position, "score", pa.array([0.5, 1.0]))
    with pa.ipc.new_stream(str(shard), table.schema) as stream:
        stream.write_table(table)
    data = shard.read_bytes()
    resave(shard.with_suffix(".json"), sha256=hashlib.sha256(data).hexdigest(), size=len(data))
    result = validate(folder)
    assert (result.code, "unknown_columns" in result.out, "All good" in result.out) == (1, True, False)
    result = command("export", "--out", folder.out)
    assert (result.code, shard.name in result.err, "unknown_columns" in result.err) == (1, True, True)
    validate(folder, "--quarantine")
    assert (validate(folder).code, len(viewed(folder.out))) == (0, 2)
    assert (folder.quarantine / shard.name).read_bytes() == data


def test_a_row_that_the_checksum_file_counts_and_the_shard_lacks_is_bad(folder):
    resave(folder.sealed()[0].with_suffix(".json"), rows=3)
    result = validate(folder)
    assert (result.code, "unreadable_rows" in result.out) == (1, True)


UNREADABLE = {
    "another program's": (lambda data: b"Dear diary", 0),
    "a later format": (lambda data: data.replace(b'"turn"', b'"new":1,"turn"'), 0),
    "a damaged first line": (lambda data: data.replace(b"Okay", b"Oops", 1), 1),
    "a damaged last line": (lambda data: data[:-3] + b"}", 1),
    "a torn line in the middle": (lambda data: data[:50] + b"\n" + data, 2),
}


@pytest.mark.parametrize(("change", "intact"), UNREADABLE.values(), ids=UNREADABLE)
def test_a_journal_with_unreadable_lines_is_kept_in_quarantine(folder, change, intact):
    (path,) = folder.journal_files()
    data = change(path.read_bytes())
    path.write_bytes(data)
    result = validate(folder)
    assert (result.code, "unreadable_lines" in result.out) == (1, True)
    store(folder, [])
    assert (folder.quarantine / path.name).read_bytes() == data
    assert sum(path.read_bytes().count(b"\n") for path in folder.journal_files()) == intact
    assert validate(folder).code == 0


@pytest.mark.parametrize("length", [1, 4, 200])
def test_only_a_torn_last_line_is_dropped(folder, length):
    (path,) = folder.journal_files()
    path.write_bytes(path.read_bytes() + path.read_bytes()[:length])
    assert validate(folder).code == 0
    store(folder, [])
    assert not folder.quarantine.exists()


def test_turns_whose_first_turn_is_gone_are_kept_in_quarantine(folder):
    store(folder, [row(9, turn=1, ending=None)])
    (kept,) = folder.quarantine.glob("*.jsonl")
    assert json.loads(kept.read_text())["id"] == row(9, turn=1).id


def test_recovery_deletes_no_temporary_file_or_lock_of_another_program(folder):
    theirs = [folder.shards / ".notes.tmp", folder.journals / ".notes.tmp", folder.journals / "rsync.lock"]
    for path in theirs:
        path.write_text("mine")
    store(folder, [])
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_a_half_sealed_shard_is_kept_although_its_journal_is_gone(folder):
    seal = folder.sealed()[0].with_suffix(".json")
    seal.rename(files.temporary_path(seal))
    store(folder, [])
    assert len(viewed(folder.out)) == 2


def test_a_copied_folder_is_named_and_its_rows_appear_once(stored, server):
    copy = shutil.copytree(stored.out / "d", stored.out / "d.bak")
    before = snapshot(copy)
    for result in (stored.run(), stored("validate", "--quarantine"), stored("status"), stored("export")):
        assert (result.code, "d.bak is a copy of the dataset d" in result.err) == (0, True), result.text
    assert len(stored.rows()) == len(viewed(stored.folder / "out-speculators")) == 4
    assert (snapshot(copy), asked(server)) == (before, [])


def test_a_renamed_folder_stops_the_run_before_anything_is_generated(stored, server):
    (stored.out / "d").rename(stored.out / "e")
    before = snapshot(stored.out)
    assert "Rename the folder back to d" in stored.run(code=2).err
    stored.config.write_text(stored.config.read_text().replace("  d:", "  e:"))
    assert "Rename the folder back to d" in stored.run(code=2).err
    assert stored("validate", "--quarantine").code == 2
    assert (snapshot(stored.out), asked(server)) == (before, [])


def test_a_renamed_folder_is_recognised_by_its_journal_alone(tmp_path):
    folder = Folder(tmp_path, "d")
    store(folder, [row(0, ending=None)])
    folder.path.rename(tmp_path / "e")
    with pytest.raises(UsageError, match="holds the dataset d"):
        Writer(Folder(tmp_path, "e"), Share())


@pytest.mark.parametrize("where", first_quick(["d/shards/*.json", "settings.json"]))
def test_a_later_format_is_refused_whole_and_untouched(stored, server, where):
    resave(next(stored.out.glob(where)), format=4)
    (stored.out / "d/journals/20990101T000000_later-00001.jsonl").write_text('{"new": 1}')
    before = snapshot(stored.out)
    results = [stored(name) for name in ("status", "validate", "show", "export")]
    results += [stored("report", "--to", stored.folder / "r.html"), stored("validate", "--quarantine")]
    for result in (*results, stored.run(code=2)):
        assert (result.code, "is in format 4" in result.err) == (2, True), result.text
    assert snapshot(stored.out) == before
