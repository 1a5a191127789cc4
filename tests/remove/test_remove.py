"""`remove` erases for good."""

import base64
import json
import random
import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from storing import copy_of_fixture, first_quick, kills, name, plan_of, reject, reply, row, store, viewed, write

from lab.standin import language
from pipeline.core.records import Share, State
from pipeline.planning import plan
from pipeline.store import journal
from pipeline.store.heartbeat import Heartbeat
from pipeline.store.layout import Folder
from pipeline.store.rejects import retry_rejects
from pipeline.store.settings import read_settings, write_settings
from pipeline.store.unfinished import read_unfinished
from pipeline.store.writer import Writer
from support import Project, asked, flip, questions, snapshot, spawn, until, write_jsonl

SECRET = "Zoë Müller"
SECRET_IDS = np.arange(777_000, 777_012, dtype=np.int32)


def ids_in(path):
    """All the numbers that a file holds as text or as base64, as int32 bytes."""
    data = path.read_bytes()
    if path.suffix == ".arrow":
        return data
    numbers = np.array([int(found) for found in re.findall(rb"(?<!\d)\d{1,9}(?!\d)", data)], np.int32)
    return numbers.tobytes() + b"".join(map(base64.b64decode, re.findall(rb'ids":"([\w+/=]+)"', data)))


def holders(out, text=SECRET, ids=SECRET_IDS):
    """The files and folders that hold the text, in any case or JSON spelling, or its run of token ids."""
    spellings = [one.lower().encode() for one in (text, json.dumps(text)[1:-1])]
    return {
        path.relative_to(out).parts[:2][-1]
        for path in out.rglob("*")
        if path.is_file()
        and (any(one in path.read_bytes().lower() for one in spellings) or ids.tobytes() in ids_in(path))
    }


def secret_row(number, **more):
    plain = row(number, **more)
    completion = replace(plain.completion, prompt_ids=SECRET_IDS, prompt_tokens=len(SECRET_IDS))
    return replace(plain, completion=completion, new_messages=json.dumps([{"role": "user", "content": SECRET}]))


def remove(project, *flags, code=0):
    result = project("remove", *flags)
    assert result.code == code, result.text
    return result


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(journal, "SYNC_GAP", 0)


@pytest.fixture(scope="module")
def everywhere(tmp_path_factory):
    """Prompt 0 is in every kind of file, beside prompts 1 to 6."""
    project = Project(tmp_path_factory.mktemp("everywhere"))
    folder = Folder(project.out, "d")

    async def rejects(writer):
        await writer.reject(replace(reject(0, sample=5), last_message=SECRET))
        await writer.reject(reject(5))

    async def the_rest(writer):
        await rejects(writer)
        for one in (row(1), secret_row(0), row(2), secret_row(0, sample=1), secret_row(0, sample=2, ending=None)):
            await writer.add(one)
        await writer.add(row(3, ending=None))
        start = replace(reply(0, 5), conversation_id=f"{name(0)}.3", prompt_ids=SECRET_IDS)
        await writer.keep_unfinished([start, reply(4, 5)])

    store(folder, [secret_row(0, server="http://bad"), row(6)])
    project("validate", "--quarantine", "--server", "http://bad")
    write(folder, rejects)
    retry_rejects(folder, Share())
    write(folder, the_rest, shard_rows=3)
    plan_of(folder, range(7), {0: SECRET})
    (path,) = folder.journal_files()
    lines = path.read_bytes()
    path.write_bytes(lines + next(line for line in lines.splitlines() if name(0).encode() in line)[:-30])
    shutil.copy(folder.path / "plan.jsonl", folder.path / ".plan.jsonl.tmp")
    shutil.copy(folder.sealed()[-1], folder.shards / f".{path.stem}.arrow.tmp")
    shutil.copy(path, folder.quarantine_path(shutil.copy(path, folder.quarantine_path(path.name)).name))
    Heartbeat(project.out, Share(1, 2)).close(State.STOPPED, f"Too many rejects, such as {name(0)}: {SECRET}")
    return project


@pytest.fixture
def project_with_secret(everywhere, tmp_path):
    shutil.copytree(everywhere.out, tmp_path / "out")
    return Project(tmp_path)


