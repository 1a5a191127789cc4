"""Compare captured hidden states with those of transformers. This runs in the trainers' environment.

usage: python -m lab.reference_states MODEL EXPORT

It prints how many rows it has compared, and the errors of the tokens' states as shares of those states' lengths.
`off_by_one` is the mean error that the target layers would have if each were the layer before the right one.
The rows are read with speculators' own loader. The reference is computed in float32, from each row's whole context.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from speculators.train.data import ArrowDataset

Tensor = Any
Model = Callable[[Tensor], list[Tensor]]  # returns each layer's input, and then the last layer's output


def _with_transformers(folder: Path) -> Model:
    model = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)
    model.norm = torch.nn.Identity()  # speculators applies the final norm itself
    return lambda ids: [states[0] for states in model(ids[None], output_hidden_states=True).hidden_states]


def _kimi_shaped(folder: Path) -> Model:
    """Return the model of kimi_shaped.py. Its attention adds nothing, so a layer is only its MLP."""
    stored = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("language_model.model."): tensor.float() for name, tensor in stored.items()}
    config = json.loads((folder / "config.json").read_text())["text_config"]

    def forward(ids: Tensor) -> list[Tensor]:
        states = [weights["embed_tokens.weight"][ids]]
        for layer in range(config["num_hidden_layers"]):
            gate, up, down = (weights[f"layers.{layer}.mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
            normed = torch.nn.functional.rms_norm(states[-1], states[-1].shape[-1:], eps=config["rms_norm_eps"])
            states.append(states[-1] + (torch.nn.functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T)
        return states

    return forward


def main(folder: Path, export: Path) -> None:
    torch.set_grad_enabled(False)
    model = (_kimi_shaped if (folder / "configuration.py").exists() else _with_transformers)(folder)
    layer_ids = json.loads((export / "export.json").read_text())["hidden_states"]["layer_ids"]
    loader = ArrowDataset(1 << 20, export, on_missing="raise", hidden_states_dtype=torch.float32)
    errors, off_by_one = [], []
    for number, row in enumerate(loader.data.with_format(None)):
        before, loaded = row.get("context_ids", []), loader[number]
        states = model(torch.tensor([*before, *row["input_ids"]]))
        wanted = torch.stack([states[layer] for layer in (*layer_ids, -1)], dim=1)[len(before) :]
        found = torch.cat([loaded["hidden_states"], loaded["verifier_last_hidden_states"]], dim=-1).view_as(wanted)
        errors.append(((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).flatten())
        off_by_one += [(states[n - 1] - states[n]).norm(dim=-1) / states[n].norm(dim=-1) for n in layer_ids]
    error = torch.cat(errors)
    figures = {"largest_error": error.max(), "mean_error": error.mean(), "off_by_one": torch.cat(off_by_one).mean()}
    print(json.dumps({"rows": len(errors), **{name: float(value) for name, value in figures.items()}}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
