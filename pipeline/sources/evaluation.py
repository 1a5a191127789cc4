"""Read an evaluation set, as `exclude` names it. Every question counts, even if `run` would skip its row."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pipeline.core.config import Dataset, Generation
from pipeline.core.errors import UsageError
from pipeline.sources.census import Census
from pipeline.sources.embedded_markup import without_template
from pipeline.sources.formats import AFTER_QUESTION, BEFORE_QUESTION
from pipeline.sources.loading import source_rows
from pipeline.sources.locating import ALL_FILES, source_files
from pipeline.sources.logs import HISTORY_ELSEWHERE, NOT_A_CHAT
from pipeline.sources.parsing import RowParser
from pipeline.sources.transcript import TOOL_COLUMNS, Unusable, are_messages, is_media, structured, text_of

_NOT_OF_THE_QUESTION = (*HISTORY_ELSEWHERE, *TOOL_COLUMNS)
_MEDIA_PART = re.compile(r"(input_)?(image|audio|video|file|document|inline_?data)", re.I)


def evaluation_texts(source: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each row's place and its user messages. `source` is the absolute path of a file or a folder, or a glob."""
    dataset = Dataset(name="--exclude", base=Path.cwd(), source=source, data_files=ALL_FILES, generation=Generation())
    parser, census = RowParser(dataset), Census()
    for place, raw in parser.with_trees_joined(source_rows(dataset, parser, census, source_files(dataset))):
        try:
            row, _, key, _ = parser.unwrapped(_text_only(raw))
            transcript = without_template(parser.transcript(raw, row, key)[1], set())
        except (Unusable, RecursionError) as error:
            if str(error) == NOT_A_CHAT:
                continue
            raise UsageError(
                f"{source}, {place} cannot be read: {error}. It is a file of --exclude (`exclude:`), so each row "
                f"needs one of the known prompt columns ({', '.join(parser.sought)}). Fix that row, or remove it."
            ) from None
        yield place, [turn.text for turn in transcript.turns if turn.role == "user"]
        if {*BEFORE_QUESTION, *AFTER_QUESTION} & {*transcript.columns} & row.keys():
            yield place, [text_of(row[key])]  # another source may have the question without its passage or options
    if not census.rows:
        raise UsageError(f"{source} has no rows. It is a file of --exclude (`exclude:`), so check the path.")


def _text_only(value: Any) -> Any:
    """Return a row without the media and the other fields for which `run` would skip it."""
    if isinstance(value, dict):
        kept = (key for key in value if not is_media(name := key.strip().lower()) and name not in _NOT_OF_THE_QUESTION)
        return {key: _text_only(value[key]) for key in kept}
    if not isinstance(value, list) and not are_messages(structured(value)):
        return value
    parts = structured(value)  # A part's kind is its `type`, or for Gemini its first key.
    kinds = (part.get("type", next(iter(part), "")) if isinstance(part, dict) else "" for part in parts)
    return [_text_only(part) for part, kind in zip(parts, kinds, strict=True) if not _MEDIA_PART.match(str(kind))]
