"""Play seeded scenarios through the real `run` command on a virtual clock, and check every invariant."""

import argparse
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for lab/

from lab import environments

UNLUCKY_SHARE = 0.002  # what docs/recovery.md promises


def main() -> int:
    environments.enter_product("dev", "tokenizer")
    from lab.simulator.invariants import play
    from lab.simulator.loop import Hung
    from lab.simulator.scenario import Scenario

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="play this one, and show it and all that its runs said")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 2000), metavar=("FROM", "TO"))
    flags = parser.parse_args()
    is_one = flags.seed is not None
    seeds = [flags.seed] if is_one else range(*flags.seeds)
    failed, unlucky, at_risk, exits = 0, 0, 0, Counter[int]()
    for seed in seeds:
        scenario = Scenario.of(seed)
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = play(scenario, Path(folder), show=print if is_one else lambda text: None)
                exits.update(result.exits)
                unlucky += result.unlucky
                at_risk += sum(scenario.turns) * scenario.has_random_faults
            except (Exception, Hung):
                failed += 1
                said = (
                    traceback.format_exc()
                    if is_one
                    else "".join(traceback.format_exception_only(sys.exception()))[:200]
                )
                print(
                    f"Seed {seed} failed: {said.strip()}\nReplay it: python3 scripts/simulate.py --seed {seed}",
                    flush=True,
                )
    print(f"{len(seeds) - failed:,} of {len(seeds):,} seeds passed. Runs by exit code: {dict(sorted(exits.items()))}")
    print(f"Where a server failed half of its requests at random, {unlucky} of {at_risk:,} good turns were rejected.")
    return 1 if failed or unlucky > max(UNLUCKY_SHARE * at_risk, 2) else 0


if __name__ == "__main__":
    sys.exit(main())
