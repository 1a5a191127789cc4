"""The questions that `measure` asks: the prompts of an export's holdout.jsonl, or those of any input file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import orjson

from pipeline.client.request import Request
from pipeline.core.config import Config, Dataset, Generation, with_home
from pipeline.core.errors import UsageError
from pipeline.core.records import Exchange, Prompt
from pipeline.core.sameness import conversation_key
from pipeline.core.text import one_line
from pipeline.export.build import FORMATS
from pipeline.export_files import holdout_file
from pipeline.export_files.manifest import is_export
from pipeline.sources.census import Census
from pipeline.sources.loading import load_prompts
from pipeline.sources.locating import source_files
from pipeline.store.gate import Gate

MOST_STEPS = 16  # at most this many requests of one held-out conversation are sent
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    dataset: str
    prompt: Prompt
    generation: Generation
    key: str  # equal for conversations that count as the same; see core/sameness.py
    export: Path | None = None  # the folder of the holdout.jsonl that the question comes from
    # The later requests of a held-out conversation, by turn. Each is sent on its recorded history.
    later_steps: Mapping[int, Request] = field(default_factory=dict)


def load_questions(
    sources: Sequence[str], config: Config, overrides: Mapping[str, Any], reading: Mapping[str, Any], limit: int | None
) -> list[Question]:
    """Return up to `limit` distinct prompts of each dataset, interleaved so that all datasets meet the same load.

    `overrides` holds the generation keys, and `reading` the dataset keys, that were given on the command line.
    """
    by_dataset: dict[str, dict[str, Question]] = {}
    for source in sources:
        dataset = config.for_input(_holdout_or_input(source)).model_copy(update=reading)
        for question in _held_out(dataset, overrides) or _of_input(dataset):
            chosen = by_dataset.setdefault(question.dataset, {})
            if limit is None or len(chosen) < limit:
                chosen.setdefault(question.prompt.id, question)
    if not by_dataset:
        raise UsageError("Every prompt seems to hold a key or a password, so none was sent. Name other --prompts.")
    rounds = zip_longest(*(chosen.values() for chosen in by_dataset.values()))
    return [question for question in chain.from_iterable(rounds) if question]


def _holdout_or_input(source: str) -> str:
    """Return the holdout file if `source` is an export's folder, and else `source`. Training rows are refused."""
    path = with_home(source)
    if (path / holdout_file.FILE).is_file():
        return str(path / holdout_file.FILE)
    is_data_file = path.name in {exporter.DATA for exporter in FORMATS.values()}
    if is_export(path.parent if is_data_file else path):
        raise UsageError(
            f"--prompts {source} holds an export's training rows and no {holdout_file.FILE}. A drafter scores too "
            "high on the prompts that it was trained on. Name an export that was made with --holdout N, or other "
            "prompts."
        )
    return source


def _held_out(dataset: Dataset, overrides: Mapping[str, Any]) -> list[Question]:
    """Return the questions of a holdout file, or an empty list if the source is another kind of file."""
    questions = []
    for name in source_files(dataset):
        if not (held_out := holdout_file.read(name)):
            return []
        for held in held_out:
            tools = orjson.dumps(held.tools).decode() if held.tools else None
            prompt = Prompt(held.id, (Exchange(tuple(held.messages)),), tools, one_turn=True)
            # The stored key also covers the later user turns, which the line does not show.
            key = held.conversation_key or conversation_key(held.messages)
            generation = held.generation.model_copy(update=overrides)
            later = dict(_later_steps(held, overrides))
            questions.append(Question(held.dataset, prompt, generation, key, Path(name).parent, later))
    return questions


def _later_steps(held: holdout_file.HeldOut, overrides: Mapping[str, Any]) -> Iterator[tuple[int, Request]]:
    """Yield the later requests to replay, with their turns. They are spread evenly, and include the last request."""
    last = len(held.later_steps or ())
    chosen = {round(number * last / (MOST_STEPS - 1)) for number in range(1, MOST_STEPS)} - {0}
    for turn, step in enumerate(held.steps()):
        if turn in chosen:
            generation = step.generation.model_copy(update=overrides)
            tools = orjson.dumps(step.tools).decode() if step.tools else None
            yield turn, Request(step.messages, tools, generation, generation.max_tokens)


def _of_input(dataset: Dataset) -> Iterator[Question]:
    """Yield the prompts of an input file, except those that seem to hold a secret."""
    census, gate, secrets = Census(), Gate(keep_secrets=dataset.keep_secrets), 0
    for prompt in load_prompts(dataset, census):
        if gate.bars_prompt(dataset.name, prompt):
            secrets += 1
            continue
        key = conversation_key([message for exchange in prompt.exchanges for message in exchange.messages])
        yield Question(dataset.name, prompt, dataset.generation_for(prompt.id), key)
    skipped = [f"skipped {secrets:,}: they seem to hold a key or a password"] if secrets else []
    for line in (*census.lines(), *skipped):
        log.warning("%s: %s", one_line(dataset.name), line)
