"""`--format torchspec`: one Parquet file.

TorchSpec accepts pre-tokenized rows only from a file with typed columns. It would render the rows of JSONL again.
"""

import shlex
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.export.overrides import model_overrides
from pipeline.export.training_set import Contents, Options
from pipeline.store.schema import SCHEMA, TRAINING_COLUMNS, Record, to_batch

DATA = "train.parquet"
COLUMNS = pa.schema([("data_id", pa.string()), *(SCHEMA.field(name) for name in ("dataset", *TRAINING_COLUMNS))])
GROUP_ROWS = 256  # TorchSpec streams the file, one row group at a time


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    rows = ({**record, "data_id": record["id"]} for record in chain.from_iterable(conversations))
    with (folder / DATA).open("wb") as file, pq.ParquetWriter(file, COLUMNS) as writer:
        while group := list(islice(rows, GROUP_ROWS)):
            writer.write_batch(to_batch(group, COLUMNS))


def next_step(options: Options, contents: Contents) -> tuple[str, list[str]]:
    command = ["python", "-m", "torchspec.train_entry", "--config", "run.yaml", *model_overrides(options.target)]
    # TorchSpec refuses token ids while it defers tokenization, as its config for Kimi-K2.5 does. It also refuses a row
    # that is longer than max_seq_length.
    command += [f"dataset.train_data_path={options.to / DATA}", "dataset.defer_tokenization=false"]
    command += [f"training.max_seq_length={options.max_length or contents.longest_row}"]
    advice = "Next, train with the command below, where run.yaml is TorchSpec's config for your model and GPUs."
    return advice, [shlex.join(command)]
