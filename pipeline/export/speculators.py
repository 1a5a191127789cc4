"""speculators: an Arrow directory in torch format, and what the trainer makes its first drafter from."""

import math
import shlex
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from pipeline.core import files
from pipeline.drafters.target import Target
from pipeline.drafters.warm_start import WarmStart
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
# The trainer's defaults, 1e-3 and 20, are for a new drafter. With them a trained one forgets what it knew.
FINE_TUNING = ("--lr", "1e-4", "--epochs", "3")


def write(folder: Path, conversations: Iterable[list[Record]], options: Options, contents: Contents) -> None:
    rows = chain.from_iterable(conversations)
    with (folder / DATA).open("wb") as file, pa.ipc.new_stream(file, COLUMNS) as stream:
        while batch := list(islice(rows, BATCH_ROWS)):
            stream.write_batch(to_batch(batch, COLUMNS))
    views.write_view(folder, views.state_of([DATA], for_torch=True, content=sha256_of(folder / DATA)))
    if options.warm_start:  # and no token_freq.pt, from which the trainer would build a new map for the old head
        options.warm_start.write(folder / DRAFTER)
        return
    torch_file.save_plain(folder / "token_freq.pt", contents.vocabulary.frequencies())
    if config := _draft_config(options.target):
        files.write_json(folder / DRAFT_CONFIG, config)


def next_step(options: Options, contents: Contents) -> tuple[str, str]:
    target, start = options.target, options.warm_start
    length = math.ceil((options.max_length or contents.longest_row) / ATTENTION_BLOCK) * ATTENTION_BLOCK
    command = ["speculators", "train", "--speculator-type", "eagle3", "--verifier-name-or-path", target.path]
    if target.remote_code:
        command.append("--trust-remote-code")
    command += ["--data-path", str(options.to), "--total-seq-len", str(length)]
    command += _fine_tuning_flags(start, options.to / DRAFTER) if start else _new_drafter_flags(options)
    states = "the hidden states"
    if layer_ids := (start and start.layer_ids) or _default_layer_ids(target):
        command += ["--target-layer-ids", *map(str, layer_ids)]
        states += " of the same --target-layer-ids"
        if hidden_size := target.config.get("hidden_size"):  # the last layer's are taken too, in bfloat16
            size = tqdm.format_sizeof(contents.tokens * (len(layer_ids) + 1) * hidden_size * 2, "B")
            states += f" (offline, {size} on disk)"
    advice = (
        f"Next, train with the command below, beside a vLLM server that gives {states}. Then "
        "`python -m pipeline.convert CHECKPOINT --to DIR` makes the drafter that SGLang loads."
    )
    return advice, shlex.join(command)


def _fine_tuning_flags(start: WarmStart, drafter: Path) -> list[str]:
    flags = ["--from-pretrained", str(drafter)]
    if start.is_reduced:
        flags += ["--d2t-path", str(drafter / "d2t.npy"), "--t2d-path", str(drafter / "t2d.npy")]
    return [*flags, "--ttt-steps", str(start.steps), *FINE_TUNING]


def _new_drafter_flags(options: Options) -> list[str]:
    """SGLang serves a drafter with full attention, and has no norm before the residual.

    The trainer's defaults are a window of 2,048 tokens, unless it is given a config, and that norm.
    """
    has_config = _draft_config(options.target)
    shape = ["--draft-config", str(options.to / DRAFT_CONFIG)] if has_config else ["--full-attention-indices", "0"]
    return ["--draft-vocab-size", str(options.draft_vocab_size), *shape, "--no-norm-before-residual"]


def _default_layer_ids(target: Target) -> list[int]:
    """Those of speculators and SGLang. With fewer than seven layers theirs are not three rising ones."""
    if not (layers := target.layers):
        return []
    return [2, layers // 2, layers - 3] if layers >= 7 else sorted({1, layers // 2, layers - 1})


def _draft_config(target: Target) -> dict[str, Any] | None:
    """For a target with MLA, a Llama layer in the shape of Kimi's public drafters.

    The trainer would copy the target's heads. Kimi's then have the size 112, for which FlashInfer has no kernel.
    """
    config = target.config
    if not config.get("kv_lora_rank"):
        return None
    same = ("vocab_size", "hidden_size", "rms_norm_eps", "max_position_embeddings")
    rope = ("rope_theta", "rope_scaling", "rope_parameters")
    heads = min(config.get("num_attention_heads", 64), 64)
    return {
        **{key: config[key] for key in (*same, *rope) if key in config},
        **{"model_type": "llama", "num_hidden_layers": 1, "hidden_act": "silu", "tie_word_embeddings": False},
        **{"head_dim": 128, "num_attention_heads": heads, "num_key_value_heads": heads},
        "intermediate_size": min(config.get("intermediate_size", 12288), 12288),
    }
