"""What `measure` asks: the prompts of an export's holdout.jsonl, or those of any input file."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import orjson

from pipeline.core.config import Config, Dataset, Generation
from pipeline.core.records import Exchange, Prompt
from pipeline.core.text import one_line
from pipeline.exports import holdout
from pipeline.prompts.loading import Census, load_prompts
from pipeline.prompts.sources import source_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    dataset: str
    prompt: Prompt
    generation: Generation


def load_questions(
    sources: Sequence[str], config: Config, overrides: Mapping[str, Any], reading: Mapping[str, Any], limit: int | None
) -> list[Question]:
    """Up to `limit` distinct prompts of each dataset, interleaved so that all datasets meet the same load.

    `overrides` are generation keys, and `reading` dataset keys, from the command line.
    """
    by_dataset: dict[str, dict[str, Question]] = {}
    for source in sources:
        in_export = Path(source).expanduser() / holdout.FILE
        dataset = config.for_input(str(in_export) if in_export.is_file() else source).model_copy(update=reading)
        for question in _held_out(dataset, overrides) or _of_input(dataset):
            chosen = by_dataset.setdefault(question.dataset, {})
            if limit is None or len(chosen) < limit:
                chosen.setdefault(question.prompt.id, question)
    rounds = zip_longest(*(chosen.values() for chosen in by_dataset.values()))
    return [question for question in chain.from_iterable(rounds) if question]


def _held_out(dataset: Dataset, overrides: Mapping[str, Any]) -> list[Question]:
    """Empty where the source is not a holdout file."""
    questions = []
    for name in source_files(dataset):
        if not (held_out := holdout.read(name)):
            return []
        for held in held_out:
            tools = orjson.dumps(held.tools).decode() if held.tools else None
            prompt = Prompt(held.id, (Exchange(tuple(held.messages)),), tools, one_turn=True)
            questions.append(Question(held.dataset, prompt, held.generation.model_copy(update=overrides)))
    return questions


def _of_input(dataset: Dataset) -> Iterator[Question]:
    census = Census()
    for prompt in load_prompts(dataset, census):
        yield Question(dataset.name, prompt, dataset.generation_for(prompt.id))
    for line in census.lines():
        log.warning("%s: %s", one_line(dataset.name), line)
