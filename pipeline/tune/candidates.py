"""The server settings to try."""

import os
import shlex
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from pipeline import serve
from pipeline.core.errors import UsageError
from pipeline.core.yaml_file import read_yaml
from pipeline.serve.launch import Launch, plan_launch
from pipeline.serve.shown import shown_command

ROOMY = ("--mem-fraction-static", "0.92")
SERVE = ("python", "-m", "pipeline.serve")
# The launch script of an earlier release read these variables. In a candidate they would now silently do nothing.
_NOW_FLAGS = {
    **{"MODEL": "--model", "TP": "--tp-size", "CONTEXT": "--context-length"},
    **{"REASONING_PARSER": "--reasoning-parser", "TOOL_PARSER": "--tool-call-parser"},
}


@dataclass(frozen=True)
class Candidate:
    name: str
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def launch_line(self) -> str:
        """Return the command that starts this candidate's server, without its keys. Results are stored under it."""
        return shown_command(self.env, [*SERVE, *self.flags])

    def launch(self) -> Launch:
        return plan_launch(serve.parser().parse_args(self.flags), {**os.environ, **self.env})


# None of these changes the model's arithmetic. NCCL's third protocol, LL128, is never forced: NCCL enables it only over
# NVLink, because it can corrupt data on other links.
DEFAULTS = (
    Candidate("as launched"),
    Candidate("memory 0.92", ROOMY),
    Candidate("memory 0.94", ("--mem-fraction-static", "0.94")),
    Candidate("memory 0.92, NCCL protocols LL and Simple", ROOMY, {"NCCL_PROTO": "LL,Simple"}),
)


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    flags: str | list[str] = ""
    env: dict[str, str] = Field(default_factory=dict)


def chosen(flags: Namespace) -> list[Candidate]:
    """Return the candidates that the flags ask for, each with the flags of --launch in front of its own."""
    found = _read(flags.candidates) if flags.candidates else list(DEFAULTS)
    if flags.drafter:
        found.append(Candidate("with the drafter", (*ROOMY, "--drafter", str(flags.drafter))))
    if flags.fp8_kv:
        found.append(Candidate("FP8 KV cache", (*ROOMY, "--kv-cache-dtype", "fp8_e4m3")))
    return [replace(each, flags=(*_words(flags.launch), *each.flags)) for each in found]


def _read(path: Path) -> list[Candidate]:
    shape = "Write a line for each candidate, such as: roomy: {flags: --mem-fraction-static 0.92}"
    try:
        entries = TypeAdapter(dict[str, _Entry]).validate_python(read_yaml(path, "--candidates", all_text=True))
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}. {shape}") from None
    if not entries:
        raise UsageError(f"{path} has no candidates. {shape}")
    for name, entry in entries.items():
        for variable in entry.env.keys() & _NOW_FLAGS.keys():
            raise UsageError(f"{path}: {name}: {variable} is no longer read. Put {_NOW_FLAGS[variable]} in its flags.")
    return [Candidate(name, _words(entry.flags), entry.env) for name, entry in entries.items()]


def _words(flags: str | list[str]) -> tuple[str, ...]:
    texts = [flags] if isinstance(flags, str) else flags
    try:
        return tuple(word for text in texts for word in shlex.split(text.replace("\N{NO-BREAK SPACE}", " ")))
    except ValueError as error:
        raise UsageError(f"The flags of --launch or of a candidate cannot be split into words: {error}.") from None
