"""Predict, with speculators' own model, how many drafts SGLang accepts in each verify pass of a greedy reply.

usage: python -m lab.proof.prediction TARGET CHECKPOINT REPLIES (in the trainers' environment)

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

from lab.proof.predictors import BlockPredictor, Eagle3Predictor


def run_target(target: Any, ids: list[int], steps: int) -> tuple[list[int], Any]:
    """Return the ids and their hidden states. `steps` tokens are added, as the last pass drafts past the end."""
    output = target(torch.tensor([ids]), logits_to_keep=1, output_hidden_states=True)
    pieces = [output.hidden_states]
    for _ in range(steps):
        ids = [*ids, int(output.logits.argmax())]
        output = target(torch.tensor([ids[-1:]]), past_key_values=output.past_key_values, output_hidden_states=True)
        pieces.append(output.hidden_states)
    return ids, [torch.cat(layer, dim=1) for layer in zip(*pieces, strict=True)]


def histogram(predictor: Eagle3Predictor | BlockPredictor, ids: list[int], states: Any, prompt: int) -> list[int]:
    """Return how many verify passes accept 0, 1, 2... drafts, for a reply that follows `prompt` tokens."""
    steps = predictor.steps
    newest, end = prompt, len(ids) - steps - 1  # `newest` is the position of the newest committed token
    drafts, counts = predictor.drafts(ids, states, range(newest, end)), [0] * (steps + 1)
    while newest < end:
        accepted = next((n for n in range(steps) if drafts[newest][n] != ids[newest + 1 + n]), steps)
        counts[accepted] += 1
        newest += accepted + 1
    return counts


def main() -> None:
    model, checkpoint, path = sys.argv[1:]
    torch.set_grad_enabled(False)
    target = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    is_eagle3 = json.loads(Path(checkpoint, "config.json").read_text())["speculators_model_type"] == "eagle3"
    kind: Any = Eagle3Predictor if is_eagle3 else BlockPredictor
    predictors = {fault: kind(checkpoint, target, fault) for fault in ("none", *kind.FAULTS)}
    steps = predictors["none"].steps
    replies = [reply for reply in map(json.loads, Path(path).read_bytes().splitlines()) if reply["verify_passes"]]
    matches = dict.fromkeys(predictors, 0)
    for reply in replies:
        ids, states = run_target(target, reply["prompt_ids"] + reply["output_ids"], steps)
        served = reply["histogram"] + [0] * (steps + 1 - len(reply["histogram"]))  # SGLang leaves off trailing zeros
        for fault, predictor in predictors.items():
            matches[fault] += histogram(predictor, ids, states, len(reply["prompt_ids"])) == served
    print(json.dumps({"replies": len(replies), "matches": matches}))


if __name__ == "__main__":
    main()
