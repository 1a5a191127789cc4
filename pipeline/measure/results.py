"""The result of `measure`, which --json writes and --against and `report` read, and the comparison of two results."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.core.errors import UsageError
from pipeline.core.identity import names_match
from pipeline.drafters.notes import Training
from pipeline.measure.acceptance import Acceptance, AcceptedDrafts, Difference, difference

MAX_MEGABYTES = 32  # a prompt takes about 120 bytes
Count = Annotated[int, Field(ge=0, le=2**53)]


class Drafter(BaseModel):
    """The measured drafter. Every field but `path` comes from its folder, and is empty if that could not be read."""

    path: str | None = None
    digest: str | None = None
    hidden_state_bytes: Count | None = None  # the disk space for each token in offline training
    training: Training = Training()


class Prompts(BaseModel):
    count: int
    digest: str


class Setup(BaseModel):
    """What was measured. Two results can be compared if they differ only in the drafter."""

    model: str = ""
    model_path: str | None = None  # None if the server does not say, and in a result of an earlier version
    draft_tokens: Count | None = None  # the most that an acceptance length can be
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


def is_same_model(names: Sequence[str], paths: Sequence[str | None]) -> bool:
    """Say whether two servers have the same model, given the name and the path that each reports.

    The paths decide if both are known, because --served-model-name can give any name to any model.
    """
    first, second = paths if all(paths) else names
    assert first is not None and second is not None
    return names_match(first, second) or names_match(second, first)


class Position(BaseModel):
    """One place in the chain of drafts."""

    accepted: float  # the share of the verify passes that accepted it
    when_reached: float | None  # the same share, among the passes that accepted the draft token before it


class Comparison(Difference):
    datasets: dict[str, Difference]
    drafter: Drafter  # the drafter that this result is compared with


class Results(Setup, Acceptance):
    model_config = ConfigDict(allow_inf_nan=False)

    datasets: dict[str, Acceptance] = {}
    prompt_lengths: dict[str, Acceptance] = {}
    contexts: dict[str, Acceptance] = {}
    parts: dict[str, Acceptance] = {}
    positions: list[Position] = []
    left_out: dict[str, int] = {}
    tokens_per_second: float | None = None  # of one request, while the others are in flight
    baseline_tokens_per_second: float | None = None
    speed_up: float | None = None
    near_one: bool = False
    weakest: list[str] = []
    vocabulary_coverage: float | None = None
    causes: dict[str, str] = {}
    against: Comparison | None = None
    by_prompt: dict[str, dict[str, tuple[Annotated[Count, Field(gt=0)], Count]]] = {}  # passes and accepted drafts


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


def require_alike(ours: Setup, theirs: Setup, what: str) -> None:
    """Raise an error unless the two measurements differ only in the drafter. `what` names them in the message."""
    if found := list(_differences(ours, theirs)):
        raise UsageError(
            f"{what} cannot be compared: {'; '.join(found)}.\nMeasure both with the same --prompts, sampling and "
            "--speculative flags. `export --holdout-from` keeps one holdout through every round."
        )


def _differences(ours: Setup, theirs: Setup) -> Iterator[str]:
    if not ours.prompts or not theirs.prompts:
        yield "a result of an earlier version does not record its prompts"
        return
    if ours.prompts != theirs.prompts:
        yield f"the prompts differ ({ours.prompts.count:,} and {theirs.prompts.count:,})"
    if ours.sampling != theirs.sampling:
        yield f"the sampling differs ({json.dumps(ours.sampling):.300} and {json.dumps(theirs.sampling):.300})"
    if not is_same_model((ours.model, theirs.model), (ours.model_path, theirs.model_path)):
        yield f"the models differ ({ours.model_path or ours.model} and {theirs.model_path or theirs.model})"
    both_know_their_steps = ours.draft_steps and theirs.draft_steps
    for key in ("draft_tokens", "draft_steps", "eagle_topk") if both_know_their_steps else ("depth", "eagle_topk"):
        if getattr(ours, key) != getattr(theirs, key):
            yield f"{key} differs ({getattr(ours, key)} and {getattr(theirs, key)})"


def compare(ours: Results, theirs: Results) -> Comparison:
    """Compare two results on the prompts to which both have a good reply."""
    pairs: dict[str, list[tuple[AcceptedDrafts, AcceptedDrafts]]] = defaultdict(list)
    for dataset, of_ours in ours.by_prompt.items():
        for prompt, counts in of_ours.items():
            if other := theirs.by_prompt.get(dataset, {}).get(prompt):
                pairs[dataset].append(
                    (AcceptedDrafts((dataset, prompt), *counts), AcceptedDrafts((dataset, prompt), *other))
                )
    if not pairs:
        raise UsageError("The two results have no prompt with a good reply in common. Measure more prompts.")
    overall = difference([pair for of_dataset in pairs.values() for pair in of_dataset])
    datasets = {name: difference(of_dataset) for name, of_dataset in pairs.items()}
    return Comparison(**dict(overall), datasets=datasets, drafter=theirs.drafter)
