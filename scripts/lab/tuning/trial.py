"""One candidate's turn: start its server, run the job on it, and measure what OUT gains.

A reply gets dearer as it grows, and a restarted server must first prefill the replies that it continues. So the first
third of the time is not measured: by then the batch has the mix of young and old replies that it will keep.
"""

import math
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev

from lab.processes import SCRIPTS, answers, get_json, running
from lab.tuning.candidates import Candidate
from pipeline.core.errors import UsageError
from pipeline.progress.counts import tokens_kept
from pipeline.server.load import Load
from pipeline.store.layout import all_folders

WARM_UP = 1 / 3  # of the time
WINDOWS, STUDENTS_T = 6, 2.571  # for a 95% interval
DEAD_AFTER = 600  # seconds without a server, for the run's --wait


class TrialFailed(Exception):
    """The candidate is passed over."""


class JobFinished(Exception):
    """Nothing is left to measure with."""


@dataclass(frozen=True)
class Speed:
    tokens_per_second: float  # that OUT gained, in rows and in unfinished replies
    margin: float
    running: float | None  # this and the next are means of what the server reported
    context: float | None  # tokens in the KV pool for each running reply


def server_url() -> str:
    host = os.environ.get("HOST", "127.0.0.1").replace("0.0.0.0", "127.0.0.1")
    return f"http://{host}:{os.environ.get('PORT', 30000)}"


def run_command(out: Path, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "pipeline.run", "--out", str(out), *flags]


def measure(candidate: Candidate, out: Path, flags: Sequence[str], seconds: float, log: Path) -> Speed:
    url, launch = server_url(), [SCRIPTS / "launch_server.sh", "--foreground", *candidate.flags]
    command = [*run_command(out, flags), "--base-url", url, "--wait", str(DEAD_AFTER), "--grace", "0"]
    try:
        with running(launch, f"{url}/health", candidate.env, log, float(os.environ.get("WAIT", 3600))) as server:
            job = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
            try:
                return _watch(job, server, url, out, seconds)
            finally:
                job.terminate()  # it stores its unfinished replies first
                job.wait()
    except SystemExit:
        raise TrialFailed(f"the server did not start. See {log}") from None


def _watch(job: subprocess.Popen[bytes], server: subprocess.Popen[bytes], url: str, out: Path, seconds: float) -> Speed:
    def kept() -> int:
        return sum(map(tokens_kept, all_folders(out)))

    def wait_until(moment: float) -> None:
        while True:
            if server.poll() is not None:
                raise TrialFailed("the server crashed")
            if job.poll() is not None:
                raise _why_it_ended(job.returncode, url)
            if time.monotonic() >= moment:
                return
            time.sleep(min(1, max(moment - time.monotonic(), 0)))

    at_first = kept()
    while kept() == at_first:  # the probe, and kernels that compile at the first batch
        wait_until(time.monotonic() + 1)
    started, samples, loads = time.monotonic(), [], []
    for window in range(WINDOWS + 1):
        wait_until(started + seconds * (WARM_UP + (1 - WARM_UP) * window / WINDOWS))
        samples.append((time.monotonic(), kept()))
        with suppress(OSError, ValueError, KeyError):
            loads.append(Load.parse(get_json(f"{url}/v1/loads")))
    speeds = [(after[1] - before[1]) / (after[0] - before[0]) for before, after in pairwise(samples)]
    replies = sum(load.running for load in loads)
    return Speed(
        tokens_per_second=fmean(speeds),
        margin=STUDENTS_T * stdev(speeds) / math.sqrt(WINDOWS),
        running=replies / len(loads) if replies else None,
        context=sum(load.used_tokens for load in loads) / replies if replies else None,
    )


def _why_it_ended(code: int, url: str) -> Exception:
    if code == 0:
        return JobFinished()
    if code == UsageError.exit_code:
        return UsageError("The run was refused: see above. No other candidate would change that.")
    return TrialFailed(f"the run ended with exit {code}" if answers(f"{url}/health") else "the server crashed")
