"""Check and collect the stored conversations that an export may use.

The rows wait in a scratch file, and only a small index stays in memory.
"""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import IO

import xxhash

from pipeline.core.errors import PipelineError
from pipeline.core.records import conversation_id
from pipeline.core.sameness import conversation_key
from pipeline.core.text import command_line, counted, one_line
from pipeline.export.training_set import Contents, LeftOut, Options, trim
from pipeline.planning.superseded import superseded_ids
from pipeline.store.gate import Barred, Gate, messages_of
from pipeline.store.layout import Folder, is_withheld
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
    key: str  # from `conversation_key`
    tokens_digest: int  # a hash of the token ids of all its turns
    turns_with_reasoning: int
    rows: int  # the number of stored rows
    loss_tokens: int  # the tokens in the loss, after long rows are cut
    offset: int  # where its rows start in the scratch file

    @property
    def dataset(self) -> str:
        return self.folder.name


class Corpus:
    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self.held_out: list[Entry] = []  # the conversations that the gate's holdout covers
        self.sorted_shards: set[Path] = set()  # the shards in the views that were seen to hold nothing barred

    def collect(self, folders: Sequence[Folder], gate: Gate, options: Options, contents: Contents) -> list[Entry]:
        """Return the conversations that the gate allows, and count the others in `contents`.

        The folders of one OUT must be next to each other in `folders`.
        """
        gates = {False: gate, True: replace(gate, keep_secrets=True)}
        entries: list[Entry] = []
        for _, of_one_out in groupby(folders, lambda folder: folder.out):
            earlier = {key for entry in entries for key in _duplicate_keys(entry)}
            for folder in of_one_out:
                for entry in self._allowed(folder, gates[folder.name in options.keep_secrets], options, contents):
                    if earlier.intersection(_duplicate_keys(entry)):
                        contents.leave_out(LeftOut.DUPLICATE, entry.dataset, entry.rows)
                    else:
                        entries.append(entry)
        return entries

    def _allowed(self, folder: Folder, gate: Gate, options: Options, contents: Contents) -> Iterator[Entry]:
        superseded = superseded_ids(folder, strict=not options.keep_superseded)
        barred_as_superseded = () if options.keep_superseded else superseded
        for shard, conversations in _checked_shards(folder):
            reasons: set[Barred] = set()
            for turns in conversations:
                bar = gate.bars_rows(turns, barred_as_superseded)
                if bar:
                    reasons.add(bar.reason)
                    contents.leave_out(bar.reason, folder.name, len(turns))
                if not bar:
                    yield self._store(folder, turns, conversation_of(turns[0]) in superseded, options)
                elif bar.reason in (Barred.HELD_OUT, Barred.LIKE_HELD_OUT):
                    self.held_out.append(self._store(folder, turns, conversation_of(turns[0]) in superseded, options))
            if not (gate.keep_secrets or is_withheld(shard.name) or reasons & {Barred.EXCLUDED, Barred.SECRET}):
                self.sorted_shards.add(shard)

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
            key=conversation_key(messages_of(turns)),
            tokens_digest=hash(tuple(xxhash.xxh3_64_intdigest(record["input_ids"]) for record in turns)),
            turns_with_reasoning=sum(record["thinking"] for record in kept),
            rows=len(turns),
            loss_tokens=sum(record["seq_len"] - record["prompt_tokens"] for record in kept),
            offset=offset,
        )


def shuffled(entries: Sequence[Entry], seed: int) -> list[Entry]:
    """Shuffle the conversations. The order depends only on the ids and the seed, and not on the shards.

    The samples of a prompt stay together, since speculators validates on the last tenth of the rows.
    """

    def position(entry: Entry) -> tuple[int, str, int]:
        return xxhash.xxh3_64_intdigest(f"{seed} {entry.prompt_id}".encode()), entry.dataset, entry.sample

    return sorted(entries, key=position)


def without_copies(entries: Iterable[Entry], contents: Contents) -> list[Entry]:
    """Drop each sample that has the same tokens as an earlier sample of its prompt, as greedy decoding gives."""
    kept: dict[tuple[str, str, int], Entry] = {}
    for entry in entries:
        if kept.setdefault((entry.dataset, entry.prompt_id, entry.tokens_digest), entry) is not entry:
            contents.leave_out(LeftOut.COPY, entry.dataset, entry.rows)
    return list(kept.values())


def _checked_shards(folder: Folder) -> Iterator[tuple[Path, list[list[Record]]]]:
    """Yield each shard's path and conversations, or stop the export at the first bad shard."""
    for verdict, conversations in Inspector(folder).walk():
        if verdict.problems:
            raise PipelineError(
                f"{one_line(verdict.path)} is bad ({counted(verdict.problems)}), so nothing was exported. Run "
                f"`{command_line('validate', folder.out, '--quarantine')}`, which says more, then export again."
            )
        yield verdict.path, conversations


def _duplicate_keys(entry: Entry) -> list[tuple[str, str | bool]]:
    """Return the keys by which to recognise the same conversation in another OUT.

    Two conversations are duplicates if they have the same id, and also the same dataset or the same thinking mode.
    """
    identifier = conversation_id(entry.prompt_id, entry.sample)
    return [(identifier, entry.dataset), (identifier, entry.thinking)]
