"""Do a drafter's weights fit its config, and does its head fit its vocabulary map?

SGLang skips a tensor that it does not know, and leaves one that is missing at its initial values. A wrong map makes it
propose the wrong tokens. All of them serve without an error, and only accept fewer drafts.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np

from pipeline.core.errors import PipelineError
from pipeline.drafter.checkpoint import CONFIG, Checkpoint
from pipeline.drafter.configs import Layer, SpeculatorsConfig
from pipeline.drafter.weights import DTYPES, Tensor, read_tensors, weight_files
from pipeline.exports.target import local_folder

Shape = tuple[int, ...]
HEAD = "lm_head.weight"
EMBEDDING = "embed_tokens.weight"
# Copies of the target's weights. SGLang takes the embedding from the target, and needs neither of the others.
TARGET_COPIES = (EMBEDDING, "verifier_lm_head.weight", "verifier_norm.weight")
FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
SHOWN_PROBLEMS = 8
COMPARED = 16  # columns of a head's row, and rows that are looked for in the target's head


def refuse(checkpoint: Checkpoint, problems: Iterable[str]) -> None:
    if found := list(problems):
        shown = "".join(f"\n  {problem}" for problem in found[:SHOWN_PROBLEMS])
        more = f"\n  And {len(found) - SHOWN_PROBLEMS:,} more." if len(found) > SHOWN_PROBLEMS else ""
        raise PipelineError(
            f"The weights in {checkpoint.folder} cannot be served:{shown}{more}\n"
            f"Use a checkpoint whose {CONFIG} and weights belong together. Nothing was written."
        )


def weight_problems(tensors: Mapping[str, Tensor], config: SpeculatorsConfig) -> Iterator[str]:
    expected = _expected_shapes(config)
    for name, shape in expected.items():
        if name not in tensors:
            yield f"{name} is missing."
        elif tensors[name].shape != shape:
            yield f"{name} has the shape {list(tensors[name].shape)}, and the config asks for {list(shape)}."
        elif len(shape) == 1 and not np.isfinite(tensors[name].read()).all():  # NaN reaches every trained weight
            yield f"{name} holds NaN or infinity: the training diverged."
    for name in sorted(tensors.keys() - {*expected, *TARGET_COPIES, "d2t", "t2d"}):
        yield f"{name} has no place in the config, so SGLang would skip it."


def _expected_shapes(config: SpeculatorsConfig) -> dict[str, Shape]:
    """Every weight of SGLang's LlamaForCausalLMEagle3."""
    layer, aux_states = config.transformer_layer_config, len(config.layer_ids) or 3
    hidden, inner = layer.hidden_size, layer.intermediate_size
    queries = layer.head_size * layer.num_attention_heads
    keys = layer.head_size * (layer.num_key_value_heads or layer.num_attention_heads)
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
        "lm_head": (config.draft_vocab_size, hidden),
    }
    if config.norm_before_fc:
        shapes["input_norm"] = (aux_states * hidden,)
    if config.fc_norm:
        shapes.update({f"fc_norm.{index}": (hidden,) for index in range(aux_states)})
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def vocabulary_problems(checkpoint: Checkpoint, target: str | None) -> Iterator[str]:
    """t2d marks the tokens that d2t names, and lm_head has them in order. `target` is the model's folder or Hub id."""
    tensors, target_size = checkpoint.tensors, checkpoint.target_vocab_size
    draft_size = checkpoint.config.draft_vocab_size or target_size
    if "d2t" not in tensors:
        if draft_size != target_size:
            yield f"d2t is missing, so {draft_size:,} draft tokens cannot be mapped to the target's {target_size:,}."
        return
    d2t, ids = tensors["d2t"], checkpoint.vocabulary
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
    elif target_head := _head_of(target):
        yield from _head_problems(checkpoint, target_head)


def _head_of(model: str | None) -> Tensor | None:
    """None where the model's weights are not on this machine, or are quantized. A tied head is the embedding."""
    with suppress(PipelineError, OSError):
        tensors = read_tensors(weight_files(folder)) if (folder := local_folder(model)) else {}
        names = [name for ending in (HEAD, EMBEDDING) for name in sorted(tensors, key=len) if name.endswith(ending)]
        if names and tensors[names[0]].dtype in DTYPES:
            return tensors[names[0]]
    return None


def _head_problems(checkpoint: Checkpoint, target_head: Tensor) -> Iterator[str]:
    """speculators copies the head's rows from the target's head and never trains them, so a row shows its token.

    Other trainers train the head. Its rows then equal none of the target's, and show nothing.
    """
    head, ids = checkpoint.tensors.get(HEAD), checkpoint.vocabulary
    if not head or head.shape != (len(ids), *target_head.shape[1:]) or ids[-1] >= target_head.shape[0]:
        return
    ours, theirs = head.read(np.s_[:, :COMPARED]), target_head.read(np.s_[:, :COMPARED])
    rounding = 2**-7  # of bfloat16
    differs = ~np.isclose(ours, theirs[ids], rounding).all(axis=1)
    for row in np.flatnonzero(differs & ours.any(axis=1))[:COMPARED]:
        if len(tokens := np.flatnonzero(np.isclose(ours[row], theirs, rounding).all(axis=1))):
            yield (
                f"The vocabulary map is not the head's: row {row} of lm_head is the model's row for token "
                f"{tokens[0]}, and d2t calls it token {ids[row]}. To fine-tune a drafter, use `export --from-drafter`."
            )
            return


def serving_warnings(layer: Layer, longest_row: int) -> Iterator[str]:
    """What SGLang serves on some GPUs only, or for short contexts only."""
    if layer.head_size not in FLASHINFER_HEAD_SIZES:
        yield (
            f"The drafter's heads have the size {layer.head_size}, and FlashInfer has kernels only for "
            f"{', '.join(map(str, FLASHINFER_HEAD_SIZES))}. On a GPU it may need --speculative-draft-attention-backend "
            "triton. A new drafter avoids that with a --draft-config that has head_dim 128."
        )
    if layer.max_position_embeddings < longest_row:
        yield (
            f"The drafter has {layer.max_position_embeddings:,} positions, and the job's rows can have {longest_row:,} "
            "tokens. SGLang refuses a longer --context-length, and acceptance collapses past those positions. Raise "
            f"max_position_embeddings in its {CONFIG}, and fine-tune it on long rows."
        )
