"""Forecast the tokens, hours and disk of the whole job from the conversations that have been generated so far.

A plan is in random order, so the conversations that have begun are a fair sample of their dataset. The finished
conversations alone are not, because short replies finish first. The sample therefore includes the unfinished
conversations, whose final lengths are estimated from a log-normal fit.

Hours come from the speed that the latest run measured and saved in OUT. Without that file, they are not known.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import NormalDist

import numpy as np

from pipeline.core.config import Generation
from pipeline.planning.counts import Counts
from pipeline.planning.plan import LINES, planned_ids
from pipeline.store.inventory import Inventory
from pipeline.store.layout import Folder
from pipeline.store.settings import read_settings
from pipeline.store.speed import Speed, read_speed
from pipeline.store.unfinished import read_unfinished

LEAST_SAMPLE = 5  # a dataset with fewer finished conversations gets no forecast
BYTES_PER_TOKEN = 10  # the size that is assumed until the dataset has a shard to measure
MOST_IN_FLIGHT = 8192  # how many conversations beyond the stored and rejected ones may have begun
USUAL_SPREAD = 1.0  # the standard deviation of log lengths, where a sample is too small to show its own
USUAL_SPREAD_WEIGHT = 3  # USUAL_SPREAD counts as much as this many conversations of the sample
ERRORS_IN_RANGE = 2  # standard errors to each side; with skewed lengths, this holds the truth nine times in ten
GUESS_ERROR = 0.3  # the relative error of the tokens that unfinished conversations are expected to add
FIT_STEPS = 50
_NORMAL = NormalDist()


@dataclass(frozen=True)
class Estimate:
    """A value with a range that holds the truth about nine times in ten."""

    expected: float
    low: float
    high: float

    @classmethod
    def around(cls, value: float, standard_error: float) -> "Estimate":
        """Return `value` with a range. The range reaches further up, because a sample tends to miss long replies."""
        factor = math.exp(ERRORS_IN_RANGE * standard_error / value) if value else 1
        return cls(value, value / factor, value * factor)

    @classmethod
    def total(cls, parts: Iterable["Estimate"]) -> "Estimate":
        """Return the sum of the parts. Their errors are independent, so they partly cancel."""
        parts = list(parts)
        expected = sum(part.expected for part in parts)
        below = math.hypot(*(part.expected - part.low for part in parts))
        above = math.hypot(*(part.high - part.expected for part in parts))
        return cls(expected, expected - below, expected + above)

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.expected * factor, self.low * factor, self.high * factor)

    def plus(self, known: float) -> "Estimate":
        return Estimate(self.expected + known, self.low + known, self.high + known)


@dataclass(frozen=True)
class Needs:
    """What one dataset, or the whole job, needs. The figures include the conversations that are already stored."""

    conversations: int
    sampled: int  # conversations that have ended
    unfinished: int  # conversations that have begun but not ended, whose lengths are estimated
    tokens: Estimate  # output tokens that are stored, which are the loss tokens
    loss_share: float
    hours: Estimate | None
    hours_left: Estimate | None
    disk_bytes: Estimate


@dataclass(frozen=True)
class Forecast:
    datasets: dict[str, Needs]
    total: Needs | None
    not_sampled: list[str]  # datasets that the total leaves out, because too few of their conversations have ended
    tokens_per_second: float | None  # the speed that the hours assume


@dataclass(frozen=True)
class _Size:
    """One dataset's forecast, before it is converted to hours and shares."""

    conversations: int
    sampled: int
    unfinished: int
    tokens: Estimate
    stored_tokens: int
    overhead: float  # generated tokens divided by stored tokens
    disk_bytes: Estimate


def forecast(
    out: Path, inventories: Mapping[str, Inventory], counts: Mapping[str, Counts], beyond: Mapping[str, int]
) -> Forecast:
    """Return the forecast. `beyond` counts each dataset's conversations that no run has asked for yet."""
    speed = read_speed(out)
    rate = speed.tokens_per_second if speed else 0
    sizes = {}
    for name, inventory in inventories.items():
        if size := _size_of(Folder(out, name), inventory, counts[name], beyond[name], speed):
            sizes[name] = size
    all_tokens = sum(size.tokens.expected for size in sizes.values())
    return Forecast(
        datasets={name: _needs([size], all_tokens, rate) for name, size in sizes.items()},
        total=_needs(list(sizes.values()), all_tokens, rate) if sizes else None,
        not_sampled=[name for name in beyond if name not in sizes],
        tokens_per_second=rate or None,
    )


