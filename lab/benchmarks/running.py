"""Helpers that the benchmarks share: write prompts, and run `pipeline.run` on them in a scratch folder."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

import psutil

from lab import toy_language
from lab.commands import pipeline
from lab.measuring import Cost, measure


def prompts(folder: Path, count: int) -> Path:
    random, path = Random(0), folder / "prompts.jsonl"
    with path.open("w") as file:
        for number in range(count):
            print(json.dumps({"prompt": f"{number} {toy_language.noise(random)}"}), file=file)
    return path


def _command(folder: Path, url: str, *flags: object) -> list[str]:
    return list(map(str, [sys.executable, "-m", "pipeline.run", "--out", folder / "out", "--base-url", url, *flags]))


def run(folder: Path, url: str, *flags: object) -> Cost:
    """Run `pipeline.run` into a new OUT, and return the time and memory that it took."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    return measure(*_command(folder, url, *flags))


class LiveRun:
    def __init__(self, process: psutil.Popen, log: Path) -> None:
        self.process = process
        self._log = log

    def wait_until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.process.poll() is not None:
                raise SystemExit(f"{self._log.read_text()[-3000:]}\nThe run ended too soon: see above.")
            time.sleep(0.1)

    def wait_for(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        self.wait_until(lambda: time.monotonic() >= end)

    def rate(self, seconds: float, count: Callable[[], float]) -> float:
        """Return how much `count()` grows per second, measured over the next `seconds`."""
        first, started = count(), time.monotonic()
        self.wait_for(seconds)
        return (count() - first) / (time.monotonic() - started)


@contextmanager
def live_run(folder: Path, url: str, *flags: object) -> Iterator[LiveRun]:
    """Start a run into a new OUT, and yield it once its probe has passed. The run is killed when the block ends."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    with (folder / "log").open("wb") as log:
        process = psutil.Popen(_command(folder, url, *flags), stdout=log, stderr=subprocess.STDOUT)
    try:
        live = LiveRun(process, folder / "log")
        live.wait_until((folder / "out/settings.json").exists)
        yield live
    finally:
        if process.poll() is None:
            process.kill()
        process.wait()


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def totals(folder: Path, *keys: str) -> list[int]:
    """Return the count that `status` gives for each key, summed over the datasets and over any reasons."""
    datasets = json.loads(pipeline("status", "--out", folder / "out", "--json"))["datasets"].values()
    counts = [[dataset[key] for dataset in datasets] for key in keys]
    return [sum(sum(count.values()) if isinstance(count, dict) else count for count in each) for each in counts]
