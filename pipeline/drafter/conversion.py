"""A speculators checkpoint, as SGLang loads it. The weights stay as they are; the config changes.

A wrong conversion serves without an error, so whatever SGLang would compute differently is refused.
"""

import logging
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from pipeline.core import files
from pipeline.core.config import Generation
from pipeline.core.errors import PipelineError, UsageError
from pipeline.drafter import checks, configs
from pipeline.drafter.checkpoint import CONFIG, Checkpoint, open_checkpoint
from pipeline.drafter.configs import SglangConfig, SpeculatorsConfig, Training
from pipeline.drafter.weights import weight_files
from pipeline.exports import holdout
from pipeline.exports.build import new_folder
from pipeline.exports.manifest import Sizes, read_manifest
from pipeline.exports.target import local_folder
from pipeline.server.speculation import drafter_flags

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Drafter:
    """A folder that SGLang can serve."""

    folder: Path
    source: Path
    config: SglangConfig

    @property
    def launch_flags(self) -> list[str]:
        notes = self.config.eagle3_pipeline
        backend = None if self.config.has_mla else notes.attention_backend
        return drafter_flags(str(self.folder.absolute()), notes.steps, notes.window, backend)

    @property
    def warnings(self) -> Iterator[str]:
        """Where the job is not known, a row is taken to be as long as a reply may be by default."""
        export = self.config.eagle3_pipeline.training.export
        if not self.config.has_mla:
            longest_row = export.longest_stored_row if export else Generation().max_tokens
            yield from checks.serving_warnings(self.config, longest_row)


def convert(path: Path, to: Path | None) -> Drafter:
    """Write `to`, whole or not at all. A checkpoint that SGLang already loads is checked, and nothing is written."""
    checkpoint = open_checkpoint(path)
    source, config = checkpoint.folder, checkpoint.config
    if isinstance(config, SglangConfig):
        _check_servable(checkpoint, config)
        return Drafter(source, source, config)
    _refuse_inexpressible(source, config)
    checks.refuse(checkpoint, checks.weight_problems(checkpoint.tensors, config))
    checks.refuse(checkpoint, checks.vocabulary_problems(checkpoint, config.verifier.name_or_path))
    if to is None:
        raise UsageError(f"{source} needs converting. Name a new folder for it with --to DIR.")
    converted = configs.to_sglang(config, _training(checkpoint))
    with new_folder(to, "nothing is overwritten") as draft:
        for weights in weight_files(source):
            files.copy(weights, draft / weights.name)
        files.write_json(draft / CONFIG, converted)
    return Drafter(to, source, SglangConfig.model_validate(converted))


def _check_servable(checkpoint: Checkpoint, config: SglangConfig) -> None:
    if not set(config.architectures) & set(configs.SGLANG_ARCHITECTURES):
        raise UsageError(
            f"{checkpoint.folder} names the architecture {config.architectures!s:.80}, which SGLang does not load as "
            f'an EAGLE-3 drafter. Set "architectures": ["{configs.LLAMA}"] in its {CONFIG}.'
        )
    if not checkpoint.is_pickled:
        checks.refuse(checkpoint, checks.vocabulary_problems(checkpoint, config.eagle3_pipeline.target))


def _refuse_inexpressible(source: Path, config: SpeculatorsConfig) -> None:
    if found := list(configs.inexpressible(config)):
        reasons = "".join(f"\n  {reason}" for reason, _ in found)
        flags = ", ".join(flag for _, flag in found)
        raise UsageError(
            f"SGLang would not compute what {source} was trained to:{reasons}\n"
            f"Train again, into a new --save-path, with: {flags}\nNothing was written."
        )


def _training(checkpoint: Checkpoint) -> Training:
    """From what speculators leaves beside the weights, and the folders that its command names."""
    flags = _training_flags(checkpoint.folder)
    metrics = files.read_json(checkpoint.folder / "val_metrics.json")
    accuracy = metrics.get("full_acc_0_epoch") if isinstance(metrics, dict) else None
    training = Training(
        from_drafter=_parent(checkpoint, flags["--from-pretrained"]) if "--from-pretrained" in flags else None,
        accuracy=accuracy if isinstance(accuracy, float) else None,
    )
    if data := flags.get("--data-path"):
        if manifest := read_manifest(Path(data)):
            training.export = Sizes.model_validate(manifest.model_dump())
            training.holdout = manifest.files[holdout.FILE].sha256 if holdout.FILE in manifest.files else None
        else:
            log.warning("%s is not an export here, so `measure` and `report` will not know the training set.", data)
    return training


def _training_flags(folder: Path) -> dict[str, str]:
    """Each flag of the training command, with the word after it."""
    try:
        words = shlex.split((folder / "train_command.txt").read_text(errors="replace"), comments=True)
    except (FileNotFoundError, ValueError):
        return {}
    return dict(pairwise(part for word in words for part in (word.split("=", 1) if word[:2] == "--" else [word])))


def _parent(checkpoint: Checkpoint, name: str) -> str:
    """The digest of the drafter that the training began from, or else its name. Its map must be the checkpoint's."""
    parent = None
    with suppress(PipelineError):  # it has moved, or was only a config
        if (folder := local_folder(name)) and (found := open_checkpoint(folder)).tensors:
            parent = found
    if parent and not np.array_equal(parent.vocabulary, checkpoint.vocabulary):
        raise PipelineError(
            f"{checkpoint.folder} has the head of {name}, and another vocabulary map: the trainer built a new one from "
            "the export's token_freq.pt. It would propose the wrong tokens.\nExport again with "
            f"--from-drafter {shlex.quote(name)}, and train with the command that it prints. Nothing was written."
        )
    return parent.digest if parent else name
