"""Check on real SGLang that `tune` picks the larger KV pool, and that `run` and `doctor` report the small pool."""

import json
import re
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from lab import environments, real, toy_language
from lab.commands import pipeline
from lab.processes import free_port
from pipeline.planning.counts import tokens_kept
from pipeline.store.layout import Folder
from pipeline.store.rejects import read_discarded

STARVED = ("--max-total-tokens", "500")
CANDIDATES = {
    "starved": {"flags": " ".join(STARVED)},
    "broken": {"flags": "--attention-backend none"},
    "ample": {"flags": "--max-total-tokens 65536"},
}
ON_THE_CPU = "--device cpu --dtype float32 --attention-backend torch_native --max-running-requests 32 --sleep-on-idle"
MINUTES = 2


def tuning(folder: Path) -> Iterator[str]:
    topics = [f"a {colour} {thing}" for colour in toy_language.COLOURS for thing in toy_language.THINGS]
    rows = [{"prompt": f"Write story number {number} about {topic}."} for number in range(40) for topic in topics]
    (folder / "d.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {"generation": {"max_tokens": 128, "reasoning": "none"}, "datasets": {"d": {"source": "d.jsonl"}}}
    (folder / "config.yaml").write_text(json.dumps(config))
    for attempt in range(3):
        yield f"tuning, search {attempt + 1}: {_search(folder, folder / f'out{attempt}')}"
    job = ("--config", folder / "config.yaml", "--out", folder / "out")
    with real.sglang(*STARVED, model=real.hub_model(), fast=True) as url:
        said = pipeline("run", *job, "--base-url", url, "--limit", 16) + pipeline("doctor", *job, "--base-url", url)
    yield from (f"tuning, starved: {line.strip()}" for line in said.splitlines() if "KV pool" in line)


def _search(folder: Path, out: Path) -> str:
    """Run `tune` once, and return a line with the speeds that it measured and its verdict."""
    candidates = {
        name: {**entry, "env": real.cpu_environment(tempfile.mkdtemp(dir=folder), fast=True)}
        for name, entry in CANDIDATES.items()
    }
    (folder / "candidates.yaml").write_text(json.dumps(candidates))
    server = ["--model", real.hub_model(), "--sglang-python", environments.sglang(), "--port", free_port()]
    launch = f"{shlex.join(map(str, server))} --tp-size 1 --context-length 2048 {ON_THE_CPU}"
    flags = ("--candidates", folder / "candidates.yaml", "--minutes", MINUTES, f"--launch={launch}")
    job = ("--config", folder / "config.yaml", "--out", out, "--results", f"{out}.json")
    said = pipeline("tune", *flags, *job)
    pipeline("validate", "--out", out)
    figures = re.findall(r"^(ample|starved) +([\d,]+) +([\d,]+)", said, re.M)
    speeds = ", ".join(f"{name} {speed} +/- {margin} tokens/s" for name, speed, margin in figures)
    verdicts = " ".join(line for line in said.splitlines() if line.startswith(("Fastest", "broken: the")))
    dataset = Folder(out, "d")
    return (
        f"{speeds}. {verdicts} OUT is valid: {tokens_kept(dataset):,} tokens kept, discarded {read_discarded(dataset)}"
    )


PARTS = (tuning,)
