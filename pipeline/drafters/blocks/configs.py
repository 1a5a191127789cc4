"""A block drafter's config.json in its two layouts, and the translation from each layout to the other.

speculators 0.9.0 writes one layout. SGLang 0.5.23 reads the other, which z-lab introduced and SpecForge writes too. The
tensors have the same names in both. The two layouts differ in two conventions:

- A target layer's id means the layer's input to speculators, and its output to SGLang. So SGLang's ids are lower by 1.
- A layer with full attention sees its whole block, and a layer with a sliding window sees only the earlier tokens of
  its block. `sliding_window_non_causal` in speculators lets the sliding layers see the whole block too. `is_causal` in
  SGLang sets every layer, so only its value false has a counterpart.
"""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from pipeline.drafters import yarn
from pipeline.drafters.config_parts import Layer, Speculation
from pipeline.drafters.notes import Notes

FULL, SLIDING = "full_attention", "sliding_attention"
LARGEST_BLOCK = 1024
# The types of RoPE that SGLang and transformers compute in the same way.
SHARED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
# Settings that SGLang obeys and speculators ignores, each with the values that change nothing.
_SGLANG_ONLY: dict[str, tuple[Any, ...]] = {
    "use_gemma_norm": (False,),
    "rope_is_neox_style": (True,),
    "is_neox_style": (True,),
    "partial_rotary_factor": (1,),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "output_multiplier": (1,),
    "final_logit_softcapping": (0,),
    "projector_type": ("dspark",),  # SpecForge gives every DSpark drafter this value
    "conv_kernel_size": (0,),
}
_SGLANG_ONLY_ROPE = ("rope_dim", "mrope_section", "partial_rotary_factor", "extrapolation_factor")


class BlockConfig(BaseModel):
    """speculators' layout, with the defaults of its config class. A kind adds its own keys in a subclass."""

    transformer_layer_config: Layer
    speculators_config: Speculation = Speculation()
    draft_vocab_size: PositiveInt = 32000
    target_hidden_size: PositiveInt | None = None
    aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    block_size: PositiveInt = Field(default=8, le=LARGEST_BLOCK)  # the anchor token, and the mask tokens after it
    mask_token_id: NonNegativeInt | None = None
    sample_from_anchor: bool = False  # whether the anchor's position also drafts a token
    sliding_window_non_causal: bool = False

    @property
    def layer(self) -> Layer:
        return self.transformer_layer_config

    @property
    def layer_ids(self) -> list[int]:
        """Return the target layers. The list is empty if the config leaves the choice to SGLang."""
        return self.aux_hidden_state_layer_ids or []

    @property
    def drafts(self) -> int:
        """Return how many tokens one block proposes."""
        return self.block_size if self.sample_from_anchor else self.block_size - 1

    @classmethod
    def own_keys(cls) -> list[str]:
        """Return the keys that the kind has added."""
        return [key for key in cls.model_fields if key not in BlockConfig.model_fields]


class ServedConfig(Layer):
    """SGLang's layout. The layers' keys are at the top level, and the block's keys are there or in `dflash_config`."""

    architectures: list[str]
    dflash_config: dict[str, Any] | None = None
    dspark_config: dict[str, Any] | None = None
    is_causal: bool | None = None
    eagle3_pipeline: Notes = Notes()

    def setting(self, key: str, default: Any = None) -> Any:
        """Return a key of the block from the first place in which SGLang looks for it."""
        places = (self.dspark_config or {}, self.dflash_config or {}, self.extra)
        return next((place[key] for place in places if place.get(key) is not None), default)


