"""The folder of --to. Each step's result appears there whole or not at all, and a step whose result exists is done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.capture.needs import FOLDER as STATES
from pipeline.core import files
from pipeline.core.errors import UsageError


class Work:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = folder / "plan.json"
        self.export = folder / "export"
        self.before = folder / "before.json"  # the measurement of the present drafter, or of the model alone
        self.states = self.export / STATES
        self.captured = self.states / "complete"  # holds the number of files that `capture` has checked
        self.checkpoints = folder / "checkpoints"
        self.drafter = folder / "drafter"
        self.after = folder / "after.json"  # the measurement of the new drafter, with the comparison
        self.report = folder / "report.txt"
        self.logs = folder / "logs"
        self._lock = folder / ".finetune.lock"

    @property
    def has_all_states(self) -> bool:
        return files.read_json(self.captured) == self._count_states()

    def note_all_states(self) -> None:
        files.write_json(self.captured, self._count_states())

    def _count_states(self) -> int:
        return len(files.matching(self.states, "hs_*.safetensors"))

    def require_ours(self) -> None:
        """Raise an error unless the folder is new, or is from an earlier `finetune` that is no longer running."""
        is_ours = self._lock.exists() or self.plan.exists()
        if self.folder.exists() and not is_ours and (not self.folder.is_dir() or any(self.folder.iterdir())):
            raise UsageError(f"{self.folder} exists, and `finetune` did not make it. Name a new folder with --to.")
        if files.is_held(self._lock):
            raise UsageError(f"Another `finetune` is using {self.folder}. Wait for it to end, or pass another --to.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        self.folder.mkdir(parents=True, exist_ok=True)
        with files.locked(self._lock):
            self.logs.mkdir(exist_ok=True)
            yield
