"""OUT remembers its first holdout, and no later export trains on it or brings an erased prompt back."""

import errno
import json
import shutil
from dataclasses import replace

import pytest
import storing
from exporting import add_rows, arrow_rows, by_hand, export, generated, jsonl_rows, left_out, slow

from pipeline.core import files
from pipeline.core.sameness import conversation_key
from pipeline.export import speculators
from pipeline.export_files.trained import read_trained
from pipeline.store.gate import Barred
from support import Project, command, questions, snapshot, write_jsonl


@pytest.fixture
def stored(tmp_path):
    return by_hand(tmp_path, "m", prompts=12)


def held_out(project, name):
    return {line["id"] for line in jsonl_rows(project.folder / name, "holdout.jsonl")}


def trained_on(project, name):
    return {row["prompt_id"] for row in arrow_rows(project.folder / name)}


def make_read_only(out, monkeypatch):
    """File modes do not bind root, so the lock that every write takes is refused here."""
    locked = files.locked

    def refuse(path, *more, **options):
        if path.is_relative_to(out):
            raise OSError(errno.EROFS, "Read-only file system", str(path))
        return locked(path, *more, **options)

    monkeypatch.setattr(files, "locked", refuse)


@pytest.mark.parametrize("flags", [slow(()), ("--seed", 5), ("--holdout", 3), slow(("--holdout-from", "first"))])
def test_a_later_export_keeps_the_first_holdout(stored, monkeypatch, flags):
    monkeypatch.chdir(stored.folder)
    export(stored, "first", "--holdout", 3)
    export(stored, "later", *flags)
    assert held_out(stored, "later") == held_out(stored, "first")
    assert trained_on(stored, "later") == trained_on(stored, "first")
    assert len(held_out(stored, "later") | trained_on(stored, "later")) == 12


@pytest.mark.parametrize("flags", [slow(("--holdout", 2)), ("--holdout", 3, "--seed", 1), slow(("--holdout", 0))])
def test_another_holdout_needs_new_holdout_and_then_lasts(stored, flags):
    export(stored, "first", "--holdout", 3)
    before = snapshot(stored.out)
    assert "add --new-holdout" in export(stored, "other", *flags, code=2).err
    assert snapshot(stored.out) == before
    export(stored, "other", *flags, "--new-holdout")
    export(stored, "later")
    assert trained_on(stored, "later") == trained_on(stored, "other") != trained_on(stored, "first")
    export(stored, "back", "--holdout-from", stored.folder / "first", code=2 if flags[1] else 0)


def test_a_dataset_that_is_added_later_gets_its_share_of_the_holdout(tmp_path):
    project = generated(tmp_path, {"a": questions(3), "b": questions(3, start=3)})
    export(project, "first", "--dataset", "a", "--holdout", 2)
    export(project, "both", "--holdout", 2)
    export(project, "later")
    assert held_out(project, "first") < held_out(project, "both") == held_out(project, "later")
    assert len(held_out(project, "later")) == 4


def export_as_an_earlier_release(project, *flags):
    """Make the export `old`, of whose holdout OUT knows nothing. Return the lines that today's release would write."""
    export(project, "old", *flags)
    lines = jsonl_rows(project.folder / "old", "holdout.jsonl")
    write_jsonl(project.folder / "old/holdout.jsonl", [{k: line[k] for k in list(line)[:-1]} for line in lines])
    for newer_file in (project.out / "holdout.json", project.folder / "old/trained.json"):
        newer_file.unlink()
    return lines


def test_the_holdout_of_an_earlier_release_is_not_trained_on_in_silence(stored):
    lines = export_as_an_earlier_release(stored, "--holdout", 3)
    assert f"--holdout-from {stored.folder / 'old'}" in export(stored, "new", code=2).err
    export(stored, "new", "--holdout-from", stored.folder / "old")
    shutil.rmtree(stored.folder / "old")
    export(stored, "later")
    assert jsonl_rows(stored.folder / "later", "holdout.jsonl") == lines