def others(out):
    """All that is known of the prompts that stay."""
    folder = Folder(out, "d")
    logs = [*out.glob("d/*.jsonl"), *out.glob("d/*/*.jsonl")]
    lines = {line for path in logs for line in path.read_bytes().splitlines() if name(0).encode() not in line}
    rows = {one["id"]: one for one in viewed(out) if one["prompt_id"] != name(0)}
    return lines, rows, [one for one in read_unfinished(folder) if not one.startswith(name(0))]


def assert_erased(project, before):
    assert holders(project.out) == set()
    assert others(project.out) == before
    assert project("validate").code == 0
    assert not plan.is_damaged(project.out / "d")
    assert [project.status()[key] for key in ("planned", "done", "rejected", "pending")] == [6, 3, 1, 2]


@pytest.mark.parametrize(
    "choice", first_quick([[f"d-{name(0)}.1-0"], ["--matching", "ZOE\u0308  müller"], [name(0)[:8]]], 2)
)
def test_the_text_and_its_ids_leave_every_file_and_the_other_rows_keep_their_bytes(project_with_secret, choice):
    project = project_with_secret
    places = {"shards", "journals", "unfinished", "quarantine", "rejects.jsonl", "rejects.retried.jsonl", "plan.jsonl"}
    assert places < holders(project.out)
    before, kept = snapshot(project.out), others(project.out)
    listed = remove(project, *choice).out
    assert (f"d-{name(0)}  {SECRET}" in listed, all(place in listed for place in places)) == (True, True)
    assert snapshot(project.out) == before
    said = remove(project, *choice, "--yes").out
    assert ("Erased 1 prompts" in said, "sources, earlier exports" in said, SECRET in said) == (True, True, False)
    assert_erased(project, kept)
    assert "nothing to erase" in remove(project, *choice, "--yes").out


@pytest.mark.slow
@pytest.mark.parametrize("step", [5, 1])
def test_a_kill_at_any_write_is_finished_by_the_same_command(project_with_secret, monkeypatch, step):
    project, kept = project_with_secret, others(project_with_secret.out)
    flags = ("--matching", SECRET, "--yes") if step > 1 else (f"d-{name(0)}.1", "--yes")
    with kills(project.out, monkeypatch) as copies:
        remove(project, *flags)
    for project.out, _ in copies[::step]:
        assert others(project.out)[1] == kept[1]  # a trainer can open it
        remove(project, *flags)
        assert_erased(project, kept)


def test_a_half_erased_out_is_refused_until_the_removal_is_finished(project_with_secret, monkeypatch, dead_url):
    project, kept = project_with_secret.prompts(questions(1)), others(project_with_secret.out)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "erase_prompts", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            project("remove", name(0), "--yes")
    for result in (project("export"), project("validate"), project.run("--base-url", dead_url, code=1)):
        assert (result.code, f"pipeline.remove --out {project.out} --yes" in result.err) == (1, True)
    assert "Finished erasing" in remove(project, "--yes").out
    assert_erased(project, kept)


def running(out):
    beat = Heartbeat(out, Share())
    beat.write(State.RUNNING, "")
    return beat


@pytest.mark.parametrize("live", [lambda out: Writer(Folder(out, "d"), Share()), running])
def test_it_is_refused_beside_a_live_run(project_with_secret, live):
    run = live(project_with_secret.out)
    with run._lock:
        before = snapshot(project_with_secret.out)
        assert "A run is writing" in remove(project_with_secret, name(0), "--yes", code=2).err
        assert "would erase 1 prompts" in remove(project_with_secret, name(0)).out
        assert snapshot(project_with_secret.out) == before


@pytest.mark.parametrize("flags", [[], ["--matching", " "], [""], ["ffff"], ["d-"], ["--model", "n"]])
def test_an_empty_or_unknown_choice_is_refused(everywhere, flags):
    before = snapshot(everywhere.out)
    remove(everywhere, *flags, "--yes", code=2)
    assert snapshot(everywhere.out) == before


