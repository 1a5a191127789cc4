"""Measure the time, the CPU time and the memory of a command and its children."""

import os
import resource
import subprocess
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_mb: float  # the highest resident memory, summed over the processes that ran at the same time


def measure(*command: object) -> Cost:
    """Run a command and return its cost. If the command fails, end the script with the command's output."""
    with tempfile.TemporaryFile() as log:
        started, peak = time.perf_counter(), 0
        child = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env={**os.environ, "HF_HUB_OFFLINE": "1"}
        )
        process = psutil.Process(child.pid)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children())))
            time.sleep(min((time.perf_counter() - started) / 50, 0.1))
        child.returncode = os.waitstatus_to_exitcode(ended[1])
        if child.returncode:
            log.seek(0)
            raise SystemExit(f"{log.read()[-3000:].decode(errors='replace')}\nExit {child.returncode}: see above.")
    usage = ended[2]
    # The kernel's ru_maxrss also catches a peak between two of our samples. But a child starts with its parent's
    # ru_maxrss, so the value describes the command only if it is higher than this process's own ru_maxrss.
    if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
        peak = max(peak, usage.ru_maxrss * 1024)
    return Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak / 1e6)
