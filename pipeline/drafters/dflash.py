"""DFlash, which drafts all the tokens of a block at once and independently, and its variant DFlash2.

DFlash2 adds two things that link neighbouring tokens. One is a short convolution around each attention and each MLP.
The other is a selector, which chooses each token among the best few candidates, given the token before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveInt

from pipeline.drafters.blocks import BlockDrafter
from pipeline.drafters.blocks.configs import BlockConfig, ServedConfig
from pipeline.drafters.weights import Shape

SGLANG_BLOCK_SIZE = 16  # what SGLang assumes if the config has no block_size


@dataclass(frozen=True)
class DFlash(BlockDrafter):
    NAME = "dflash"
    KIND = "DFlash"
    ALGORITHM = "DFLASH"
    HOOKS = ("dflash",)
    ARCHITECTURES = ("DFlashDraftModel",)
    CONFIG_CLASS = BlockConfig
    NEW_BLOCK_SIZE = 8  # as in Kimi's public drafters

    @classmethod
    def _own_keys_from(cls, served: ServedConfig) -> dict[str, Any]:
        own = {key: (served.dflash_config or {}).get(key) for key in cls.CONFIG_CLASS.own_keys()}
        return {"block_size": served.setting("block_size", SGLANG_BLOCK_SIZE), **own}

    def _own_keys_for_sglang(self) -> tuple[int, dict[str, Any]]:
        return self.config.block_size, self.config.model_dump(include={*self.config.own_keys()})

    def _own_problems(self) -> Iterator[str]:
        if self.config.sample_from_anchor:
            yield (
                "It drafts a token from the anchor's position, which SGLang does only for DSpark. Train again, into a "
                "new --save-path, without --sample-from-anchor."
            )


class DFlash2Config(BlockConfig):
    sliding_window_non_causal: bool = True
    conv_kernel_size: PositiveInt = 2
    conv_group_size: PositiveInt = 16
    selector_rank: PositiveInt = 256
    selector_top_k: PositiveInt = 16


@dataclass(frozen=True)
class DFlash2(DFlash):
    NAME = "dflash2"
    KIND = "DFlash2"
    ARCHITECTURES = ("DFlash2DraftModel",)
    CONFIG_CLASS = DFlash2Config

    config: DFlash2Config

    def _own_shapes(self) -> dict[str, Shape]:
        config, hidden, vocabulary = self.config, self.config.layer.hidden_size, self.config.layer.vocab_size
        taps, groups = config.conv_kernel_size, hidden // config.conv_group_size
        convolution = {"base_kernel": (2, taps, hidden), "kernel_projection.weight": (2 * taps * groups, hidden)}
        convolutions = {
            f"{part}_conv.{name}": convolution[name] for part in ("attention", "mlp") for name in convolution
        }
        return {
            **self._in_every_layer(convolutions),
            "candidate_selector.predecessor_codebook": (vocabulary, config.selector_rank),
            "candidate_selector.successor_codebook": (vocabulary, config.selector_rank),
            "candidate_selector.hidden_projection.weight": (config.selector_rank, hidden),
        }
