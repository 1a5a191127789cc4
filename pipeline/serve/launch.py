"""Work out the command and the environment that start SGLang. Nothing here needs SGLang or the model's files."""

import os
import shutil
import sys
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from pipeline.capture.needs import Needs
from pipeline.core.errors import UsageError
from pipeline.core.families import family_of
from pipeline.core.text import DEFAULT_MODEL
from pipeline.drafters import serving
from pipeline.drafters.checkpoint import open_checkpoint, why_not_servable
from pipeline.drafters.interface import Checkpoint
from pipeline.drafters.target import TargetModel, read_target_model
from pipeline.serve import for_capture
from pipeline.serve.shown import secrets_in, shown_command, split_flags

MEMORY_FRACTION = "0.85"
RUNNING_WITH_A_DRAFTER = 48  # what SGLang lowers --max-running-requests to when it has a drafter
# The settings of a production launch on eight RTX PRO 6000, which are connected by PCIe only.
NCCL_OVER_PCIE = {
    **{"NCCL_PROTO": "LL", "NCCL_ALGO": "Ring", "NCCL_P2P_LEVEL": "SYS"},
    **{"NCCL_MAX_NCHANNELS": "16", "NCCL_BUFFSIZE": "16777216", "NCCL_NTHREADS": "512"},
}
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}  # a server that listens on every address is reached here


@dataclass(frozen=True)
class Launch:
    command: list[str]
    inherited: Mapping[str, str]  # the user's environment
    added: dict[str, str]  # the variables that the server gets in addition
    host: str  # where a client on this machine reaches the server
    port: int
    wait: float  # seconds that the server may take to start
    notes: list[str]  # for the user

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    @property
    def environment(self) -> dict[str, str]:
        """Return the server's environment.

        SGLang compiles kernels by running `ninja`, which is installed beside its Python, so that folder goes on PATH.
        """
        path = os.pathsep.join(filter(None, (self._python_folder, self.inherited.get("PATH"))))
        return {**self.inherited, **self.added, "PATH": path}

    @property
    def client_environment(self) -> dict[str, str]:
        """Return the environment of a command that talks to the server, which needs the server's --api-key."""
        key = dict(pairwise(split_flags(self.command))).get("--api-key")
        return {**os.environ, **({"OPENAI_API_KEY": key} if key else {})}

    @property
    def secrets(self) -> list[str]:
        return secrets_in(self.environment, self.command)

    @property
    def shown(self) -> str:
        """Return the command for a shell, without its secrets."""
        folder = self._python_folder
        is_on_path = not folder or folder in self.inherited.get("PATH", "").split(os.pathsep)
        path = "" if is_on_path else f'{shown_command({"PATH": folder}, ())}:"$PATH" '
        return path + shown_command(self.added, self.command)

    @property
    def _python_folder(self) -> str:
        # Links are not followed: a virtual environment's python is a link that points out of its folder.
        return str(Path(self.command[0]).parent) if os.sep in self.command[0] else ""


def plan_launch(flags: Namespace, environment: Mapping[str, str]) -> Launch:
    """Return the launch that the flags of `serve` describe.

    A drafter is checked here, because SGLang reads it only after the ten minutes that a large model takes to load.
    """
    needs = Needs.of(flags.capture) if flags.capture else None
    model = for_capture.model_of(needs, flags.model) if needs else flags.model or DEFAULT_MODEL
    target = read_target_model(os.path.expanduser(model))  # noqa: PTH111 - a Hub id must stay as it is
    least = for_capture.least_context(needs.states.longest_prefill, target) if needs else 0
    context = flags.context_length or max(serving.default_context(target), least)
    if context < least:
        raise UsageError(f"The longest row of {flags.capture} needs a --context-length of at least {least}.")
    drafter = _checked_drafter(flags.drafter, target, context) if flags.drafter else None
    ours: dict[str, str | None] = {
        "--model-path": target.path,
        "--tp-size": str(flags.tp_size),
        **_parsers(flags, model),
        "--context-length": str(context),
        "--mem-fraction-static": MEMORY_FRACTION,
        "--host": flags.host,
        "--port": str(flags.port),
    }
    if drafter:
        words = [*drafter.speculative_flags(), *serving.dtype_flags(drafter, target)]
        ours.update(zip(words[::2], words[1::2], strict=True))
    given = set(split_flags(flags.passed_on))
    command = [sglang_python(flags.sglang_python, environment), "-m", "sglang.launch_server"]
    command += (word for flag, value in ours.items() if value and flag not in given for word in (flag, value))
    added = {name: environment.get(name) or value for name, value in NCCL_OVER_PCIE.items()} if flags.nccl_pcie else {}
    if needs:
        for_capture.require_loopback(flags.host)
        command += for_capture.capture_flags(needs, target, drafter)
        added |= for_capture.capture_variables(environment)
    command += ["--trust-remote-code", *(["--disable-custom-all-reduce"] if flags.nccl_pcie else []), *flags.passed_on]
    host = _LOOPBACK_OF.get(flags.host, flags.host)
    return Launch(command, environment, added, host, flags.port, flags.wait, list(_notes(drafter, given)))


def sglang_python(named: str | None, environment: Mapping[str, str]) -> str:
    """Return the Python that runs SGLang: the named one, else our own if it has SGLang, else `python` on PATH."""
    name = named or environment.get("SGLANG_PYTHON") or (sys.executable if find_spec("sglang") else "python")
    found = shutil.which(Path(name).expanduser() if name.startswith("~") else name, path=environment.get("PATH"))
    return str(Path(found).absolute()) if found else name


def _parsers(flags: Namespace, model: str) -> dict[str, str | None]:
    """Return the parser flags. For a model of no known family, "auto" lets SGLang choose from the chat template."""
    reasoning: str | None
    if family := family_of(model):
        reasoning, tools = family.reasoning_parser if family.reasons else None, family.tool_parser
    else:
        reasoning = tools = "auto"
    return {
        "--reasoning-parser": flags.reasoning_parser or reasoning,
        "--tool-call-parser": flags.tool_call_parser or tools,
    }


def _checked_drafter(path: Path, target: TargetModel, context: int) -> Checkpoint:
    drafter = open_checkpoint(path)
    if drafter.needs_converting:
        raise UsageError(
            f"{path} is a trainer's checkpoint, which SGLang cannot load. Convert it first: "
            "python -m pipeline.convert CHECKPOINT --to DIR"
        )
    if why := why_not_servable(type(drafter), target):
        raise UsageError(why)
    drafter.check(target)
    cure = f"To serve short contexts only, pass --context-length {drafter.context_length}. "
    serving.require_positions(drafter, context, "the server's context is", cure)
    return drafter


def _notes(drafter: Checkpoint | None, given: set[str]) -> Iterator[str]:
    if drafter and "--max-running-requests" not in given:
        yield (
            f"With a drafter, SGLang runs at most {RUNNING_WITH_A_DRAFTER} requests at once. For more, pass "
            "--max-running-requests N."
        )
