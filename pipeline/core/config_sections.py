"""The sections of the config, with their keys, their defaults and the values that they allow."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
)

from pipeline.core.errors import UsageError, suggest

DATASET_NAME = re.compile(r"\w[\w.-]{0,99}")
MOST_TOKENS = 1 << 20  # the limit for one reply, which is the longest context of any served model
NO_LICENCE = "not stated"
# The pipeline sets these request fields itself, so `extra_body` may not. A row would not record what was really sent.
RESERVED = {
    *("input_ids", "max_completion_tokens", "max_tokens", "messages", "model", "n", "return_token_ids"),
    *("separate_reasoning", "stream", "temperature", "tools", "top_p"),
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def one_or_many(value: Any) -> Any:
    """Wrap a single text in a list, for keys that take either."""
    return [value] if isinstance(value, str) else value


# YAML reads yes, no, on and off as booleans, which would otherwise pass for 1 and 0.
Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0, lt=1 << 63)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Texts = Annotated[tuple[str, ...], BeforeValidator(one_or_many)]


def with_home(name: str) -> Path:
    """Expand a path's ~. An unknown user's ~ is kept, so that the file is reported as missing."""
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises RuntimeError for an unknown user)


def checked_name(name: str) -> str:
    """Return `name` if it can name a dataset's folder, or raise UsageError."""
    if not DATASET_NAME.fullmatch(name) or name.endswith(".json"):  # such a name could clash with a file of OUT
        raise UsageError(f"{name!r} cannot name a dataset's folder. Use letters, digits, _ and -.")
    return name


