"""Find the server's fastest settings while doing the job.

For each candidate setting, this starts SGLang as `serve` would, runs the real job into the real OUT for a while, and
stops the server. Flags that are not listed here go to `run`.
"""

import signal
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from pipeline import cli
from pipeline.serve import PassingParser


def _parser() -> cli.Parser:
    parser = PassingParser("tune", __doc__, "--launch=--nccl-pcie --dataset B1_glaive")
    parser.add_out()
    add = parser.add_argument
    add("--candidates", type=cli.path, metavar="FILE", help="YAML: NAME: {flags: TEXT, env: {NAME: VALUE}}")
    add("--minutes", type=cli.positive, default=30, metavar="M", help="minutes of work per candidate (default: 30)")
    add("--launch", default="", metavar="FLAGS", help='flags of `serve` for every candidate: --launch="--port 30001"')
    add("--drafter", type=cli.path, metavar="DIR", help="also try generating with this drafter")
    add("--fp8-kv", action="store_true", help="also try an FP8 KV cache, which changes the model's arithmetic")
    add("--results", type=cli.path, default=Path("tuning.json"), metavar="FILE", help="keeps results, to resume from")
    return parser


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that the run saves its work and the server is stopped."""
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _tune(flags: Namespace) -> int:
    from pipeline.tune import candidates, search

    with _signals_as_interrupts():
        return search.search(candidates.chosen(flags), flags)


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(_parser(), _tune, argv)
