"""`speculators train` on a CPU. This runs in the trainers' environment.

usage: python -m lab.proof.training FLAGS... (those of `speculators train`)
"""

import runpy
import sys

import torch
from speculators.train import checkpointer, trainer

# No GPU kernels, no loader processes, and an optimizer that is cheap on a CPU. bfloat16 is five times as slow as
# float32 on a CPU that lacks instructions for it.
ON_A_CPU = (
    *("--draft-attn-impl", "sdpa", "--loss-implementation", "eager", "--num-workers", "0"),
    *("--optimizer", "adamw", "--hidden-states-dtype", "float32"),
)


def main() -> None:
    """Run the real command, after patching the three places in which it assumes a GPU."""
    trainer.get_local_rank = lambda: "cpu"  # the trainer uses the rank as a device
    checkpointer.get_current_device = lambda: "cpu"
    torch.accelerator.synchronize = lambda *_: None
    if "--dry-run" not in sys.argv:
        sys.argv += ON_A_CPU
    runpy.run_module("speculators.train", run_name="__main__")


if __name__ == "__main__":
    main()
