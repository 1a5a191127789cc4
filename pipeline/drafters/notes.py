"""What `convert` notes about a drafter in its config.json, under a key that SGLang ignores."""

from pydantic import BaseModel, PositiveInt

from pipeline.drafters.speculation import DRAFT_STEPS, PORTABLE_BACKEND
from pipeline.export_files.manifest import Sizes


class Training(BaseModel):
    """What is known about the drafter's most recent training."""

    from_drafter: str | None = None  # the digest of the drafter that the training began from, or else its name
    accuracy: float | None = None  # how often the first draft token was right in the trainer's validation
    data_path: str | None = None  # the trainer's --data-path
    export: Sizes | None = None
    holdout: str | None = None  # the checksum of the export's holdout.jsonl


class Notes(BaseModel):
    """What the launch command, `measure` and `report` need to know. Another trainer's drafter has the defaults."""

    target: str | None = None  # the folder or Hub id of the model that the drafter was trained for
    steps: PositiveInt = DRAFT_STEPS
    window: PositiveInt | None = None
    attention_backend: str | None = PORTABLE_BACKEND  # None if the model's own backend can run the drafter
    training: Training = Training()
