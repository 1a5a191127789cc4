"""Compare two results of `measure`, prompt by prompt.

A deeper or larger drafter has a higher acceptance length, but each of its passes takes longer. So the acceptance length
decides only between two drafters that cost the same to run, where it is the less noisy figure. Otherwise the speed
decides.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from pipeline.core.errors import UsageError
from pipeline.core.identity import names_match
from pipeline.measure.acceptance import AcceptedDrafts, difference, ratio_interval
from pipeline.measure.results import Comparison, Results, Setup, Verdict

Pair = tuple[AcceptedDrafts, AcceptedDrafts]
ByPrompt = Mapping[str, Mapping[str, tuple[float, float]]]  # two counts, by dataset and prompt


def is_same_model(names: Sequence[str], paths: Sequence[str | None]) -> bool:
    """Say whether two servers have the same model, given the name and the path that each reports.

    The paths decide if both are known, because --served-model-name can give any name to any model.
    """
    first, second = paths if all(paths) else names
    assert first is not None and second is not None
    return names_match(first, second) or names_match(second, first)


def require_alike(ours: Setup, theirs: Setup, what: str, same_depth: bool = False) -> None:
    """Raise an error unless the two measurements differ only in the drafter. `what` names them in the message."""
    if found := [*_differences(ours, theirs), *(_depth_differences(ours, theirs) if same_depth else ())]:
        flags = ", sampling and --speculative flags" if same_depth else " and sampling"
        raise UsageError(
            f"{what} cannot be compared: {'; '.join(found)}.\nMeasure both with the same --prompts{flags}. "
            "`export --holdout-from` keeps one holdout through every round."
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


def _depth_differences(ours: Setup, theirs: Setup) -> Iterator[str]:
    if ours.has_drafter != theirs.has_drafter:
        yield "only one of the servers had a drafter"
        return
    both_know_their_steps = ours.draft_steps and theirs.draft_steps
    for key in ("draft_tokens", "draft_steps", "eagle_topk") if both_know_their_steps else ("depth", "eagle_topk"):
        if getattr(ours, key) != getattr(theirs, key):
            yield f"{key} differs ({getattr(ours, key)} and {getattr(theirs, key)})"


def _cost_the_same(ours: Setup, theirs: Setup) -> bool:
    """Say whether a pass takes as long with either drafter, as far as the two results show."""
    known = ((ours.algorithm, theirs.algorithm), (ours.drafter.parameters, theirs.drafter.parameters))
    has_same_design = all(one == other for one, other in known if one and other)
    # An unknown algorithm, or one whose depth adapts, has no known depth. Only its speed shows what it costs.
    has_known_depth = all(setup.draft_tokens or not setup.algorithm for setup in (ours, theirs))
    return has_same_design and has_known_depth and not any(_depth_differences(ours, theirs))


def compare(ours: Results, theirs: Results) -> Comparison:
    """Compare two results on the prompts to which both have a good reply."""
    pairs = _pairs(ours.by_prompt, theirs.by_prompt)
    if not pairs:
        raise UsageError("The two results have no prompt with a good reply in common. Measure more prompts.")
    overall = difference([pair for of_dataset in pairs.values() for pair in of_dataset])
    datasets = {name: difference(of_dataset) for name, of_dataset in pairs.items()}
    found = Comparison(**dict(overall), datasets=datasets, drafter=theirs.drafter, has_drafter=theirs.has_drafter)
    by_length = _pairs(ours.by_prompt_length, theirs.by_prompt_length)
    found.prompt_lengths = {name: difference(of_length) for name, of_length in by_length.items()}
    if ours.concurrency == theirs.concurrency and ours.tokens_per_second and theirs.tokens_per_second:
        found.speed_up = ours.tokens_per_second / theirs.tokens_per_second
        timed = [pair for pairs in _pairs(ours.time_by_prompt, theirs.time_by_prompt).values() for pair in pairs]
        found.speed_up_interval = ratio_interval(found.speed_up, timed)
    if _cost_the_same(ours, theirs):
        found.verdict = verdict(found.interval, 0)
    else:
        found.decided_by, found.verdict = "speed_up", verdict(found.speed_up_interval, 1)
    return found


def add_comparison(ours: Results, theirs: Results) -> None:
    """Put the comparison into `ours`. A result with no drafter also stands in for --baseline."""
    ours.against = compare(ours, theirs)
    if not theirs.has_drafter and ours.against.speed_up and not ours.speed_up:
        ours.speed_up, ours.baseline_tokens_per_second = ours.against.speed_up, theirs.tokens_per_second


def verdict(interval: tuple[float, float] | None, no_change: float) -> Verdict:
    if not interval or interval[0] <= no_change <= interval[1]:
        return "unclear"
    return "better" if interval[0] > no_change else "worse"


def _pairs(ours: ByPrompt, theirs: ByPrompt) -> dict[str, list[Pair]]:
    """Return, by dataset, the counts of each prompt that is in both results."""
    pairs: dict[str, list[Pair]] = defaultdict(list)
    for dataset, of_ours in ours.items():
        for prompt, counts in of_ours.items():
            if other := theirs.get(dataset, {}).get(prompt):
                key = (dataset, prompt)
                pairs[dataset].append((AcceptedDrafts(key, *counts), AcceptedDrafts(key, *other)))
    return pairs