def test_a_read_only_out_does_not_train_on_the_holdout_of_an_earlier_release_in_silence(stored, monkeypatch):
    export_as_an_earlier_release(stored, "--holdout", 3)
    make_read_only(stored.out, monkeypatch)
    assert "--new-holdout" in export(stored, "new", code=2).err
    export(stored, "kept", "--holdout-from", stored.folder / "old")
    export(stored, "given-up", "--new-holdout", "--holdout", 0)
    assert (len(trained_on(stored, "kept")), len(trained_on(stored, "given-up"))) == (9, 12)


def test_a_holdout_of_one_dataset_does_not_give_up_an_earlier_releases_holdout_of_another(stored):
    messages = (json.dumps(user(f"Question {number}")) for number in range(20, 24))
    add_rows(stored, "e", [replace(storing.row(20 + n), dataset="e", new_messages=m) for n, m in enumerate(messages)])
    export_as_an_earlier_release(stored, "--holdout", 1)
    export(stored, "part", "--dataset", "d", "--holdout", 1)
    cure = ("--new-holdout", "--holdout-from", stored.folder / "old")
    assert " ".join(map(str, cure)) in export(stored, "whole", code=2).err
    export(stored, "whole", *cure)
    assert trained_on(stored, "whole") == trained_on(stored, "old")


@pytest.mark.slow
def test_the_holdout_of_an_earlier_release_stays_given_up(stored):
    export_as_an_earlier_release(stored, "--holdout", 3)
    for size in (1, 0):
        export(stored, f"new{size}", "--new-holdout", "--holdout", size)
        export(stored, f"later{size}")
        assert len(trained_on(stored, f"later{size}")) == 12 - size


def test_a_read_only_out_is_exported_with_no_holdout_or_an_earlier_one(stored, tmp_path_factory, monkeypatch):
    copy = by_hand(tmp_path_factory.mktemp("copy"), "m", prompts=12)
    export(stored, "first", "--holdout", 3)
    make_read_only(copy.out, monkeypatch)
    before = snapshot(copy.out)
    assert "is read-only" in export(copy, "refused", "--holdout", 3, code=2).err
    export(copy, "whole", "--exclude", write_jsonl(copy.folder / "eval.jsonl", questions(1)))
    export(copy, "kept", "--holdout-from", stored.folder / "first")
    assert (len(trained_on(copy, "whole")), trained_on(copy, "kept")) == (11, trained_on(stored, "first"))
    assert snapshot(copy.out) == before


def test_a_read_only_out_cannot_give_up_the_holdout_that_it_remembers(stored, monkeypatch):
    export(stored, "first", "--holdout", 3)
    make_read_only(stored.out, monkeypatch)
    assert "is read-only" in export(stored, "later", "--new-holdout", "--holdout", 0, code=2).err


def test_a_damaged_record_stops_the_export_and_its_cure_works(stored):
    export(stored, "first", "--holdout", 3)
    (stored.out / "holdout.json").write_text("{")
    assert "--new-holdout --holdout-from EXPORT" in export(stored, "later", code=1).err
    export(stored, "mended", "--new-holdout", "--holdout-from", stored.folder / "first")
    export(stored, "later")
    assert trained_on(stored, "later") == trained_on(stored, "first")


def user(*texts):
    return [{"role": "user", "content": text} for text in texts]


@pytest.mark.parametrize(
    ("other", "is_same"),
    [
        ([{"role": "system", "content": "Be brief."}, *user("WHATS  a tide", "Why…")], True),
        (user("What’s a\ntide?!", "why"), True),
        (user("What's a tide?"), False),
        (user("What's a tide?", "How?"), False),
        (user("What's a", "tide? Why?"), False),
    ],
)
def test_conversations_are_the_same_if_all_their_user_messages_are(other, is_same):
    assert (conversation_key(user("What's a tide?", "Why?")) == conversation_key(other)) == is_same


def test_a_shared_greeting_drops_nothing_and_a_punctuation_mark_hides_nothing(tmp_path):
    chats = [{"turns": ["hi", f"Question {number}{mark}"]} for number in range(5) for mark in ".?"]
    project = generated(tmp_path, {"d": chats})
    result = export(project, "set", "--holdout", 1)
    assert left_out(result) == {Barred.HELD_OUT: 2, Barred.LIKE_HELD_OUT: 2}
    (line,) = jsonl_rows(project.folder / "set", "holdout.jsonl")
    hashes = read_trained(project.folder / "set")
    assert trained_on(project, "set") < hashes
    assert (len(hashes), {line["id"], line["conversation_key"]} & hashes) == (8 + 4, set())


