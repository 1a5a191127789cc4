"""The identity of the model and chat template that made some data. Every command compares models with this module."""

import re
from dataclasses import dataclass

OTHER_TEMPLATE = "the chat template or the tokenizer differs: the same conversation gives other token ids"


@dataclass(frozen=True)
class Identity:
    model: str
    model_path: str | None  # This and `weight_version` are None if the server does not report them.
    template: list[int]  # the token ids that the chat template gives for one fixed conversation; empty if not known
    weight_version: str | None = None
    provisional: bool = False  # True if `ingest` recorded it. That sees no server, so `model` may be spelt otherwise.


def differences(known: Identity, seen: Identity) -> list[str]:
    """Return a phrase for each way in which `seen` differs from `known`. The list is empty for the same model."""
    found = []
    if not _has_same_name(known, seen):
        found.append(f"the model is {seen.model}, not {known.model}")
    elif known.model_path and seen.model_path and known.model_path.rstrip("/") != seen.model_path.rstrip("/"):
        found.append(f"the weights are at {seen.model_path}, not {known.model_path}")
    elif known.weight_version and seen.weight_version and known.weight_version != seen.weight_version:
        found.append(f"the weights have version {seen.weight_version}, not {known.weight_version}")
    if known.template and seen.template and known.template != seen.template:
        found.append(OTHER_TEMPLATE)
    return found


def names_match(name: str, *others: str | None) -> bool:
    """Say whether `name` is among `others`, ignoring owners and folders: moonshotai/Kimi matches /models/kimi."""
    short = name.rstrip("/").rpartition("/")[2].casefold()
    # The Hub's cache keeps a model in a folder named models--OWNER--NAME.
    return any(short in re.split("/|--", other.casefold()) for other in others if other)


def _has_same_name(known: Identity, seen: Identity) -> bool:
    if known.provisional:
        return names_match(known.model, seen.model, seen.model_path)
    if seen.provisional:
        return names_match(seen.model, known.model, known.model_path)
    return known.model == seen.model
