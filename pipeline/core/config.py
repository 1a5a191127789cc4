"""Load datasets.yaml as a `Config`: fill in what each dataset inherits, validate it, and explain any mistake.

The keys and their defaults are defined in config_sections.py. The rest of the package imports them from here.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from pipeline.core.config_sections import (
    MOST_TOKENS,
    NO_LICENCE,
    Config,
    Dataset,
    Generation,
    Section,
    ServerSettings,
    Variant,
    checked_name,
    one_or_many,
    server_url,
    with_home,
)
from pipeline.core.errors import UsageError, suggest
from pipeline.core.yaml_file import read_yaml, refuse_too_large

__all__ = [
    "NO_LICENCE",
    "PACKAGED",
    "Config",
    "Dataset",
    "Generation",
    "ServerSettings",
    "checked_name",
    "load_config",
    "server_url",
    "with_home",
]

PACKAGED = Path(__file__).parents[1] / "datasets.yaml"
# This module sets these fields. They are not keys of the file.
_SET_HERE: dict[type[Section], tuple[str, ...]] = {Config: ("path",), Dataset: ("name", "base", "config")}
_TEXT_KEYS = {name for name, field in Dataset.model_fields.items() if field.annotation in (str, str | None)}
_YAML_TAG = "tag:yaml.org,2002:"


def load_config(path: Path | None, flags: dict[str, Any] | None = None) -> Config:
    """Read the config at `path`. Without a path, read ./datasets.yaml if it exists, or else the packaged config.

    `flags` are generation keys from the command line. They override the config, except for keys that a variant sets.
    """
    if path is None:
        path = Path("datasets.yaml") if os.path.lexists("datasets.yaml") else PACKAGED
    if flags and flags.get("max_tokens", 0) > MOST_TOKENS:
        raise UsageError(f"--max-tokens may be {MOST_TOKENS:,} at most. Lower it to the model's context length.")
    written = read_yaml(path, "--config", adjust=_keep_text_as_typed) or {}
    complete = _with_inherited(written, path, flags or {})
    refuse_too_large(complete, path, "--config")
    try:
        config = Config.model_validate(complete)
    except ValidationError as error:
        raise UsageError(f"{path}: {_explain(error)}") from None
    sections: list[Config | Dataset] = [config, *config.datasets.values()]
    for section in sections:
        for generation in (section.generation, *(variant.generation for variant in section.variants)):
            _check_thinking_switches(generation, path)
    return config


def _keep_text_as_typed(document: yaml.Node) -> None:
    """Stop YAML from reading a dataset's text as a number or a date. `revision: 1.10` would otherwise become 1.1."""

    def items(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
        return [(str(key.value), value) for key, value in node.value] if isinstance(node, yaml.MappingNode) else []

    datasets = (dataset for key, section in items(document) if key == "datasets" for _, dataset in items(section))
    for dataset in datasets:
        for key, value in items(dataset):
            if key in _TEXT_KEYS and value.tag.removeprefix(_YAML_TAG) in ("int", "float", "timestamp"):
                value.tag = f"{_YAML_TAG}str"


def _with_inherited(written: Any, path: Path, flags: dict[str, Any]) -> Any:
    """Give each dataset its name, its folder and the top-level settings that it does not override.

    A value of the wrong type is passed on unchanged, here and in the functions below, so that validation refuses it.
    """
    if not isinstance(written, dict):
        return written
    _refuse_keys_set_here(written, Config, [], path)
    base = path.absolute().parent
    top = _with_generations(written, {}, flags)
    top["path"] = path.absolute()
    top["exclude"] = _absolute_paths(written.get("exclude", []), base)
    if not isinstance(written.get("datasets"), dict):
        return top
    inherited = {key: written[key] for key in ("variants", "samples", "keep_secrets") if key in written}
    datasets = {}
    for key, entry in written["datasets"].items():
        name = checked_name(str(key))
        if isinstance(entry, dict):
            _refuse_keys_set_here(entry, Dataset, ["datasets", name], path)
            entry = _with_generations({**inherited, **entry}, written.get("generation", {}), flags)
            own = _absolute_paths(entry.get("exclude", []), base)
            both_are_lists = isinstance(own, list) and isinstance(top["exclude"], list)
            entry.update(name=name, base=base, config=top["path"])
            entry.update(exclude=top["exclude"] + own if both_are_lists else own)
        datasets[name] = entry
    return {**top, "datasets": datasets}


def _refuse_keys_set_here(written: dict[Any, Any], section: type[Section], parents: list[str], path: Path) -> None:
    for key in _SET_HERE[section]:
        if key in written:
            raise UsageError(f"{path}: {_unknown_key(parents, key)}")


def _with_generations(section: dict[str, Any], inherited: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Fill in the `generation` of a section, and that of each of its variants."""
    generation = _merged(inherited, section.get("generation", {}))
    if isinstance(generation, dict):
        generation = {**generation, **flags}
    variants = section.get("variants", [])
    if isinstance(variants, list):
        variants = [_merged({"generation": generation}, variant) for variant in variants]
    return {**section, "generation": generation, "variants": variants}


def _absolute_paths(names: Any, base: Path) -> Any:
    """Return the paths of an `exclude` key, with relative paths taken from the folder `base`."""
    names = one_or_many(names)
    if not isinstance(names, list):
        return names
    return [str(base / with_home(name)) if isinstance(name, str) else name for name in names]


def _merged(base: Any, override: Any) -> Any:
    if isinstance(base, dict) and isinstance(override, dict):
        return {**base, **{key: _merged(base.get(key), value) for key, value in override.items()}}
    return override


def _check_thinking_switches(generation: Generation, path: Path) -> None:
    switches: Any = generation.extra_body.get("chat_template_kwargs", {})
    for key in ("thinking", "enable_thinking"):
        if switches.get(key, generation.thinking) is not generation.thinking:
            raise UsageError(
                f"{path}: chat_template_kwargs.{key} contradicts `reasoning: {generation.reasoning}`. "
                "Remove that key, and set `reasoning` to required or none."
            )


def _explain(error: ValidationError) -> str:
    """Return one sentence about the first mistake that validation found."""
    unknown = ("extra_forbidden", "invalid_key")
    # A mistyped key is also reported as a missing key, but naming the typo helps more.
    first = min(error.errors(), key=lambda item: item["type"] not in unknown)
    *parents, key = [str(part) for part in first["loc"]] or ["the file"]
    where = ".".join([*parents, key])
    if first["type"] in unknown:
        return _unknown_key(parents, key)
    if first["type"] == "missing":
        return f"{where} is missing. Add it."
    if first["type"] in ("model_type", "dict_type"):
        return f"{where} must be a mapping of `key: value` lines."
    if first["type"] == "tuple_type":
        return f"{where} must be a list, with a dash in front of each item."
    if first["type"] == "string_type" and isinstance(first["input"], bool):
        return f"{where} must be text, but YAML reads its value as {str(first['input']).lower()}. Put it in quotes."
    try:
        found = f"{first['input']!r:.60}"
    except ValueError:  # Python refuses to print a number of thousands of digits
        found = "far too large"
    return f"{where}: {first['msg'].removeprefix('Value error, ')}, but it is {found}."


def _unknown_key(parents: Sequence[str], key: str) -> str:
    section = _section_at(parents)
    known = (name for name in section.model_fields if name not in _SET_HERE.get(section, ()))
    return f"unknown key {'.'.join([*parents, key])}. {suggest(key, known)}"


def _section_at(parents: Sequence[str]) -> type[Section]:
    """Return the kind of section that these keys lead to."""
    match parents:
        case []:
            return Config
        case ["server"]:
            return ServerSettings
        case ["datasets", _]:
            return Dataset
        case [*_, "generation"]:
            return Generation
    return Variant
