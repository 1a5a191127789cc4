"""Run each generation tool through the schedule of week.py, and compare what it stored with what the servers generated.

SpecForge's regenerate_train_data.py is not compared, because neither SpecForge's wheel nor its source package contains
that script.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from lab import environments
from lab.benchmarks import week as schedules
from lab.benchmarks.week import COMPRESSION, MAX_TOKENS, SLOTS, SPEED, Week, healthy_reply
from lab.standin import language

SEEDS = (1, 2, 3)
MOST_SECONDS = 600
POLL = 0.05


@dataclass(frozen=True)
class Tool:
    command: list[object]  # running the same command again resumes the job
    code: Path  # the folder in which the command runs
    rows: Callable[[], Iterator[list[int]]]  # the input_ids that a trainer would get


@dataclass(frozen=True)
class Stored:
    good_tokens: int = 0
    bad_rows: int = 0
    lost: int = -1  # good prompts without a row


def ours(folder: Path, urls: list[str]) -> Tool:
    out = folder / "out"

    command = [sys.executable, "-m", "pipeline.run", "--input", folder / "prompts.jsonl", "--out", out]
    command += ["--base-url", *urls, "--max-tokens", str(MAX_TOKENS), "--silence", str(120 / COMPRESSION)]
    return Tool(
        [*command, "--grace", 30 / COMPRESSION, "--wait", 1800 / COMPRESSION],
        environments.ROOT,
        lambda: stored_ids(out),
    )


def stored_ids(out: Path) -> Iterator[list[int]]:
    state = out / "state.json"
    for entry in json.loads(state.read_text())["_data_files"] if state.exists() else ():
        yield from pa.ipc.open_stream(os.fspath(out / entry["filename"])).read_all()["input_ids"].to_pylist()


def speculators(folder: Path, urls: list[str]) -> Tool:
    """Return speculators as a tool. It has no automatic concurrency, so it gets 25% more requests than slots."""
    (url,), result = urls, folder / "result.jsonl"

    def rows() -> Iterator[list[int]]:
        for line in result.read_text().splitlines() if result.exists() else ():
            yield json.loads(line)["input_ids"]

    command: list[object] = [environments.trainers(), "-m", "speculators", "regenerate-responses", "--resume"]
    command += ["--model", _tokenizer(folder), "--endpoint", f"{url}/v1/chat/completions"]
    command += ["--dataset", folder / "prompts.jsonl", "--outfile", result]
    return Tool([*command, "--concurrency", SLOTS * 5 // 4, "--max-tokens", MAX_TOKENS], folder, rows)


def _tokenizer(folder: Path) -> Path:
    """Write a tokenizer with as many ids as the stand-in has, and return its folder. speculators decodes each reply."""
    model = {"type": "WordLevel", "unk_token": "0", "vocab": {str(n): n for n in range(language.VOCABULARY)}}
    (folder / "tokenizer").mkdir()
    (folder / "tokenizer/tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    (folder / "tokenizer/tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    return folder / "tokenizer"


def judge(week: Week, rows: Iterator[list[int]]) -> Stored:
    """Count the good tokens, the bad rows and the lost prompts.

    A row is good if it is the first row for its prompt, and its ids are those that a healthy server generates.
    """
    good_tokens = bad_rows = 0
    seen = set()
    for ids in rows:
        length = language.prompt_length(ids)
        prompt = language.unrender(ids[:length], "")["messages"][-1]["content"]
        if prompt not in seen and ids[length:] == healthy_reply(prompt):
            good_tokens += len(ids) - length
        else:
            bad_rows += 1
        seen.add(prompt)
    return Stored(good_tokens, bad_rows, len(set(week.prompts) - seen - {week.poison}))


class Trial:
    """Runs one tool through one week's schedule.

    The schedule's clock is stopped while the tool starts up, because start-up time cannot be compressed.
    """

    def __init__(self, week: Week, tool: Tool, log: Path) -> None:
        self._week, self._tool, self._log = week, tool, log
        self._now = 0.0
        self._capacity = 0.0  # the tokens that the healthy servers could have generated so far
        self._exits: list[int] = []

    def figures(self) -> str:
        """Restart the tool until every good prompt has a row or restarting stops helping, and return the figures."""
        stored, result = Stored(), "nothing was stored"
        while self._now < MOST_SECONDS and stored.lost:
            if self._run_once():
                continue
            earlier, stored = stored, judge(self._week, self._tool.rows())
            if stored != earlier and stored.good_tokens:  # a last run that adds nothing must not lower the figures
                result = self._describe(stored)
            elif self._now > self._week.end or len(self._exits) > 20:
                break
        return result

    def _run_once(self) -> bool:
        """Run the tool until it exits, and return whether a scheduled signal ended it."""
        env = {**os.environ, "PYTHONPATH": str(self._tool.code), "HF_HUB_OFFLINE": "1"}
        requests, was_signalled = self._requests(), False
        with self._log.open("ab") as log:
            command = list(map(str, self._tool.command))
            child = subprocess.Popen(command, cwd=self._tool.code, env=env, stdout=log, stderr=log)
        try:
            while child.poll() is None and self._requests() == requests:
                time.sleep(POLL)
            while child.poll() is None and self._now < MOST_SECONDS:
                self._let_time_pass()
                for name in self._week.move_to(self._now):
                    child.send_signal(signal.Signals[name])
                    was_signalled = True
        finally:
            child.kill()
            self._exits.append(child.wait())
        return was_signalled and self._now < MOST_SECONDS

    def _let_time_pass(self) -> None:
        before = time.monotonic()
        time.sleep(POLL)
        seconds = time.monotonic() - before
        self._now += seconds
        self._capacity += seconds * SPEED * sum(server.hardware.slots for server in self._week.healthy)

    def _requests(self) -> int:
        return sum(server.requests for server in self._week.servers)

    def _describe(self, stored: Stored) -> str:
        crashes = sum(server.crashes for server in self._week.servers)
        return (
            f"goodput {stored.good_tokens / self._week.generated:.1%}, use {stored.good_tokens / self._capacity:.1%}, "
            f"{stored.bad_rows} bad rows, {stored.lost} prompts lost "
            f"({self._now:.0f} s, {crashes} server restarts, exits {self._exits})"
        )


def trial(folder: Path, make_tool: Callable[[Path, list[str]], Tool], servers: int, seed: int) -> str:
    # speculators reads the ids only from vLLM's fields.
    week = schedules.bad_week(seed, servers, frozenset(["vllm"] if make_tool is speculators else []))
    name = f"{make_tool.__name__}, {servers} server{'s' * (servers > 1)}, seed {seed}"
    folder = folder / name.replace(", ", "-").replace(" ", "_")
    folder.mkdir(parents=True)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in week.prompts))
    with ExitStack() as stack:
        urls = [stack.enter_context(server).url for server in week.servers]
        return f"{name}: {Trial(week, make_tool(folder, urls), folder / 'log').figures()}"


def bad_week(folder: Path) -> Iterator[str]:
    for make_tool, servers in ((ours, 2), (ours, 1), (speculators, 1)):
        for seed in SEEDS:
            yield trial(folder, make_tool, servers, seed)
