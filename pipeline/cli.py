"""The flags, the printing and the error handling that all commands share.

This module imports nothing heavy, so that --help is instant.
"""

import argparse
import errno
import io
import json
import logging
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from pipeline import __version__
from pipeline.core.errors import INTERRUPTED, Interrupted, PipelineError, UsageError, explain_os_error
from pipeline.core.text import DEFAULT_OUT, printable

LARGEST_NUMBER = 10**15  # the limit for any flag; NumPy and floats hold every whole number up to it exactly


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, description: str | None, example: str) -> None:
        super().__init__(
            prog=f"python -m pipeline.{name}",
            description=description,
            epilog=f"example:\n  python -m pipeline.{name} {example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation in a user's script would break when a flag is added
        )
        self.add_argument("--version", action="version", version=f"eagle3-pipeline {__version__}")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def add_out(self) -> None:
        self.add_argument("--out", type=path, default=DEFAULT_OUT, help="the output folder (default: data/out)")

    def add_datasets(self) -> None:
        self.add_argument("--dataset", nargs="+", action="extend", metavar="NAME", help="default: all")

    def add_choice(self) -> None:
        add = self.add_argument_group("which conversations (every condition that is given must hold)").add_argument
        add("ids", nargs="*", type=words, metavar="ID", help="the id of a row or a conversation, or its start")
        add("--matching", type=words, metavar="TEXT", help="text in a prompt or a reply, in any case and spacing")
        add("--model", type=words, metavar="NAME", help="conversations with a reply from this model")
        add("--superseded", action="store_true", help="conversations whose prompt has left the plan")

    def add_audit(self) -> None:
        add = self.add_argument_group("another tool's rows").add_argument
        add("--write-bad", type=path, metavar="FILE", help="write the prompts of the bad rows, for `run --input`")
        add("--lines", action="store_true", help="give the line of every bad row (default: ten for each reason)")
        add("--reasoning", choices=("required", "none"), help="none: the rows were made with thinking off")
        add("--turns", choices=("first", "last"), help="which turn of a conversation the model wrote (default: all)")

    def add_ignore_column(self) -> None:
        meaning = "these columns of the file are not part of the prompt"
        self.add_argument("--ignore-column", nargs="+", action="extend", default=[], metavar="NAME", help=meaning)

    def add_keep_secrets(self) -> None:
        meaning = "also use conversations that seem to hold a key or a password"
        self.add_argument("--keep-secrets", action="store_true", help=meaning)

    def add_exclude(self) -> None:
        meaning = "evaluation prompts that must not be trained on; OUT remembers them"
        self.add_argument(
            "--exclude", nargs="+", action="extend", default=[], type=absolute, metavar="FILE", help=meaning
        )

    def add_server(self) -> None:
        self.add_argument("--config", type=path, metavar="FILE", help="default: ./datasets.yaml, else the packaged one")
        add = self.add_argument_group("server (the API key comes from OPENAI_API_KEY)").add_argument
        add("--base-url", nargs="+", action="extend", metavar="URL", help="with or without /v1 (default: the config's)")
        add("--model", metavar="NAME", help="default: ask the server")
        add(
            "--ids-from",
            choices=("auto", "chat", "generate"),
            default="auto",
            help="the endpoint that gives the token ids (default: the best that the server offers)",
        )
        add(
            "--stream",
            choices=("auto", "on", "off"),
            help="watch replies as they grow (default: auto, where ids allow)",
        )
        add("--silence", type=positive, metavar="SECONDS", help="how long a server may send nothing (default: 120)")
        add("--tokenizer", metavar="NAME", help="a Hub id or folder, for /generate (default: the server's)")
        add("--trust-remote-code", action="store_true", help="let the tokenizer run its own code, as Kimi's must")

    def add_sampling(self) -> None:
        add = self.add_argument_group("sampling (default: the config's)").add_argument
        add("--max-tokens", type=whole(1), metavar="N", help="the most tokens that one reply may have")
        add("--temperature", type=number(0), metavar="T", help="0 is greedy")
        add("--reasoning", choices=("required", "none"), help="none turns thinking off")


def sampling_flags(flags: argparse.Namespace) -> dict[str, object]:
    """Return the flags of `Parser.add_sampling` that the user gave, as keys of the config's `generation`."""
    given = {key: getattr(flags, key) for key in ("max_tokens", "temperature", "reasoning")}
    return {key: value for key, value in given.items() if value is not None}


def path(text: str) -> Path:
    """Parse a flag's path and expand its ~. The path need not exist."""
    try:
        named = Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} begins with the home folder of an unknown user") from None
    try:
        named.stat()
    except OSError as error:  # the command itself says what a missing path means
        if error.errno == errno.ELOOP:
            raise argparse.ArgumentTypeError(f"{text!r} is a symbolic link that leads back to itself") from None
    return named


def absolute(text: str) -> str:
    return str(path(text).absolute())


def words(text: str) -> str:
    if not text.strip():  # an unset variable in a script must not choose everything
        raise argparse.ArgumentTypeError("it is empty")
    return text.strip()


def whole(least: int, most: int = LARGEST_NUMBER) -> Callable[[str], int]:
    """Return a parser for a flag that takes a whole number from `least` to `most`."""

    def parse(text: str) -> int:
        is_whole = re.fullmatch(r"\d+(_\d+)*", text)
        if not is_whole or not least <= int(text) <= most:
            has_room = most == LARGEST_NUMBER and not (is_whole and int(text) > most)
            wanted = f"of {least} or more" if has_room else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {wanted}")
        return int(text)

    return parse


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def seconds(text: str) -> float:
    if not _float(text) >= 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")
    return float(text)


def positive(text: str) -> float:
    if not 0 < _float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0, such as 1.5")
    return float(text)


def number(least: float, most: float = sys.float_info.max) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not least <= _float(text) <= most:
            wanted = f"of {least:g} or more" if most == sys.float_info.max else f"from {least:g} to {most:g}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a number {wanted}, such as 0.5")
        return float(text)

    return parse


def say(text: str = "") -> None:
    """Print a result. Control characters are spelled out, so that outside text cannot control the terminal."""
    print(printable(text), flush=True)


def warn(text: str) -> None:
    """Print to stderr, in the same way as `say`."""
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


class _PrintableFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("pipeline")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)


def execute(parser: Parser, command: Callable[[argparse.Namespace], int], argv: Sequence[str] | None) -> int:
    """Run a command, and turn what can go wrong into a message and an exit code."""
    start_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt or a path may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = command(parser.parse_args(argv))
        sys.stdout.flush()
        return code
    except PipelineError as error:
        warn(str(error) if isinstance(error, Interrupted) else f"error: {error}")
        return error.exit_code
    except BrokenPipeError:  # the reader of stdout, such as `head`, has stopped reading
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        warn(f"error: {explain_os_error(error)}")
        return 1
    except KeyboardInterrupt:
        warn("Interrupted. Run the same command again to go on.")
        return INTERRUPTED