def server_url(text: str) -> str:
    """Return the server's root URL, without /v1 or /chat/completions. Raise UsageError if `text` is no such URL."""
    example = "Write it as http://HOST:PORT, for example http://127.0.0.1:30000."
    if "@" in text:
        raise UsageError(f"The server URL holds a user name or a password. Put the key in OPENAI_API_KEY. {example}")
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", text.strip()):
        raise UsageError(f"{text.partition('?')[0]!r} is not a server URL. {example}")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}"


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class ServerSettings(Section):
    base_url: Texts = Field(default=("http://127.0.0.1:30000",), min_length=1)
    timeout: Number | None = Field(default=None, gt=0)
    stream: Literal["auto", "on", "off"] = "auto"
    silence: Number = Field(default=120, gt=0)

    @field_validator("stream", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        """Turn a boolean back into "on" or "off", because YAML reads those bare words as booleans."""
        return ("on" if value else "off") if isinstance(value, bool) else value


class Generation(Section):
    max_tokens: Annotated[Count, Field(le=MOST_TOKENS)] = 16384
    temperature: Number = Field(default=1.0, ge=0)
    top_p: Number = Field(default=0.95, gt=0, le=1)
    reasoning: Literal["required", "none"] = "required"
    on_truncation: Literal["keep", "drop"] = "keep"
    max_turns: Count = 16
    attempts: Count = 3
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def thinking(self) -> bool:
        return self.reasoning == "required"

    @property
    def sampling(self) -> str:
        """Return the settings that each row records, as JSON."""
        return json.dumps(self.model_dump(include={"temperature", "top_p", "max_tokens", "extra_body"}), sort_keys=True)

    @field_validator("extra_body")
    @classmethod
    def _can_be_sent(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        try:
            orjson.dumps(body)
        except TypeError as error:
            raise ValueError(f"expected what can be sent as JSON ({error})") from None
        if taken := RESERVED.intersection(body):
            raise ValueError(f"the pipeline sets {min(taken)} itself, so remove it from extra_body")
        if not isinstance(body.get("chat_template_kwargs", {}), dict):
            raise ValueError("chat_template_kwargs must be a mapping")
        return body


class Variant(Section):
    """A share of a dataset's prompts that is generated with its own settings."""

    share: Number = Field(gt=0, le=1)
    generation: Generation


def _shares_fit(variants: tuple[Variant, ...]) -> tuple[Variant, ...]:
    if sum(variant.share for variant in variants) > 1 + 1e-9:
        raise ValueError("the shares must add up to 1 at most")
    return variants


Variants = Annotated[tuple[Variant, ...], AfterValidator(_shares_fit)]


class Dataset(Section):
    name: str
    base: Path  # the folder that a relative `source` is taken from
    config: Path | None = None  # the file that these settings came from
    source: str = Field(min_length=1)
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    format: str | None = None
    column: str | None = None
    count: Count | None = None
    turns: Literal["all", "first", "last", "random"] | None = None
    seed: int = Field(default=0, ge=-(1 << 63), lt=1 << 64)  # the plan stores the seed, in 64 bits
    drop_system: bool = False
    system: str | None = None
    licence: str = NO_LICENCE
    template: str | None = None
    ignore_columns: Texts = ()  # columns of the source that are not part of the prompt
    data_files: Texts = ()
    exclude: Texts = ()  # sources of prompts that must not be trained on, as absolute paths
    keep_secrets: bool = False
    samples: Count = 1
    generation: Generation
    variants: Variants = ()

    @field_validator("subset", "split", "revision", "column", "licence", "template", "system")
    @classmethod
    def _can_be_stored(cls, text: str | None) -> str | None:
        (text or "").encode()  # this raises ValueError for a lone surrogate, such as half of an escaped emoji
        return text

    @field_validator("system")
    @classmethod
    def _says_something(cls, text: str | None) -> str | None:
        if text is not None and not text.strip():
            raise ValueError("expected some text (for no system message, set `drop_system: true`)")
        return text

    @property
    def generations(self) -> list[Generation]:
        """Return all generation settings that a prompt can get. Prompts that are in no variant get the dataset's."""
        has_rest = sum(variant.share for variant in self.variants) < 1 - 1e-9
        return [self.generation] * has_rest + [variant.generation for variant in self.variants]

    def licence_of(self, file: Path) -> str:
        """Return the dataset's licence if `file` is its source. Any other file read under its name has no licence."""
        own_source = self.base / with_home(self.source)
        return self.licence if os.path.realpath(file) == os.path.realpath(own_source) else NO_LICENCE

    def generation_for(self, prompt_id: str) -> Generation:
        """Return a prompt's generation settings. They depend on its id alone, so a resumed run chooses the same."""
        digest = hashlib.blake2b(f"variant {prompt_id}".encode(), digest_size=6).digest()
        position = int.from_bytes(digest) / 2**48
        for variant in self.variants:
            position -= variant.share
            if position < 0:
                return variant.generation
        return self.generation


class Config(Section):
    path: Path | None = None  # the file that was read
    server: ServerSettings = ServerSettings()
    generation: Generation = Generation()
    variants: Variants = ()  # every dataset inherits `variants`, `samples`, `keep_secrets` and `exclude`
    samples: Count = 1
    keep_secrets: bool = False
    exclude: Texts = ()
    datasets: dict[str, Dataset] = Field(default_factory=dict)

    @property
    def every_exclude(self) -> tuple[str, ...]:
        """Return the evaluation sets at the top level and under any dataset. Each applies to all of OUT."""
        return tuple(dict.fromkeys([*self.exclude, *(path for one in self.datasets.values() for path in one.exclude)]))

    def select(self, names: Sequence[str] | None) -> list[Dataset]:
        """Return the datasets with these names, or all datasets if no name is given."""
        for name in names or ():
            if name not in self.datasets:
                raise UsageError(f"The config has no dataset named {name}. {suggest(name, self.datasets)}")
        if not self.datasets:
            raise UsageError("The config lists no datasets. Add one under `datasets:`, or pass --input FILE.")
        return [self.datasets[name] for name in dict.fromkeys(names or self.datasets)]

    def urls(self, flags: Sequence[str] | None) -> tuple[str, ...]:
        """Return the servers' URLs: those of --base-url, or else those of the config."""
        return tuple(dict.fromkeys(map(server_url, flags or self.server.base_url)))

    def for_input(self, source: str) -> Dataset:
        """Return a dataset for a file, folder or glob, named after its stem."""
        path = with_home(source).absolute()
        named = path if path.exists() else next(p for p in (path, *path.parents) if not re.search(r"[*?[]", p.name))
        stem = Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", Path(os.path.realpath(named)).name, flags=re.I)).stem
        name = re.sub(r"[^\w.-]+", "_", stem).lstrip(".-")[:100] or "input"
        inherited = {key: getattr(self, key) for key in ("generation", "variants", "samples", "keep_secrets")}
        return Dataset(
            name=name, base=Path.cwd(), source=str(path), config=self.path, exclude=self.exclude, **inherited
        )
