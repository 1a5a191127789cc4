"""Do a drafter's weights fit its config?

SGLang skips a tensor that it does not know, and leaves one that is missing at its initial values. Both serve without
an error, and only accept fewer drafts.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveInt

from pipeline.drafter.weights import Tensor

Shape = tuple[int, ...]
# Copies of the target's weights. SGLang takes the embedding from the target, and needs neither of the others.
TARGET_COPIES = ("embed_tokens.weight", "verifier_lm_head.weight", "verifier_norm.weight")


class Layer(BaseModel):
    """The drafter's decoder layer, as a transformers config describes it."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    num_hidden_layers: PositiveInt
    hidden_act: str = "silu"
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = None


def expected_shapes(
    layer: Layer, draft_vocab_size: int, aux_states: int, *, norm_before_fc: bool, fc_norm: bool
) -> dict[str, Shape]:
    """Every weight of SGLang's LlamaForCausalLMEagle3."""
    hidden, inner = layer.hidden_size, layer.intermediate_size
    head = layer.head_dim or hidden // layer.num_attention_heads
    queries = head * layer.num_attention_heads
    keys = head * (layer.num_key_value_heads or layer.num_attention_heads)
    shapes: dict[str, Shape] = {
        "fc": (hidden, aux_states * hidden),
        "layers.0.hidden_norm": (hidden,),
        "layers.0.input_layernorm": (hidden,),
        "layers.0.self_attn.q_proj": (queries, 2 * hidden),  # attention reads the embedding beside the hidden state
        "layers.0.self_attn.k_proj": (keys, 2 * hidden),
        "layers.0.self_attn.v_proj": (keys, 2 * hidden),
        "layers.0.self_attn.o_proj": (hidden, queries),
        "layers.0.post_attention_layernorm": (hidden,),
        "layers.0.mlp.gate_proj": (inner, hidden),
        "layers.0.mlp.up_proj": (inner, hidden),
        "layers.0.mlp.down_proj": (hidden, inner),
        "norm": (hidden,),
        "lm_head": (draft_vocab_size, hidden),
    }
    if norm_before_fc:
        shapes["input_norm"] = (aux_states * hidden,)
    if fc_norm:
        shapes.update({f"fc_norm.{index}": (hidden,) for index in range(aux_states)})
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def weight_problems(tensors: Mapping[str, Tensor], expected: Mapping[str, Shape]) -> Iterator[str]:
    for name, shape in expected.items():
        if name not in tensors:
            yield f"{name} is missing."
        elif tensors[name].shape != shape:
            yield f"{name} has the shape {list(tensors[name].shape)}, and the config asks for {list(shape)}."
        elif len(shape) == 1 and not np.isfinite(tensors[name].read()).all():  # NaN reaches every trained weight
            yield f"{name} holds NaN or infinity: the training diverged."
    for name in sorted(tensors.keys() - {*expected, *TARGET_COPIES, "d2t", "t2d"}):
        yield f"{name} has no place in the config, so SGLang would skip it."


def vocabulary_problems(tensors: Mapping[str, Tensor], draft_size: int, target_size: int) -> Iterator[str]:
    """Draft token i is the target's token i + d2t[i]. t2d marks the same tokens, and lm_head has them in order."""
    if "d2t" not in tensors:
        if draft_size != target_size:
            yield f"d2t is missing, so {draft_size:,} draft tokens cannot be mapped to the target's {target_size:,}."
        return
    d2t = tensors["d2t"]
    if d2t.shape != (draft_size,) or d2t.dtype not in ("I32", "I64"):
        yield f"d2t is {d2t.dtype} of shape {list(d2t.shape)}, and must be {draft_size:,} integers."
        return
    target_ids = d2t.read() + np.arange(draft_size)
    if target_ids.min() < 0 or target_ids.max() >= target_size:
        yield f"d2t points outside the target's {target_size:,} tokens. It must hold offsets, not ids."
    elif (np.diff(target_ids) <= 0).any():
        yield "d2t does not list the target's tokens in rising order, as lm_head does."
    elif "t2d" in tensors and tensors["t2d"].shape != (target_size,):
        yield f"t2d has the shape {list(tensors['t2d'].shape)}, and the target has {target_size:,} tokens."
    elif "t2d" in tensors and not np.array_equal(np.flatnonzero(tensors["t2d"].read()), target_ids):
        yield "d2t and t2d name different tokens."
