"""Turn a measurement into figures: acceptance overall and by group, the speed-up, and what holds the drafter back."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import Any

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.drafters.checkpoint import likely_mistakes
from pipeline.drafters.interface import Checkpoint
from pipeline.drafters.target import read_target_model
from pipeline.measure.acceptance import Acceptance, AcceptedDrafts, acceptance, estimated_acceptance
from pipeline.measure.counters import CountedCompletion, Counters
from pipeline.measure.measurement import MeasuredTurn, Measurement
from pipeline.measure.results import Position, Results

LENGTHS = {
    256: "under 256",
    1024: "256 to 1,023",
    4096: "1,024 to 4,095",
    16384: "4,096 to 16,383",
    32768: "16,384 to 32,767",
    65536: "32,768 to 65,535",
    131072: "65,536 to 131,071",
    float("inf"): "131,072 or more",
}
NEAR_ONE = 1.1  # An untrained drafter scores between 1.00 and this.
MOST_WEAKEST = 3  # how many of the weakest datasets are named
LOW_COVERAGE = 0.95  # A draft vocabulary of 32,000 usually covers 98% or more of the replies' tokens.
# A first draft token that is accepted less often than this share of the trainer's accuracy points to a fault. A sound
# drafter also scores below the trainer's accuracy, because most passes begin at a token that the drafter has missed.
FAR_BELOW = 0.6
Replies = Sequence[tuple[MeasuredTurn, CountedCompletion]]


def summarise(measurement: Measurement) -> Results:
    """Return all the figures of a measurement."""
    replies = [(turn, reply) for turn, reply in _kept(measurement.turns) if reply.counters.verify_passes]
    if not replies:
        raise PipelineError("Nothing to measure: no reply was longer than one token. Raise --max-tokens.")
    most = measurement.setup.draft_tokens
    overall = _acceptance(replies, most)
    datasets = _grouped(((turn.question.dataset, _tally(turn, reply.counters)) for turn, reply in replies), most)
    below = [name for name, found in datasets.items() if found.accept_length < overall.accept_length]
    speed, without = _speed(measurement.turns), _speed(measurement.baseline) if measurement.baseline else None
    results = Results(
        **dict(overall),
        **dict(measurement.setup),
        datasets=datasets,
        prompt_lengths=_by_length(replies, 0, most),
        contexts=_by_length(replies, 0.5, most),
        parts=_grouped((part for turn, reply in replies for part in _parts(turn, reply)), most, estimated_acceptance),
        positions=_positions(replies, measurement.setup.depth),
        left_out=Counter(str(turn.left_out) for turn in measurement.turns if turn.left_out),
        tokens_per_second=speed,
        baseline_tokens_per_second=without,
        speed_up=speed / without if without else None,
        near_one=measurement.setup.has_drafter and overall.accept_length < NEAR_ONE,
        likely_mistakes=likely_mistakes(measurement.setup.algorithm),
        weakest=sorted(below, key=lambda name: datasets[name].accept_length)[:MOST_WEAKEST],
        by_prompt=_by_prompt(replies, _passes_and_drafts),
        by_prompt_length=_by_prompt(replies, _passes_and_drafts, lambda reply: _length_name(reply.prompt_tokens)),
        time_by_prompt=_by_prompt(replies, lambda reply: (reply.seconds, reply.completion_tokens)),
    )
    if checkpoint := measurement.checkpoint:
        tokens = np.concatenate([reply.output_ids for _, reply in replies])
        results.vocabulary_coverage = float(np.isin(tokens, checkpoint.vocabulary).mean()) if len(tokens) else None
        results.likely_mistakes = checkpoint.LIKELY_MISTAKES
        results.causes = dict(_causes(results, replies, checkpoint))
    return results


def reply_records(turns: Sequence[MeasuredTurn]) -> Iterator[dict[str, Any]]:
    """Yield the lines of --write-replies."""
    for turn in turns:
        reply = turn.reply
        yield {
            "id": turn.question.prompt.id,
            "dataset": turn.question.dataset,
            "turn": turn.number,
            "left_out": turn.left_out,
            **dict(reply.counters if reply else Counters()),
            "prompt_ids": reply.prompt_ids.tolist() if reply else [],
            "output_ids": reply.output_ids.tolist() if reply else [],
        }


def _kept(turns: Sequence[MeasuredTurn]) -> Replies:
    return [(turn, turn.reply) for turn in turns if turn.reply and not turn.left_out]


def _tally(turn: MeasuredTurn, counters: Counters) -> AcceptedDrafts:
    return AcceptedDrafts(
        (turn.question.dataset, turn.question.prompt.id), counters.verify_passes, counters.accepted_drafts
    )


def _acceptance(replies: Replies, most: int | None) -> Acceptance:
    return acceptance([_tally(turn, reply.counters) for turn, reply in replies], most)


def _grouped(
    named: Iterable[tuple[str, AcceptedDrafts]],
    most: int | None,
    figure: Callable[[Sequence[AcceptedDrafts], int | None], Acceptance] = acceptance,
) -> dict[str, Acceptance]:
    groups: dict[str, list[AcceptedDrafts]] = defaultdict(list)
    for name, tally in named:
        groups[name].append(tally)
    return {name: figure(tallies, most) for name, tallies in groups.items()}


def _context(reply: CountedCompletion, share: float) -> float:
    """Return the length of the context after this share of the reply has been generated."""
    return reply.prompt_tokens + share * reply.completion_tokens


def _length_name(tokens: float) -> str:
    return next(name for limit, name in LENGTHS.items() if tokens < limit)


def _by_length(replies: Replies, share: float, most: int | None) -> dict[str, Acceptance]:
    """Group the replies by the length of their context at one point, since SGLang counts only whole replies."""
    named = (
        (_length_name(_context(reply, share)), _tally(turn, reply.counters))
        for turn, reply in sorted(replies, key=lambda pair: _context(pair[1], share))
    )
    return _grouped(named, most)


def _parts(turn: MeasuredTurn, reply: CountedCompletion) -> Iterator[tuple[str, AcceptedDrafts]]:
    """Yield the counts of the reply's reasoning and of its answer.

    A sampled answer may end sooner the second time, so its counts are scaled to the length of the first answer.
    """
    if not turn.answer:
        return
    whole, answer = _tally(turn, reply.counters), _tally(turn, turn.answer)
    first_length = reply.completion_tokens - (reply.reasoning_tokens or 0)
    scale = (first_length - 1) / (turn.answer.completion_tokens - 1)  # the prefill gives one token
    passes = max(whole.verify_passes - scale * answer.verify_passes, 1)
    yield "reasoning", AcceptedDrafts(whole.prompt, passes, whole.accepted_drafts - scale * answer.accepted_drafts)
    yield "answer", answer


def _positions(replies: Replies, most: int | None) -> list[Position]:
    """Return how often the first, the second and each later draft token of a verify pass was accepted."""
    histograms = [reply.counters.histogram for _, reply in replies]
    passes = [sum(column) for column in zip_longest(*histograms, [0] * (most or 0), fillvalue=0)]
    at_least = [sum(passes[drafts:]) for drafts in range(len(passes))]
    return [
        Position(accepted=accepted / at_least[0], when_reached=accepted / reached if reached else None)
        for reached, accepted in pairwise(at_least)
        if at_least[0]
    ]


def _passes_and_drafts(reply: CountedCompletion) -> tuple[int, int]:
    return reply.counters.verify_passes, reply.counters.accepted_drafts


def _by_prompt(
    replies: Replies,
    counts_of: Callable[[CountedCompletion], tuple[Any, int]],
    group_of: Callable[[CountedCompletion], str] | None = None,
) -> dict[str, Any]:
    """Return two counts by group and prompt, each summed over the prompt's turns. A group is by default a dataset."""
    sums: dict[str, dict[str, tuple[Any, int]]] = defaultdict(dict)
    for turn, reply in replies:
        group, prompt = sums[group_of(reply) if group_of else turn.question.dataset], turn.question.prompt.id
        before, counts = group.get(prompt, (0, 0)), counts_of(reply)
        group[prompt] = (before[0] + counts[0], before[1] + counts[1])
    return sums


