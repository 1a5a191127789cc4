"""Find the server's fastest settings while doing the job.

For each candidate it starts SGLang through launch_server.sh, runs the real job into the real OUT for a while, and stops
the server. Flags that are not listed here go to `pipeline.run`, and launch_server.sh reads its usual variables.
"""

import argparse
import signal
import sys
from pathlib import Path

try:
    from lab.tuning import candidates, search
    from pipeline import cli
except ImportError as missing:
    sys.exit(f"This Python lacks {missing.name}. Activate the pipeline's environment, or run `pip install .` in it.")


class _Parser(cli.Parser):
    """What it does not know is for `run`."""

    def __init__(self) -> None:
        super().__init__("run", __doc__, "")
        self.prog = "python scripts/tune_server.py"
        self.epilog = f"example:\n  {self.prog} --launch=--nccl-pcie --dataset B1_glaive"

    def parse_args(self, args: object = None, namespace: object = None) -> argparse.Namespace:  # type: ignore[override]
        flags, rest = self.parse_known_args()
        return argparse.Namespace(**vars(flags), run=rest)


def main() -> int:
    parser = _Parser()
    parser.add_out()
    add = parser.add_argument
    add("--candidates", type=cli.path, metavar="FILE", help="YAML: NAME: {flags: TEXT, env: {NAME: VALUE}}")
    add("--minutes", type=cli.positive, default=30, metavar="M", help="of work for each candidate (default: 30)")
    add(
        "--launch", default="", metavar="FLAGS", help="for launch_server.sh, with every candidate: --launch=--nccl-pcie"
    )
    add("--drafter", type=cli.path, metavar="DIR", help="also try generating with this drafter")
    add("--fp8-kv", action="store_true", help="also try an FP8 KV cache, which changes the model's arithmetic")
    add("--results", type=cli.path, default=Path("tuning.json"), metavar="FILE", help="kept, so that a rerun goes on")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    return cli.execute(parser, lambda flags: search.search(candidates.chosen(flags), flags), None)


if __name__ == "__main__":
    sys.exit(main())
