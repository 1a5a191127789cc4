"""An EAGLE-3 drafter's config.json in its two layouts, and the translation from each layout to the other.

speculators 0.9.0 writes one layout, and SGLang 0.5.23 reads the other. SpecForge and TorchSpec write SGLang's layout.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from pipeline.drafters.config_parts import Layer, Proposal, Speculation, Verifier, size_misfits
from pipeline.drafters.notes import Notes, Training
from pipeline.drafters.speculation import PORTABLE_BACKEND
from pipeline.drafters.target import TargetModel

SPECULATOR_TYPE = "eagle3"  # the name of this kind in speculators
LLAMA = "LlamaForCausalLMEagle3"
MLA = "Eagle3DeepseekV2ForCausalLM"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_WINDOW_KEYS = {"layer_types", "sliding_window", "use_sliding_window"}  # SGLang takes the window as a flag instead


class SpeculatorsConfig(BaseModel):
    """speculators' layout. The defaults are those of its config class, which differ from its command line's."""

    transformer_layer_config: Layer
    speculators_config: Speculation = Speculation()
    draft_vocab_size: PositiveInt = 32000
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    embed_requires_grad: bool = False

    @property
    def layer_ids(self) -> list[int]:
        """Return the target layers. An empty list means the default layers, on which speculators and SGLang agree."""
        return self.eagle_aux_hidden_state_layer_ids or []

    @property
    def verifier(self) -> Verifier:
        return self.speculators_config.verifier

    @property
    def steps(self) -> int:
        return self.speculators_config.proposal_methods[0].speculative_tokens


class EagleConfig(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt | Literal[-1]] | None = None  # -1: the embedding
    norm_before_fc: bool | None = None


class SglangConfig(Layer):
    """SGLang's layout, in which the layer's keys stand at the top level beside the keys below."""

    architectures: list[str]
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_config: EagleConfig | None = None
    norm_before_fc: bool = False
    fc_norm: bool | None = None
    use_aux_norm: bool = False  # an older name of fc_norm
    norm_output: bool = False
    tie_word_embeddings: bool = False
    eagle3_pipeline: Notes = Notes()

    @property
    def layer_ids(self) -> list[int]:
        return [*((self.eagle_config or EagleConfig()).eagle_aux_hidden_state_layer_ids or ())]

    @property
    def has_input_norm(self) -> bool:
        nested = (self.eagle_config or EagleConfig()).norm_before_fc
        return self.norm_before_fc if nested is None else nested

    @property
    def has_fc_norm(self) -> bool:
        return self.fc_norm or self.use_aux_norm

    @property
    def has_mla(self) -> bool:
        return "kv_lora_rank" in self.extra or self.architectures == [MLA]


def inexpressible(config: SpeculatorsConfig) -> Iterator[tuple[str, str]]:
    """Yield each thing that SGLang would compute differently, with the training flag that avoids it."""
    layer = config.transformer_layer_config
    if config.norm_before_residual:
        yield "It takes the residual after the norm, and SGLang takes it before.", "--no-norm-before-residual"
    if layer.model_type != "llama":
        yield f"Its layer is {layer.model_type}, and SGLang's is llama.", "--draft-arch llama"
    if layer.num_hidden_layers > 1:
        yield "It has several layers, and SGLang uses other norms in those after the first.", "--num-layers 1"
    if layer.hidden_act != "silu":
        yield f"Its activation is {layer.hidden_act}, and SGLang's is silu.", "--draft-hidden-act silu"
    if config.embed_requires_grad:
        yield "It has trained its own embedding, and SGLang uses the target's.", "no --embed-requires-grad"
    if config.target_hidden_size not in (None, layer.hidden_size):
        yield "Its hidden size differs from the target's.", "no --draft-config"
    if config.layer_ids != sorted(set(config.layer_ids)):
        rising = " ".join(map(str, sorted(set(config.layer_ids))))
        yield "Its target layers are not in rising order, as SGLang captures them.", f"--target-layer-ids {rising}"
    elif config.verifier.is_deepseek_like and config.layer_ids[:1] == [1]:
        yield "For this target, SGLang cannot capture layer 1 first.", "the default --target-layer-ids"


def misread(config: SglangConfig) -> Iterator[str]:
    """Yield each key that makes SGLang serve something other than the trained drafter, with the cure."""
    if config.tie_word_embeddings:
        yield ("Its tie_word_embeddings is true, so SGLang would use the embedding as the head. Set that key to false.")
    if config.extra.get(LAYER_IDS) and not config.layer_ids:
        yield (
            f"Its {LAYER_IDS} is outside eagle_config, where vLLM reads it and SGLang does not, and the two "
            "count layers differently. Move it into eagle_config, with each id as the layer whose output is taken."
        )


def misfits(config: SglangConfig, target: TargetModel) -> Iterator[str]:
    """Yield each sign that the drafter was made for another model."""
    captured = _captured(config.layer_ids, Verifier(architectures=target.architectures)) if config.layer_ids else [0]
    return size_misfits(config.target_hidden_size or config.hidden_size, config.vocab_size, max(captured), target)


def _captured(sglang_ids: Sequence[int], target: Verifier) -> list[int]:
    """Return speculators' ids for the layers that SGLang captures when its config has `sglang_ids`.

    To speculators, the id n means the input of layer n. To SGLang it means the output of layer n, so SGLang adds 1.
    SGLang's DeepSeek-V2 code is an exception: it adds 1 only if the first id is 1.
    """
    shift = 0 if target.is_deepseek_like and sglang_ids[0] != 1 else 1
    return [layer_id + shift for layer_id in sglang_ids]


def sglang_layer_ids(ids: list[int], target: Verifier) -> list[int]:
    """Return the ids with which SGLang captures the layers that speculators calls `ids`."""
    lowered = [layer_id - 1 for layer_id in ids]
    return lowered if _captured(lowered, target) == ids else ids


def to_sglang(config: SpeculatorsConfig, dtype: str, training: Training) -> dict[str, Any]:
    """Return the config in SGLang's layout. `dtype` must be the model's, or SGLang fails at its first request."""
    layer = config.transformer_layer_config
    notes = Notes(
        target=config.verifier.name_or_path,
        steps=config.steps,
        window=layer.sliding_window if "sliding_attention" in (layer.layer_types or ()) else None,
        attention_backend=PORTABLE_BACKEND if config.verifier.is_deepseek_like else None,
        training=training,
    )
    converted = {
        **layer.model_dump(exclude={*_WINDOW_KEYS, "torch_dtype", "target_hidden_size"}, exclude_unset=True),
        **config.model_dump(include={"draft_vocab_size", "norm_before_fc", "fc_norm", "norm_output"}),
        "architectures": [LLAMA],
        "tie_word_embeddings": False,
        "dtype": dtype,
        "eagle3_pipeline": notes.model_dump(),
    }
    if ids := config.layer_ids:
        converted["eagle_config"] = {LAYER_IDS: sglang_layer_ids(ids, config.verifier)}
    return converted


def from_sglang(config: SglangConfig, target: Verifier) -> SpeculatorsConfig:
    """Return speculators' config for the drafter that SGLang would serve with this target."""
    notes = config.eagle3_pipeline
    beside_layer = SglangConfig.model_fields.keys() - Layer.model_fields.keys()
    layer = config.model_dump(exclude={*beside_layer, *_WINDOW_KEYS, LAYER_IDS, "auto_map"}, exclude_unset=True)
    if notes.window:
        layer.update(layer_types=["sliding_attention"], sliding_window=notes.window, use_sliding_window=True)
    ids = config.layer_ids
    return SpeculatorsConfig(
        transformer_layer_config=Layer(**layer),
        speculators_config=Speculation(proposal_methods=[Proposal(speculative_tokens=notes.steps)], verifier=target),
        draft_vocab_size=config.draft_vocab_size or config.vocab_size,
        target_hidden_size=config.target_hidden_size,
        eagle_aux_hidden_state_layer_ids=_captured(ids, target) if ids else None,
        norm_before_fc=config.has_input_norm,
        fc_norm=config.has_fc_norm,
        norm_output=config.norm_output,
    )


def speculators_json(config: SpeculatorsConfig) -> dict[str, Any]:
    """Return the config.json of a checkpoint that speculators can fine-tune."""
    # transformers notes in _name_or_path where a config was loaded from, and an export may be published.
    layer = config.transformer_layer_config.model_dump(exclude={"_name_or_path"}, exclude_unset=True)
    return {
        **config.model_dump(),
        "transformer_layer_config": layer,
        "speculators_config": {**config.speculators_config.model_dump(), "algorithm": SPECULATOR_TYPE},
        "architectures": ["Eagle3DraftModel"],
    }
