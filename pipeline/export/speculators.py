"""`--format speculators`: an Arrow data set in torch format, and the files that the trainer builds a drafter from."""

import math
import shlex
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from pipeline.core import files
from pipeline.export import torch_file
from pipeline.export.training_set import Contents, Options
from pipeline.store import views
from pipeline.store.schema import SCHEMA, TRAINING_COLUMNS, Record, to_batch
from pipeline.store.shards import BATCH_ROWS, sha256_of

DATA = "data-00000-of-00001.arrow"
COLUMNS = pa.schema([SCHEMA.field(name) for name in ("id", "prompt_id", "dataset", "turn", *TRAINING_COLUMNS)])
ATTENTION_BLOCK = 128  # the trainer extends its attention mask by whole blocks of this many tokens
DRAFTER = "drafter"
DRAFT_CONFIG = "draft_config.json"


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    rows = chain.from_iterable(conversations)
    with (folder / DATA).open("wb") as file, pa.ipc.new_stream(file, COLUMNS) as stream:
        while batch := list(islice(rows, BATCH_ROWS)):
            stream.write_batch(to_batch(batch, COLUMNS))
    views.write_view(folder, views.state_of([DATA], for_torch=True, content=sha256_of(folder / DATA)))
    if options.warm_start:
        # token_freq.pt is left out, because the trainer would use it to build a new vocabulary map for the old head.
        options.warm_start.write(folder / DRAFTER)
        return
    if options.draft_vocab_size:
        torch_file.save_plain(folder / "token_freq.pt", contents.vocabulary.frequencies())
    if config := options.recipe.draft_config:
        files.write_json(folder / DRAFT_CONFIG, config)


def next_step(options: Options, contents: Contents) -> tuple[str, str]:
    target, recipe = options.target, options.recipe
    length = math.ceil((options.max_length or contents.longest_row) / ATTENTION_BLOCK) * ATTENTION_BLOCK
    command = ["speculators", "train", "--speculator-type", recipe.speculator_type]
    command += ["--verifier-name-or-path", target.path]
    if target.needs_remote_code:
        command.append("--trust-remote-code")
    command += ["--data-path", str(options.to), "--total-seq-len", str(length), *_file_flags(options), *recipe.flags]
    command += recipe.batch_flags(math.ceil(length * contents.loss_tokens / contents.tokens))
    states = "the hidden states"
    if recipe.layer_ids:
        command += ["--target-layer-ids", *map(str, recipe.layer_ids)]
        states += " of the same --target-layer-ids"
        if hidden_size := target.config.get("hidden_size"):
            # The trainer also stores the last layer's hidden states. Each value takes two bytes.
            size = tqdm.format_sizeof(contents.tokens * (len(recipe.layer_ids) + 1) * hidden_size * 2, "B")
            states += f" (offline, {size} on disk)"
    advice = (
        f"Next, train with the command below, beside a vLLM server that gives {states}. Then "
        "`python -m pipeline.convert CHECKPOINT --to DIR` makes the drafter that SGLang loads."
    )
    return advice, shlex.join(command)


def _file_flags(options: Options) -> list[str]:
    """Return the flags that name the files from which the trainer builds the drafter."""
    if not options.warm_start:
        return ["--draft-config", str(options.to / DRAFT_CONFIG)] if options.recipe.draft_config else []
    drafter = options.to / DRAFTER
    flags = ["--from-pretrained", str(drafter)]
    if options.warm_start.is_reduced:
        flags += ["--d2t-path", str(drafter / "d2t.npy"), "--t2d-path", str(drafter / "t2d.npy")]
    return flags
