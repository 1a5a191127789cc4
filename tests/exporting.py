"""What the tests of export, report and show share. They only read an OUT, so each file generates its own once."""

import json
import re
import shutil
from contextlib import contextmanager

import pyarrow as pa
import yaml

from lab.standin.server import StandIn
from pipeline.store.settings import read_settings, write_settings
from support import Project, write_jsonl


def generated(folder, sources, faults_of=lambda body: (), flags=(), **keys):
    """A project in which each of `sources` has been generated as a dataset with these config keys."""
    project = Project(folder)
    for name, rows in sources.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    project.config.write_text(yaml.dump({"datasets": {name: {"source": f"{name}.jsonl", **keys} for name in sources}}))
    return resumed(project, *flags, faults_of=faults_of)


def resumed(project, *flags, faults_of=lambda body: ()):
    with StandIn(faults_of=faults_of) as server:
        project.run("--base-url", server.url, *flags)
    return project


def copy_of(project, folder):
    copy = Project(folder)
    shutil.copytree(project.folder, folder, dirs_exist_ok=True)
    return copy


@contextmanager
def with_settings(project):
    settings = read_settings(project.out)
    yield settings
    write_settings(project.out, settings)


def export(project, name, *flags, code=0):
    result = project("export", "--to", project.folder / name, *flags)
    assert result.code == code, result.text
    return result


def left_out(result):
    """By reason, the rows that an export says it left out."""
    return {reason: int(rows) for rows, reason in re.findall(r"^  (\d+) rows \(.*?\): (.*)$", result.out, re.M)}


def arrow_rows(folder):
    (path,) = folder.glob("*.arrow")
    return pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist()


def jsonl_rows(folder, name="train.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]
