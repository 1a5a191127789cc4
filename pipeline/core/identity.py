"""Which model and chat template made some data. Every command asks "the same model?" here."""

import re
from dataclasses import dataclass

OTHER_TEMPLATE = "the chat template or the tokenizer differs: the same conversation gives other token ids"


@dataclass(frozen=True)
class Identity:
    model: str
    model_path: str | None  # this and weight_version are None where the server does not say
    template: list[int]
    weight_version: str | None = None
    provisional: bool = False  # recorded by `ingest`, which sees no server, so `model` may be spelt differently


def differences(known: Identity, seen: Identity) -> list[str]:
    """Why `seen` is not the model of `known`, as phrases for a message. Empty if it is."""
    found = []
    if not _has_same_name(known, seen):
        found.append(f"the model is {seen.model}, not {known.model}")
    elif known.model_path and seen.model_path and known.model_path.rstrip("/") != seen.model_path.rstrip("/"):
        found.append(f"the weights are at {seen.model_path}, not {known.model_path}")
    elif known.weight_version and seen.weight_version and known.weight_version != seen.weight_version:
        found.append(f"the weights have version {seen.weight_version}, not {known.weight_version}")
    if known.template != seen.template:
        found.append(OTHER_TEMPLATE)
    return found


def names_match(name: str, *others: str | None) -> bool:
    """Whether `name` is one of `others`, whatever its owner or folder: moonshotai/Kimi is /models/kimi."""
    short = name.rstrip("/").rpartition("/")[2].casefold()
    # The Hub's cache keeps a model in a folder named models--OWNER--NAME.
    return any(short in re.split("/|--", other.casefold()) for other in others if other)


def _has_same_name(known: Identity, seen: Identity) -> bool:
    if known.provisional:
        return names_match(known.model, seen.model, seen.model_path)
    if seen.provisional:
        return names_match(seen.model, known.model, known.model_path)
    return known.model == seen.model
