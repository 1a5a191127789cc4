"""Make speculators' models draft greedily, as a server would. This runs in the trainers' environment.

Each predictor can be given one of its FAULTS. It then computes what SGLang would after that mistake in the conversion.
"""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from speculators import SpeculatorModel, SpeculatorModelConfig
from speculators.models.dflash import core


def _load(checkpoint: str) -> Any:
    config = SpeculatorModelConfig.from_pretrained(checkpoint)
    config.transformer_layer_config._attn_implementation = "sdpa"
    return SpeculatorModel.from_pretrained(checkpoint, config=config, dtype=torch.float32).float().eval()


class Eagle3Predictor:
    FAULTS = ("layer_ids", "norm_before_fc", "norm_output", "vocabulary")

    def __init__(self, checkpoint: str, target: Any, fault: str) -> None:
        self.drafter = drafter = _load(checkpoint)
        self.steps: int = drafter.config.speculators_config.proposal_methods[0].speculative_tokens
        drafter.embed_tokens.weight.copy_(target.model.embed_tokens.weight)  # SGLang does not use the saved copy
        if drafter.d2t is None:  # a full vocabulary
            drafter.d2t = torch.zeros(drafter.draft_vocab_size, dtype=torch.long)
        if fault == "layer_ids":
            drafter.config.eagle_aux_hidden_state_layer_ids = [layer + 1 for layer in drafter.target_layer_ids]
        elif fault == "norm_before_fc":
            drafter.input_norm = None
        elif fault == "norm_output":
            drafter.config.norm_output = False
        elif fault == "vocabulary":
            draft_ids = torch.arange(len(drafter.d2t))
            drafter.d2t = (draft_ids + drafter.d2t).roll(1) - draft_ids

    def drafts(self, ids: list[int], states: Any, positions: Sequence[int]) -> dict[int, list[int]]:
        """Return, for each position of the newest committed token, the tokens that the drafter proposes after it."""
        drafter, tokens = self.drafter, torch.tensor([ids[1:]])
        features = torch.cat([states[layer][:, :-1] for layer in drafter.target_layer_ids], dim=-1)
        drafted = drafter(features, tokens, torch.zeros_like(tokens), ttt_steps=self.steps)
        by_step = [(step[0] + drafter.d2t[step[0]]).tolist() for step in drafted]
        return {position: [step[position - 1] for step in by_step] for position in positions}


class BlockPredictor:
    """DFlash, DFlash2 or DSpark."""

    FAULTS = ("layer_ids", "mask_token", "causality", "yarn_amplitude")

    def __init__(self, checkpoint: str, target: Any, fault: str) -> None:
        self.drafter = drafter = _load(checkpoint)
        self.flips_causality = fault == "causality"
        self.first = 0 if drafter.config.sample_from_anchor else 1  # the first position of a block that drafts
        self.steps: int = drafter.block_size - self.first
        drafter.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
        drafter.lm_head.weight.copy_(target.lm_head.weight)
        if fault == "layer_ids":
            drafter.config.aux_hidden_state_layer_ids = [layer - 1 for layer in drafter.target_layer_ids]
        elif fault == "mask_token":
            drafter.config.mask_token_id -= 100
        elif fault == "yarn_amplitude":
            drafter.rotary_emb.attention_scaling *= 1.416  # the difference between SGLang's versions for Kimi

    def drafts(self, ids: list[int], states: Any, positions: Sequence[int]) -> dict[int, list[int]]:
        """Return, for each position of the newest committed token, the tokens that the drafter proposes after it."""
        drafter, tokens, anchors = self.drafter, torch.tensor([ids]), torch.tensor(positions)
        features = torch.cat([states[layer] for layer in drafter.target_layer_ids], dim=-1)
        chosen = (anchors, torch.ones_like(anchors, dtype=torch.bool))
        with mock.patch.multiple(core, select_anchors=lambda *_: chosen, create_anchor_block_mask_mod=self._mask):
            hidden, logits, *_ = drafter._backbone_forward(
                features,
                tokens,
                torch.ones_like(tokens),
                states[-1],
                torch.zeros_like(tokens),
                max_anchors=len(anchors),
            )
        hidden, logits = (
            values.view(len(anchors), drafter.block_size, -1)[:, self.first :] for values in (hidden, logits)
        )
        made = tokens[0, anchors, None]
        for step in range(self.steps):
            made = torch.cat([made, self._next_token(logits[:, step], hidden[:, : step + 1], made)[:, None]], dim=1)
        return dict(zip(positions, made[:, 1:].tolist(), strict=True))

    def _next_token(self, logits: Any, hidden: Any, before: Any) -> Any:
        """Return each block's next draft. `before` holds the block's anchor and its drafts so far."""
        if selector := getattr(self.drafter, "candidate_selector", None):
            candidates, scores = selector.select(logits, hidden[:, -1], before[:, -1])
            return candidates.gather(-1, scores.argmax(-1, keepdim=True))[:, 0]
        if markov := getattr(self.drafter, "markov_head", None):
            logits = logits + markov.block_bias(prev_token_ids=before, hidden_states=hidden)[:, -1]
        return logits.argmax(-1)

    def _mask(self, total_seq_len: int, anchor_positions: Any, block_size: int, **more: Any) -> Any:
        """Return speculators' attention mask, with the sliding window counted as SGLang counts it.

        speculators counts the window back from the block's anchor. SGLang counts it from each token of the block, and
        includes that token.
        """
        window = more["sliding_window"]
        if self.flips_causality:
            more["sliding_window_non_causal"] = not (window is None or more["sliding_window_non_causal"])
            more["sliding_window"] = window or total_seq_len  # speculators makes only a sliding layer causal
        stock, queries, keys = _STOCK_MASK(
            total_seq_len=total_seq_len, anchor_positions=anchor_positions, block_size=block_size, **more
        )

        def mask(batch: Any, head: Any, query: Any, key: Any) -> Any:
            position = anchor_positions[query // block_size] + query % block_size
            return stock(batch, head, query, key) & ((key >= total_seq_len) | (position - key < window))

        return mask if window else stock, queries, keys


_STOCK_MASK = core.create_anchor_block_mask_mod
