"""Read what only the earlier formats of OUT stored."""

from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.rules.overlap import Index
from pipeline.store.exclusions import Exclusion, unknown_exclusions
from pipeline.store.layout import EXCLUSIONS, all_folders

EXCLUDED_IDS = "excluded.json"  # in format 2, each dataset's list of the prompts that `exclude` had matched
# The shipped B7_sharegpt names this file. Plans of version 1 were drawn before it did, and stay as they are.
_SHAREGPT_FILES = ["ShareGPT_V4.3_unfiltered_cleaned_split.json"]


def current_plan_header(folder: Path, body: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a plan.json of any version in today's terms."""
    if "count" not in body and not body["whole_source"]:
        body["count"] = body["size"]
    if body["settings"].pop("exclude", None):
        body["exclusions"] = [_digest_of_ids(folder.name)]
        body["barred"] = (files.read_checked(folder / EXCLUDED_IDS) or {}).get("prompt_ids", [])
    return body


def settings_known_to(version: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Return a dataset's plan settings without those that a plan of this version could not have recorded."""
    if version == 1 and settings.get("data_files") == _SHAREGPT_FILES:
        return {name: value for name, value in settings.items() if name != "data_files"}
    return settings


def format_2_exclusions(out: Path) -> list[Exclusion]:
    """Return the exclusions of an OUT that has no exclusions.json. Only the ids of the matching prompts are known."""
    exclusions = []
    for folder in all_folders(out):
        plan, listing = files.read_checked(folder.path / "plan.json") or {}, folder.path / EXCLUDED_IDS
        if body := files.read_checked(listing):
            source = ", ".join(_sources_of(plan)) or "an evaluation set"
            ids = frozenset(body["prompt_ids"])
            exclusions.append(Exclusion(source, _digest_of_ids(folder.name), Index.of(()), ids))
        elif files.exists(listing) or "exclude" in plan.get("settings", {}):
            raise unknown_exclusions(listing)
        elif plan.get("exclusions"):
            raise unknown_exclusions(out / EXCLUSIONS)
    return exclusions


def format_2_sources(out: Path) -> list[str]:
    """Return the paths of the evaluation sets of an OUT that has no exclusions.json."""
    if files.exists(out / EXCLUSIONS):
        return []
    plans = (files.read_checked(folder.path / "plan.json") or {} for folder in all_folders(out))
    return [source for plan in plans for source in _sources_of(plan)]


def _sources_of(plan: dict[str, Any]) -> list[str]:
    return list(plan.get("census", {}).get("excluded", ()))


def _digest_of_ids(dataset: str) -> str:
    return f"prompts of {dataset}"
