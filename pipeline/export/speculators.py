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
from pipeline.export.card import public_name
from pipeline.export.training_set import Contents, Options
from pipeline.export_files.manifest import ARROW_DATA, CONTEXT_IDS, HiddenStates
from pipeline.store import views
from pipeline.store.schema import SCHEMA, TRAINING_COLUMNS, Record, to_batch
from pipeline.store.shards import BATCH_ROWS, sha256_of

DATA = ARROW_DATA
COLUMNS = pa.schema([SCHEMA.field(name) for name in ("id", "prompt_id", "dataset", "turn", *TRAINING_COLUMNS)])
ATTENTION_BLOCK = 128  # the trainer extends its attention mask by whole blocks of this many tokens
DRAFTER = "drafter"
DRAFT_CONFIG = "draft_config.json"
TRAINER = "speculators==0.9.0"
# By default each rank prefetches 48 batches. For Kimi on eight GPUs, those would take 360 GB of host memory.
LOADER = (2, 2)  # --num-workers and --prefetch-factor
# speculators would ask vLLM for the states of a window alone, which are wrong. But first it reads a row's `messages`
# column as a list, and it stops with an error if that column holds text. So a window's `messages` holds this sentence.
GUARD = "messages"
ONLY_CAPTURE = "This row is a window of a longer row. Store its hidden states with `python -m pipeline.capture`."
WINDOW_COLUMNS = pa.schema([*COLUMNS, (CONTEXT_IDS, pa.list_(pa.int32())), (GUARD, pa.string())])


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    rows: Iterable[Record] = chain.from_iterable(conversations)
    columns = WINDOW_COLUMNS if options.windows else COLUMNS
    if options.windows:
        rows = ({**row, GUARD: ONLY_CAPTURE if len(row[CONTEXT_IDS]) else ""} for row in rows)
    with (folder / DATA).open("wb") as file, pa.ipc.new_stream(file, columns) as stream:
        while batch := list(islice(rows, BATCH_ROWS)):
            stream.write_batch(to_batch(batch, columns))
    state = views.state_of([DATA], for_torch=True, content=sha256_of(folder / DATA))
    views.write_view(folder, state | ({"_format_columns": [*TRAINING_COLUMNS, GUARD]} if options.windows else {}))
    if options.warm_start:
        # token_freq.pt is left out, because the trainer would use it to build a new vocabulary map for the old head.
        options.warm_start.write(folder / DRAFTER)
        return
    if options.draft_vocab_size:
        torch_file.save_plain(folder / "token_freq.pt", contents.vocabulary.frequencies())
    if config := options.recipe.draft_config:
        files.write_json(folder / DRAFT_CONFIG, config)


def hidden_states(options: Options, contents: Contents) -> HiddenStates | None:
    """Return what `capture` must store, or None for another trainer's format or a model whose sizes are not known."""
    hidden_size = options.target.config.get("hidden_size")
    if options.format != "speculators" or not (hidden_size and options.recipe.layer_ids):
        return None
    return HiddenStates(
        model=public_name(options.target.path),
        weight_versions=list(options.weight_versions),
        kind=options.recipe.speculator_type,
        layer_ids=options.recipe.layer_ids,
        hidden_size=hidden_size,
        prefill_tokens=contents.merged_tokens,
        longest_prefill=contents.longest_merged_row,
    )


def next_step(options: Options, contents: Contents) -> tuple[str, list[str]]:
    train = shlex.join(["speculators", "train", *training_flags(options, contents)])
    then = "Then `python -m pipeline.convert CHECKPOINT --to DIR` makes the drafter that SGLang loads."
    if not (states := hidden_states(options, contents)):
        return (
            "The model's config.json was not found, so `capture` cannot tell which layers to store. To use it, export "
            "again with --model PATH. Or add `--on-missing generate` to the command below, and train beside a vLLM "
            f"server. {then}",
            [train],
        )
    size = tqdm.format_sizeof(states.bytes_for(contents.tokens), "B")
    advice = f"Next, store the model's hidden states ({size} on disk), and train with `pip install {TRAINER}`. {then}"
    return advice, [
        shlex.join(["python", "-m", "pipeline.serve", "--model", options.target.path, "--capture", str(options.to)]),
        shlex.join(["python", "-m", "pipeline.capture", str(options.to)]),
        "python -m pipeline.serve --stop",
        train,
    ]


def batch_length(tokens: int) -> int:
    """Return the trainer's --total-seq-len for rows of at most this many tokens."""
    return math.ceil(tokens / ATTENTION_BLOCK) * ATTENTION_BLOCK


def training_flags(options: Options, contents: Contents, loader: tuple[int, int] = LOADER) -> list[str]:
    """Return the flags of `speculators train`."""
    target, recipe = options.target, options.recipe
    length = batch_length(options.max_length or contents.longest_row)
    flags = ["--speculator-type", recipe.speculator_type, "--verifier-name-or-path", target.path]
    if target.needs_remote_code:
        flags.append("--trust-remote-code")
    flags += ["--data-path", str(options.to), "--total-seq-len", str(length), *_file_flags(options), *recipe.flags]
    flags += recipe.batch_flags(math.ceil(length * contents.loss_tokens / contents.tokens))
    flags += ["--on-missing", "raise"]  # By default the trainer skips a row whose states it cannot get.
    flags += ["--num-workers", str(loader[0]), "--prefetch-factor", str(loader[1])]
    return [*flags, "--target-layer-ids", *map(str, recipe.layer_ids)] if recipe.layer_ids else flags


def _file_flags(options: Options) -> list[str]:
    """Return the flags that name the files from which the trainer builds the drafter."""
    if not options.warm_start:
        return ["--draft-config", str(options.to / DRAFT_CONFIG)] if options.recipe.draft_config else []
    drafter = options.to / DRAFTER
    flags = ["--from-pretrained", str(drafter)]
    if options.warm_start.is_reduced:
        flags += ["--d2t-path", str(drafter / "d2t.npy"), "--t2d-path", str(drafter / "t2d.npy")]
    return flags
