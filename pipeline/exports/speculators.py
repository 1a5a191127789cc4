"""speculators: an Arrow directory in torch format, and token_freq.pt."""

import shlex
from itertools import islice
from pathlib import Path

import pyarrow as pa

from pipeline.exports import torch_file
from pipeline.exports.base import Conversations, Export
from pipeline.store import views
from pipeline.store.schema import SCHEMA, TRAINING_COLUMNS, to_batch
from pipeline.store.shards import BATCH_ROWS, sha256_of

DATA = "data-00000-of-00001.arrow"
COLUMNS = pa.schema([SCHEMA.field(name) for name in ("id", "prompt_id", "dataset", "turn", *TRAINING_COLUMNS)])


def write(folder: Path, conversations: Conversations, export: Export) -> None:
    rows = export.cut_rows(conversations)
    with (folder / DATA).open("wb") as file, pa.ipc.new_stream(file, COLUMNS) as stream:
        while batch := list(islice(rows, BATCH_ROWS)):
            stream.write_batch(to_batch(batch, COLUMNS))
    views.write_view(folder, views.state_of([DATA], for_torch=True, content=sha256_of(folder / DATA)))
    torch_file.save_plain(folder / "token_freq.pt", export.vocabulary.frequencies())


def advice(export: Export) -> tuple[str, str]:
    command = [
        *("speculators", "train", "--speculator-type", "eagle3", "--verifier-name-or-path", export.model),
        *("--data-path", str(export.to), "--draft-vocab-size", str(export.draft_vocab_size)),
        *("--total-seq-len", str(export.max_length or export.longest)),
    ]
    return "Train with this, beside a vLLM server that gives the hidden states (docs/training.md):", shlex.join(command)