@pytest.mark.parametrize("flags", [(), ("--holdout-from", "first")])
def test_an_erased_prompt_does_not_come_back_with_the_holdout(stored, monkeypatch, flags):
    monkeypatch.chdir(stored.folder)
    export(stored, "first", "--holdout", 3)
    erased, *others = jsonl_rows(stored.folder / "first", "holdout.jsonl")
    assert stored("remove", erased["id"], "--yes").code == 0
    export(stored, "later", *flags)
    assert held_out(stored, "later") == {line["id"] for line in others}


@pytest.mark.parametrize("change", ["erase", "exclude", "hold out"])
def test_an_export_that_is_under_way_does_not_finish_with_a_prompt_barred_meanwhile(stored, monkeypatch, change):
    write = speculators.write

    def change_and_write(*arguments):
        monkeypatch.undo()
        if change == "erase":
            assert stored("remove", storing.name(0), "--yes").code == 0
        elif change == "exclude":
            export(stored, "other", "--exclude", write_jsonl(stored.folder / "eval.jsonl", questions(1)))
        else:
            export(stored, "other", "--holdout", 1)
        write(*arguments)

    monkeypatch.setattr(speculators, "write", change_and_write)
    assert "while this export was being written" in export(stored, "set", code=1).err
    assert not [*stored.folder.glob("set"), *stored.folder.glob(".set*")]
    export(stored, "set")
    barred = held_out(stored, "other") if change == "hold out" else {storing.name(0)}
    assert barred.isdisjoint(trained_on(stored, "set"))


def test_what_one_out_has_erased_or_held_out_is_left_out_of_the_others(stored, tmp_path_factory):
    other = by_hand(tmp_path_factory.mktemp("other"), "m", prompts=12)
    assert other("remove", storing.name(0), "--yes").code == 0
    export(other, "first", "--holdout", 3)
    assert command("export", "--out", stored.out, other.out, "--to", stored.folder / "merged").code == 0
    assert trained_on(stored, "merged") == trained_on(other, "first")


def test_the_holdouts_of_several_outs_add_up(stored, tmp_path_factory):
    other = by_hand(tmp_path_factory.mktemp("other"), "m", prompts=12)
    export(stored, "first", "--holdout", 1)
    export(other, "first", "--holdout", 3)
    export(stored, "merged", "--out", other.out)
    assert trained_on(stored, "merged") == trained_on(stored, "first") & trained_on(other, "first")


def test_a_credential_in_an_earlier_holdout_is_not_copied(stored):
    lines = export_as_an_earlier_release(stored, "--holdout", 1)
    lines[0]["generation"]["extra_body"] = {"top_k": 20, "api_key": "hunter2"}
    export(stored, "new", "--holdout-from", write_jsonl(stored.folder / "old/holdout.jsonl", lines))
    (line,) = jsonl_rows(stored.folder / "new", "holdout.jsonl")
    assert line["generation"]["extra_body"] == {"top_k": 20}


def test_samples_with_the_same_tokens_are_exported_once(stored):
    messages = json.dumps(user("Question 99"))
    lengths = {0: 8, 1: 8, 2: 9}
    rows = [replace(storing.row(99, length=n, sample=s), new_messages=messages) for s, n in lengths.items()]
    add_rows(stored, "d", rows)
    assert list(left_out(export(stored, "set")).values()) == [1]
    ids = {row["id"] for row in arrow_rows(stored.folder / "set") if row["prompt_id"] == storing.name(99)}
    assert ids == {f"d-{storing.name(99)}-0", f"d-{storing.name(99)}.2-0"}


def test_recording_a_holdout_in_an_out_of_an_earlier_release_withholds_its_barred_rows(tmp_path):
    old = storing.copy_of_fixture("format2", Project(tmp_path))
    old.configure()  # the config no longer names the evaluation set, which only OUT records
    before = len(old.rows())
    export(old, "set", "--dataset", "chat", "--holdout", 1, "--drop-superseded")
    assert (len(old.rows()), old("validate").code) == (before - 2, 0)
