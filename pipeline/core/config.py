"""datasets.yaml, validated."""

import hashlib
import json
import os
import re
from collections.abc import Sequence, Sized
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
)

from pipeline.core.errors import UsageError, suggest

PACKAGED = Path(__file__).parents[1] / "datasets.yaml"
DATASET_NAME = re.compile(r"\w[\w.-]{0,99}")
MOST_TOKENS = 1 << 20  # of one reply: the longest context of a served model
MOST_CHARACTERS = 1_000_000  # of a config, in its file and with its aliases and inherited settings written out
NO_LICENCE = "not stated"
# The pipeline sets these itself; another value would break what a row means.
RESERVED = {
    *("input_ids", "max_completion_tokens", "max_tokens", "messages", "model", "n", "return_token_ids"),
    *("separate_reasoning", "stream", "temperature", "tools", "top_p"),
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0, lt=1 << 63)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_one_or_many)]


def checked_name(name: str) -> str:
    if not DATASET_NAME.fullmatch(name) or name.endswith(".json"):  # OUT's own files end so
        raise UsageError(f"{name!r} cannot name a dataset's folder. Use letters, digits, _ and -.")
    return name


def server_url(text: str) -> str:
    """The server's root URL, from any way of writing it."""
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
    timeout: float | None = Field(default=None, gt=0)
    stream: Literal["auto", "on", "off"] = "auto"
    silence: float = Field(default=120, gt=0)

    @field_validator("stream", mode="before")
    @classmethod
    def _on_or_off(cls, value: Any) -> Any:
        """YAML reads a bare `on` or `off` as a boolean."""
        return ("on" if value else "off") if isinstance(value, bool) else value


class Generation(Section):
    max_tokens: Annotated[Count, Field(le=MOST_TOKENS)] = 16384
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=0.95, gt=0, le=1)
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
        """What each row records of these settings, as JSON."""
        return json.dumps(self.model_dump(include={"temperature", "top_p", "max_tokens", "extra_body"}), sort_keys=True)

    @field_validator("extra_body")
    @classmethod
    def _leaves_ours_alone(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := RESERVED.intersection(body):
            raise ValueError(f"the pipeline sets {min(taken)} itself, so remove it from extra_body")
        if not isinstance(body.get("chat_template_kwargs", {}), dict):
            raise ValueError("chat_template_kwargs must be a mapping")
        return body


class Variant(Section):
    """A share of a dataset's prompts that is generated with its own settings."""

    share: float = Field(gt=0, le=1)
    generation: Generation


def _within_the_whole(variants: tuple[Variant, ...]) -> tuple[Variant, ...]:
    if sum(variant.share for variant in variants) > 1 + 1e-9:
        raise ValueError("the shares must add up to 1 at most")
    return variants


Variants = Annotated[tuple[Variant, ...], AfterValidator(_within_the_whole)]


class Dataset(Section):
    name: str
    base: Path  # what a relative `source` is relative to
    config: Path | None = None  # the file that these settings came from
    source: str = Field(min_length=1)
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    format: str | None = None
    column: str | None = None
    count: Count | None = None
    turns: Literal["all", "first", "last", "random"] | None = None
    seed: int = 0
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

    @field_validator("system")
    @classmethod
    def _says_something(cls, text: str | None) -> str | None:
        if text is not None and not text.encode().strip():  # encoding refuses half an emoji
            raise ValueError("expected some text (for no system message, set `drop_system: true`)")
        return text

    @property
    def generations(self) -> list[Generation]:
        """Every setting that some prompt gets. Prompts outside the variants' shares get the dataset's own."""
        has_rest = sum(variant.share for variant in self.variants) < 1 - 1e-9
        return [self.generation] * has_rest + [variant.generation for variant in self.variants]

    def licence_of(self, file: Path) -> str:
        """Return the licence of a file that a command reads under this dataset's name. Only its own source has one."""
        own_source = self.base / Path(self.source).expanduser()
        return self.licence if os.path.realpath(file) == os.path.realpath(own_source) else NO_LICENCE

    def generation_for(self, prompt_id: str) -> Generation:
        """The choice depends on the id alone, so a resume makes the same one."""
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
    variants: Variants = ()  # this and the next three apply to every dataset
    samples: Count = 1
    keep_secrets: bool = False
    exclude: Texts = ()
    datasets: dict[str, Dataset] = Field(default_factory=dict)

    @property
    def every_exclude(self) -> tuple[str, ...]:
        """The evaluation sets at the top level and under any dataset. Each applies to all of OUT."""
        return tuple(dict.fromkeys([*self.exclude, *(path for one in self.datasets.values() for path in one.exclude)]))

    def select(self, names: Sequence[str] | None) -> list[Dataset]:
        for name in names or ():
            if name not in self.datasets:
                raise UsageError(f"The config has no dataset named {name}. {suggest(name, self.datasets)}")
        if not self.datasets:
            raise UsageError("The config lists no datasets. Add one under `datasets:`, or pass --input FILE.")
        return [self.datasets[name] for name in dict.fromkeys(names or self.datasets)]

    def urls(self, flags: Sequence[str] | None) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(server_url, flags or self.server.base_url)))

    def for_input(self, source: str) -> Dataset:
        """A file, folder or glob as a dataset, named after its stem."""
        path = Path(source).expanduser().absolute()
        named = path if path.exists() else next(p for p in (path, *path.parents) if not re.search(r"[*?[]", p.name))
        stem = Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", Path(os.path.realpath(named)).name, flags=re.I)).stem
        name = re.sub(r"[^\w.-]+", "_", stem).lstrip(".-")[:100] or "input"
        inherited = {key: getattr(self, key) for key in ("generation", "variants", "samples", "keep_secrets")}
        return Dataset(
            name=name, base=Path.cwd(), source=str(path), config=self.path, exclude=self.exclude, **inherited
        )


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would settle by silently dropping a dataset."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        # A key with nothing after it means its default.
        return {key: value for key, value in super().construct_mapping(node, deep).items() if value is not None}


