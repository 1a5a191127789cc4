"""SpecForge's online mode: pre-tokenized JSONL, and the d2t and t2d tensors."""

import shlex
from pathlib import Path

import numpy as np
import orjson

from pipeline.errors import UsageError
from pipeline.exports import torch_file
from pipeline.exports.base import Conversations, Export
from pipeline.store.schema import mask_of

DATA, MAPPING = "train.jsonl", "vocab_mapping.pt"


def write(folder: Path, conversations: Conversations, export: Export) -> None:
    if (size := export.target_vocab_size) is None:
        raise UsageError(
            f"t2d needs the size of the model's vocabulary, and no config.json of {export.model} can be read. Pass "
            "--target-vocab-size with its `vocab_size`."
        )
    with (folder / DATA).open("wb") as file:
        for record in export.cut_rows(conversations):
            row = {
                "id": record["id"],
                "input_ids": record["input_ids"],
                "loss_mask": np.frombuffer(mask_of(record), "u1"),
            }
            file.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
    if len(export.vocabulary.counts) > size:
        highest = len(export.vocabulary.counts) - 1
        raise UsageError(
            f"The data holds token {highest}, so its vocabulary exceeds {size}. Check --target-vocab-size."
        )
    chosen = export.vocabulary.most_common(export.draft_vocab_size)
    tensors = {"d2t": chosen - np.arange(len(chosen)), "t2d": np.isin(np.arange(size), chosen)}
    torch_file.save_tensors(folder / MAPPING, tensors)


def advice(export: Export) -> tuple[str, str]:
    command = [
        *("specforge", "train", "--config", "run.yaml", f"model.target_model_path={export.model}"),
        *(f"model.vocab_mapping_path={export.to / MAPPING}", f"data.prompts_path={export.to / DATA}"),
        f"data.max_length={export.max_length or export.longest}",
    ]
    lead = f"Train with this, where run.yaml is an online run with draft_vocab_size {export.draft_vocab_size}"
    return f"{lead} (docs/training.md):", shlex.join(command)
