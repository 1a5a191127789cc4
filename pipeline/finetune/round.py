"""The steps of a round, in order. A step is skipped if its result is in the folder already.

The model is loaded twice. The first server both serves the present drafter and stores the hidden states, because that
drafter reads the same layers as the new one will. The second server has the new drafter.
"""

import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

from pipeline import cli
from pipeline.convert.conversion import convert
from pipeline.core import files
from pipeline.core.config import load_config
from pipeline.core.errors import Interrupted, NoServerError, PipelineError, UsageError
from pipeline.export.build import Exported
from pipeline.finetune.machine import Machine, require_idle, require_trainer
from pipeline.finetune.plan import Plan
from pipeline.finetune.servers import Servers, serving
from pipeline.finetune.trainer import Trainer
from pipeline.finetune.work import Work
from pipeline.serve.launch import Launch

_ERRORS = {error.exit_code: error for error in (UsageError, NoServerError, Interrupted)}


class UnusableDrafter(PipelineError):
    """The training has ended, but `convert` refuses its result, for example because the weights hold NaN."""


class Round:
    def __init__(self, flags: Namespace, plan: Plan, work: Work, servers: Servers, machine: Machine) -> None:
        self._flags, self._plan, self._work, self._servers, self._machine = flags, plan, work, servers, machine
        python = str(Path(flags.trainer_python).expanduser()) if flags.trainer_python else sys.executable
        train_flags = [*plan.train_flags, *flags.train_flags]
        self._trainer = Trainer(python, train_flags, flags.epochs or plan.epochs, servers.gpu_count, work)
        for flag, cure in {"--epochs": "Pass it to `finetune` itself.", "--save-path": "Leave it out."}.items():
            if any(word.partition("=")[0] == flag for word in flags.train_flags):
                raise UsageError(f"{flag} cannot be among the --train-flags. {cure}")
        self._must_train = not (work.drafter.exists() or self._trainer.is_finished)
        self._must_capture = self._must_train and not work.has_all_states
        self._needs_first_server = self._must_capture or not work.before.exists()
        self._needs_second_server = not (work.before.exists() and work.drafter.exists() and work.after.exists())

    def describe(self) -> Iterator[str]:
        loads = self._needs_first_server + self._needs_second_server
        yield f"  model loads  {loads} to come, of about ten minutes each for a large model"
        work = self._work
        done = {"export": work.export.exists(), "first measurement": work.before.exists()}
        done |= {"hidden states": work.has_all_states, "training": not self._must_train}
        if finished := [name for name, is_done in done.items() if is_done]:
            yield f"  done so far  {', '.join(finished)}"

    def require_ready(self) -> None:
        load_config(self._flags.config)  # `measure` reads the config only after the model has loaded
        if self._needs_second_server:
            self._servers.require_ready(self._plan.model, self._plan.context)
            require_idle(self._machine.gpus[: self._servers.gpu_count])
        if self._must_train:
            require_trainer(self._trainer.python, len(self._machine.gpus[: self._servers.gpu_count]))

    def run(self, export: Callable[[], Exported] | None) -> None:
        """Do the steps that are left. `export` writes the export, and is None if that has been done."""
        plan, work = self._plan, self._work
        files.write_json(work.plan, plan.model_dump(mode="json"))
        if not self._needs_second_server:
            return
        work.after.unlink(missing_ok=True)
        work.report.unlink(missing_ok=True)
        if export:
            cli.warn("Exporting the rows.")
            work.before.unlink(missing_ok=True)  # it was made on an earlier export's holdout
            cli.warn("\n".join(export().summary))
        if self._must_capture:
            cli.warn("Checking the trainer.")
            self._trainer.check()
        if self._needs_first_server:
            self._measure_and_capture()
        if self._must_train:
            cli.warn(f"Training. The trainer's log is {work.logs / 'train.log'}.")
            self._trainer.train()
        if not work.drafter.exists():
            self._convert()
        launch, log = self._servers.launch(plan.model, plan.context, work.drafter), work.logs / "sglang-after.log"
        cli.warn(f"Starting SGLang with the new drafter. Its log is {log}.")
        with serving(launch, log):
            self._measure(launch, work.after, "--against", str(work.before))

    def _convert(self) -> None:
        try:
            convert(self._trainer.result, self._work.drafter)
        except PipelineError as error:
            raise UnusableDrafter(str(error)) from None

    def _measure_and_capture(self) -> None:
        plan, work = self._plan, self._work
        launch = self._servers.launch(plan.model, plan.context, plan.old_drafter, capture=work.export)
        log = work.logs / "sglang-before.log"
        cli.warn(f"Starting SGLang with {'the present' if plan.old_drafter else 'no'} drafter. Its log is {log}.")
        with serving(launch, log):
            if not work.before.exists():
                self._measure(launch, work.before)
            if self._must_capture:
                cli.warn(_command("capture", launch, str(work.export)).decode(errors="replace").rstrip())
                work.note_all_states()

    def _measure(self, launch: Launch, result: Path, *more_flags: str) -> None:
        flags = self._flags
        given = {"--concurrency": flags.concurrency, "--max-tokens": flags.max_tokens, "--config": flags.config}
        given["--temperature"] = flags.temperature
        words = [word for flag, value in given.items() if value is not None for word in (flag, str(value))]
        replies = result.with_suffix(".replies.jsonl")
        replies.unlink(missing_ok=True)
        words += ["--prompts", str(self._work.export), "--no-split", "--json", "--write-replies", str(replies)]
        cli.warn("Measuring on the held-out prompts.")
        said = _command("measure", launch, *words, *more_flags)
        with files.replacing(result) as file:
            file.write(said)


def _command(name: str, launch: Launch, *words: str) -> bytes:
    """Run one of our commands against a server, and return its stdout. Its progress and its errors go to our stderr."""
    command = [sys.executable, "-m", f"pipeline.{name}", *words, "--base-url", launch.url]
    done = subprocess.run(command, env=launch.client_environment, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        error = _ERRORS.get(done.returncode, PipelineError)
        raise error(
            f"`{name}` has failed, as it says above. Run the same `finetune` command again to go on from there."
        )
    return done.stdout