def _needs(sizes: Sequence[_Size], all_tokens: float, rate: float) -> Needs:
    tokens = Estimate.total(size.tokens for size in sizes)
    generated = Estimate.total(size.tokens.times(size.overhead) for size in sizes)
    to_generate = Estimate.total(size.tokens.plus(-size.stored_tokens).times(size.overhead) for size in sizes)
    return Needs(
        conversations=sum(size.conversations for size in sizes),
        sampled=sum(size.sampled for size in sizes),
        unfinished=sum(size.unfinished for size in sizes),
        tokens=tokens,
        loss_share=tokens.expected / all_tokens if all_tokens else 0,
        hours=generated.times(1 / rate / 3600) if rate else None,
        hours_left=to_generate.times(1 / rate / 3600) if rate else None,
        disk_bytes=Estimate.total(size.disk_bytes for size in sizes),
    )


def _size_of(folder: Folder, inventory: Inventory, counts: Counts, beyond: int, speed: Speed | None) -> _Size | None:
    """Return one dataset's forecast, or None if too few of its conversations have ended."""
    conversations = counts.planned + beyond
    to_come = conversations - counts.done - counts.rejected
    if to_come and counts.done < LEAST_SAMPLE:
        return None
    tokens, unfinished = Estimate(0, 0, 0), []
    if to_come:
        ended = _ended_lengths(inventory)
        unfinished = _unfinished_lengths(folder, inventory, ended, speed) if counts.pending else []
        kept_share = 1 - counts.rejected / (counts.done + counts.rejected + len(unfinished))
        tokens = _tokens_to_come(folder, counts, list(ended.values()), unfinished, to_come * kept_share)
    tokens = tokens.plus(counts.completion_tokens)
    stored = max(counts.completion_tokens, 1)
    return _Size(
        conversations=conversations,
        sampled=counts.done,
        unfinished=len(unfinished),
        tokens=tokens,
        stored_tokens=counts.completion_tokens,
        overhead=1 + sum(counts.tokens_discarded.values()) / (stored + sum(unfinished)),
        disk_bytes=_disk_bytes(folder, inventory, counts, tokens, conversations),
    )


def _ended_lengths(inventory: Inventory) -> dict[str, int]:
    """Return the output tokens of each finished conversation by id. Shards of format 1 do not record these."""
    lengths: dict[str, int] = {}
    for tally in inventory.tallies:
        lengths.update(zip(tally.prompt_ids, tally.conversation_tokens, strict=False))
    return lengths


def _unfinished_lengths(folder: Folder, inventory: Inventory, ended: dict[str, int], speed: Speed | None) -> list[int]:
    """Return, for each unfinished conversation, the number of output tokens that it is known to have at least."""
    lengths = {key: sum(turn["completion_tokens"] for turn in turns) for key, turns in inventory.unfinished.items()}
    replies = {key: reply for key, reply in read_unfinished(folder).items() if not inventory.settled(key)}
    for key, reply in replies.items():
        lengths[key] = lengths.get(key, 0) + len(reply.output_ids)
    is_in_plan_order = speed and speed.world_size == 1 and not folder.quarantine.exists()
    if is_in_plan_order and not replies:
        for key, least in _overtaken(folder, inventory, ended).items():
            lengths[key] = max(lengths.get(key, 0), least)
    return list(lengths.values())


def _overtaken(folder: Folder, inventory: Inventory, ended: dict[str, int]) -> dict[str, int]:
    """Return a least length for each pending conversation that a later conversation has overtaken.

    A reply that is not streamed leaves nothing in OUT until it ends. But a single rank starts conversations in the
    plan's order, so a pending conversation is at least as long as any later conversation that has ended.
    """
    begun = list(islice(planned_ids(folder.path), len(inventory.done) + len(inventory.rejected) + MOST_IN_FLIGHT))
    longest_later: dict[str, int] = {}  # kept for each sample number, because `samples` may have been raised since
    found = {}
    for key in reversed(begun):
        sample = key.partition(".")[2]
        longest_later[sample] = max(longest_later.get(sample, 0), ended.get(key, 0))
        if longest_later[sample] and not inventory.settled(key):
            found[key] = longest_later[sample]
    return found


