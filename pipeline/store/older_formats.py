"""Read what only earlier releases stored: OUT in formats 1 and 2, and plans of earlier versions.

The row checksum of those formats is in `hashes.py`, which is frozen.
"""

from collections.abc import Mapping, Set
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from pipeline.core import files
from pipeline.core.config import NO_LICENCE
from pipeline.core.errors import UsageError
from pipeline.rules import checks
from pipeline.rules.overlap import Index
from pipeline.store.exclusions import Exclusion, unknown_exclusions
from pipeline.store.hashes import ADDED_COLUMNS
from pipeline.store.layout import EXCLUSIONS, FORMAT_VERSION, SETTINGS, all_folders

if TYPE_CHECKING:
    import pyarrow as pa

EXCLUDED_IDS = "excluded.json"  # in format 2, each dataset's list of the prompts that `exclude` had matched
# The shipped B7_sharegpt names this file. Plans of version 1 are older than that setting, and stay valid.
_SHAREGPT_FILES = ["ShareGPT_V4.3_unfiltered_cleaned_split.json"]


def is_older_format(out: Path) -> bool:
    """Return whether an earlier release wrote OUT, and this release has not written to it yet."""
    return (files.read_checked(out / SETTINGS) or {}).get("format", FORMAT_VERSION) < FORMAT_VERSION


def refuse_older_writers(out: Path) -> None:
    """Refuse to write to OUT while a run of an earlier release is writing to it."""
    for folder in all_folders(out):
        # A writer puts its format in its lock file. A writer of format 1 leaves the file empty.
        formats = [path.read_bytes() for path in folder.writer_locks() if files.is_held(path)]
        if any(written != b"%d\n" % FORMAT_VERSION for written in formats):
            raise UsageError(
                f"An earlier version of eagle3-pipeline is generating {folder.name} in {out}, and cannot read what "
                "this version writes. Stop it or let it finish, then run the same command again."
            )


def format_1_schema(current: "pa.Schema") -> "pa.Schema":
    """Return the columns of a shard of format 1, given those of today's shards."""
    for name in ADDED_COLUMNS:
        current = current.remove(current.get_field_index(name))
    return current.remove_metadata()


def is_format_1_schema(schema: "pa.Schema") -> bool:
    """Return whether a shard has none of the columns that later formats added."""
    return ADDED_COLUMNS.keys().isdisjoint(schema.names)


def was_continued_in_other_mode(record: Mapping[str, Any], thinking_ends: Set[int]) -> bool:
    """Return whether a row was begun in one thinking mode, and continued and stored in the other.

    Earlier releases did this when the share of a variant was edited between two runs. `thinking_ends` has the token ids
    with which the chat template ends a prompt that asks for thinking.
    """
    if not thinking_ends or not record["continued_from"]:
        return False
    prompt_asks = int(record["input_ids"][record["prompt_tokens"] - 1]) in thinking_ends
    # Some templates end the prompts of both modes alike, so the reply must show the mix-up too, or be truncated.
    reply_shows = record["finish_reason"] == "length" or checks.has_reasoning_end(record["content"])
    return prompt_asks != record["thinking"] and reply_shows


def source_history(about: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a dataset's list of sources, given its part of a settings.json of any format.

    Formats 1 and 2 recorded only the latest source, and did not say whether `run` or `ingest` had used it.
    """
    if "sources" in about or "source" not in about:
        return list(about.get("sources", ()))
    path = PurePosixPath(about["source"])
    source = {"name": path.name, "licence": NO_LICENCE, "subset": None, "revision": None}
    # An absolute path came from `--input`, and was recorded with the licence of the dataset that it replaced.
    if not path.is_absolute():
        is_hub_id = len(path.parts) == 2 and not about["source"].startswith((".", "~"))
        source = {
            "name": about["source"] if is_hub_id else path.name,
            "licence": about.get("licence") or NO_LICENCE,
            "subset": about.get("subset"),
            "revision": about.get("revision"),
        }
    return [{"source": source, "origin": None, "since_ms": 0}]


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
