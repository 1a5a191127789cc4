"""DSpark: a block drafter with two small heads.

The Markov head adjusts the scores of each draft token by the token that was drafted before it. The confidence head
predicts whether a draft token will be accepted, so that SGLang can choose how much of a block to verify.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeInt

from pipeline.drafters.blocks import BlockDrafter
from pipeline.drafters.blocks.configs import BlockConfig, ServedConfig
from pipeline.drafters.weights import Shape

SGLANG_DRAFTS = 7  # what SGLang assumes if the config has no block_size


class DSparkConfig(BlockConfig):
    sample_from_anchor: bool = True
    markov_rank: NonNegativeInt = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True


@dataclass(frozen=True)
class DSpark(BlockDrafter):
    NAME = "dspark"
    KIND = "DSpark"
    ALGORITHM = "DSPARK"
    HOOKS = ("dspark", "dflash")
    ARCHITECTURES = ("Qwen3DSparkModel", "DSparkDraftModel", "LingDSparkModel")
    CONFIG_CLASS = DSparkConfig
    NEW_BLOCK_SIZE = SGLANG_DRAFTS  # the anchor's position drafts too, so this proposes as many tokens as a new DFlash

    config: DSparkConfig

    @classmethod
    def _own_keys_from(cls, served: ServedConfig) -> dict[str, Any]:
        """For DSpark, SGLang's `block_size` counts only the draft tokens."""
        from_anchor = served.extra.get("sample_from_anchor", True)
        drafts = served.setting("block_size", SGLANG_DRAFTS)
        # SpecForge and SGLang have different defaults for the confidence head.
        is_from_specforge = served.setting("projector_type") == "dspark"
        has_confidence = bool(served.setting("confidence_head_alpha")) or not is_from_specforge
        return {
            "block_size": drafts + 1 if isinstance(drafts, int) and not from_anchor else drafts,
            "sample_from_anchor": from_anchor,
            "markov_rank": served.setting("markov_rank", 0),
            "markov_head_type": served.setting("markov_head_type", "vanilla"),
            "enable_confidence_head": served.setting("enable_confidence_head", has_confidence),
            "confidence_head_with_markov": served.setting("confidence_head_with_markov", not is_from_specforge),
        }

    def _own_keys_for_sglang(self) -> tuple[int, dict[str, Any]]:
        return self.config.drafts, self.config.model_dump(include={*self.config.own_keys(), "sample_from_anchor"})

    @property
    def needs_converting(self) -> bool:
        """SGLang builds the Markov head from keys at the top level, and SpecForge puts them only in `dflash_config`."""
        return not self.served or not self.served.extra.keys() >= {"markov_rank", "markov_head_type"}

    def _own_problems(self) -> Iterator[str]:
        if not self.config.markov_rank:
            yield (
                "It has no Markov head, and SGLang serves DSpark only with one. Train again, into a new --save-path, "
                "with --markov-rank 256."
            )
        if self.served and self.config.mask_token_id is None:
            yield "It does not name its mask token, which SGLang needs. Put mask_token_id into its config.json."

    def _own_shapes(self) -> dict[str, Shape]:
        config, rank = self.config, self.config.markov_rank
        hidden, vocabulary = config.layer.hidden_size, config.layer.vocab_size
        linear: dict[str, tuple[int, int]] = {}  # the layers that have a bias
        if config.markov_head_type == "gated":
            linear["markov_head.gate_proj"] = (rank, hidden + rank)
        if config.markov_head_type == "rnn":
            linear["markov_head.joint_proj"] = (3 * rank, hidden + 2 * rank)
        if config.enable_confidence_head:
            linear["confidence_head.proj"] = (1, hidden + rank * config.confidence_head_with_markov)
        return {
            **dict.fromkeys(("markov_head.markov_w1.weight", "markov_head.markov_w2.weight"), (vocabulary, rank)),
            **{f"{name}.weight": shape for name, shape in linear.items()},
            **{f"{name}.bias": shape[:1] for name, shape in linear.items()},
        }
