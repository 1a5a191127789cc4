"""Make an export of made-up sessions for any model, and run a real capture server for it on the CPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random

from lab import real
from lab.commands import pipeline
from lab.traffic import Log, prose
from pipeline import serve
from pipeline.drafters.target import read_target_model
from pipeline.serve import process
from pipeline.serve.launch import plan_launch


def export_of_sessions(folder: Path, model: Path, steps: list[int], *flags: object) -> Path:
    """Export tool loops with these numbers of steps, which share a system prompt. A step has about 100 tokens."""
    log, random = Log(vocabulary=read_target_model(str(model)).vocab_size), Random(0)
    system = prose(random, 24)
    requests = [request for count in steps for request in log.tool_loop(random, count, system, words=12)]
    (folder / "requests.log").write_text("".join(log.lines(*requests)))
    pipeline("ingest", folder / "requests.log", "--model", model, "--out", folder / "out")
    pipeline("export", "--out", folder / "out", "--to", folder / "export", *flags)
    return folder / "export"


@contextmanager
def served(folder: Path, *flags: object, version: str = "0.5.23", dtype: str = "float32") -> Iterator[str]:
    """Run the server that `serve` would start with these flags, and yield its URL. Its log goes into `folder`."""
    words = [*real.flags_of_serve(folder, version, dtype), *map(str, flags)]
    launch, log = plan_launch(serve.parser().parse_args(words), os.environ), folder / "sglang.log"
    with process.running(launch, log) as server:
        process.wait_until_healthy(server, launch, log)
        yield launch.url
