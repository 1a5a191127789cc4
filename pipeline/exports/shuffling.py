"""Checked conversations in a seeded order. They wait in a scratch file, and memory holds 16 bytes for each."""

import pickle
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import xxhash

from pipeline.errors import PipelineError
from pipeline.store.layout import Folder
from pipeline.store.schema import Record
from pipeline.store.verify import Inspector
from pipeline.text import command_line


def shuffled(folders: Sequence[Folder], seed: int, scratch: Path) -> Iterator[list[Record]]:
    """The order depends on the prompt ids and the seed alone, so it is the same however the shards fell."""
    keys, offsets = array("Q"), array("Q")
    with tempfile.TemporaryFile(dir=scratch) as spill:
        for folder in folders:
            for turns in _checked(folder):
                keys.append(xxhash.xxh3_64_intdigest(f"{seed} {turns[0]['prompt_id']}".encode()))
                offsets.append(spill.tell())
                pickle.dump(turns, spill)
        for index in np.argsort(keys, kind="stable"):
            spill.seek(offsets[index])
            yield pickle.load(spill)


def _checked(folder: Folder) -> Iterator[list[Record]]:
    inspector = Inspector(folder)
    for path in inspector.paths():
        verdict, conversations = inspector.check_rows(path)
        if verdict.problems:
            raise PipelineError(
                f"{path} is bad ({', '.join(verdict.problems)}), and nothing was exported. Run "
                f"`{command_line('validate', folder.out, '--quarantine')}`, then export again."
            )
        yield from conversations
