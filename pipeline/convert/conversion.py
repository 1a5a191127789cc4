"""Convert a trainer's checkpoint into a drafter that SGLang loads. Only the config changes; the weights are copied.

SGLang serves a wrong conversion without any error, so whatever it would compute differently is refused here.
"""

from dataclasses import dataclass
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.core.folders import new_folder
from pipeline.drafters import history, serving
from pipeline.drafters.checkpoint import open_checkpoint
from pipeline.drafters.interface import CONFIG, Checkpoint
from pipeline.drafters.notes import Training
from pipeline.drafters.target import TargetModel, read_target_model
from pipeline.drafters.weights import weight_files
from pipeline.export_files.trained import write_trained


@dataclass(frozen=True)
class Converted:
    source: Path
    drafter: Checkpoint  # in SGLang's layout. Its folder is `source` if nothing had to be converted.
    target: TargetModel


def convert(path: Path, to: Path | None) -> Converted:
    """Check the drafter at `path`, and write it to the new folder `to` if it needs converting.

    The new folder appears whole or not at all.
    """
    checkpoint = open_checkpoint(path)
    source, target = checkpoint.folder, read_target_model(checkpoint.notes.target)
    checkpoint.check(target)
    if not checkpoint.needs_converting:
        _require_room_for_the_rows(checkpoint, checkpoint.notes.training)
        return Converted(source, checkpoint, target)
    if to is None:
        raise UsageError(f"{source} needs converting. Name a new folder for it with --to DIR.")
    training, trained_on = history.read_training(checkpoint)
    _require_room_for_the_rows(checkpoint, training)
    with new_folder(to, "nothing is overwritten") as temporary:
        for weights in (*weight_files(source), *filter(Path.exists, map(source.joinpath, checkpoint.OTHER_FILES))):
            files.copy(weights, temporary / weights.name)
        files.write_json(temporary / CONFIG, checkpoint.sglang_config(target, training))
        if trained_on:
            write_trained(temporary, trained_on)
    return Converted(source, open_checkpoint(to), target)


def _require_room_for_the_rows(checkpoint: Checkpoint, training: Training) -> None:
    if training.export:
        serving.require_positions(checkpoint, training.export.longest_stored_row, "the job's rows can have")
