"""datasets.yaml, validated."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import yaml
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
)

from pipeline.errors import UsageError, suggest

PACKAGED = Path(__file__).with_name("datasets.yaml")
DATASET_NAME = re.compile(r"\w[\w.-]{0,99}")
# The pipeline sets these itself; another value would break what a row means.
RESERVED = {
    *("input_ids", "max_completion_tokens", "max_tokens", "messages", "model", "n", "return_token_ids"),
    *("separate_reasoning", "stream", "temperature", "tools", "top_p"),
}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


Count = Annotated[int, BeforeValidator(_not_boolean), Field(gt=0)]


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


class Server(Section):
    base_url: tuple[str, ...] = Field(default=("http://127.0.0.1:30000",), min_length=1)
    timeout: float | None = Field(default=None, gt=0)

    @field_validator("base_url", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


class Generation(Section):
    max_tokens: Count = 16384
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

    @field_validator("extra_body")
    @classmethod
    def _leaves_ours_alone(cls, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if taken := RESERVED.intersection(body):
            raise ValueError(f"the pipeline sets {min(taken)} itself, so remove it from extra_body")
        if not isinstance(body.get("chat_template_kwargs", {}), dict):
            raise ValueError("chat_template_kwargs must be a mapping")
        return body


class Dataset(Section):
    name: str
    base: Path  # what a relative `source` is relative to
    source: str = Field(min_length=1)
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    format: str | None = None
    column: str | None = None
    count: Count | None = None
    turns: Literal["all", "first", "random"] | None = None
    seed: int = 0
    drop_system: bool = False
    licence: str = "not stated"
    generation: Generation


class Config(Section):
    server: Server = Server()
    generation: Generation = Generation()
    datasets: dict[str, Dataset] = Field(default_factory=dict)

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
        stem = Path(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", named.resolve().name, flags=re.I)).stem
        name = re.sub(r"[^\w.-]+", "_", stem).lstrip(".-")[:100] or "input"
        return Dataset(name=name, base=Path.cwd(), source=str(path), generation=self.generation)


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


def load_config(path: Path | None) -> Config:
    """`path`, else ./datasets.yaml, else the copy inside the package."""
    if path is None:
        path = Path("datasets.yaml") if Path("datasets.yaml").exists() else PACKAGED
    try:
        raw = yaml.load(path.read_bytes(), _Loader) or {}
    except OSError as error:
        raise UsageError(f"Cannot read the config {path}: {error.strerror}. Check --config.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UsageError(f"{path}, line {line}: {error.problem}. Fix the YAML there.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not YAML ({str(error).splitlines()[0]}). Save it as YAML in UTF-8.") from None
    try:
        config = Config.model_validate(_with_inherited(raw, path))
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    for dataset in config.datasets.values():
        _check_switches(dataset.generation, path)
    _check_switches(config.generation, path)
    return config


def _with_inherited(raw: Any, path: Path) -> Any:
    """Give each dataset its name, its folder and the top-level generation settings that it does not override."""
    if not isinstance(raw, dict) or not isinstance(raw.get("datasets"), dict):
        return raw
    datasets = {}
    for name, entry in raw["datasets"].items():
        checked_name(str(name))
        if isinstance(entry, dict):
            generation = _merged(raw.get("generation", {}), entry.get("generation", {}))
            entry = {**entry, "name": name, "base": path.absolute().parent, "generation": generation}
        datasets[str(name)] = entry
    return {**raw, "datasets": datasets}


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
        sections: dict[str, type[Section]] = {"": Config, "server": Server, "generation": Generation}
        section = sections.get("".join(parents[-1:]), Dataset)
        return f"unknown key {where}. {suggest(key, (k for k in section.model_fields if k not in ('name', 'base')))}"
    if first["type"] == "missing":
        return f"{where} is missing. Add it."
    if first["type"] in ("model_type", "dict_type"):
        return f"{where} must be a mapping of `key: value` lines."
    return f"{where}: {first['msg'].removeprefix('Value error, ')}, but it is {first['input']!r:.60}."
