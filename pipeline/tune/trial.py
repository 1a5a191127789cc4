"""Measure one candidate: start its server, run the job on it, and see how fast OUT gains tokens.

Each token of a reply costs more as the reply grows, and a restarted server must first prefill the replies that it
continues. So the first third of the time is not measured. After that, the batch has its usual mix of short and long
replies.
"""

import math
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean, stdev

import httpx2

from pipeline.client.load import Load
from pipeline.core.errors import NoServerError, UsageError
from pipeline.planning.counts import tokens_kept
from pipeline.serve import process
from pipeline.serve.launch import Launch
from pipeline.store.layout import all_folders

WARM_UP = 1 / 3  # the share of the time that is not measured
WINDOWS, STUDENTS_T = 6, 2.571  # the rest is measured in six windows; Student's t for them gives a 95% interval
DEAD_AFTER = 600  # the run gives up after this many seconds without a fit server


class TrialFailed(Exception):
    """The candidate could not be measured, and the search goes on with the next."""


class JobFinished(Exception):
    """The job has no work left with which to measure a candidate."""


@dataclass(frozen=True)
class TrialSpeed:
    tokens_per_second: float  # what OUT gained, in rows and in unfinished replies
    margin: float  # half the width of the speed's 95% interval
    running: float | None  # the mean number of running replies that the server reported
    context: float | None  # the mean number of tokens in the KV pool for each running reply


def run_command(out: Path, flags: Sequence[str]) -> list[str]:
    return [sys.executable, "-m", "pipeline.run", "--out", str(out), *flags]


def measure(launch: Launch, out: Path, flags: Sequence[str], seconds: float, log: Path) -> TrialSpeed:
    """Start a candidate's server, run the job on it for `seconds`, stop both, and return the speed."""
    command = [*run_command(out, flags), "--base-url", launch.url, "--wait", str(DEAD_AFTER), "--grace", "0"]
    with process.running(launch, log) as server:
        try:
            process.wait_until_listening(server, launch, log)
        except NoServerError:
            raise TrialFailed(f"the server did not start. See {log}") from None
        job = subprocess.Popen(
            command, env=launch.client_environment, stdout=subprocess.DEVNULL, start_new_session=True
        )
        try:
            return _watch(job, server, launch, out, seconds)
        finally:
            job.terminate()  # the run stores its unfinished replies before it exits
            job.wait()


def _watch(
    job: subprocess.Popen[bytes], server: subprocess.Popen[bytes], launch: Launch, out: Path, seconds: float
) -> TrialSpeed:
    def kept() -> int:
        return sum(map(tokens_kept, all_folders(out)))

    def wait_until(moment: float) -> None:
        while True:
            if server.poll() is not None:
                raise TrialFailed("the server crashed")
            if job.poll() is not None:
                raise _why_it_ended(job.returncode, launch)
            if time.monotonic() >= moment:
                return
            time.sleep(min(1, max(moment - time.monotonic(), 0)))

    at_first = kept()
    while kept() == at_first:  # wait out the probe, and the kernels that compile at the first batch
        wait_until(time.monotonic() + 1)
    started, samples, loads = time.monotonic(), [], []
    for window in range(WINDOWS + 1):
        wait_until(started + seconds * (WARM_UP + (1 - WARM_UP) * window / WINDOWS))
        samples.append((time.monotonic(), kept()))
        with suppress(httpx2.HTTPError, ValueError, KeyError):
            loads.append(_read_load(launch))
    speeds = [(after[1] - before[1]) / (after[0] - before[0]) for before, after in pairwise(samples)]
    replies = sum(load.running for load in loads)
    return TrialSpeed(
        tokens_per_second=fmean(speeds),
        margin=STUDENTS_T * stdev(speeds) / math.sqrt(WINDOWS),
        running=replies / len(loads) if replies else None,
        context=sum(load.used_tokens for load in loads) / replies if replies else None,
    )


def _read_load(launch: Launch) -> Load:
    key = launch.client_environment.get("OPENAI_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    reply = httpx2.get(f"{launch.url}/v1/loads", headers=headers, timeout=10, trust_env=False)
    return Load.parse(reply.raise_for_status().json())


def _why_it_ended(code: int, launch: Launch) -> Exception:
    if code == 0:
        return JobFinished()
    if code == UsageError.exit_code:
        return UsageError("`run` refused the job, for the reason given above. Other server settings would not help.")
    is_up = process.is_listening(launch.host, launch.port)
    return TrialFailed(f"the run ended with exit {code}" if is_up else "the server crashed")