def load_config(path: Path | None, flags: dict[str, Any] | None = None) -> Config:
    """`path`, else ./datasets.yaml, else the copy inside the package.

    `flags` are generation keys from the command line. They override the config's, except a variant's own.
    """
    if path is None:
        path = Path("datasets.yaml") if Path("datasets.yaml").exists() else PACKAGED
    if flags and flags.get("max_tokens", 0) > MOST_TOKENS:
        raise UsageError(f"--max-tokens may be {MOST_TOKENS:,} at most. Lower it to the model's context length.")
    try:
        raw = _read_yaml(path) or {}
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}. Check --config.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UsageError(f"{path}, line {line}: {error.problem}. Fix the YAML there.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML ({str(error).splitlines()[0]}). Save it as YAML in UTF-8.") from None
    try:
        config = Config.model_validate(_not_too_large(_with_inherited(raw, path, flags or {}), path))
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    sections: list[Config | Dataset] = [config, *config.datasets.values()]
    for section in sections:
        for generation in (section.generation, *(variant.generation for variant in section.variants)):
            _check_switches(generation, path)
    return config


def _read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        loader = _Loader(_not_too_large(file.read(MOST_CHARACTERS + 1), path))
    # Until they are constructed, aliases cost nothing.
    document = _not_too_large(loader.get_single_node(), path)
    return document and loader.construct_document(document)


def _not_too_large(config: Any, path: Path) -> Any:
    """`config` is bytes, YAML nodes or plain values. Counting stops at the limit, so a cycle ends it too."""
    size, waiting = 0, [config]
    while waiting and size <= MOST_CHARACTERS:
        value = waiting.pop()
        value = value.value if isinstance(value, yaml.Node) else value
        size += len(value) if isinstance(value, Sized) else 0
        if isinstance(value, dict | list | tuple):
            waiting += value.items() if isinstance(value, dict) else value
    if size > MOST_CHARACTERS:
        raise UsageError(
            f"{path} is too large. A config may have {MOST_CHARACTERS:,} characters, with its aliases (*name) and "
            "inherited settings written out. Check --config, and look for aliases that hold aliases."
        )
    return config


def _with_inherited(raw: Any, path: Path, flags: dict[str, Any]) -> Any:
    """Give each dataset its name, its folder and the top-level settings that it does not override."""
    if not isinstance(raw, dict):
        return raw
    base = path.absolute().parent
    top = _with_generations(raw, {}, flags)
    top["path"] = path.absolute()
    top["exclude"] = _from_folder(raw.get("exclude", []), base)
    if not isinstance(raw.get("datasets"), dict):
        return top
    datasets = {}
    for name, entry in raw["datasets"].items():
        checked_name(str(name))
        if isinstance(entry, dict):
            inherited = {key: raw[key] for key in ("variants", "samples", "keep_secrets") if key in raw}
            entry = _with_generations({**inherited, **entry}, raw.get("generation", {}), flags)
            own = _from_folder(entry.get("exclude", []), base)
            both_are_lists = isinstance(own, list) and isinstance(top["exclude"], list)
            entry.update(name=name, base=base, config=top["path"])
            entry.update(exclude=top["exclude"] + own if both_are_lists else own)
        datasets[str(name)] = entry
    return {**top, "datasets": datasets}


def _with_generations(section: dict[str, Any], inherited: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Fill in the `generation` of a section, and that of each of its variants."""
    generation = _merged(inherited, section.get("generation", {}))
    if isinstance(generation, dict):
        generation = {**generation, **flags}
    variants = section.get("variants", [])
    if isinstance(variants, list):
        variants = [_merged({"generation": generation}, variant) for variant in variants]
    return {**section, "generation": generation, "variants": variants}


def _from_folder(names: Any, base: Path) -> Any:
    """Make the paths of an `exclude` absolute. A value of the wrong type is left for validation to refuse."""
    names = _one_or_many(names)
    if not isinstance(names, list):
        return names
    return [str(base / Path(name).expanduser()) if isinstance(name, str) else name for name in names]


def _merged(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return {**base, **{key: _merged(base.get(key), value) for key, value in override.items()}}
    return override


def _check_switches(generation: Generation, path: Path) -> None:
    switches: Any = generation.extra_body.get("chat_template_kwargs", {})
    for key in ("thinking", "enable_thinking"):
        if switches.get(key, generation.thinking) is not generation.thinking:
            raise UsageError(
                f"{path}: chat_template_kwargs.{key} contradicts `reasoning: {generation.reasoning}`. "
                "Remove it, and set `reasoning` to required or none."
            )


def _explain(error: ValidationError) -> str:
    # A mistyped key also shows as a missing one, and the typo is the better message.
    first = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    *parents, key = [str(part) for part in first["loc"]] or ["the file"]
    where = ".".join([*parents, key])
    if first["type"] == "extra_forbidden":
        sections: dict[str, type[Section]] = {"": Config, "server": ServerSettings, "generation": Generation}
        section = sections.get("".join(parents[-1:]), Variant if parents[-2:-1] == ["variants"] else Dataset)
        known = (name for name in section.model_fields if name not in ("name", "base", "config", "path"))
        return f"unknown key {where}. {suggest(key, known)}"
    if first["type"] == "missing":
        return f"{where} is missing. Add it."
    if first["type"] in ("model_type", "dict_type"):
        return f"{where} must be a mapping of `key: value` lines."
    return f"{where}: {first['msg'].removeprefix('Value error, ')}, but it is {first['input']!r:.60}."
