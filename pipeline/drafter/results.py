"""A measurement as figures: acceptance overall and by group, the speed-up, and the weakest datasets."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pipeline.core.errors import PipelineError
from pipeline.drafter.acceptance import Acceptance, Tally, acceptance
from pipeline.drafter.measurement import Measurement, Trial
from pipeline.server.speculation import Counters, Reply

PROMPT_LENGTHS = {
    256: "under 256",
    1024: "256 to 1,023",
    4096: "1,024 to 4,095",
    16384: "4,096 to 16,383",
    float("inf"): "16,384 or more",
}
NEAR_ONE = 1.1  # an untrained drafter scores between 1.00 and this
MOST_WEAKEST = 3


@dataclass(frozen=True)
class Results:
    overall: Acceptance
    datasets: dict[str, Acceptance]
    prompt_lengths: dict[str, Acceptance]
    parts: dict[str, Acceptance]
    left_out: dict[str, int]
    model: str
    draft_tokens: int | None  # the most that an acceptance length can be
    tokens_per_second: float  # of one request, while the others are in flight
    baseline_tokens_per_second: float | None

    @property
    def speed_up(self) -> float | None:
        return self.tokens_per_second / self.baseline_tokens_per_second if self.baseline_tokens_per_second else None

    @property
    def is_near_one(self) -> bool:
        return self.overall.accept_length < NEAR_ONE

    @property
    def weakest(self) -> list[str]:
        """The datasets below the overall figure, the weakest first."""
        lengths = {name: found.accept_length for name, found in self.datasets.items()}
        below = [name for name, length in lengths.items() if length < self.overall.accept_length]
        return sorted(below, key=lambda name: lengths[name])[:MOST_WEAKEST]

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        derived = {"speed_up": self.speed_up, "near_one": self.is_near_one, "weakest": self.weakest}
        return {**fields.pop("overall"), **fields, **derived}


def summarise(measurement: Measurement) -> Results:
    verified = [(trial, reply) for trial, reply in _kept(measurement.trials) if reply.counters.verify_passes]
    if not verified:
        raise PipelineError("Nothing to measure: no reply was longer than one token. Raise --max-tokens.")
    most = measurement.info.steps + 1 if measurement.info.steps else None
    tallies = [_tally(trial, reply.counters) for trial, reply in verified]
    datasets = (trial.question.dataset for trial, _ in verified)
    lengths = (_length_group(reply.completion.prompt_tokens) for _, reply in verified)
    by_length = _grouped(zip(lengths, tallies, strict=True), most)
    return Results(
        overall=acceptance(tallies, most),
        datasets=_grouped(zip(datasets, tallies, strict=True), most),
        prompt_lengths={name: by_length[name] for name in PROMPT_LENGTHS.values() if name in by_length},
        parts=_grouped((part for trial, reply in verified for part in _parts(trial, reply)), most),
        left_out=dict(Counter(str(trial.left_out) for trial in measurement.trials if trial.left_out)),
        model=measurement.info.model,
        draft_tokens=most,
        tokens_per_second=_speed(measurement.trials),
        baseline_tokens_per_second=_speed(measurement.baseline) if measurement.baseline else None,
    )


def reply_records(trials: Sequence[Trial]) -> Iterator[dict[str, Any]]:
    """The lines of --write-replies."""
    for trial in trials:
        completion = trial.reply.completion if trial.reply else None
        yield {
            "id": trial.question.prompt.id,
            "dataset": trial.question.dataset,
            "turn": trial.turn,
            "left_out": trial.left_out,
            **asdict(trial.reply.counters if trial.reply else Counters()),
            "prompt_ids": completion.prompt_ids.tolist() if completion else [],
            "output_ids": completion.output_ids.tolist() if completion else [],
        }


def _kept(trials: Sequence[Trial]) -> list[tuple[Trial, Reply]]:
    return [(trial, trial.reply) for trial in trials if trial.reply and not trial.left_out]


def _tally(trial: Trial, counters: Counters) -> Tally:
    return Tally((trial.question.dataset, trial.question.prompt.id), counters.verify_passes, counters.accepted_drafts)


def _length_group(prompt_tokens: int) -> str:
    return next(name for limit, name in PROMPT_LENGTHS.items() if prompt_tokens < limit)


def _grouped(named: Iterable[tuple[str, Tally]], most: int | None) -> dict[str, Acceptance]:
    groups: dict[str, list[Tally]] = defaultdict(list)
    for name, tally in named:
        groups[name].append(tally)
    return {name: acceptance(tallies, most) for name, tallies in groups.items()}


def _parts(trial: Trial, reply: Reply) -> Iterator[tuple[str, Tally]]:
    """A sampled answer may end sooner the second time, so its counts are scaled to the first answer's length."""
    if not trial.answer:
        return
    completion = reply.completion
    whole, answer = _tally(trial, reply.counters), _tally(trial, trial.answer.counters)
    first_length = completion.completion_tokens - (completion.reasoning_tokens or 0)
    scale = (first_length - 1) / (trial.answer.tokens - 1)  # the prefill gives one token
    passes = max(whole.verify_passes - scale * answer.verify_passes, 1)
    accepted = max(whole.accepted_drafts - scale * answer.accepted_drafts, 0)
    yield "reasoning", Tally(whole.prompt, passes, accepted)
    yield "answer", answer


def _speed(trials: Sequence[Trial]) -> float:
    """Summed over requests, so that the few long replies at the end of a round do not decide it."""
    replies = [reply for _, reply in _kept(trials)]
    return sum(reply.completion.completion_tokens for reply in replies) / sum(reply.seconds for reply in replies)
