"""The flags and the config with which speculators 0.9.0 trains an EAGLE-3 drafter that SGLang can serve."""

from typing import Any

from pipeline.drafters.eagle3.configs import SPECULATOR_TYPE, SpeculatorsConfig
from pipeline.drafters.interface import FINE_TUNING, Recipe
from pipeline.drafters.target import TargetModel


def recipe_for_new(target: TargetModel, draft_vocab_size: int) -> Recipe:
    """Return the recipe of a new drafter, which overrides two of the trainer's defaults to match SGLang.

    By default the trainer takes the residual after the norm. Unless it is given a config, it also limits attention to
    a window of 2,048 tokens.
    """
    config = _draft_config(target)
    full_attention = [] if config else ["--full-attention-indices", "0"]
    flags = ["--draft-vocab-size", str(draft_vocab_size), *full_attention, "--no-norm-before-residual"]
    return Recipe(SPECULATOR_TYPE, _default_layer_ids(target), flags, config)


def recipe_for_fine_tuning(config: SpeculatorsConfig, target: TargetModel) -> Recipe:
    """Return the recipe that goes on training a drafter with its own layers and its own number of steps."""
    flags = ["--ttt-steps", str(config.steps), *FINE_TUNING]
    return Recipe(SPECULATOR_TYPE, config.layer_ids or _default_layer_ids(target), flags)


def _default_layer_ids(target: TargetModel) -> list[int]:
    """Return the three layers that speculators and SGLang read by default.

    Their rule gives three rising ids only for a model of seven or more layers, so a smaller model gets other ids.
    """
    if not (layers := target.layers):
        return []
    return [2, layers // 2, layers - 3] if layers >= 7 else sorted({1, layers // 2, layers - 1})


def _draft_config(target: TargetModel) -> dict[str, Any] | None:
    """Return a Llama layer in the shape of Kimi's public drafters if the model has multi-head latent attention.

    Without a config, the trainer copies the model's number of attention heads. For Kimi each head would then have the
    size 112, for which FlashInfer has no kernel.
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
