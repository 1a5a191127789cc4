"""Helpers for the tests of export, report and show. Those tests only read an OUT, so each file generates one once."""

import asyncio
import json
import random
import re
import shutil
import string
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import storing
import yaml
from checkpoints import VOCABULARY, write_target

from lab.standin.server import StandIn
from lab.traffic import Log
from pipeline.core.records import Share
from pipeline.store.layout import Folder
from pipeline.store.schema import to_row
from pipeline.store.settings import read_settings, write_settings
from pipeline.store.shards import read_rows
from pipeline.store.writer import Writer
from support import Project, write_jsonl

KEY = "ghp_" + "".join(random.Random(1).choices(string.ascii_letters + string.digits, k=36))  # a made-up token


def slow(*values):
    """Mark one case of a parametrized test as slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def generated(folder, sources, faults_of=lambda body: (), flags=(), **keys):
    """Return a project in which each of `sources` has been generated as a dataset with these config keys."""
    project = Project(folder)
    for name, rows in sources.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    project.config.write_text(yaml.dump({"datasets": {name: {"source": f"{name}.jsonl", **keys} for name in sources}}))
    return resumed(project, *flags, faults_of=faults_of)


def by_hand(folder, model_path, prompts=6, reply=(3, 4, 5, 9)):
    """Return a project whose dataset `d` was stored without a run. Each row has two prompt tokens, then `reply`."""
    rows = []
    for number in range(prompts):
        row = storing.row(number, length=len(reply))
        ids = {"prompt_ids": np.array([1, 2], np.int32), "output_ids": np.array(reply, np.int32), "prompt_tokens": 2}
        messages = json.dumps([{"role": "user", "content": f"Question {number}"}])
        rows.append(replace(row, new_messages=messages, completion=replace(row.completion, **ids)))
    project = Project(folder)
    storing.store(Folder(project.out, "d"), rows)
    with with_settings(project) as settings:
        settings.identities[0]["model_path"] = str(model_path)
    return project


def resumed(project, *flags, faults_of=lambda body: ()):
    with StandIn(faults_of=faults_of) as server:
        project.run("--base-url", server.url, *flags)
    return project


def copy_of(project, folder):
    copy = Project(folder)
    shutil.copytree(project.folder, folder, dirs_exist_ok=True)
    return copy


def stored_rows(project, dataset):
    shards = Folder(project.out, dataset).sealed()
    return [to_row(record) for shard in shards for record, _ in read_rows(shard.read_bytes())]


def another_sample(row, **changes):
    """Return a second sample of the row's prompt, whose reply begins with another token."""
    output_ids = row.completion.output_ids.copy()
    output_ids[0] += 1
    return replace(row, sample=1, completion=replace(row.completion, output_ids=output_ids), **changes)


def add_rows(project, dataset, rows, **discarded_tokens):
    """Store rows as a run would, without a server and without checking them."""

    async def write():
        writer = await Writer.open(Folder(project.out, dataset), Share())
        await asyncio.gather(*map(writer.add, rows))
        for reason, tokens in discarded_tokens.items():
            writer.discard(reason, tokens)
        await writer.close()

    asyncio.run(write())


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
    """Return how many rows an export says that it left out, by reason."""
    return {reason: int(rows) for rows, reason in re.findall(r"^  (\d+) rows \(.*?\): (.*)$", result.out, re.M)}


def arrow_rows(folder):
    (path,) = folder.glob("*.arrow")
    return pa.ipc.open_stream(path.read_bytes()).read_all().to_pylist()


def jsonl_rows(folder, name="train.jsonl"):
    return [json.loads(line) for line in (folder / name).read_text().splitlines()]


def in_context(rows):
    """Count each loss token together with all the tokens before it. `rows` has the ids and the mask of each row."""
    return Counter(tuple(ids[: at + 1]) for ids, mask in rows for at, in_loss in enumerate(mask) if in_loss)


def logged_sessions(folder, steps):
    """Return a project with logged tool loops of these numbers of steps, from the model in its folder `target`."""
    project, log, choices = Project(folder), Log(vocabulary=VOCABULARY), random.Random(0)
    write_target(folder / "target", num_attention_heads=2, max_position_embeddings=262144, dtype="bfloat16")
    requests = [request for count in steps for request in log.tool_loop(choices, count, "You help.", words=12)]
    (folder / "requests.log").write_text("".join(log.lines(*requests)))
    assert project("ingest", folder / "requests.log", "--model", folder / "target").code == 0
    return project
