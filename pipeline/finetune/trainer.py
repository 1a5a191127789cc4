"""Run `speculators train`, with one process for each GPU.

torchrun would start the processes in sessions of their own, where they keep the GPUs if `finetune` is killed. So they
are started here, with the variables that torchrun would set.
"""

import os
import shutil
import socket
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from pipeline import cli
from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.finetune.work import Work
from pipeline.serve import process

POLL_SECONDS = 0.5
_OUT_OF_MEMORY = (
    " The trainer ran out of GPU memory. Add --train-flags='--fsdp-shard', or for a DFlash or DSpark drafter "
    "--train-flags='--gradient-checkpointing --max-anchors 1024'. The hidden states are kept."
)


@dataclass(frozen=True)
class Trainer:
    python: str
    flags: Sequence[str]
    epochs: int
    ranks: int
    work: Work

    @property
    def result(self) -> Path:
        """Return the last epoch's checkpoint.

        The checkpoint with the best validation is not used, because after a crash during a validation, the trainer
        never scores that epoch.
        """
        return self.work.checkpoints / str(self.epochs - 1)

    @property
    def is_finished(self) -> bool:
        return self._has_ended(self.epochs - 1)

    def check(self) -> None:
        """Have the trainer build the drafter and stop. This finds a wrong flag before the model is loaded."""
        with tempfile.TemporaryDirectory(dir=self.work.logs) as scratch:
            self._run(["--dry-run", "--save-path", scratch], ranks=1)

    def train(self) -> None:
        """Train, or resume. A half-written checkpoint is deleted first, as the trainer would resume from it."""
        for folder in self.work.checkpoints.glob("[0-9]*"):
            if not files.read_json(folder / "training_state.json"):  # the trainer writes this file last
                shutil.rmtree(folder)
        self._run(["--save-path", str(self.work.checkpoints)], self.ranks)
        if not self.is_finished:  # The trainer exits 0 after a signal, too.
            raise PipelineError(f"The trainer has ended before its last epoch. Its log is {self._log(0)}.")

    def _has_ended(self, epoch: int) -> bool:
        state = files.read_json(self.work.checkpoints / str(epoch) / "training_state.json")
        return isinstance(state, dict) and not state.get("local_step")

    def _log(self, rank: int) -> Path:
        return self.work.logs / (f"train-{rank}.log" if rank else "train.log")

    def _run(self, more_flags: Sequence[str], ranks: int) -> None:
        command = [self.python, "-m", "speculators.train", *self.flags, "--epochs", str(self.epochs)]
        command += ["--log-dir", str(self.work.logs), *more_flags]
        with ExitStack() as stack:
            running = [
                stack.enter_context(process.tied_to_us(command, {**os.environ, **variables}, self._log(rank)))
                for rank, variables in enumerate(_variables_by_rank(ranks))
            ]
            epoch = max(filter(self._has_ended, range(self.epochs)), default=-1) + 1
            while None in (codes := [one.poll() for one in running]) and not any(codes):
                time.sleep(POLL_SECONDS)
                while self._has_ended(epoch):  # Only the newest checkpoint is needed, and Kimi's take 20 GB each.
                    shutil.rmtree(self.work.checkpoints / str(epoch - 1), ignore_errors=True)
                    epoch += 1
                    cli.warn(f"Epoch {epoch} of {self.epochs} is done.")
        for rank, code in enumerate(codes):
            if code:
                said = process.last_lines(self._log(rank))
                cure = _OUT_OF_MEMORY if "out of memory" in said else ""
                raise PipelineError(f"The trainer has failed.{cure} The last lines of {self._log(rank)} are:\n{said}")


def _variables_by_rank(ranks: int) -> list[dict[str, str]]:
    if ranks == 1:
        return [{}]
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": str(ranks)}
    shared |= {"LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}
    return [{**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
