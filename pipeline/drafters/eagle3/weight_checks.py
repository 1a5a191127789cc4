"""Check that an EAGLE-3 drafter's weights fit its config, and that its head fits its vocabulary map.

With a wrong map, SGLang proposes the wrong tokens. The only sign is that fewer drafts are accepted.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from pipeline.drafters.eagle3.configs import SglangConfig
from pipeline.drafters.target import TargetModel
from pipeline.drafters.weights import TARGET_COPIES, Shape, Tensor, shape_problems

HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
MAP = ("d2t", "t2d")
_MLA_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
COMPARED = 16  # how many columns of the head are compared with the model's head, and how many rows are looked up there


def weight_problems(tensors: Mapping[str, Tensor], config: SglangConfig) -> Iterator[str]:
    """Yield a sentence for each tensor that is missing, unknown, of the wrong shape or not finite."""
    ignored = {*TARGET_COPIES, *MAP, HEAD}
    if not _attention_shapes(config, 1):  # a config that leaves MLA's sizes to their defaults tells us no shapes
        ignored |= {name for name in tensors if ".self_attn." in name}
    return shape_problems(tensors, _expected_shapes(config), ignored)


def _expected_shapes(config: SglangConfig) -> dict[str, Shape]:
    """Return the shape of every weight that SGLang takes from the drafter's files."""
    hidden, inner = config.hidden_size, config.intermediate_size
    state, states = config.target_hidden_size or hidden, len(config.layer_ids) or 3
    shapes: dict[str, Shape] = {"fc": (hidden, states * state), "norm": (hidden,)}
    for index in range(config.num_hidden_layers):
        # The first layer's attention reads the token's embedding beside the hidden state.
        attention = _attention_shapes(config, 2 * hidden if index == 0 else hidden)
        layer = {
            **dict.fromkeys(("hidden_norm", "input_layernorm", "post_attention_layernorm"), (hidden,)),
            **{f"self_attn.{name}": shape for name, shape in attention.items()},
            **{"mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner)},
        }
        shapes.update({f"layers.{index}.{name}": shape for name, shape in layer.items()})
    if config.draft_vocab_size:  # without this key, SGLang uses the model's head
        shapes["lm_head"] = (config.draft_vocab_size, hidden)
    if config.has_input_norm and not config.has_mla:  # SGLang's MLA drafter has no such norm
        shapes["input_norm"] = (states * state,)
    if config.has_fc_norm:
        shapes.update({f"fc_norm.{index}": (state,) for index in range(states)})
    bias: dict[str, Shape] = {"fc.bias": (hidden,)} if config.extra.get("bias") else {}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | bias


def _attention_shapes(config: SglangConfig, inputs: int) -> dict[str, Shape]:
    heads, hidden = config.num_attention_heads, config.hidden_size
    if not config.has_mla:
        queries, keys = config.head_size * heads, config.head_size * (config.num_key_value_heads or heads)
        projections = {"q_proj": (queries, inputs), "k_proj": (keys, inputs), "v_proj": (keys, inputs)}
        return {**projections, "o_proj": (hidden, queries)}
    if not all(isinstance(config.extra.get(key), int) for key in _MLA_SIZES):
        return {}
    query_rank, key_rank, plain, rotary, value = (config.extra[key] for key in _MLA_SIZES)
    return {
        "q_a_proj": (query_rank, inputs),
        "q_a_layernorm": (query_rank,),
        "q_b_proj": (heads * (plain + rotary), query_rank),
        "kv_a_proj_with_mqa": (key_rank + rotary, inputs),
        "kv_a_layernorm": (key_rank,),
        "kv_b_proj": (heads * (plain + value), key_rank),
        "o_proj": (hidden, heads * value),
    }


def mapped_tokens(d2t: Tensor) -> NDArray[np.int64]:
    """Return the model's token id for each row of the drafter's head. Row i stands for the token i + d2t[i]."""
    offsets = d2t.read().ravel().astype(np.int64)
    return offsets + np.arange(len(offsets))


def vocabulary_problems(tensors: Mapping[str, Tensor], config: SglangConfig, target: TargetModel) -> Iterator[str]:
    """Yield a sentence unless d2t, t2d and the rows of the head all name the same tokens in the same order."""
    target_size = config.vocab_size
    draft_size = config.draft_vocab_size or target_size
    if "d2t" not in tensors:
        if draft_size != target_size:
            yield f"d2t is missing, so {draft_size:,} draft tokens cannot be mapped to the target's {target_size:,}."
        return
    d2t, ids = tensors["d2t"], mapped_tokens(tensors["d2t"])
    if d2t.shape != (draft_size,) or d2t.dtype not in ("I32", "I64"):
        yield f"d2t is {d2t.dtype} of shape {list(d2t.shape)}, and must be {draft_size:,} integers."
    elif ids.min() < 0 or ids.max() >= target_size:
        yield f"d2t points outside the target's {target_size:,} tokens. It must hold offsets, not ids."
    elif (np.diff(ids) <= 0).any():
        yield "d2t does not list the target's tokens in rising order, as lm_head does."
    elif "t2d" in tensors and tensors["t2d"].shape != (target_size,):
        yield f"t2d has the shape {list(tensors['t2d'].shape)}, and the target has {target_size:,} tokens."
    elif "t2d" in tensors and not np.array_equal(np.flatnonzero(tensors["t2d"].read()), ids):
        yield "d2t and t2d name different tokens."
    elif HEAD in tensors and (target_head := target.head()):
        yield from _head_problems(tensors[HEAD], ids, target_head)


def _head_problems(head: Tensor, ids: NDArray[np.int64], target_head: Tensor) -> Iterator[str]:
    """Yield a sentence if a row of the head is the model's row for another token than the map says.

    speculators copies the head's rows from the model's head and never trains them, so each row shows which token it
    stands for. Other trainers do train the head. Its rows then match none of the model's, and nothing is reported.
    """
    if head.shape != (len(ids), *target_head.shape[1:]) or ids[-1] >= target_head.shape[0]:
        return
    ours, theirs = head.read(COMPARED), target_head.read(COMPARED)
    rounding = 2**-7  # the relative precision of bfloat16
    differs = ~np.isclose(ours, theirs[ids], rounding).all(axis=1)
    for row in np.flatnonzero(differs & ours.any(axis=1))[:COMPARED]:
        if len(tokens := np.flatnonzero(np.isclose(ours[row], theirs, rounding).all(axis=1))):
            yield (
                f"The vocabulary map is not the head's: row {row} of lm_head is the model's row for token "
                f"{tokens[0]}, and d2t calls it token {ids[row]}. To fine-tune a drafter, use `export --from-drafter`."
            )
            return
