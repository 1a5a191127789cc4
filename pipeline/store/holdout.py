"""holdout.json: the prompts that OUT keeps out of every training set, so that `measure` can judge drafters on them.

The file holds ids and hashes, and no text.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.store.layout import HOLDOUT


@dataclass(frozen=True)
class HeldOutPrompt:
    dataset: str
    id: str
    key: str  # from `conversation_key`


@dataclass(frozen=True)
class Holdout:
    prompts: tuple[HeldOutPrompt, ...] = ()
    size: int | None = None  # the --holdout N that chose the prompts; None if they came from --holdout-from
    seed: int | None = None

    @cached_property
    def ids(self) -> set[str]:
        return {prompt.id for prompt in self.prompts}

    @cached_property
    def keys(self) -> set[str]:
        return {prompt.key for prompt in self.prompts}


def read_holdout(out: Path) -> Holdout | None:
    """Return the holdout that OUT remembers, or None if no export has recorded any."""
    if body := files.read_checked(out / HOLDOUT):
        return Holdout(tuple(HeldOutPrompt(**prompt) for prompt in body["prompts"]), body["size"], body["seed"])
    if files.exists(out / HOLDOUT):
        raise PipelineError(
            f"{out / HOLDOUT} is damaged, so it is not known which prompts are held out. Restore it from a copy, or "
            "export with --new-holdout --holdout-from EXPORT, where EXPORT is an earlier export of this folder."
        )
    return None


def write_holdout(out: Path, holdout: Holdout) -> None:
    """Replace the file. Call this under `write_lock`."""
    files.write_json(out / HOLDOUT, files.with_checksum(asdict(holdout)))
