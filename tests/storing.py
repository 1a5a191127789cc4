"""Helpers for testing the store alone: made-up rows, and a copy of OUT at every moment at which a kill could come."""

import ast
import asyncio
import hashlib
import json
import os
import shutil
import threading
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pytest

from pipeline.core.config import Config
from pipeline.core.records import Completion, Exchange, Prompt, Reject, Row, Share, Unfinished
from pipeline.planning import plan
from pipeline.sources.census import Census
from pipeline.store.settings import Settings, write_settings
from pipeline.store.writer import Writer
from support import FIXTURES

PROMPT = np.arange(100, 110, dtype=np.int32)


def name(number):
    return hashlib.sha256(str(number).encode()).hexdigest()[:24]


def ids(length):
    """Return token ids such that a longer reply continues a shorter reply."""
    return np.arange(1000, 1000 + length, dtype=np.int32)


def row(number, turn=0, ending="complete", length=8, server="http://a", created_ms=1000, **more):
    finish = "length" if ending == "truncated" else "stop"
    completion = Completion(PROMPT, ids(length), len(PROMPT), length, "Okay.", "Five.", None, finish, None, True, None)
    return Row("d", name(number), turn, "[]", completion, ending, "m", server, created_ms, **more)


def reply(number, length, turn=0, server="http://a"):
    return Unfinished(name(number), turn, PROMPT, ids(length), "digest", server)


def reject(number, turn=0, **more):
    return Reject(name(number), turn, "loop", "", "", None, None, None, "http://a", 1000, **more)


def write(folder, steps, share=None, shard_rows=1000):
    """Run `await steps(writer)` between opening and closing a writer."""

    async def whole():
        writer = await Writer.open(folder, share or Share())
        writer.shard_rows = shard_rows
        await steps(writer)
        await writer.close()

    if not (folder.out / "settings.json").exists():
        folder.out.mkdir(exist_ok=True)
        write_settings(folder.out, Settings(["required"], ["m"], [{"model": "m", "model_path": None, "template": []}]))
    asyncio.run(whole())


def store(folder, rows, **options):
    async def add(writer):
        for one in rows:
            await writer.add(one)

    write(folder, add, **options)


def plan_of(folder, numbers, texts=None, excluded=()):
    """Freeze a plan of these prompts, and ask for all of it."""
    dataset = Config().for_input("d.jsonl")
    texts = {number: f"Question {number}." for number in numbers} | (texts or {})
    prompts = [Prompt(name(n), (Exchange(({"role": "user", "content": text},)),), None) for n, text in texts.items()]
    folder.create()
    plan.freeze(folder.path, dataset, map(plan.encode, prompts), lambda: vars(Census()), lambda: map(name, excluded))
    plan.ask_for(folder.path, dataset, None)


def cut_end_marker(shard):
    """Damage a shard in a way that costs none of its rows."""
    shard.write_bytes(shard.read_bytes()[:-8])


def copy_of_fixture(name, project):
    """Copy the fixture format1 or format2, and restore the file times that its plans recorded for the sources."""
    shutil.copytree(FIXTURES / name, project.folder, dirs_exist_ok=True)
    for header in (json.loads(path.read_text()) for path in project.out.glob("*/plan.json")):
        for file, _, modified in header["files"] + header.get("exclude_files", []):
            os.utime(project.folder / ast.literal_eval(file), ns=(modified, modified))
    return project


def viewed(directory):
    """Return the rows that a trainer finds through this folder's state.json."""
    state = directory / "state.json"
    names = [entry["filename"] for entry in json.loads(state.read_text())["_data_files"]] if state.exists() else []
    return [row for one in names for row in pa.ipc.open_stream((directory / one).read_bytes()).read_all().to_pylist()]


@contextmanager
def kills(out, monkeypatch, progress=lambda: None):
    """Collects `(copy of OUT, progress())` before each write, rename, delete and sync, and halfway through a write."""
    copies, one_at_a_time = [], threading.RLock()

    def take_copy():
        seen = progress()
        copies.append((shutil.copytree(out, out.parent / f"{out.name}-killed-{len(copies)}"), seen))

    def guarded(call):
        real = getattr(os, call)

        def copy_first(*arguments, **options):
            with one_at_a_time:
                take_copy()
                if call == "write":  # the caller writes the rest with its next call
                    return real(arguments[0], arguments[1][: max(len(arguments[1]) // 2, 400)])
                return real(*arguments, **options)

        return copy_first

    with monkeypatch.context() as patch:
        for call in ("write", "replace", "rename", "unlink", "fsync"):
            patch.setattr(os, call, guarded(call))
        yield copies
    take_copy()
    assert len(copies) > 5


def first_quick(cases, quick=1):
    """Return the cases of a one-argument test, with all but the first `quick` marked as slow."""
    return [pytest.param(case, marks=[pytest.mark.slow] * (index >= quick)) for index, case in enumerate(cases)]