def test_files_that_it_cannot_read_are_named_and_left_as_they_are(project_with_secret):
    project, folder = project_with_secret, Folder(project_with_secret.out, "d")
    (cut,) = folder.quarantine.glob("*.arrow")
    shutil.copy(cut, cache := folder.shards / "cache-0123.arrow")
    cut.write_bytes(cut.read_bytes()[:-100])
    (notes := project.out / ".notes.tmp").write_text(SECRET)
    folder.rejects.write_bytes(f"\0\0{SECRET}\n".encode() + folder.rejects.read_bytes())
    before = {path: path.read_bytes() for path in (cut, cache, notes)}
    said = remove(project, "--matching", SECRET, "--yes", code=1).err
    assert {Path(line.strip()) for line in said.splitlines()[1:]} == {*before, folder.rejects}
    assert before.items() <= snapshot(project.out).items()
    assert [line[:2] for line in folder.rejects.read_bytes().splitlines()] == [b"\0\0", b'{"']


def test_an_erased_prompt_is_not_salvaged_from_a_shard_that_could_not_be_rewritten(project_with_secret):
    project = project_with_secret
    shard = next(path for path in project.shards() if name(1).encode() in path.read_bytes())
    shard.write_bytes(shard.read_bytes() + b"junk")
    assert shard.name in remove(project, name(0), "--yes", code=1).err
    project("validate", "--quarantine")
    assert holders(project.out) == {"quarantine"}
    assert {one["prompt_id"] for one in project.rows()} == {name(1), name(2), name(6)}


def test_a_damaged_plan_gets_no_new_checksum(project_with_secret):
    project = project_with_secret
    lines = project.out / "d/plan.jsonl"
    flip(lines, lines.read_bytes().index(b"Question 2"))
    assert "plan.jsonl" in remove(project, name(0), "--yes", code=1).err
    assert holders(project.out) == set()
    assert plan.is_damaged(project.out / "d")


def test_an_id_is_erased_from_every_dataset_and_a_superseded_prompt_only_from_its_own(tmp_path):
    project = Project(tmp_path)
    for dataset, planned in (("d", [0]), ("e", [0, 1])):
        store(Folder(project.out, dataset), [replace(row(number), dataset=dataset) for number in (0, 1)])
        plan_of(Folder(project.out, dataset), planned)
    remove(project, "--superseded", "--yes")
    remove(project, f"d-{name(0)}", "--yes")
    assert [one["id"] for one in project.rows()] == [f"e-{name(1)}-0"]
    assert (project("validate").code, project("status", "--check").code) == (0, 0)


def test_a_model_is_chosen_by_its_stored_rows_and_not_by_those_in_quarantine(tmp_path):
    project, folder = Project(tmp_path), Folder(tmp_path / "out", "d")
    store(folder, [row(0, server="http://bad"), row(1)])
    project("validate", "--quarantine", "--server", "http://bad")
    write_settings(project.out, replace(read_settings(project.out), models=["m", "new"]))
    store(folder, [replace(row(0), model="new")])
    remove(project, "--model", "m", "--yes")
    assert [(one["prompt_id"], one["model"]) for one in project.rows()] == [(name(0), "new")]


def test_a_customers_prompt_from_a_traffic_log_never_comes_back(project, server):
    first = [{"role": "user", "content": f"Question from {SECRET}"}]
    second = [*first, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "Question again"}]
    third = [*second, {"role": "assistant", "content": "Hello."}, {"role": "user", "content": "Question once more"}]
    log = [{"messages": first}, {"messages": second}, *questions(3)]
    project.configure({"count": 4}).prompts(log).run()
    stored = next(one for one in project.rows() if SECRET in one["new_messages"])
    remove(project, stored["id"], "--yes")
    assert holders(project.out, ids=np.array(stored["input_ids"], np.int32)) == set()
    server.bodies.clear()
    project.run()
    assert asked(server) == []
    project.configure({"system": "Be brief."}).prompts([*log, {"messages": third}])
    assert "skipped 2: it was erased with `remove` (line 2, line 6)" in project.run("--plan-only").err
    assert SECRET not in (project.out / "d/plan.jsonl").read_text()
    (project.out / "removed.json").write_text("{}")
    assert project.problems() == {"bad_removed"}
    assert "removed.json is damaged" in project.configure().run("--dry-run", code=1).err


