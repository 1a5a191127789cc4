"""Read an evaluation set, as `exclude` names it."""

from collections.abc import Iterator
from pathlib import Path

from pipeline.core.config import Dataset, Generation
from pipeline.core.errors import UsageError
from pipeline.prompts.census import Census
from pipeline.prompts.loading import read_source
from pipeline.prompts.sources import excluded_source


def evaluation_texts(source: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and its user messages. `source` is the absolute path of a file or a folder, or a glob."""
    dataset = Dataset(name="--exclude", base=Path.cwd(), source=source, generation=Generation())
    try:
        for place, reading in read_source(excluded_source(dataset, source), Census()):
            yield place, [turn.text for turn in reading.transcript.turns if turn.role == "user"]
    except UsageError as error:
        said = str(error).partition(" Name the prompt's column")[0]
        raise UsageError(
            f"{said}\nIt is a file of --exclude (`exclude:`), which needs one of the known prompt columns."
        ) from None
