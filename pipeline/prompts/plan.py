"""The frozen plan: plan.jsonl holds the prompts in order, and plan.json says what they were drawn from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import orjson
import xxhash

from pipeline import files
from pipeline.config import Dataset
from pipeline.prompts.build import ID_LENGTH
from pipeline.prompts.sources import is_on_hub, local_files
from pipeline.records import Exchange, Prompt, ToolResult

HEADER, LINES = "plan.json", "plan.jsonl"
_ID = slice(len('{"id":"'), len('{"id":"') + ID_LENGTH)
_NO_TOOLS = (b',"tools":null,"one_turn":true}\n', b',"tools":null,"one_turn":false}\n')
_SETTINGS = {"source", "subset", "split", "revision", "format", "column", "turns", "seed", "drop_system"}


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]
    files: list[list[Any]]  # name, size and time of each local file
    size: int
    planned: int  # how many of the lines a run has been asked for
    whole_source: bool
    has_tools: bool
    xxh3: str
    census: dict[str, Any]

    def wanted(self, dataset: Dataset, limit: int | None) -> int:
        return min(self.size, dataset.count or self.size, limit or self.size)


def encode(prompt: Prompt) -> bytes:
    return orjson.dumps(prompt, option=orjson.OPT_APPEND_NEWLINE)


def decode(line: bytes) -> Prompt:
    raw = orjson.loads(line)
    exchanges = tuple(
        Exchange(tuple(exchange["messages"]), tuple(ToolResult(**result) for result in exchange["results"]))
        for exchange in raw["exchanges"]
    )
    return Prompt(raw["id"], exchanges, raw["tools"], raw["one_turn"])


def id_of(line: bytes) -> str:
    return line[_ID].decode(errors="replace")


def planning(folder: Path) -> AbstractContextManager[None]:
    return files.locked(folder / ".plan.lock")


def read_plan(folder: Path) -> Plan | None:
    body = files.read_checked(folder / HEADER)
    return Plan(**{name: body[name] for name in Plan.__dataclass_fields__}) if body else None


def _write_header(folder: Path, plan: Plan) -> None:
    files.write_json(folder / HEADER, files.with_checksum(vars(plan)))


def _stamps(dataset: Dataset) -> list[list[Any]]:
    paths = [] if is_on_hub(dataset) else local_files(dataset)
    return [[ascii(path.name), path.stat().st_size, path.stat().st_mtime_ns] for path in paths]


def current_plan(folder: Path, dataset: Dataset) -> Plan | None:
    """The frozen plan, unless it is damaged, too short or drawn from something else. Its source may be gone."""
    plan = read_plan(folder)
    if not plan or plan.settings != dataset.model_dump(include=_SETTINGS) or _stamps(dataset) not in (plan.files, []):
        return None
    if not (folder / LINES).exists() or not (plan.whole_source or plan.size >= (dataset.count or plan.size + 1)):
        return None
    digest = xxhash.xxh3_64()
    with (folder / LINES).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return plan if digest.hexdigest() == plan.xxh3 else None


def freeze(folder: Path, dataset: Dataset, lines: Iterable[bytes], census: Callable[[], dict[str, Any]]) -> Plan:
    """Call this under `planning`. `census` is asked once the lines have been read."""
    before, stamps = read_plan(folder), _stamps(dataset)
    digest, size, has_tools = xxhash.xxh3_64(), 0, False
    with files.replacing(folder / LINES) as file:
        for line in lines:
            file.write(line)
            digest.update(line)
            size += 1
            has_tools = has_tools or not line.endswith(_NO_TOOLS)
    planned = min(before.planned, size) if before else 0
    settings, whole = dataset.model_dump(include=_SETTINGS), size != dataset.count
    plan = Plan(settings, stamps, size, planned, whole, has_tools, digest.hexdigest(), census())
    _write_header(folder, plan)
    return plan


def ask_for(folder: Path, dataset: Dataset, limit: int | None) -> None:
    """Record how much of the plan counts as planned: the highest --limit so far, up to `count`."""
    with planning(folder):
        if plan := read_plan(folder):
            planned = min(max(plan.planned, plan.wanted(dataset, limit)), plan.wanted(dataset, None))
            if planned != plan.planned:
                _write_header(folder, replace(plan, planned=planned))


def read_lines(folder: Path, count: int) -> Iterator[bytes]:
    if (folder / LINES).exists():
        with (folder / LINES).open("rb", 1 << 20) as file:
            yield from islice(file, count)
