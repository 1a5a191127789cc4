"""Read what only the earlier formats of OUT stored."""

from pathlib import Path

from pipeline.core import files
from pipeline.rules.overlap import Index
from pipeline.store.exclusions import Exclusion, unknown_exclusions
from pipeline.store.layout import all_folders


def format_2_digest(dataset: str) -> str:
    """Return the digest under which OUT remembers the prompts that format 2 had excluded from this dataset."""
    return f"prompts of {dataset}"


def format_2_exclusions(out: Path) -> list[Exclusion]:
    """Return the exclusions of an OUT without exclusions.json. Each dataset listed the ids of its matching prompts."""
    exclusions = []
    for folder in all_folders(out):
        plan, listing = files.read_checked(folder.path / "plan.json") or {}, folder.path / "excluded.json"
        sources = list(plan.get("census", {}).get("excluded", ()))
        if not sources and not listing.exists():
            continue
        if not (body := files.read_checked(listing)):
            raise unknown_exclusions(listing)
        if ids := frozenset(body["prompt_ids"]):
            exclusions.append(Exclusion(", ".join(sources), format_2_digest(folder.name), Index.of(()), ids))
    return exclusions


def format_2_sources(out: Path) -> list[str]:
    """Return the paths of the evaluation sets that the plans of an OUT without exclusions.json were drawn with."""
    plans = (files.read_checked(folder.path / "plan.json") or {} for folder in all_folders(out))
    return [source for plan in plans for source in plan.get("census", {}).get("excluded", ())]