def _tokens_to_come(
    folder: Folder, counts: Counts, ended: list[int], unfinished: list[int], to_come: float
) -> Estimate:
    """Estimate the output tokens of the `to_come` conversations that are not stored yet."""
    if len(ended) < counts.done / 2:  # most shards are of format 1, so only the mean length is known
        length = counts.completion_tokens / counts.done
        return Estimate.around(length, math.sqrt(_usual_variance(length) / counts.done)).times(to_come)
    turns = math.ceil(counts.rows / counts.done)
    mean = mean_length(ended, unfinished, longest=max(turns * _max_tokens(folder), *ended))
    # The mean is that of all conversations, so take the tokens of all and subtract those of the finished conversations.
    return mean.times(to_come).plus(mean.expected * len(ended) - sum(ended))


def _max_tokens(folder: Folder) -> int:
    settings = read_settings(folder.out)
    used = settings.datasets.get(folder.name, {}).get("generations", []) if settings else []
    return max((generation["max_tokens"] for generation in used), default=Generation().max_tokens)


def _disk_bytes(folder: Folder, inventory: Inventory, counts: Counts, tokens: Estimate, conversations: int) -> Estimate:
    """Estimate the size of the finished dataset: its plan, and shards that hold prompt ids as well as output ids."""
    prompt_tokens = counts.prompt_tokens * conversations / max(counts.done + counts.rejected, 1)
    plan_bytes = _file_size(folder.path / LINES)
    sealed = inventory.tallies[:-1] if inventory.unsealed else inventory.tallies
    sealed_tokens = sum(tally.prompt_tokens + tally.completion_tokens for tally in sealed)
    per_token = sum(map(_file_size, folder.sealed())) / sealed_tokens if sealed_tokens else BYTES_PER_TOKEN
    return tokens.plus(prompt_tokens).times(per_token).plus(plan_bytes)


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # the shard was quarantined just now, or the dataset has no plan
        return 0


def mean_length(ended: Sequence[int], unfinished: Sequence[int], longest: float) -> Estimate:
    """Estimate the mean final length of a sample of conversations.

    `unfinished` holds the lengths that conversations have so far. No conversation is expected to grow past `longest`.
    """
    mu, sigma = _fit_log_normal(ended, unfinished)
    completed = [_expected_length(so_far, max(longest, so_far), mu, sigma) for so_far in unfinished]
    lengths = np.array([*ended, *completed], float)
    mean = float(lengths.mean())
    squares = float(((lengths - mean) ** 2).sum()) + USUAL_SPREAD_WEIGHT * _usual_variance(mean)
    sampling_error = math.sqrt(squares / (len(lengths) - 1 + USUAL_SPREAD_WEIGHT) / len(lengths))
    guess_error = GUESS_ERROR * (sum(completed) - sum(unfinished)) / len(lengths)
    return Estimate.around(mean, math.hypot(sampling_error, guess_error))


def _usual_variance(mean: float) -> float:
    return mean**2 * math.expm1(USUAL_SPREAD**2)


def _fit_log_normal(ended: Sequence[int], unfinished: Sequence[int]) -> tuple[float, float]:
    """Return the mean and the standard deviation of log lengths, by expectation-maximisation for censored data."""
    exact = np.log(np.maximum(ended, 1))
    bounds = [math.log(max(so_far, 1)) for so_far in unfinished]
    count = len(exact) + len(bounds)
    exact_sum, exact_squares = float(exact.sum()), float((exact**2).sum())
    mu, sigma = (exact_sum + sum(bounds)) / count, USUAL_SPREAD
    for _ in range(FIT_STEPS):
        total, squares = exact_sum, exact_squares
        for bound in bounds:  # add the first two moments of a normal variable that is known to exceed `bound`
            hazard = _hazard((bound - mu) / sigma)
            total += mu + sigma * hazard
            squares += mu**2 + sigma**2 + sigma * (bound + mu) * hazard
        mu = total / count
        deviations = max(squares - count * mu**2, 0) + USUAL_SPREAD_WEIGHT * USUAL_SPREAD**2
        sigma = math.sqrt(deviations / (count + USUAL_SPREAD_WEIGHT))
    return mu, sigma


def _expected_length(so_far: int, longest: float, mu: float, sigma: float) -> float:
    """Return the mean of a log-normal length that is known to exceed `so_far`, and is cut at `longest`."""
    start = (math.log(max(so_far, 1)) - mu) / sigma
    end = (math.log(max(longest, 1)) - mu) / sigma
    if _tail(start) < 1e-9:
        return so_far
    uncut = math.exp(mu + sigma**2 / 2) * (_tail(start - sigma) - _tail(end - sigma))
    return (uncut + longest * _tail(end)) / _tail(start)


def _tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _hazard(z: float) -> float:
    return _NORMAL.pdf(z) / _tail(z) if z < 30 else z
