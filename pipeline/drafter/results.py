"""The result of `measure`, as --json writes it and as --against and `report` read it. And two results, compared."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from pipeline.core.errors import UsageError
from pipeline.core.identity import names_match
from pipeline.drafter.acceptance import Acceptance, Difference, Tally, difference
from pipeline.drafter.configs import Training

MAX_MEGABYTES = 32  # a prompt takes about 120 bytes
Count = Annotated[int, Field(ge=0, le=2**53)]


class Drafter(BaseModel):
    """All but `path` come from the drafter's folder, and are empty where that could not be read."""

    path: str | None = None
    digest: str | None = None
    hidden_state_bytes: Count | None = None  # for each token, when it is trained offline
    training: Training = Training()


class Prompts(BaseModel):
    count: int
    digest: str


class Setup(BaseModel):
    """What was measured. Two results can be compared if they differ only in the drafter."""

    model: str = ""
    draft_tokens: Count | None = None  # the most that an acceptance length can be
    eagle_topk: int | None = None
    prompts: Prompts | None = None  # None in a result of an earlier version
    sampling: list[dict[str, Any]] = []
    drafter: Drafter = Drafter()


class Position(BaseModel):
    """One place in the chain of drafts."""

    accepted: float  # the share of the verify passes that accepted it
    when_reached: float | None  # the same, of those that accepted the one before it


class Comparison(Difference):
    datasets: dict[str, Difference]
    drafter: Drafter  # the other one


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
    """`what` names the two, for the message."""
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
    if not names_match(ours.model, theirs.model) and not names_match(theirs.model, ours.model):
        yield f"the models differ ({ours.model} and {theirs.model})"
    for key in ("draft_tokens", "eagle_topk"):
        if getattr(ours, key) != getattr(theirs, key):
            yield f"{key} differs ({getattr(ours, key)} and {getattr(theirs, key)})"


def compare(ours: Results, theirs: Results) -> Comparison:
    """On the prompts that both have a good reply to."""
    pairs: dict[str, list[tuple[Tally, Tally]]] = defaultdict(list)
    for dataset, of_ours in ours.by_prompt.items():
        for prompt, counts in of_ours.items():
            if other := theirs.by_prompt.get(dataset, {}).get(prompt):
                pairs[dataset].append((Tally((dataset, prompt), *counts), Tally((dataset, prompt), *other)))
    if not pairs:
        raise UsageError("The two results have no prompt with a good reply in common. Measure more prompts.")
    overall = difference([pair for of_dataset in pairs.values() for pair in of_dataset], ours.draft_tokens)
    datasets = {name: difference(of_dataset, ours.draft_tokens) for name, of_dataset in pairs.items()}
    return Comparison(**dict(overall), datasets=datasets, drafter=theirs.drafter)
