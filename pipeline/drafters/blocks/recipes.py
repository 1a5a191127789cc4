"""The flags and the config with which speculators 0.9.0 trains a block drafter that SGLang can serve."""

from dataclasses import dataclass
from math import ceil
from typing import Any

from pipeline.drafters.blocks.configs import FULL, SHARED_ROPE_TYPES, BlockConfig, evenly_spaced_layers
from pipeline.drafters.interface import FINE_TUNING, Recipe
from pipeline.drafters.target import TargetModel

USUAL_LAYERS = 5  # z-lab's drafters for most models have this many layers, and read as many layers of the model
KIMI_LAYERS = 6
# The trainer holds three tensors with a value for each token of each block and each token of the vocabulary: the
# drafter's logits, their gradient and the model's logits. With this many values, each takes 8.6 GB in bfloat16.
MOST_LOGITS = 2**32
ASSUMED_VOCABULARY = 262144  # for a model whose config.json cannot be read
_SHARED_ROPE_KEYS = (
    *("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
)


@dataclass(frozen=True, kw_only=True)
class BlockRecipe(Recipe):
    block_size: int
    drafts: int  # how many tokens one block proposes
    vocab_size: int

    def batch_flags(self, loss_tokens: int) -> list[str]:
        """Return --max-anchors, which is the number of blocks that the trainer starts in a batch.

        The trainer starts each block at a random loss token, and learns only from the tokens in those blocks. Its
        default of 512 is 3% of a batch of 16,384 tokens. Here a block starts at every loss token if the logits fit in
        memory. If they do not, there are still enough blocks to predict as many tokens as the batch has in its loss.
        """
        return ["--max-anchors", str(self._anchors(loss_tokens))]

    def drafts_in_a_batch(self, length: int) -> int:
        return self._anchors(length) * self.block_size

    def _anchors(self, loss_tokens: int) -> int:
        fitting = MOST_LOGITS // (self.block_size * self.vocab_size)
        return max(min(loss_tokens, fitting), ceil(loss_tokens / self.drafts))


def recipe_for_new(speculator_type: str, target: TargetModel, block_size: int, drafts: int) -> Recipe:
    """Return the recipe of a new drafter. Every layer has full attention, as in the public drafters."""
    flags = ["--block-size", str(block_size)]
    mask_token = target.family and target.family.mask_token_id
    if mask_token and mask_token < (target.vocab_size or 0):  # otherwise the trainer picks a token from the tokenizer
        flags += ["--mask-token-id", str(mask_token)]
    config = _draft_config(target)
    if not config:
        flags += ["--num-layers", str(USUAL_LAYERS), "--full-attention-indices", *map(str, range(USUAL_LAYERS))]
    layer_ids = _layer_ids(target.layers, config["num_hidden_layers"]) if config and target.layers else []
    vocab_size = target.vocab_size or ASSUMED_VOCABULARY
    return BlockRecipe(
        speculator_type, layer_ids, flags, config, block_size=block_size, drafts=drafts, vocab_size=vocab_size
    )


def recipe_for_fine_tuning(speculator_type: str, config: BlockConfig) -> Recipe:
    """Return the recipe that goes on training a drafter. The trainer takes the block's settings from its config."""
    sizes = {"block_size": config.block_size, "drafts": config.drafts, "vocab_size": config.layer.vocab_size}
    return BlockRecipe(speculator_type, config.layer_ids, [*FINE_TUNING], None, **sizes)


def _layer_ids(target_layers: int, count: int) -> list[int]:
    """Return the target layers. A model that is too shallow for the usual rule has all its inner layers read."""
    ids = evenly_spaced_layers(target_layers, count)
    return ids if ids == sorted(set(ids)) and ids[-1] < target_layers else list(range(1, target_layers))


def _draft_config(target: TargetModel) -> dict[str, Any] | None:
    """Return the config of the drafter's Qwen3 layers, or None if the model's sizes are not known.

    The layers have the sizes of the model's. A model with multi-head latent attention has no ordinary attention heads
    to copy, so its drafter gets the shape of Kimi's public drafters.
    """
    config = target.config
    if not (target.layers and config.keys() >= {"vocab_size", "hidden_size", "num_attention_heads"}):
        return None
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    key_heads, head_size = config.get("num_key_value_heads") or heads, config.get("head_dim") or hidden // heads
    layers = USUAL_LAYERS
    if config.get("kv_lora_rank") or head_size > 256:
        layers, heads, head_size = KIMI_LAYERS, min(heads, 64), 128
        key_heads = 8 if heads % 8 == 0 else heads
    layers = min(layers, max(target.layers // 2, 1))
    # A mixture of experts may state only the size of one expert, which is too small for a dense layer.
    dense = config.get("intermediate_size")
    return {
        **{key: config[key] for key in ("vocab_size", "hidden_size", "rms_norm_eps") if key in config},
        **{"model_type": "qwen3", "hidden_act": "silu", "tie_word_embeddings": False},
        **{"num_hidden_layers": layers, "layer_types": [FULL] * layers},
        **{"head_dim": head_size, "num_attention_heads": heads, "num_key_value_heads": key_heads},
        "intermediate_size": dense if isinstance(dense, int) and dense > hidden else 3 * hidden,
        "max_position_embeddings": target.context_length or 32768,
        "rope_parameters": _rope(target),
    }


def _rope(target: TargetModel) -> dict[str, Any]:
    """Return the model's RoPE settings, without those that SGLang and speculators would read differently."""
    rope = target.config.get("rope_parameters") or target.config.get("rope_scaling") or {}
    rope = rope.get(FULL) or rope  # some models have separate settings for each type of layer
    plain = {"rope_type": "default", "rope_theta": rope.get("rope_theta") or target.config.get("rope_theta", 10000.0)}
    if (rope_type := rope.get("rope_type", rope.get("type"))) not in SHARED_ROPE_TYPES:
        return plain
    # A value of 0 means "absent" to transformers and not to SGLang, but False is a real value of `truncate`.
    kept = {key: rope[key] for key in _SHARED_ROPE_KEYS if rope.get(key) or rope.get(key) is False}
    return {**plain, **kept, "rope_type": rope_type}
