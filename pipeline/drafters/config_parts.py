"""The parts of a drafter's config.json that every kind of drafter has."""

from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from pipeline.core.families import runs_on_deepseek_v2_code
from pipeline.drafters.speculation import DRAFT_STEPS
from pipeline.drafters.target import TargetModel

MOST_LAYERS = 256  # far above any drafter. The limit keeps the checks of an absurd config quick.


class Layer(BaseModel):
    """The drafter's decoder layers, as a transformers config describes them."""

    model_config = ConfigDict(extra="allow", protected_namespaces=())

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    num_hidden_layers: PositiveInt = Field(le=MOST_LAYERS)
    hidden_act: str = "silu"
    max_position_embeddings: PositiveInt = 2048
    layer_types: list[str] | None = None
    sliding_window: PositiveInt | None = None
    rope_parameters: dict[str, Any] | None = None
    rope_scaling: dict[str, Any] | None = None  # the name of rope_parameters before transformers 5

    @property
    def extra(self) -> dict[str, Any]:
        """Return the keys that have no field above."""
        return self.model_extra or {}

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> dict[str, Any]:
        """Return the settings of the rotary position embedding (RoPE), under whichever key the config has them."""
        return self.rope_parameters or self.rope_scaling or {}

    def make_room_for(self, target: TargetModel) -> None:
        """Raise the number of positions to the model's, if that changes no draft.

        Without RoPE scaling, the number of positions is only a limit. Raising it lets a fine-tuned drafter be served
        with rows as long as those that it was trained on.
        """
        if "factor" not in self.rope and target.context_length:
            self.max_position_embeddings = max(self.max_position_embeddings, target.context_length)


class Verifier(BaseModel):
    """The target model, under the name that speculators uses for it."""

    name_or_path: str | None = None
    architectures: list[str] = []

    @property
    def is_deepseek_like(self) -> bool:
        return runs_on_deepseek_v2_code(self.architectures)


class Proposal(BaseModel):
    proposal_type: str = "greedy"
    speculative_tokens: PositiveInt = DRAFT_STEPS


class Speculation(BaseModel):
    """The value of `speculators_config` in speculators' layout."""

    algorithm: str = ""
    default_proposal_method: str = "greedy"
    proposal_methods: list[Proposal] = Field(default=[Proposal()], min_length=1)
    verifier: Verifier = Verifier()


def size_misfits(hidden_size: int, vocab_size: int, deepest_layer: int, target: TargetModel) -> Iterator[str]:
    """Yield each size that shows that the drafter was made for another model. Layer n means the input of layer n."""
    for key, size in (("hidden_size", hidden_size), ("vocab_size", vocab_size)):
        if target.config.get(key, size) != size:
            yield f"Its {key} is {size:,}, and that of {target.path} is {target.config[key]:,}."
    if target.layers and deepest_layer > target.layers:
        yield f"It reads layer {deepest_layer}, and {target.path} has {target.layers} layers."