def evenly_spaced_layers(target_layers: int, count: int) -> list[int]:
    """Return speculators' ids of the target layers that z-lab, SpecForge and SGLang read by default."""
    if count == 1:
        return [target_layers // 2 + 1]
    return [round(1 + index * (target_layers - 4) / (count - 1)) + 1 for index in range(count)]


def explicit_layer(layer: Layer, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the layers' keys as a Qwen3 config that leaves no size and no window to a default.

    Both programs build Qwen3 layers whatever the config's `model_type` says, but the type decides the defaults. Keys
    that only one of the programs would obey are left out, as are the keys in `without`.
    """
    given, count = layer.model_dump(exclude_unset=True), layer.num_hidden_layers
    window, head_size, key_heads = layer.sliding_window, layer.head_size, layer.num_key_value_heads
    types = layer.layer_types or [FULL] * count
    if layer.model_type == "qwen3":
        head_size, key_heads = layer.head_dim or 128, given.get("num_key_value_heads", 32)
        window = given.get("sliding_window", 4096) if given.get("use_sliding_window") else None
        given.setdefault("max_position_embeddings", 32768)
        if window and not layer.layer_types:
            first = given["max_window_layers"] if isinstance(given.get("max_window_layers"), int) else 28
            types = [SLIDING if index >= first else FULL for index in range(count)]
    window = window if SLIDING in types else None
    not_the_layers = {*_SGLANG_ONLY, *without, *(ServedConfig.model_fields.keys() - Layer.model_fields.keys())}
    not_the_layers |= {"auto_map", "_name_or_path", "dtype", "torch_dtype", "num_target_layers", "text_config"}
    return {
        **{key: value for key, value in given.items() if key not in not_the_layers},
        "model_type": "qwen3",
        "head_dim": head_size,
        "num_key_value_heads": key_heads or layer.num_attention_heads,
        "layer_types": types if window else [FULL] * count,  # without a window, speculators attends to everything
        "sliding_window": window,
        "use_sliding_window": bool(window),
    }


def from_sglang(served: ServedConfig, own_keys: list[str]) -> dict[str, Any]:
    """Return, in speculators' layout, the keys that all block drafters share, as SGLang would serve them."""
    ids = served.setting("target_layer_ids")
    block_keys = ("block_size", "mask_token", "mask_token_id", "target_layer_ids", "sample_from_anchor")
    return {
        "transformer_layer_config": explicit_layer(served, (*block_keys, *own_keys)),
        "draft_vocab_size": served.vocab_size,
        "aux_hidden_state_layer_ids": [_plus_one(each) for each in ids] if isinstance(ids, list) else ids,
        "mask_token_id": served.setting("mask_token_id"),
        "sliding_window_non_causal": served.is_causal is False,
    }


def _plus_one(layer_id: Any) -> Any:
    return layer_id + 1 if isinstance(layer_id, int) else layer_id  # the caller's validation names any other value


def to_sglang(config: BlockConfig, block_size: int, own: dict[str, Any]) -> dict[str, Any]:
    """Return the config in SGLang's layout. `own` holds the kind's own keys.

    Some of SGLang's code reads a key only at the top level and some only in `dflash_config`, so each key is in both.
    """
    block = {"block_size": block_size, "mask_token_id": config.mask_token_id, **own}
    if config.layer_ids:
        block["target_layer_ids"] = [layer_id - 1 for layer_id in config.layer_ids]
    causality = {"is_causal": False} if config.sliding_window_non_causal else {}
    return {**explicit_layer(config.layer), **block, **causality, "dflash_config": block}


def inexpressible(config: BlockConfig) -> Iterator[str]:
    """Yield each thing that speculators trained and SGLang would compute differently, with the cure."""
    layer, again = config.layer, "Train again, into a new --save-path,"
    if config.draft_vocab_size != layer.vocab_size:
        yield (
            f"It has a reduced vocabulary of {config.draft_vocab_size:,} tokens, and SGLang would draft with the "
            f"model's whole head instead. {again} without --draft-vocab-size."
        )
    if layer.hidden_act != "silu":
        yield f"Its activation is {layer.hidden_act}, and SGLang's is silu. {again} with --draft-hidden-act silu."
    if config.target_hidden_size not in (None, layer.hidden_size):
        yield f"Its hidden size differs from the model's. {again} with the command that `export` prints."
    if config.mask_token_id is None or not config.layer_ids:
        yield "Its config does not name its mask token or its target layers. Restore the trainer's config.json."
    elif config.layer_ids != (rising := sorted(set(config.layer_ids) - {0})):
        yield (
            "SGLang captures target layers only in rising order, and cannot capture layer 0. "
            f"{again} with --target-layer-ids {' '.join(map(str, rising or [1]))}."
        )
    if config.drafts < 1:
        yield f"Its block drafts no token. {again} with --block-size 8."
    for difference in _rope_differences(layer):
        yield f"{difference} {again} with the --draft-config that `export` writes."
    yield from yarn.amplitude_problems(layer)


def misread(served: ServedConfig, config: BlockConfig) -> Iterator[str]:
    """Yield each key of a config in SGLang's layout with which SGLang would not serve the trained drafter."""
    if SLIDING in (served.layer_types or ()) and not config.layer.sliding_window:
        yield 'It has sliding layers but no window. Set its sliding_window, and set "use_sliding_window": true.'
    if config.layer_ids != sorted(set(config.layer_ids) - {0}):
        yield "Its target_layer_ids are not in rising order, as SGLang captures them. Use another drafter."
    yield from yarn.served_amplitude_problems(served)


def beyond_speculators(served: ServedConfig, config: BlockConfig) -> Iterator[str]:
    """Yield each thing that SGLang computes for this drafter, and that speculators cannot train."""
    for key, neutral in _SGLANG_ONLY.items():
        if key not in config.own_keys() and (value := served.setting(key)) not in (None, *neutral):
            yield f"It sets {key} to {value!s:.40}, which speculators does not implement."
    if served.is_causal and FULL in (config.layer.layer_types or ()):
        yield "It sets is_causal, and speculators cannot train a layer with full attention that is causal."
    if served.hidden_act != "silu":
        yield f"Its activation is {served.hidden_act}, and speculators would compute that differently."
    yield from _rope_differences(served)


def _rope_differences(layer: Layer) -> Iterator[str]:
    rope = layer.rope
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) not in SHARED_ROPE_TYPES:
        yield f"Its RoPE has the type {rope_type!s:.40}, which SGLang and speculators compute differently."
    for key in (*_SGLANG_ONLY_ROPE, FULL, SLIDING):  # the last two hold separate settings for each type of layer
        if rope.get(key) not in (None, 1):
            yield f"Its RoPE sets {key}, which SGLang and speculators read differently."