def test_count_and_limit_go_on_meaning_the_same_prompts(project):
    project.configure({"count": 6}).prompts(questions(50)).run("--plan-only", "--limit", 3)
    remove(project, next(plan.prompt_ids(project.out / "d")), "--yes")
    assert "2 to generate" in project.run("--dry-run", "--limit", 3).out
    assert "Reading" not in project.run("--plan-only").err
    assert project.status()["pending"] == 5


def test_a_matched_text_is_barred_from_new_datasets_and_the_texts_beside_it_are_not(project):
    project.prompts([{"turns": ["Hi", SECRET]}]).run("--plan-only")
    remove(project, "--matching", SECRET, "--yes")
    later = write_jsonl(project.folder / "later.jsonl", [{"turns": ["Hi", "Bye"]}, {"turns": ["Hello", SECRET]}])
    assert "skipped 1: it was erased with `remove` (line 2)" in project.run("--input", later, "--dry-run").out


OLD_TEXTS = {
    "format1": ["Question 3.0", "Question 0.1", "Question that is refused", "Perth", "Lima", "你好"],
    "format2": ["that is quarantined", "that is rejected", "runs long", "evaluation set", "Lima", "is unfinished"],
}


@pytest.mark.parametrize("fixture", first_quick(reversed(OLD_TEXTS)))
def test_it_erases_from_what_earlier_releases_stored(project, server, fixture):
    project = copy_of_fixture(fixture, project)
    before = {one["id"]: one for one in project.rows()}
    for text in OLD_TEXTS[fixture]:
        ids = np.array(language.encode(text), np.int32)
        assert holders(project.out, text, ids)
        remove(project, "--matching", text, "--yes")
        assert holders(project.out, text, ids) == set(), text
    assert project("validate").code == 0
    after = {one["id"]: one for one in project.rows()}
    assert (after.items() <= before.items(), 0 < len(after) < len(before)) == (True, True)
    project.run()
    assert not any(text in json.dumps(server.bodies, ensure_ascii=False) for text in OLD_TEXTS[fixture])
    assert not any(holders(project.out, text, SECRET_IDS) for text in OLD_TEXTS[fixture])


@pytest.mark.slow
def test_fifty_kills_at_random_moments(project, server):
    """Each kill falls between the first write of `remove` and its last."""
    rows = [{"prompt": f"Question {number}" + f" from {SECRET}" * (number % 4 == 0)} for number in range(60)]
    project.configure({"count": 60}).prompts(rows).run("--shard-rows", 4)
    whole, flags = project.out, ("--matching", SECRET, "--yes")
    kept = {one["id"]: one for one in project.rows() if SECRET not in one["new_messages"]}
    ids = np.array(language.encode(SECRET), np.int32)
    assert holders(whole, "no such text", ids) == {"shards"}
    server.bodies.clear()
    chance, killed, longest = random.Random(0), 0, 0.5
    while killed < 50:
        project.out = shutil.copytree(whole, project.folder / "killed")
        marker, delay = project.out / "removing.json", chance.uniform(0, longest)
        with spawn("remove", "--out", project.out, *flags) as child:
            until(lambda: marker.exists() or child.poll() is not None)  # noqa: B023
            time.sleep(delay)
            child.kill()
        killed, longest = (killed + 1, longest * 1.05) if marker.exists() else (killed, longest * 0.7)
        remove(project, *flags)
        assert holders(project.out, ids=ids) == set()
        assert ({one["id"]: one for one in project.rows()}, project("validate").code) == (kept, 0)
        project.run()
        assert server.bodies == []
        shutil.rmtree(project.out)


def test_an_unfinished_reply_whose_prompt_has_left_the_plan_is_erased_too(project):
    folder = Folder(project.out, "d")

    async def leave_two_replies(writer):
        await writer.keep_unfinished([replace(reply(0, 5), prompt_ids=SECRET_IDS), reply(1, 5)])

    write(folder, leave_two_replies)
    plan_of(folder, [1])
    before = snapshot(project.out)
    assert "With --yes, those replies are erased" in remove(project, "--matching", SECRET).out
    assert (snapshot(project.out), len(holders(project.out))) == (before, 1)
    assert "nothing to erase" not in remove(project, "--matching", SECRET, "--yes").out
    assert (list(holders(project.out)), list(read_unfinished(folder))) == ([], [name(1)])
