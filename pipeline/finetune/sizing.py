"""Estimate the memory and the disk that training takes, and choose the settings that fit.

The figures for GPU memory are arithmetic on the drafter's sizes. They have not been compared with a real GPU.
"""

from dataclasses import dataclass

from pipeline.drafters.checkpoint import open_checkpoint
from pipeline.export.training_set import Options
from pipeline.finetune.machine import Machine

LENGTHS = (16384, 8192, 4096, 2048)  # the row lengths to try, the best first
LOADERS = ((2, 2), (1, 2), (1, 1))  # the trainer's --num-workers and --prefetch-factor, the fastest first
USABLE = 0.9  # the share of a GPU's memory and of the free disk that the plan may fill
BYTES_TO_TRAIN = 16  # for each parameter: the weight, its gradient and the optimizer's two moments, in float32
BYTES_TO_SAVE = 6  # for each parameter in a checkpoint: the weight and the two moments, in bfloat16


@dataclass(frozen=True)
class DrafterSize:
    parameters: int  # those that are trained
    frozen: int  # the copies of the model's embedding and head
    saved_embedding: int  # the values of the embedding, if the trainer saves it with the drafter
    bytes_per_draft: int  # what the trainer keeps for the backward pass, for each token that it drafts


@dataclass(frozen=True)
class GpuSettings:
    length: int  # of a row, and of one GPU's batch
    is_sharded: bool  # whether the GPUs divide the weights and the optimizer between them
    memory: int  # the estimate for each GPU
    fits: bool


def drafter_size(options: Options) -> DrafterSize:
    model = options.target.config
    hidden, vocabulary = model["hidden_size"], model["vocab_size"]
    head = hidden * (options.draft_vocab_size or 0)  # a block drafter has no head of its own
    if options.warm_start:
        parameters = open_checkpoint(options.warm_start.folder).parameters
    else:
        config = options.recipe.draft_config or {**model, "num_hidden_layers": 1}
        layer = hidden * (4 * hidden + 3 * (config.get("intermediate_size") or 4 * hidden))
        parameters = config["num_hidden_layers"] * layer + len(options.recipe.layer_ids) * hidden**2 + head
    # Each drafted token keeps three sets of logits, and about 1.5 * parameters / hidden size values of activations.
    # Each value takes two bytes.
    per_draft = 6 * (options.draft_vocab_size or vocabulary) + 3 * max(parameters - head, 0) // hidden
    return DrafterSize(parameters, 3 * hidden * vocabulary, hidden * vocabulary if head else 0, per_draft)


def gpu_settings(options: Options, size: DrafterSize, machine: Machine, ranks: int) -> GpuSettings:
    """Return the longest rows that fit, unsharded if possible. A --max-length from the user is kept."""
    room = USABLE * min((gpu.memory for gpu in machine.gpus[:ranks]), default=float("inf"))
    choices = []
    for length in (options.max_length,) if options.max_length else LENGTHS:
        for shards in sorted({1, ranks}):
            weights = BYTES_TO_TRAIN * size.parameters // shards + 2 * size.frozen
            memory = weights + options.recipe.drafts_in_a_batch(length) * size.bytes_per_draft
            choices.append(GpuSettings(length, shards > 1, memory, memory <= room))
    return next((choice for choice in choices if choice.fits), choices[-1])


def loader_settings(batch_bytes: int, machine: Machine, ranks: int) -> tuple[int, int]:
    """Return the fastest of LOADERS whose prefetched batches take at most half of the host's memory."""
    fitting = (pair for pair in LOADERS if ranks * pair[0] * pair[1] * batch_bytes <= machine.host_memory / 2)
    return next(fitting, LOADERS[-1])


def checkpoint_bytes(size: DrafterSize) -> int:
    """Return the disk for two checkpoints, for the drafter to start from, and for the converted drafter."""
    return (2 * BYTES_TO_SAVE + 2 * 2) * size.parameters + 4 * 2 * size.saved_embedding
