"""A drafter's config.json as speculators 0.9.0 writes it and as SGLang 0.5.23 reads it, and each made from the other.

SpecForge and TorchSpec write SGLang's form.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from pipeline.exports.manifest import Sizes
from pipeline.server.speculation import DRAFT_STEPS, PORTABLE_BACKEND

LLAMA = "LlamaForCausalLMEagle3"
SGLANG_ARCHITECTURES = (LLAMA, "Eagle3DeepseekV2ForCausalLM")
# The targets that SGLang runs with its DeepSeek-V2 code, by the start of their architecture's name. They have MLA.
DEEPSEEK_LIKE = ("DeepseekV2", "DeepseekV3", "KimiK2", "Glm4MoeLite", "GlmMoeDsa", "MistralLarge3")
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_OF_WINDOW = {"layer_types", "sliding_window", "use_sliding_window"}  # SGLang takes the window as a flag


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
    max_position_embeddings: PositiveInt = 2048
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] = []

    @property
    def is_deepseek_like(self) -> bool:
        return any(name.startswith(DEEPSEEK_LIKE) for name in self.architectures)


class Proposal(BaseModel):
    proposal_type: str = "greedy"
    speculative_tokens: PositiveInt = DRAFT_STEPS


class Speculation(BaseModel):
    algorithm: str = "eagle3"
    default_proposal_method: str = "greedy"
    proposal_methods: list[Proposal] = Field(default=[Proposal()], min_length=1)
    verifier: Verifier = Verifier()


class SpeculatorsConfig(BaseModel):
    """The defaults are those of speculators' config class, which are not those of its command line."""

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
        """Empty means the default layers, on which speculators and SGLang agree."""
        return self.eagle_aux_hidden_state_layer_ids or []

    @property
    def verifier(self) -> Verifier:
        return self.speculators_config.verifier

    @property
    def steps(self) -> int:
        return self.speculators_config.proposal_methods[0].speculative_tokens


class Training(BaseModel):
    """What is known of a drafter's last training."""

    from_drafter: str | None = None  # the digest of the drafter that it began from, or else its name
    accuracy: float | None = None  # of the first draft, in the trainer's validation
    export: Sizes | None = None
    holdout: str | None = None  # the checksum of the export's holdout.jsonl


class Notes(BaseModel):
    """What the launch command, `measure` and `report` need. It is kept in the config, where SGLang ignores it."""

    target: str | None = None
    steps: PositiveInt = DRAFT_STEPS
    window: PositiveInt | None = None
    attention_backend: str | None = PORTABLE_BACKEND  # None where the target's own is known to serve a Llama layer
    training: Training = Training()


class EagleConfig(BaseModel):
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt | Literal[-1]] | None = None  # -1: the embedding
    norm_before_fc: bool | None = None


class SglangConfig(Layer):
    """The layer's keys stand at the top, beside these."""

    architectures: list[str]
    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_config: EagleConfig | None = None
    norm_before_fc: bool = False
    fc_norm: bool | None = None
    use_aux_norm: bool = False  # an older name of fc_norm
    norm_output: bool = False
    eagle3_pipeline: Notes = Notes()

    @property
    def has_mla(self) -> bool:
        return "kv_lora_rank" in (self.model_extra or {}) or self.architectures == [SGLANG_ARCHITECTURES[1]]


def inexpressible(config: SpeculatorsConfig) -> Iterator[tuple[str, str]]:
    """What SGLang's drafter would compute differently, and the flag of `speculators train` that avoids it."""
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


def _captured(sglang_ids: Sequence[int], target: Verifier) -> list[int]:
    """speculators' ids for the layers that SGLang captures. speculators' n is the input of layer n.

    SGLang's n is the output of layer n, so it adds 1. Its DeepSeek-V2 code does that only if the first id is 1.
    """
    shift = 0 if target.is_deepseek_like and sglang_ids[0] != 1 else 1
    return [layer_id + shift for layer_id in sglang_ids]


def to_sglang(config: SpeculatorsConfig, training: Training) -> dict[str, Any]:
    layer = config.transformer_layer_config
    notes = Notes(
        target=config.verifier.name_or_path,
        steps=config.steps,
        window=layer.sliding_window if "sliding_attention" in (layer.layer_types or ()) else None,
        attention_backend=PORTABLE_BACKEND if config.verifier.is_deepseek_like else None,
        training=training,
    )
    converted = {
        **layer.model_dump(exclude=_OF_WINDOW, exclude_unset=True),
        **config.model_dump(include={"draft_vocab_size", "norm_before_fc", "fc_norm", "norm_output"}),
        "architectures": [LLAMA],
        "tie_word_embeddings": False,
        "eagle3_pipeline": notes.model_dump(),
    }
    if ids := config.layer_ids:
        lowered = [layer_id - 1 for layer_id in ids]
        converted["eagle_config"] = {LAYER_IDS: lowered if _captured(lowered, config.verifier) == ids else ids}
    return converted


def from_sglang(config: SglangConfig, target: Verifier) -> SpeculatorsConfig:
    """The drafter that SGLang would serve for this target."""
    eagle, notes = config.eagle_config or EagleConfig(), config.eagle3_pipeline
    beside_layer = SglangConfig.model_fields.keys() - Layer.model_fields.keys()
    layer = config.model_dump(exclude={*beside_layer, *_OF_WINDOW, LAYER_IDS, "auto_map"}, exclude_unset=True)
    if notes.window:
        layer.update(layer_types=["sliding_attention"], sliding_window=notes.window, use_sliding_window=True)
    ids = eagle.eagle_aux_hidden_state_layer_ids
    return SpeculatorsConfig(
        transformer_layer_config=Layer(**layer),
        speculators_config=Speculation(proposal_methods=[Proposal(speculative_tokens=notes.steps)], verifier=target),
        draft_vocab_size=config.draft_vocab_size or config.vocab_size,
        target_hidden_size=config.target_hidden_size,
        eagle_aux_hidden_state_layer_ids=_captured(ids, target) if ids else None,
        norm_before_fc=config.norm_before_fc if eagle.norm_before_fc is None else eagle.norm_before_fc,
        fc_norm=config.fc_norm or config.use_aux_norm,
        norm_output=config.norm_output,
    )


def speculators_json(config: SpeculatorsConfig) -> dict[str, Any]:
    return {
        **config.model_dump(),
        "transformer_layer_config": config.transformer_layer_config.model_dump(exclude_unset=True),
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        # The trainer keeps the weights in the type that this names. bfloat16 would round a fine-tuning step away.
        "dtype": "float32",
    }
