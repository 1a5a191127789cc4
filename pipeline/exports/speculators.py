"""speculators: an Arrow directory in torch format, and token_freq.pt."""

import math
import shlex
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa

from pipeline.exports import torch_file
from pipeline.exports.training_set import Contents, Options
from pipeline.store import views
from pipeline.store.schema import SCHEMA, TRAINING_COLUMNS, Record, to_batch
from pipeline.store.shards import BATCH_ROWS, sha256_of

DATA = "data-00000-of-00001.arrow"
COLUMNS = pa.schema([SCHEMA.field(name) for name in ("id", "prompt_id", "dataset", "turn", *TRAINING_COLUMNS)])
ATTENTION_BLOCK = 128  # the trainer extends its attention mask by whole blocks of this many tokens


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    rows = chain.from_iterable(conversations)
    with (folder / DATA).open("wb") as file, pa.ipc.new_stream(file, COLUMNS) as stream:
        while batch := list(islice(rows, BATCH_ROWS)):
            stream.write_batch(to_batch(batch, COLUMNS))
    views.write_view(folder, views.state_of([DATA], for_torch=True, content=sha256_of(folder / DATA)))
    torch_file.save_plain(folder / "token_freq.pt", contents.vocabulary.frequencies())


def next_step(options: Options, contents: Contents) -> tuple[str, str]:
    length = math.ceil((options.max_length or contents.longest_row) / ATTENTION_BLOCK) * ATTENTION_BLOCK
    command = ["speculators", "train", "--speculator-type", "eagle3", "--verifier-name-or-path", options.target.path]
    if options.target.remote_code:
        command.append("--trust-remote-code")
    command += ["--data-path", str(options.to), "--draft-vocab-size", str(options.draft_vocab_size)]
    command += ["--total-seq-len", str(length)]
    # SGLang serves a drafter with full attention, and has no norm before the residual. The trainer's defaults are a
    # window of 2,048 tokens and that norm.
    command += ["--full-attention-indices", "0", "--no-norm-before-residual"]
    advice = (
        "Next, train with the command below, beside a vLLM server that gives the hidden states. Then "
        "`python -m pipeline.convert CHECKPOINT --to DIR` makes the drafter that SGLang loads (docs/training.md)."
    )
    return advice, shlex.join(command)
