"""trained.json: hashes of the prompts in a training set, so that `measure` can refuse to judge a drafter on them."""

from collections.abc import Iterable
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import PipelineError

FILE = "trained.json"


def write_trained(folder: Path, hashes: Iterable[str]) -> None:
    """Record the prompt id and the conversation key of every conversation that is trained on."""
    files.write_json(folder / FILE, files.with_checksum({"hashes": sorted(set(hashes))}))


def read_trained(folder: Path) -> set[str] | None:
    """Return the recorded hashes, or None if the folder has no such file, as in an export of an earlier release."""
    if body := files.read_checked(folder / FILE):
        return set(body["hashes"])
    if files.exists(folder / FILE):
        raise PipelineError(f"{folder / FILE} is damaged, so it is not known what was trained on. Copy it again.")
    return None
