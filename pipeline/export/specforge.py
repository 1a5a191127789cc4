"""`--format specforge`: pre-tokenized JSONL for SpecForge's online mode, and the draft vocabulary's map."""

import shlex
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

import numpy as np
import orjson

from pipeline.export import torch_file
from pipeline.export.overrides import model_overrides
from pipeline.export.training_set import Contents, Options
from pipeline.store.schema import Record, mask_of

DATA = "train.jsonl"
MAPPING = "vocab_mapping.pt"


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    with (folder / DATA).open("wb") as file:
        for record in chain.from_iterable(conversations):
            mask = np.frombuffer(mask_of(record), np.uint8)
            row = {"id": record["id"], "input_ids": record["input_ids"], "loss_mask": mask}
            file.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
    assert options.target_vocab_size and options.draft_vocab_size, "the command refuses this format without them"
    draft_ids = contents.vocabulary.most_common(options.draft_vocab_size)
    d2t = draft_ids - np.arange(len(draft_ids))  # draft id + d2t[draft id] = target id
    t2d = np.isin(np.arange(options.target_vocab_size), draft_ids)
    torch_file.save_tensors(folder / MAPPING, {"d2t": d2t, "t2d": t2d})


def next_step(options: Options, contents: Contents) -> tuple[str, list[str]]:
    command = ["specforge", "train", "--config", "run.yaml", *model_overrides(options.target)]
    command += [f"model.vocab_mapping_path={options.to / MAPPING}", f"data.prompts_path={options.to / DATA}"]
    command += [f"data.max_length={options.max_length or contents.longest_row}"]
    advice = (
        "Next, train with the command below, where run.yaml is an online run with draft_vocab_size "
        f"{options.draft_vocab_size}. Then `specforge export --to sglang` writes the drafter, and "
        "`python -m pipeline.convert CHECKPOINT --to DIR` checks it for SGLang."
    )
    return advice, [shlex.join(command)]
