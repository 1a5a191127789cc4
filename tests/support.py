"""What the tests share: a folder to work in, and the commands as a user types them."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import yaml

from pipeline.__main__ import main

ROOT = Path(__file__).resolve().parents[1]
FIXTURES = ROOT / "tests/fixtures"
WEATHER = {"name": "get_weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err


def command(*arguments):
    """In this process, which saves the start-up. `spawn` is for signals."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(argument) for argument in arguments])
    return Result(code, out.getvalue(), err.getvalue())


def spawn(name, *arguments, **options):
    line = [sys.executable, "-m", f"pipeline.{name}", *map(str, arguments)]
    return subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextlib.contextmanager
def meanwhile(action):
    """Run `action` beside the block. If it fails, or what it waits for never happens, the test fails."""
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(action)
        yield
        done.result()


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def questions(count, start=0):
    return [{"prompt": f"Question {number}"} for number in range(start, start + count)]


def dialogues(count, turns=2):
    return [{"turns": [f"Question {number}.{turn}" for turn in range(turns)]} for number in range(count)]


def weather(*cities, then=None):
    calls = [
        {"id": f"c{n}", "function": {"name": "get_weather", "arguments": json.dumps({"city": city})}}
        for n, city in enumerate(cities)
    ]
    messages = [
        {"role": "user", "content": f"Weather in {' and '.join(cities)}?"},
        {"role": "assistant", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": f"c{n}", "content": f"{city}: 4"} for n, city in enumerate(cities)),
        {"role": "assistant", "content": "the source's answer"},
        *([{"role": "user", "content": then}] if then else []),
    ]
    return {"messages": messages, "tools": [WEATHER]}


def last_text(body):
    return body["messages"][-1]["content"]


def asked(server):
    """The job's own requests, without the probe's."""
    return [last_text(body) for body in server.bodies if last_text(body).startswith("Question")]


def number_of(body):
    """Of a request for one of `questions` or `dialogues`. None for the probe's."""
    found = re.match(r"Question (\d+)", last_text(body))
    return found and int(found[1])


def on_prompts(chosen, *faults):
    """A `faults_of` for the job's prompts whose number `chosen` accepts. The probe's questions get no fault."""
    return lambda body: faults if number_of(body) is not None and chosen(number_of(body)) else ()


def output_ids(project):
    return {row["id"]: row["input_ids"][row["prompt_tokens"] :] for row in project.rows()}


def flip(path, position, bit=1):
    data = bytearray(path.read_bytes())
    data[position] ^= bit
    path.write_bytes(data)


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Project:
    """A config with one dataset, named `d`, and an OUT."""

    def __init__(self, folder, url=None):
        self.folder, self.url = folder, url
        self.out, self.config, self.source = folder / "out", folder / "datasets.yaml", folder / "d.jsonl"
        self.configure()

    def configure(self, dataset=None, server=None, **generation):
        datasets = {"d": {"source": "d.jsonl", **(dataset or {})}}
        self.config.write_text(yaml.dump({"server": server, "generation": generation, "datasets": datasets}))
        return self

    def prompts(self, rows):
        write_jsonl(self.source, rows)
        return self

    def flags(self, *more):
        where = () if "--base-url" in more else ("--base-url", self.url)
        return ["--config", self.config, "--out", self.out, *where, *more]

    def run(self, *more, code=0):
        result = command("run", *self.flags(*more))
        assert result.code == code, result.text
        return result

    def start(self, *more, **options):
        return spawn("run", *self.flags(*more), **options)

    def __call__(self, name, *more):
        return command(name, "--out", self.out, *more)

    def status(self, name="d"):
        result = self("status", "--json")
        return json.loads(result.out)["datasets"].get(name, {}) if result.out else {}

    def problems(self, *more):
        shards = json.loads(self("validate", "--json", *more).out)["shards"]
        return {reason for shard in shards for reason in shard["problems"]}

    def shards(self):
        return sorted((self.out / "d/shards").glob("*.arrow"))

    def rows(self):
        """As a trainer finds them: through state.json."""
        state = self.out / "state.json"
        names = [entry["filename"] for entry in json.loads(state.read_text())["_data_files"]] if state.exists() else []
        return [row for name in names for row in pa.ipc.open_stream(os.fspath(self.out / name)).read_all().to_pylist()]

    def rejects(self):
        return [json.loads(line) for line in (self.out / "d/rejects.jsonl").read_text().splitlines()]

    def assert_complete(self, rows):
        ids = [row["id"] for row in self.rows()]
        assert (len(ids), len(set(ids))) == (rows, rows)
        assert all(row["reasoning"].strip() for row in self.rows())
        assert self.status()["pending"] == 0
        assert self("validate").code == 0
