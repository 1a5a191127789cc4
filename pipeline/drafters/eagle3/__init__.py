"""EAGLE-3: one decoder layer that reads the model's hidden states and drafts one token at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pipeline.core.errors import UsageError
from pipeline.drafters import yarn
from pipeline.drafters.config_parts import Verifier
from pipeline.drafters.eagle3 import configs, recipes, weight_checks
from pipeline.drafters.eagle3.configs import SglangConfig, SpeculatorsConfig
from pipeline.drafters.eagle3.weight_checks import EMBEDDING, HEAD, MAP
from pipeline.drafters.interface import CONFIG, Checkpoint, Recipe, Trainable, indented, parse_config
from pipeline.drafters.notes import Notes, Training
from pipeline.drafters.speculation import DRAFT_STEPS, FLASHINFER_HEAD_SIZES, PORTABLE_BACKEND, head_size_note
from pipeline.drafters.target import USUAL_DTYPE, TargetModel, context_length, stated_dtype
from pipeline.drafters.weights import BFLOAT16, TARGET_COPIES, Tensor, Weights

# SpecForge and TorchSpec store these modules under the first name, and speculators under the second. SGLang reads both.
_OLDER_NAMES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}


@dataclass(frozen=True)
class Eagle3(Checkpoint):
    NAME = configs.SPECULATOR_TYPE
    KIND = "EAGLE-3"
    ALGORITHM = "EAGLE3"
    HOOKS = ("eagle3",)
    HAS_OWN_VOCABULARY = True
    LIKELY_MISTAKES = "the vocabulary map, the target layer ids and the norm flags (which SGLang 0.5.9 ignores)"

    config: SglangConfig  # what SGLang would serve, so that both layouts get the same checks
    trainer_config: SpeculatorsConfig | None  # None if the folder is in SGLang's layout

    @classmethod
    def recognise(cls, folder: Path, config: dict[str, Any]) -> Self | None:
        if config.get("speculators_model_type") == configs.SPECULATOR_TYPE:
            trained = parse_config(SpeculatorsConfig, config, folder)
            converted = configs.to_sglang(trained, USUAL_DTYPE, Training())
            return cls(folder, parse_config(SglangConfig, converted, folder), trained)
        is_eagle3 = "eagle3" in str(config.get("architectures")).lower() or "draft_vocab_size" in config
        if is_eagle3 and "transformer_layer_config" not in config:
            return cls(folder, parse_config(SglangConfig, config, folder), None)
        return None

    @classmethod
    def recipe_for_new(cls, target: TargetModel, draft_vocab_size: int | None) -> Recipe:
        assert draft_vocab_size, "a kind with its own vocabulary is given a size"
        return recipes.recipe_for_new(target, draft_vocab_size)

    @classmethod
    def sglang_layer_ids(cls, layer_ids: list[int], target: TargetModel) -> list[int]:
        return configs.sglang_layer_ids(layer_ids, Verifier(architectures=target.architectures))

    @classmethod
    def usual_flags(cls, path: str, steps: int = DRAFT_STEPS) -> list[str]:
        """The drafter proposes a chain of `steps` tokens for each verify pass."""
        return [
            *("--speculative-algorithm", cls.ALGORITHM, "--speculative-draft-model-path", path),
            *("--speculative-num-steps", str(steps), "--speculative-eagle-topk", "1"),
            *("--speculative-num-draft-tokens", str(steps + 1)),
        ]

    @property
    def needs_converting(self) -> bool:
        return self.trainer_config is not None

    @property
    def notes(self) -> Notes:
        return self.config.eagle3_pipeline

    @cached_property
    def vocabulary(self) -> NDArray[np.int64]:
        d2t = self.tensors.get("d2t")
        return weight_checks.mapped_tokens(d2t) if d2t else np.arange(self.config.vocab_size)

    @property
    def context_length(self) -> int:
        return context_length(self.config.model_dump())

    @property
    def dtype(self) -> str:
        return stated_dtype(self.config.extra)

    @property
    def accuracy_metric(self) -> str:
        return "full_acc_0_epoch"

    def tensor_name(self, stored_name: str) -> str:
        module, dot, rest = stored_name.removeprefix("model.").partition(".")
        return _OLDER_NAMES.get(module, module) + dot + rest

    def check(self, target: TargetModel) -> None:
        if self.trainer_config and (found := list(configs.inexpressible(self.trainer_config))):
            reasons, flags = zip(*found, strict=True)
            raise UsageError(
                f"SGLang would not compute what {self.folder} was trained to:{indented(reasons)}\n"
                f"Train again, into a new --save-path, with: {', '.join(flags)}\nNothing was written."
            )
        if not {configs.LLAMA, configs.MLA} & {*self.config.architectures}:
            raise UsageError(
                f"{self.folder} names the architecture {self.config.architectures!s:.80}, which SGLang does not load "
                f'as an EAGLE-3 drafter. Set "architectures": ["{configs.LLAMA}"] in its {CONFIG}.'
            )
        self.refuse_config(self._misread())
        self.refuse_misfits(configs.misfits(self.config, target))
        self._check_weights(target)

    def _misread(self) -> Iterator[str]:
        yield from configs.misread(self.config)
        yield from (yarn.amplitude_problems if self.trainer_config else yarn.served_amplitude_problems)(self.config)

    def _check_weights(self, target: TargetModel) -> None:
        self.refuse_weights(weight_checks.weight_problems(self.tensors, self.config))
        self.refuse_weights(weight_checks.vocabulary_problems(self.tensors, self.config, target))

    def sglang_config(self, target: TargetModel, training: Training) -> dict[str, Any]:
        assert self.trainer_config, "only a checkpoint that needs converting is converted"
        return configs.to_sglang(self.trainer_config, target.dtype, training)

    @property
    def _lacks_flashinfer_kernel(self) -> bool:
        return not self.config.has_mla and self.config.head_size not in FLASHINFER_HEAD_SIZES

    def speculative_flags(self) -> list[str]:
        backend = None if self.config.has_mla else self.notes.attention_backend
        if self._lacks_flashinfer_kernel:
            backend = PORTABLE_BACKEND
        return [
            *self.usual_flags(str(self.folder.absolute()), self.notes.steps),
            *(("--speculative-draft-window-size", str(self.notes.window)) if self.notes.window else ()),
            *(("--speculative-draft-attention-backend", backend) if backend else ()),
        ]

    def serving_notes(self) -> Iterator[str]:
        if self._lacks_flashinfer_kernel:
            yield head_size_note(self.config.head_size)

    def faults(self, target: TargetModel) -> Iterator[tuple[str, str]]:
        for problem in weight_checks.vocabulary_problems(self.tensors, self.config, target):
            yield "vocabulary_map", problem

    def trainable(self, name: str, target: TargetModel) -> Trainable:
        verifier = Verifier(name_or_path=target.path, architectures=target.architectures)
        config = (self.trainer_config or configs.from_sglang(self.config, verifier)).model_copy(deep=True)
        config.speculators_config.verifier = verifier  # the trainer loads this model, whatever its command names
        reasons = [*self._misread(), *configs.misfits(self.config, target)]
        reasons += (reason for reason, _ in configs.inexpressible(config))
        if self.config.has_mla:
            reasons = ["Its layer has MLA, and speculators trains only Llama and Qwen3 layers."]
        self.refuse_fine_tuning(name, reasons)
        layer = config.transformer_layer_config
        layer.make_room_for(target)
        yarn.train_as_served(layer)
        positions = context_length(layer.model_dump())
        return Trainable(configs.speculators_json(config), recipes.recipe_for_fine_tuning(config, target), positions)

    def trainable_weights(self, target: TargetModel) -> Weights:
        """Return the weights, with NaN in place of those that SGLang takes from the model.

        NaN makes the trainer take them from the model too. If they were left out, the trainer would silently train on
        uninitialised memory.
        """
        self._check_weights(target)
        from_the_model = (EMBEDDING,) if self.config.draft_vocab_size else (EMBEDDING, HEAD)
        left_out = (*TARGET_COPIES, *MAP, *from_the_model)
        weights: dict[str, Tensor | NDArray[Any]] = {
            name: tensor for name, tensor in self.tensors.items() if name not in left_out
        }
        vocab_size, ids = self.config.vocab_size, self.vocabulary
        all_nan = np.broadcast_to(np.array(np.nan, BFLOAT16), (vocab_size, self.config.hidden_size))
        weights.update(dict.fromkeys(from_the_model, all_nan))
        if len(ids) < vocab_size:
            weights.update(d2t=ids - np.arange(len(ids)), t2d=np.isin(np.arange(vocab_size), ids))
        return weights
