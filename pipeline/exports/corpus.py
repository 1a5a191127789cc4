"""Every stored conversation that an export may use, checked. They wait in a scratch file; memory holds an index."""

import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import IO

import orjson
import xxhash

from pipeline.core.errors import PipelineError
from pipeline.core.records import Message, conversation_id
from pipeline.core.text import command_line, counted, one_line
from pipeline.exports.training_set import Contents, LeftOut, Options, trim
from pipeline.planning.plan import excluded_ids
from pipeline.planning.superseded import superseded_ids
from pipeline.store.layout import Folder
from pipeline.store.schema import Record, conversation_of
from pipeline.store.verify import Inspector


@dataclass(frozen=True, slots=True)
class Entry:
    """What is needed to choose and to order one conversation."""

    folder: Folder
    prompt_id: str
    sample: int
    thinking: bool
    is_superseded: bool
    first_prompt: int  # a hash of it
    rows: int  # as stored
    loss_tokens: int  # as it would be exported
    offset: int  # in the scratch file

    @property
    def dataset(self) -> str:
        return self.folder.name


class Corpus:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch

    def collect(self, folders: Sequence[Folder], options: Options, contents: Contents) -> list[Entry]:
        """Take in the folders, which are grouped by OUT. What is left out is counted."""
        excluded: dict[str, set[str]] = defaultdict(set)  # by dataset, from all OUTs
        for folder in folders:
            excluded[folder.name] |= excluded_ids(folder.path)
        entries: list[Entry] = []
        for _, of_one_out in groupby(folders, lambda folder: folder.out):
            earlier = {key for entry in entries for key in _duplicate_keys(entry)}
            for folder in of_one_out:
                superseded = superseded_ids(folder, strict=options.drop_superseded)
                for turns in _checked_conversations(folder):
                    entry = self._store(folder, turns, conversation_of(turns[0]) in superseded, options)
                    if entry.prompt_id in excluded[entry.dataset]:
                        contents.leave_out(LeftOut.EXCLUDED, entry.dataset, entry.rows)
                    elif entry.is_superseded and options.drop_superseded:
                        contents.leave_out(LeftOut.SUPERSEDED, entry.dataset, entry.rows)
                    elif earlier.intersection(_duplicate_keys(entry)):
                        contents.leave_out(LeftOut.DUPLICATE, entry.dataset, entry.rows)
                    else:
                        entries.append(entry)
        return entries

    def load(self, entry: Entry) -> list[Record]:
        self._scratch.seek(entry.offset)
        return pickle.load(self._scratch)

    def _store(self, folder: Folder, turns: list[Record], is_superseded: bool, options: Options) -> Entry:
        offset = self._scratch.tell()
        pickle.dump(turns, self._scratch)
        kept, _ = trim(turns, options)
        first = turns[0]
        return Entry(
            folder=folder,
            prompt_id=first["prompt_id"],
            sample=first["sample"],
            thinking=first["thinking"],
            is_superseded=is_superseded,
            first_prompt=first_prompt_hash(orjson.loads(first["new_messages"])),
            rows=len(turns),
            loss_tokens=sum(record["seq_len"] - record["prompt_tokens"] for record in kept),
            offset=offset,
        )


def shuffled(entries: Sequence[Entry], seed: int) -> list[Entry]:
    """The order depends on the ids and the seed alone, so it is the same however the shards fell.

    The samples of a prompt stay together, since speculators validates on the last tenth of the rows.
    """

    def position(entry: Entry) -> tuple[int, str, int]:
        return xxhash.xxh3_64_intdigest(f"{seed} {entry.prompt_id}".encode()), entry.dataset, entry.sample

    return sorted(entries, key=position)


def _checked_conversations(folder: Folder) -> Iterator[list[Record]]:
    inspector = Inspector(folder)
    for path in inspector.paths():
        verdict, conversations = inspector.check_rows(path)
        if verdict.problems:
            raise PipelineError(
                f"{one_line(verdict.path)} is bad ({counted(verdict.problems)}), so nothing was exported. Run "
                f"`{command_line('validate', folder.out, '--quarantine')}`, which explains it, then export again."
            )
        yield from conversations


def _duplicate_keys(entry: Entry) -> list[tuple[str, str | bool]]:
    """A conversation repeats one of another OUT if it has its id, and also its dataset or its thinking mode."""
    identifier = conversation_id(entry.prompt_id, entry.sample)
    return [(identifier, entry.dataset), (identifier, entry.thinking)]


def first_prompt_hash(messages: Sequence[Message]) -> int:
    """Of what the user says before the first answer. Case, spacing, the system prompt and the tools do not count."""
    opening = takewhile(lambda message: message["role"] != "assistant", messages)
    text = " ".join(message["content"] for message in opening if message["role"] == "user")
    return xxhash.xxh3_64_intdigest(" ".join(text.casefold().split()).encode())