def _speed(turns: Sequence[MeasuredTurn]) -> float:
    """Return the tokens per second of one request.

    The requests' own times are summed. With wall time, the few long replies at the end would decide the figure.
    """
    replies = [reply for _, reply in _kept(turns)]
    return sum(reply.completion_tokens for reply in replies) / sum(reply.seconds for reply in replies)


def _causes(results: Results, replies: Replies, checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """Yield a name and an explanation for each cause of low acceptance that the files or the replies show."""
    training, coverage = results.drafter.training, results.vocabulary_coverage
    yield from checkpoint.faults(read_target_model(results.model_path))
    if coverage is not None and coverage < LOW_COVERAGE:
        yield (
            "vocabulary_coverage",
            f"The drafter's vocabulary has only {coverage:.1%} of the replies' tokens, and it cannot propose the rest. "
            "Fine-tuning keeps the vocabulary, so begin from a drafter with a larger vocabulary, or train a new "
            "drafter on this traffic.",
        )
    if cause := _long_contexts(results, replies, checkpoint):
        yield "long_contexts", cause
    trained_modes = training.export.reasoning if training.export else None
    if trained_modes and (modes := {turn.request.generation.reasoning for turn, _ in replies} - {*trained_modes}):
        yield (
            "thinking_mode",
            f"The drafter was trained only on `reasoning: {trained_modes[0]}`, and these prompts were asked with "
            f"`reasoning: {modes.pop()}`. Generate data in the mode that you serve.",
        )
    first = results.positions[0].accepted if results.positions else None
    # The trainer counts a draft as right if it is the model's best token within the drafter's vocabulary, so its
    # accuracy is scaled by the coverage.
    if first is not None and training.accuracy and first < FAR_BELOW * training.accuracy * (coverage or 1):
        yield (
            "below_validation",
            f"The drafter's first token is accepted {first:.0%} of the time, but was right {training.accuracy:.0%} of "
            "the time in the trainer's validation. Either these prompts are unlike the training set, or SGLang does "
            f"not compute what was trained: check the model, and also {checkpoint.LIKELY_MISTAKES}.",
        )


def _long_contexts(results: Results, replies: Replies, checkpoint: Checkpoint) -> str | None:
    """Return an explanation if replies that are longer than the drafter's training rows have a lower acceptance."""
    export, most = results.drafter.training.export, results.draft_tokens
    limit = export.longest_row if export else checkpoint.context_length
    beyond = [pair for pair in replies if _context(pair[1], 0.5) > limit]
    within = [pair for pair in replies if _context(pair[1], 0.5) <= limit]
    if not beyond:
        return None
    there, rest = _acceptance(beyond, most), _acceptance(within, most).accept_length if within else None
    if rest and (there.interval[1] if there.interval else there.accept_length) >= rest:
        return None
    others = f", against {rest:.2f} for the others" if rest else ""
    return (
        f"{len(beyond):,} of {len(replies):,} replies lie mostly past the {limit:,} tokens that the drafter was "
        f"trained for. Their acceptance length is {there.accept_length:.2f}{others}. Fine-tune the drafter on longer "
        "rows, with a higher --max-length."
    )
