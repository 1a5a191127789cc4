"""What the block drafters share. dflash.py and dspark.py each add what is particular to their kind.

A block drafter proposes several tokens in one pass. Its input is a block: the newest token of the reply, which is
called the anchor, and then a mask token in the place of each token to come. A few Qwen3 layers attend to that block and
to the model's hidden states for the text before it. The drafter has no embedding and no head, and uses the model's.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.drafters import yarn
from pipeline.drafters.blocks import configs, recipes
from pipeline.drafters.blocks.configs import BlockConfig, ServedConfig
from pipeline.drafters.config_parts import Layer, Proposal, Speculation, Verifier, size_misfits
from pipeline.drafters.interface import CONFIG, Checkpoint, Recipe, Trainable, parse_config
from pipeline.drafters.notes import Notes, Training
from pipeline.drafters.speculation import FLASHINFER_HEAD_SIZES, PORTABLE_BACKEND, head_size_note
from pipeline.drafters.target import USUAL_DTYPE, TargetModel, context_length, stated_dtype
from pipeline.drafters.weights import TARGET_COPIES, Shape, Weights, shape_problems

MASK_EMBEDDING = "mask_embedding.pt"  # SGLang puts this file's vector in the place of the mask token's embedding
_HEAD = "lm_head.weight"
_OTHER_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}


@dataclass(frozen=True)
class BlockDrafter(Checkpoint):
    ARCHITECTURES: ClassVar[tuple[str, ...]]  # SGLang's names for the kind. `convert` writes the first.
    CONFIG_CLASS: ClassVar[type[BlockConfig]]
    NEW_BLOCK_SIZE: ClassVar[int]

    HAS_OWN_VOCABULARY = False
    OTHER_FILES = (MASK_EMBEDDING,)
    LIKELY_MISTAKES = "the target layers, the mask token, the causality and the YaRN amplitude"

    config: BlockConfig  # in speculators' layout, whichever layout the folder has
    served: ServedConfig | None  # the folder's own config, if that is in SGLang's layout

    @classmethod
    @abstractmethod
    def _own_keys_from(cls, served: ServedConfig) -> dict[str, Any]:
        """Return `block_size` and the kind's own keys in speculators' layout, as SGLang reads them from `served`."""

    @abstractmethod
    def _own_keys_for_sglang(self) -> tuple[int, dict[str, Any]]:
        """Return `block_size` as SGLang counts it for this kind, and the kind's own keys in SGLang's layout."""

    @abstractmethod
    def _own_problems(self) -> Iterator[str]:
        """Yield each setting that is particular to the kind and that SGLang cannot serve, with the cure."""

    def _own_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the tensors that the kind adds."""
        return {}

    @classmethod
    def recognise(cls, folder: Path, config: dict[str, Any]) -> Self | None:
        if config.get("speculators_model_type") == cls.NAME:
            trained = parse_config(cls.CONFIG_CLASS, config, folder)
            trained.transformer_layer_config = parse_config(Layer, configs.explicit_layer(trained.layer), folder)
            return cls(folder, trained, None)
        named = config.get("architectures")
        is_of_this_kind = isinstance(named, list) and any(name in named for name in cls.ARCHITECTURES)
        if not is_of_this_kind or "transformer_layer_config" in config:
            return None
        served = parse_config(ServedConfig, config, folder)
        keys = {**configs.from_sglang(served, cls.CONFIG_CLASS.own_keys()), **cls._own_keys_from(served)}
        return cls(folder, parse_config(cls.CONFIG_CLASS, keys, folder), served)

    @classmethod
    def recipe_for_new(cls, target: TargetModel, draft_vocab_size: int | None) -> Recipe:
        drafts = cls.NEW_BLOCK_SIZE - (not cls.CONFIG_CLASS.model_fields["sample_from_anchor"].default)
        return recipes.recipe_for_new(cls.NAME, target, cls.NEW_BLOCK_SIZE, drafts)

    @classmethod
    def usual_flags(cls, path: str) -> list[str]:
        """SGLang reads the size of the block from the drafter's config, so the flags do not give it."""
        return ["--speculative-algorithm", cls.ALGORITHM, "--speculative-draft-model-path", path]

    @property
    def needs_converting(self) -> bool:
        return self.served is None

    @property
    def notes(self) -> Notes:
        verifier = self.config.speculators_config.verifier
        return self.served.eagle3_pipeline if self.served else Notes(target=verifier.name_or_path)

    @property
    def vocabulary(self) -> NDArray[np.int64]:
        return np.arange(self.config.layer.vocab_size)

    @property
    def context_length(self) -> int:
        return context_length(self.config.layer.model_dump())

    @property
    def dtype(self) -> str:
        return stated_dtype(self.served.extra) if self.served else USUAL_DTYPE

    @property
    def accuracy_metric(self) -> str:
        return f"position_{0 if self.config.sample_from_anchor else 1}_acc_epoch"

    def tensor_name(self, stored_name: str) -> str:
        return _OTHER_NAMES.get(stored_name, stored_name.removeprefix("model."))

    def check(self, target: TargetModel) -> None:
        self.refuse_config(self._config_problems(target))
        self.refuse_misfits(self._misfits(target))
        self.refuse_weights(self._weight_problems())

    def faults(self, target: TargetModel) -> Iterator[tuple[str, str]]:
        if problems := [*self._config_problems(target), *self._misfits(target)]:
            yield "config", f"The drafter's {CONFIG} is at fault. {' '.join(problems)}"
        if problem := next(self._weight_problems(), None):
            yield "weights", f"The drafter's weights do not fit its {CONFIG}, and SGLang did not notice: {problem}"

    def _config_problems(self, target: TargetModel) -> Iterator[str]:
        config = self.config
        yield from configs.misread(self.served, config) if self.served else configs.inexpressible(config)
        yield from self._own_problems()
        if not self.served and target.layers in config.layer_ids and not target.captures_its_last_layer:
            yield (
                f"It reads the output of the model's last layer, which SGLang does not capture. Train again, into a "
                f"new --save-path, with --target-layer-ids below {target.layers}."
            )

    def _misfits(self, target: TargetModel) -> Iterator[str]:
        layer, mask_token = self.config.layer, self.config.mask_token_id
        yield from size_misfits(layer.hidden_size, layer.vocab_size, max(self.config.layer_ids, default=0), target)
        made_for = self.served and self.served.setting("num_target_layers")
        if made_for and target.layers and made_for != target.layers:
            yield f"It was made for a model of {made_for!s:.20} layers, and {target.path} has {target.layers}."
        if mask_token is not None and mask_token >= layer.vocab_size:
            yield f"Its mask token is {mask_token}, and the vocabulary has only {layer.vocab_size:,} tokens."

    def _weight_problems(self) -> Iterator[str]:
        tensors, layer = self.tensors, self.config.layer
        # A drafter that uses a feature which only SGLang has may have tensors for that feature.
        has_more = bool(self.served and next(configs.beyond_speculators(self.served, self.config), None))
        ignored = tensors.keys() if has_more else {*TARGET_COPIES, _HEAD, "d2t", "t2d"}
        yield from shape_problems(tensors, self.shapes(), ignored)
        if _HEAD in tensors and tensors[_HEAD].shape != (layer.vocab_size, layer.hidden_size):
            yield f"{_HEAD} is a head for a reduced vocabulary, and SGLang would draft with the model's head instead."

    def shapes(self) -> dict[str, Shape]:
        """Return the shape of every weight that SGLang takes from the drafter's files."""
        layer = self.config.layer
        hidden, inner, head = layer.hidden_size, layer.intermediate_size, layer.head_size
        queries, keys = head * layer.num_attention_heads, head * (layer.num_key_value_heads or 1)
        attention = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, queries)}
        of_a_layer: dict[str, Shape] = {
            **dict.fromkeys(("input_layernorm.weight", "post_attention_layernorm.weight"), (hidden,)),
            **dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (head,)),
            **dict.fromkeys(("mlp.gate_proj.weight", "mlp.up_proj.weight"), (inner, hidden)),
            **{f"self_attn.{name}_proj.weight": shape for name, shape in attention.items()},
            "mlp.down_proj.weight": (hidden, inner),
        }
        if layer.extra.get("attention_bias"):
            of_a_layer |= {f"self_attn.{name}_proj.bias": shape[:1] for name, shape in attention.items()}
        states = len(self.config.layer_ids) or layer.num_hidden_layers
        outside = {"fc.weight": (hidden, states * hidden), "hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
        return {**outside, **self._in_every_layer(of_a_layer), **self._own_shapes()}

    def _in_every_layer(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        layers = range(self.config.layer.num_hidden_layers)
        return {f"layers.{index}.{name}": shape for index in layers for name, shape in shapes.items()}

    def sglang_config(self, target: TargetModel, training: Training) -> dict[str, Any]:
        notes = Notes(target=self.notes.target, training=training).model_dump(include={"target", "training"})
        return {
            **configs.to_sglang(self.config, *self._own_keys_for_sglang()),
            **({"num_target_layers": target.layers} if target.layers else {}),
            "architectures": [self.ARCHITECTURES[0]],
            "dtype": target.dtype,
            "eagle3_pipeline": notes,
        }

    @property
    def _lacks_flashinfer_kernel(self) -> bool:
        return self.config.layer.head_size not in FLASHINFER_HEAD_SIZES

    def speculative_flags(self) -> list[str]:
        """If the model's attention backend cannot run a block drafter, SGLang itself falls back to FlashInfer."""
        backend = ["--speculative-draft-attention-backend", PORTABLE_BACKEND] if self._lacks_flashinfer_kernel else []
        return [*self.usual_flags(str(self.folder.absolute())), *backend]

    def serving_notes(self) -> Iterator[str]:
        if self._lacks_flashinfer_kernel:
            yield head_size_note(self.config.layer.head_size)
        if not self.notes.target:  # speculators did not train it, so its amplitude in training is not known
            yield from yarn.older_amplitude_notes(self.config.layer)

    def trainable(self, name: str, target: TargetModel) -> Trainable:
        config = self.config.model_copy(deep=True)
        reasons = [*self._config_problems(target), *self._misfits(target)]
        if self.served:
            reasons += configs.beyond_speculators(self.served, config)
            yarn.train_as_served(config.layer)
            if config.mask_token_id is None:
                reasons.append(
                    f"It does not name its mask token. Put mask_token_id into dflash_config in its {CONFIG}."
                )
        if not config.layer_ids and target.layers:
            count = config.layer.num_hidden_layers
            config.aux_hidden_state_layer_ids = configs.evenly_spaced_layers(target.layers, count)
        self.refuse_fine_tuning(name, reasons)
        config.layer.make_room_for(target)
        config.speculators_config = Speculation(
            algorithm=self.NAME,
            proposal_methods=[Proposal(speculative_tokens=config.drafts)],
            verifier=Verifier(name_or_path=target.path, architectures=target.architectures),
        )
        as_json = {
            **config.model_dump(),
            "transformer_layer_config": config.layer.model_dump(exclude_unset=True),
            "architectures": [self.ARCHITECTURES[0]],
        }
        recipe = recipes.recipe_for_fine_tuning(self.NAME, config)
        return Trainable(as_json, recipe, context_length(config.layer.model_dump()))

    def trainable_weights(self, target: TargetModel) -> Weights:
        """Return the drafter's own weights. The trainer takes the embedding and the head from the model."""
        if (self.folder / MASK_EMBEDDING).exists():
            reason = f"It has its own embedding of the mask token in {MASK_EMBEDDING}, which speculators does not read."
            self.refuse_fine_tuning(str(self.folder), [reason])
        self.refuse_weights(self._weight_problems())
        return {name: self.tensors[name] for name in self.shapes()}
