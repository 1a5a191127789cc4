"""`speculators train` on a CPU. This runs in the trainers' environment.

usage: python -m lab.proof.training FLAGS... (those of `speculators train`)

On a GPU, speculators asks a vLLM server for the target's hidden states. Here transformers computes them first, and
stores them where speculators looks for them.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from safetensors.torch import save_file
from speculators.__main__ import app
from speculators.train import checkpointer, trainer


def store_hidden_states(model: str, data: Path, folder: Path, layers: list[int], dtype: Any) -> None:
    """Store each row's hidden states, unless its file exists already. Layer id n means the input of layer n."""
    folder.mkdir(exist_ok=True)
    target = transformers.AutoModel.from_pretrained(model, dtype=dtype)
    target.norm = torch.nn.Identity()  # speculators applies the final norm itself
    for index, row in enumerate(datasets.load_from_disk(data)):
        path = folder / f"hs_{index}.safetensors"
        if path.exists():
            continue
        with torch.inference_mode():
            output = target(row["input_ids"][None], output_hidden_states=True, use_cache=False)
        states = [*(output.hidden_states[layer][0] for layer in layers), output.last_hidden_state[0]]
        partial = path.with_suffix(".tmp")
        save_file({"token_ids": row["input_ids"], "hidden_states": torch.stack(states, dim=1)}, partial)
        partial.rename(path)


def speculators_train(flags: list[str]) -> None:
    """Run the real command, after patching the three places in which it assumes a GPU."""
    trainer.get_local_rank = lambda: "cpu"  # the trainer uses the rank as a device
    checkpointer.get_current_device = lambda: "cpu"
    torch.accelerator.synchronize = lambda *_: None
    app(["train", *flags], standalone_mode=False)


def main() -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--verifier-name-or-path", required=True)
    parser.add_argument("--data-path", type=Path, required=True)
    parser.add_argument("--target-layer-ids", type=int, nargs="+", required=True)
    parser.add_argument("--hidden-states-path", type=Path)
    parser.add_argument("--hidden-states-dtype", default="bfloat16")
    parser.add_argument("--dry-run", action="store_true")
    flags, _ = parser.parse_known_args()
    if not flags.dry_run:
        folder = flags.hidden_states_path or flags.data_path / "hidden_states"
        dtype = getattr(torch, flags.hidden_states_dtype)
        store_hidden_states(flags.verifier_name_or_path, flags.data_path, folder, flags.target_layer_ids, dtype)
    speculators_train(sys.argv[1:])


if __name__ == "__main__":
    main()
