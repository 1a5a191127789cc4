"""The server settings to try."""

import shlex
from argparse import Namespace
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from pipeline.core.errors import UsageError

ROOMY = ("--mem-fraction-static", "0.92")


@dataclass(frozen=True)
class Candidate:
    name: str
    flags: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)

    @property
    def launch_line(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self.env.items()]
        return " ".join([*variables, "scripts/launch_server.sh", *map(shlex.quote, self.flags)])


# None of these changes the model's arithmetic.
DEFAULTS = (
    Candidate("as launched"),
    Candidate("memory 0.92", ROOMY),
    Candidate("memory 0.94", ("--mem-fraction-static", "0.94")),
    Candidate("memory 0.92, all NCCL protocols", ROOMY, {"NCCL_PROTO": "LL,LL128,Simple"}),
)


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    flags: str | list[str] = ""
    env: dict[str, str] = Field(default_factory=dict)


def chosen(flags: Namespace) -> list[Candidate]:
    found = _read(flags.candidates) if flags.candidates else list(DEFAULTS)
    if flags.drafter:
        found.append(Candidate("with the drafter", (*ROOMY, "--drafter", str(flags.drafter))))
    if flags.fp8_kv:
        found.append(Candidate("FP8 KV cache", (*ROOMY, "--kv-cache-dtype", "fp8_e4m3")))
    return [replace(each, flags=(*_words(flags.launch), *each.flags)) for each in found]


def _read(path: Path) -> list[Candidate]:
    shape = "Write a line for each candidate, such as: roomy: {flags: --mem-fraction-static 0.92}"
    try:
        given = yaml.load(path.read_bytes(), yaml.BaseLoader)  # every value is text, as on a command line
        entries = TypeAdapter(dict[str, _Entry]).validate_python(given)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --candidates.") from None
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"{path}: {'.'.join(map(str, first['loc'])) or 'the file'}: {first['msg']}. {shape}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not YAML ({' '.join(str(error).split())}). {shape}") from None
    if not entries:
        raise UsageError(f"{path} has no candidates. {shape}")
    return [Candidate(name, _words(entry.flags), entry.env) for name, entry in entries.items()]


def _words(flags: str | list[str]) -> tuple[str, ...]:
    texts = [flags] if isinstance(flags, str) else flags
    try:
        return tuple(word for text in texts for word in shlex.split(text.replace("\N{NO-BREAK SPACE}", " ")))
    except ValueError as error:
        raise UsageError(f"{flags!r} is not a list of flags: {error}.") from None
