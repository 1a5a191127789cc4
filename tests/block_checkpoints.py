"""Tiny block drafters in the layouts of speculators 0.9.0 and of z-lab, made without torch."""

import json

import numpy as np
from checkpoints import HIDDEN, ONE_IN_BFLOAT16, VOCABULARY, save_tensors

LAYER = {
    **{"model_type": "qwen3", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 12},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "num_hidden_layers": 2},
    "max_position_embeddings": 262144,
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 64}
KIMI_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096}
KIMI_YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
OWN_KEYS = {
    "dflash": {},
    "dflash2": {"conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 3, "selector_top_k": 5},
    "dspark": {"markov_rank": 3, "markov_head_type": "vanilla", "enable_confidence_head": True},
}
ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}


def weights(kind):
    """Return tensors of which no two are alike."""
    layer = {
        **{"input_layernorm.weight": (8,), "post_attention_layernorm.weight": (8,), "mlp.down_proj.weight": (8, 12)},
        **{"mlp.gate_proj.weight": (12, 8), "mlp.up_proj.weight": (12, 8), "self_attn.q_norm.weight": (4,)},
        **{"self_attn.k_norm.weight": (4,), "self_attn.q_proj.weight": (8, 8), "self_attn.k_proj.weight": (4, 8)},
        **{"self_attn.v_proj.weight": (4, 8), "self_attn.o_proj.weight": (8, 8)},
    }
    shapes = {"fc.weight": (8, 16), "hidden_norm.weight": (8,), "norm.weight": (8,)}
    if kind == "dflash2":
        for part in ("attention_conv", "mlp_conv"):
            layer |= {f"{part}.base_kernel": (2, 2, 8), f"{part}.kernel_projection.weight": (8, 8)}
        shapes |= {f"candidate_selector.{side}_codebook": (20, 3) for side in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = (3, 8)
    if kind == "dspark":
        shapes |= {"markov_head.markov_w1.weight": (20, 3), "markov_head.markov_w2.weight": (20, 3)}
        shapes |= {"confidence_head.proj.weight": (1, 11), "confidence_head.proj.bias": (1,)}
    shapes |= {f"layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    return {name: np.full(shape, ONE_IN_BFLOAT16 + n, "<u2") for n, (name, shape) in enumerate(shapes.items())}


def _write(folder, kind, config, tensors):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    chosen = {**weights(kind), **(tensors or {})}
    save_tensors(folder / "model.safetensors", {name: each for name, each in chosen.items() if each is not None})
    return folder


def write_trained(folder, kind="dflash", layer=None, tensors=None, path="org/model", **keys):
    """Write a checkpoint of speculators. A tensor of None is left out."""
    config = {
        "architectures": [ARCHITECTURES[kind]],
        "speculators_model_type": kind,
        "speculators_config": {"algorithm": kind, "verifier": {"architectures": [], "name_or_path": str(path)}},
        "transformer_layer_config": {**LAYER, **(layer or {})},
        **{"draft_vocab_size": VOCABULARY, "aux_hidden_state_layer_ids": [2, 59], "block_size": 8, "mask_token_id": 19},
        **{"sample_from_anchor": kind == "dspark", "sliding_window_non_causal": False},
        **OWN_KEYS[kind],
        **keys,
    }
    return _write(folder, kind, config, tensors)


def write_served(folder, kind="dflash", block=None, tensors=None, **keys):
    """Write a drafter as z-lab does. `block` changes its dflash_config."""
    config = {
        **LAYER,
        **{"architectures": [ARCHITECTURES[kind]], "block_size": 8, "dtype": "bfloat16"},
        "auto_map": {"AutoModel": "dflash.DFlashDraftModel"},
        "dflash_config": {"target_layer_ids": [1, 58], "mask_token_id": 19, **OWN_KEYS[kind], **(block or {})},
        **(OWN_KEYS[kind] if kind == "dspark" else {}),
        **keys,
    }
    return _write(folder, kind, config, tensors)
