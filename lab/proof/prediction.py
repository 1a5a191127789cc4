"""Predict, with speculators' own model, how many drafts SGLang accepts in each verify pass of a greedy reply.

usage: python -m lab.proof.prediction TARGET CHECKPOINT REPLIES [FAULT...] (in the trainers' environment)

CHECKPOINT is the one that speculators wrote, and REPLIES is from `measure --write-replies`. A correct conversion makes
SGLang's histogram of each reply equal the prediction. A fault makes the two models differ as a wrong conversion would,
to show that the comparison sees it. The last line printed is JSON: how many replies match, with no fault and with each.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.config import Eagle3SpeculatorConfig


def load_drafter(checkpoint: str, target: Any, fault: str) -> Any:
    config = Eagle3SpeculatorConfig.from_pretrained(checkpoint)
    config.transformer_layer_config._attn_implementation = "sdpa"
    drafter = Eagle3DraftModel.from_pretrained(checkpoint, config=config, dtype=torch.float32).float().eval()
    drafter.embed_tokens.weight.copy_(target.model.embed_tokens.weight)  # SGLang uses the target's, not the saved copy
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
    elif fault != "none":
        raise SystemExit(f"There is no fault named {fault}.")
    return drafter


def run_target(target: Any, ids: list[int], steps: int) -> tuple[list[int], Any]:
    """Return the ids and their hidden states. `steps` tokens are added, as the last pass drafts past the end."""
    output = target(torch.tensor([ids]), logits_to_keep=1, output_hidden_states=True)
    pieces = [output.hidden_states]
    for _ in range(steps):
        ids = [*ids, int(output.logits.argmax())]
        output = target(torch.tensor([ids[-1:]]), past_key_values=output.past_key_values, output_hidden_states=True)
        pieces.append(output.hidden_states)
    return ids, [torch.cat(layer, dim=1) for layer in zip(*pieces, strict=True)]


def histogram(drafter: Any, ids: list[int], states: Any, prompt_tokens: int, steps: int) -> list[int]:
    """Return how many verify passes accept 0, 1, 2... drafts."""
    tokens = torch.tensor([ids[1:]])
    features = torch.cat([states[layer][:, :-1] for layer in drafter.target_layer_ids], dim=-1)
    drafted = drafter(features, tokens, torch.zeros_like(tokens), ttt_steps=steps)
    drafts = [(step[0] + drafter.d2t[step[0]]).tolist() for step in drafted]
    counts = [0] * (steps + 1)
    newest = prompt_tokens  # the position of the newest committed token
    while newest < len(ids) - steps - 1:
        accepted = next((n for n in range(steps) if drafts[n][newest - 1] != ids[newest + 1 + n]), steps)
        counts[accepted] += 1
        newest += accepted + 1
    return counts


def main() -> None:
    model, checkpoint, path, *faults = sys.argv[1:]
    torch.set_grad_enabled(False)
    target = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    drafters = {fault: load_drafter(checkpoint, target, fault) for fault in ("none", *faults)}
    steps = drafters["none"].config.speculators_config.proposal_methods[0].speculative_tokens
    replies = [reply for reply in map(json.loads, Path(path).read_bytes().splitlines()) if reply["verify_passes"]]
    matches = dict.fromkeys(drafters, 0)
    for reply in replies:
        ids, states = run_target(target, reply["prompt_ids"] + reply["output_ids"], steps)
        served = reply["histogram"] + [0] * (steps + 1 - len(reply["histogram"]))  # SGLang leaves off trailing zeros
        for fault, drafter in drafters.items():
            matches[fault] += histogram(drafter, ids, states, len(reply["prompt_ids"]), steps) == served
    print(json.dumps({"replies": len(replies), "matches": matches}))


if __name__ == "__main__":
    main()
