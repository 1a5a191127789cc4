"""Measure the figures in docs/performance.md. All the benchmarks together take about three hours and 14 GB of disk."""

import argparse
import os
import platform
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments


def main() -> None:
    environments.enter_product("dev")
    import psutil

    from lab.benchmarks import (
        bad_week,
        budget,
        capture_speed,
        convert_memory,
        gate_cost,
        quarantine_memory,
        removal_cost,
        simulated,
        streams,
        traffic_cost,
        tuning,
    )

    every_part = (
        *simulated.PARTS,
        bad_week.bad_week,
        *removal_cost.PARTS,
        *quarantine_memory.PARTS,
        *gate_cost.PARTS,
        *convert_memory.PARTS,
        *traffic_cost.PARTS,
        *capture_speed.PARTS,
        *streams.PARTS,
        *budget.PARTS,
        *tuning.PARTS,
    )
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    names = parser.parse_args().only
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            psutil.cpu_times_percent()  # the next call covers the time since this call
            for line in parts[name](Path(folder)):
                stolen = getattr(psutil.cpu_times_percent(), "steal", 0)
                print(line + (f" (the host took {stolen:.0f}% of the CPU)" if stolen >= 2 else ""), flush=True)


if __name__ == "__main__":
    main()
