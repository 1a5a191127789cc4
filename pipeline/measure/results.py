"""The result of `measure`, which --json writes and --against and `report` read."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.core.errors import UsageError
from pipeline.drafters.notes import Training
from pipeline.measure.acceptance import Acceptance, Difference

MAX_MEGABYTES = 32  # a prompt takes about 250 bytes
Count = Annotated[int, Field(ge=0, le=2**53)]
Seconds = Annotated[float, Field(gt=0)]
Verdict = Literal["better", "worse", "unclear"]


class Drafter(BaseModel):
    """The measured drafter. Every field but `path` comes from its folder, and is empty if that could not be read."""

    path: str | None = None
    digest: str | None = None
    hidden_state_bytes: Count | None = None  # the disk space for each token in offline training
    parameters: Count | None = None
    training: Training = Training()


class Prompts(BaseModel):
    count: int
    digest: str


class Setup(BaseModel):
    """What was measured. Two results can be compared if they have the same model, prompts and sampling."""

    model: str = ""
    model_path: str | None = None  # None if the server does not say, and in a result of an earlier version
    has_drafter: bool = True  # Without a drafter the acceptance length is 1, and only the speed matters.
    algorithm: str | None = None  # SGLang's --speculative-algorithm; None in a result of an earlier version
    concurrency: int | None = None  # None in a result of an earlier version
    draft_tokens: Count | None = None  # the most that an acceptance length can be; None if that is not known
    draft_steps: Count | None = None  # None in a result of an earlier version
    eagle_topk: int | None = None
    prompts: Prompts | None = None  # None in a result of an earlier version
    sampling: list[dict[str, Any]] = []
    drafter: Drafter = Drafter()

    @property
    def depth(self) -> int | None:
        """Return the length of the longest chain of tokens that one verify pass checks.

        For a tree of drafts that is less than `draft_tokens`. An earlier version stored the depth as `draft_tokens`.
        """
        return self.draft_steps + 1 if self.draft_steps and (self.eagle_topk or 1) > 1 else self.draft_tokens


class Position(BaseModel):
    """One place in the chain of drafts."""

    accepted: float  # the share of the verify passes that accepted it
    when_reached: float | None  # the same share, among the passes that accepted the draft token before it


class Comparison(Difference):
    datasets: dict[str, Difference]
    prompt_lengths: dict[str, Difference] = Field(default_factory=dict)
    drafter: Drafter  # the drafter that this result is compared with
    has_drafter: bool = True  # False if the other result is from a server with no drafter
    speed_up: float | None = None  # this result's tokens a second ÷ the other's; None if the concurrency differs
    speed_up_interval: tuple[float, float] | None = None
    # The acceptance length decides between two drafters that cost the same to run. Otherwise the speed decides.
    decided_by: Literal["accept_length", "speed_up"] = "accept_length"
    verdict: Verdict = "unclear"  # by that figure and its interval


class Results(Setup, Acceptance):
    model_config = ConfigDict(allow_inf_nan=False)

    datasets: dict[str, Acceptance] = {}
    prompt_lengths: dict[str, Acceptance] = {}
    contexts: dict[str, Acceptance] = {}
    parts: dict[str, Acceptance] = {}
    positions: list[Position] = []
    left_out: dict[str, int] = {}
    tokens_per_second: float | None = Field(default=None, gt=0)  # of one request, while the others are in flight
    baseline_tokens_per_second: float | None = None
    speed_up: float | None = None
    near_one: bool = False
    likely_mistakes: str | None = None  # what a wrong conversion of the drafter's kind usually gets wrong
    weakest: list[str] = []
    vocabulary_coverage: float | None = None
    causes: dict[str, str] = {}
    against: Comparison | None = None
    by_prompt: dict[str, dict[str, tuple[Annotated[Count, Field(gt=0)], Count]]] = {}  # passes and accepted drafts
    # The same counts by the length of the prompt in place of the dataset. A session's steps fall under several.
    by_prompt_length: dict[str, dict[str, tuple[Annotated[Count, Field(gt=0)], Count]]] = {}
    time_by_prompt: dict[str, dict[str, tuple[Seconds, Count]]] = {}  # seconds and tokens


def read_results(path: Path, flag: str) -> Results:
    try:
        with path.open("rb") as file:
            data = file.read((MAX_MEGABYTES << 20) + 1)
        if len(data) <= MAX_MEGABYTES << 20:
            return Results.model_validate(json.loads(data))
        why = f"it is larger than {MAX_MEGABYTES} MB"
    except OSError as error:
        raise UsageError(f"Cannot read {flag} {path}: {error.strerror}. Check the path.") from None
    except ValidationError as error:
        first = error.errors()[0]
        why = f"{'.'.join(map(str, first['loc'])) or 'the top level'}: {first['msg']}"
    except (ValueError, RecursionError):
        why = "it is not JSON"
    raise UsageError(
        f"{flag} {path} is not a result of `measure` ({why}). "
        "Write it with `python -m pipeline.measure ... --json > FILE`."
    )
