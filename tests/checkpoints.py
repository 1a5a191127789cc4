"""A tiny speculators checkpoint, made without torch. Its config is what speculators 0.9.0 writes, with small sizes."""

import json
import shlex

import numpy as np

HIDDEN, VOCABULARY = 8, 20
DRAFT_TOKENS = np.array([0, 3, 4, 9, 19])
DTYPES = {"bool": "BOOL", "int64": "I64", "uint16": "BF16", "float32": "F32", "int8": "I8"}
ONE_IN_BFLOAT16 = 0x3F80


def ones(*shape):
    return np.full(shape, ONE_IN_BFLOAT16, "<u2")


def weights():
    layer = {
        **dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), ones(HIDDEN)),
        **{"self_attn.q_proj": ones(8, 16), "self_attn.k_proj": ones(4, 16), "self_attn.v_proj": ones(4, 16)},
        **{"self_attn.o_proj": ones(8, 8), "mlp.gate_proj": ones(12, 8), "mlp.up_proj": ones(12, 8)},
        "mlp.down_proj": ones(8, 12),
    }
    return {
        **{f"layers.0.{name}.weight": values for name, values in layer.items()},
        **{"fc.weight": ones(8, 24), "input_norm.weight": ones(24), "norm.weight": ones(8)},
        **{"embed_tokens.weight": ones(VOCABULARY, HIDDEN), "lm_head.weight": ones(len(DRAFT_TOKENS), HIDDEN)},
        **map_of(DRAFT_TOKENS),
    }


def save_tensors(path, tensors):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": DTYPES[values.dtype.name], "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def write_target(folder, **keys):
    """Write a model's config and a head in which no two rows are alike, and return the head."""
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY, "hidden_size": HIDDEN}
    head = ONE_IN_BFLOAT16 + 8 * np.arange(VOCABULARY * HIDDEN, dtype="<u2").reshape(VOCABULARY, HIDDEN)
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 61, **keys}))
    save_tensors(folder / "model.safetensors", {"language_model.lm_head.weight": head})
    return head


def write_served(folder, tensors=None, **keys):
    """Write a drafter as SpecForge does for SGLang: the layer is `midlayer`, with no embedding or input norm."""
    config = {
        **{"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama", "vocab_size": VOCABULARY},
        **{"hidden_size": HIDDEN, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1},
        **{"num_hidden_layers": 1, "draft_vocab_size": len(DRAFT_TOKENS), "rope_theta": 50000.0},
        **{"rope_scaling": {"type": "yarn", "factor": 64.0}, "max_position_embeddings": 262144, **keys},
    }
    chosen = {**weights(), "embed_tokens.weight": None, "input_norm.weight": None, **(tensors or {})}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    named = {name.replace("layers.0", "midlayer"): values for name, values in chosen.items() if values is not None}
    save_tensors(folder / "model.safetensors", named)
    return folder


def attention_of(head_dim):
    """Return the attention weights for another head size."""
    shapes = {"q": (2 * head_dim, 16), "k": (head_dim, 16), "v": (head_dim, 16), "o": (8, 2 * head_dim)}
    return {f"layers.0.self_attn.{name}_proj.weight": ones(*shape) for name, shape in shapes.items()}


def write_mla(folder, tensors=None, **keys):
    """Write a drafter whose layer has multi-head latent attention, as some of Kimi's public drafters do."""
    sizes = {"q_lora_rank": 6, "kv_lora_rank": 5, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3}
    shapes = {
        **{"q_a_proj": (6, 16), "q_a_layernorm": (6,), "q_b_proj": (12, 6), "o_proj": (8, 6)},
        **{"kv_a_proj_with_mqa": (7, 16), "kv_a_layernorm": (5,), "kv_b_proj": (14, 5)},
    }
    attention = {f"layers.0.self_attn.{name}.weight": ones(*shape) for name, shape in shapes.items()}
    chosen = {**dict.fromkeys(attention_of(4)), **attention, **(tensors or {})}
    return write_served(folder, chosen, architectures=["Eagle3DeepseekV2ForCausalLM"], **sizes, **keys)


def trained_with(checkpoint, *flags):
    """Leave the training command beside the weights, as speculators does."""
    (checkpoint / "train_command.txt").write_text(shlex.join(["speculators", "train", *map(str, flags)]))
    return checkpoint


def map_of(tokens):
    tokens = np.array(tokens)
    return {"d2t": tokens - np.arange(len(tokens)), "t2d": np.isin(np.arange(VOCABULARY), tokens)}


def write_checkpoint(folder, layer=None, tensors=None, target="LlamaForCausalLM", path="org/model", **keys):
    """Write a checkpoint. `layer`, `tensors` and `keys` override the defaults, and a tensor of None is left out."""
    config = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": [target], "name_or_path": str(path)},
        },
        "transformer_layer_config": {
            **{"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 12},
            **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4, "num_hidden_layers": 1},
            **{"hidden_act": "silu", "rope_parameters": {"rope_theta": 50000, "rope_type": "default"}},
            **{"layer_types": ["full_attention"], "sliding_window": 2048, "use_sliding_window": False},
            "max_position_embeddings": 262144,
            **(layer or {}),
        },
        **{"draft_vocab_size": len(DRAFT_TOKENS), "eagle_aux_hidden_state_layer_ids": [2, 30, 58]},
        **{"norm_before_residual": False, "norm_before_fc": True, "fc_norm": False, "norm_output": True},
        **{"embed_requires_grad": False, "target_hidden_size": None},
        **keys,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    chosen = {name: values for name, values in {**weights(), **(tensors or {})}.items() if values is not None}
    save_tensors(folder / "model.safetensors", chosen)
    return folder
