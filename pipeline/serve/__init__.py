"""Start SGLang with the right parsers and flags, wait for it, and check that it is fit for the job.

The server keeps running after this command ends. Its log is sglang-PORT.log and its process id is in sglang-PORT.pid,
both in the current folder. Flags that are not listed here go to SGLang, and take precedence over our own.
"""

import os
import shlex
import subprocess
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pipeline import cli
from pipeline.core.errors import Interrupted
from pipeline.core.text import DEFAULT_MODEL

if TYPE_CHECKING:
    from pipeline.serve.launch import Launch

PORT = 30000


class PassingParser(cli.Parser):
    """A parser that keeps the flags it does not know in `passed_on`, for another program."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags, flags_of_others = self.parse_known_args(args, namespace)
        flags.passed_on = flags_of_others
        return flags


def parser() -> cli.Parser:
    parser = PassingParser("serve", __doc__, "--model moonshotai/Kimi-K2.5 --drafter data/drafter")
    add = parser.add_argument_group("what to serve").add_argument
    add(
        "--model",
        "--model-path",
        type=cli.words,
        metavar="PATH",
        help=f"default: that of --capture, else {DEFAULT_MODEL}",
    )
    add("--drafter", type=cli.path, metavar="DIR", help="a drafter that `convert` has written or accepted")
    add("--capture", type=cli.path, metavar="EXPORT", help="let `capture` store this export's hidden states")
    add("--reasoning-parser", metavar="NAME", help="default: the one for the model's family")
    add("--tool-call-parser", metavar="NAME", help="default: the one for the model's family")
    add("--context-length", type=cli.whole(1), metavar="N", help="default: 32768, or the model's if that is less")
    add = parser.add_argument_group("where").add_argument
    add("--tp-size", "--tp", "--tensor-parallel-size", type=cli.whole(1), default=8, metavar="N", help="default: 8")
    add("--nccl-pcie", action="store_true", help="use the NCCL settings for 8x RTX PRO 6000, which have no NVLink")
    add("--host", type=cli.words, default="127.0.0.1", help="default: 127.0.0.1")
    add("--port", type=cli.whole(1, 65535), default=PORT, help=f"default: {PORT}")
    add("--sglang-python", metavar="PATH", help="the Python that has SGLang (default: $SGLANG_PYTHON, else python)")
    add = parser.add_argument_group("the check").add_argument
    add("--wait", type=cli.seconds, default=3600, metavar="SECONDS", help="for the server to start (default: 3600)")
    add("--config", type=cli.path, metavar="FILE", help="the job that `doctor` checks the server for")
    add = parser.add_argument_group("instead").add_mutually_exclusive_group().add_argument
    add("--foreground", action="store_true", help="become the server and skip the check, as systemd needs")
    add("--stop", action="store_true", help="stop the server that `serve` started on --port from this folder")
    parser.add_argument("--dry-run", action="store_true", help="print the command, and start nothing")
    return parser


def _serve(flags: Namespace) -> int:
    from pipeline.serve import process

    if flags.stop:
        if flags.passed_on or flags.dry_run:  # a mistyped --port must not stop the server on the default port
            parser().error("--stop takes only --port")
        cli.say(process.stop(flags.port))
        return 0

    from pipeline.serve.launch import plan_launch

    launch = plan_launch(flags, os.environ)
    for note in launch.notes:
        cli.warn(f"note: {note}")
    if flags.dry_run:
        cli.say(launch.shown)
        return 0
    if flags.foreground:
        process.become(launch)
    return _start_and_check(launch, flags)


def _start_and_check(launch: "Launch", flags: Namespace) -> int:
    from pipeline.core.config import load_config
    from pipeline.serve import process

    load_config(flags.config)  # a mistake in the config is reported now, and not after the model has loaded
    server, log = process.start_detached(launch)
    stop = "python -m pipeline.serve --stop" + (f" --port {launch.port}" if launch.port != PORT else "")
    cli.warn(f"SGLang is starting, which takes about ten minutes for a large model. Its log is {log}.")
    cli.warn(f"To stop it, run this in the same folder: {stop}")
    try:
        if flags.capture:  # `capture` checks such a server itself
            process.wait_until_healthy(server, launch, log)
            capture = ["python", "-m", "pipeline.capture", str(flags.capture), "--base-url", launch.url]
            cli.say(f"SGLang is ready. Store the hidden states with:\n  {shlex.join(capture)}")
            return 0
        process.wait_until_listening(server, launch, log)
        doctor = [sys.executable, "-m", "pipeline.doctor", "--base-url", launch.url, "--wait", str(launch.wait)]
        doctor += ["--config", str(flags.config)] if flags.config else []
        checked = subprocess.run(doctor, env=launch.client_environment, stdout=subprocess.PIPE, text=True, check=False)
    except KeyboardInterrupt:
        raise Interrupted(f"Interrupted. SGLang is still running. To stop it: {stop}") from None
    cli.say(checked.stdout.rstrip())
    return checked.returncode


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(parser(), _serve, argv)
