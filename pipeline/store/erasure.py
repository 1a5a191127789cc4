"""Read every file of a dataset that can hold a conversation, and erase prompts from those files.

Each file is replaced in one rename, so erasing can be interrupted and repeated. Each line starts with its prompt's id,
so even a half-written line can be erased. A file is rewritten only if nothing else in it would be lost.
"""

import re
from collections.abc import Iterator, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from pipeline.core import files
from pipeline.core.records import conversation_id
from pipeline.store import jsonl, shards, views
from pipeline.store.layout import Folder, has_our_name, is_withheld
from pipeline.store.rejects import RETRIED
from pipeline.store.schema import conversation_of, from_batch, prompt_of
from pipeline.store.shards import finish_sealing, read_seal, seal_path, whole_batches
from pipeline.store.snapshot import read_consistently
from pipeline.store.walk import OpenedShard, open_shard

Entry = tuple[str, dict[str, Any]]  # a conversation's id, with a row, a reject or another line of that conversation

# Matches a prompt's id, either alone or as part of a row's id or a conversation's id.
_PROMPT_ID = re.compile(rb'"(?:prompt_)?id": ?"(?:[^"]{0,400}-)?([0-9a-f]{24})[-."]')


@dataclass
class Sweep:
    found: dict[Path, int] = field(default_factory=dict)  # how many rows or lines of the prompts each file holds
    unreadable: set[Path] = field(default_factory=set)  # damaged files, which may hold more of the prompts


def logs_of(folder: Folder) -> list[Path]:
    """Return every JSONL file of the dataset that can hold a conversation's text or token ids, except the plan."""
    directories = (folder.journals, folder.unfinished, folder.quarantine)
    own = [path for directory in directories for path in files.matching(directory, "[!.]*.jsonl") if has_our_name(path)]
    return [*own, folder.rejects, folder.path / RETRIED]


def shards_of(folder: Folder) -> list[Path]:
    """Return every shard of the dataset, including damaged and quarantined shards."""

    def in_use() -> set[Path]:
        return {*files.matching(folder.shards, "[!.]*.arrow")} - {*folder.replaced_files()}

    paths = {*read_consistently([folder], in_use), *files.matching(folder.quarantine, "[!.]*.arrow")}
    return sorted(path for path in paths if has_our_name(path) or read_seal(path))


def entries_of_log(path: Path) -> Iterator[Entry]:
    """Yield each line that names a prompt. A line that is not valid JSON is given whole, as its `content`."""
    for line in jsonl.lines_of(path):
        if not (named := _PROMPT_ID.search(line)):
            continue
        try:
            entry = orjson.loads(line)
            yield conversation_id(named[1].decode(), entry.get("sample", 0)), entry
        except (ValueError, AttributeError):
            yield from ((one, {"content": line.decode(errors="replace")}) for one in _prompts_in(line))


def entries_of_shard(shard: OpenedShard, unreadable: set[Path]) -> Iterator[Entry]:
    """Yield every row that can be decoded, even a changed one. A shard that may hide more is added to `unreadable`."""
    if (batches := whole_batches(shard.data or b"")) is None:
        unreadable.add(shard.path)
    rows = shard.rows if batches is None else (row for batch in batches for row in from_batch(batch))
    return ((conversation_of(record), record) for record, _ in rows)


def sweep(folder: Folder, prompts: Set[str], erase: bool) -> Sweep:
    """Find these prompts, and with `erase` erase them. To erase, call this under `write_lock` with no writer alive."""
    if erase:
        finish_sealing(folder)
        views.delete_replaced(folder)
    result = Sweep()
    for path in logs_of(folder):
        sweep_log(path, prompts, erase, result)
    for path in shards_of(folder):
        _sweep_shard(folder, path, prompts, erase, result)
    return result


def _prompts_in(line: bytes) -> set[str]:
    """Return the prompt ids in a line. There is exactly one, unless damage has changed an id or joined two lines."""
    return {found.decode() for found in _PROMPT_ID.findall(line)}


def sweep_log(path: Path, prompts: Set[str], erase: bool, result: Sweep) -> None:
    for line in jsonl.lines_of(path):
        if not (named := _prompts_in(line)) and not jsonl.is_torn(line):
            result.unreadable.add(path)
        elif not prompts.isdisjoint(named):
            result.found[path] = result.found.get(path, 0) + 1
    if erase and path in result.found:
        with files.replacing(path) as file:  # the other lines keep their bytes, even a half-written line
            file.writelines(line for line in jsonl.lines_of(path) if prompts.isdisjoint(_prompts_in(line)))


def _sweep_shard(folder: Folder, shard: Path, prompts: Set[str], erase: bool, result: Sweep) -> None:
    seal = read_seal(shard)
    if seal and prompts.isdisjoint(map(prompt_of, seal.tally.prompt_ids)):
        return
    opened = open_shard(folder, shard)
    shard, seal, batches = opened.path, opened.seal, whole_batches(opened.data or b"")
    if batches is None:
        result.unreadable.add(shard)
        return
    kept = [rest for batch in batches if len(rest := _without(batch, prompts))]
    if not (found := sum(map(len, batches)) - sum(map(len, kept))):
        return
    result.found[shard] = found
    if not erase:
        return
    is_in_use = shard.parent == folder.shards
    if not kept:
        if is_in_use:  # no view may list a file that is gone
            seal_path(shard).unlink(missing_ok=True)
            views.refresh(folder.out)
        shard.unlink()
    elif is_in_use and seal and seal.sha256 == shards.sha256_of(shard):
        replacement = shards.next_version(shard, is_withheld(shard.name))
        shards.prepare_batches(replacement, kept[0].schema, kept)
        shards.prepare_seal(replacement, [record for batch in kept for record, _ in from_batch(batch)])
        shards.publish_shard(replacement)
        views.delete_replaced(folder)
    else:  # a damaged or quarantined shard gets no new seal, because a new checksum would hide the damage
        shards.prepare_batches(shard, kept[0].schema, kept)
        files.publish(shard)


def _without(batch: pa.RecordBatch, prompts: Set[str]) -> pa.RecordBatch:
    """Drop the rows of these prompts. Both `id` and `prompt_id` are checked, in case one of them is damaged."""
    rows = zip(batch["prompt_id"].to_pylist(), batch["id"].to_pylist(), strict=True)
    named = ({prompt_id, *_prompts_in(orjson.dumps({"id": row_id}))} for prompt_id, row_id in rows)
    return batch.filter(pa.array(map(prompts.isdisjoint, named), pa.bool_()))
