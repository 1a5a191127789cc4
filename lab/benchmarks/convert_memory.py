"""The peak memory of `convert` for a DFlash drafter of Kimi's real size, whose weights are made up."""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lab.measuring import measure
from pipeline.core import files
from pipeline.drafters.dflash import DFlash
from pipeline.drafters.target import find_target_model
from pipeline.drafters.weights import BFLOAT16, SINGLE, write_tensors

MODEL = "moonshotai/Kimi-K2.6"


def _write_checkpoint(folder: Path) -> None:
    """Write a checkpoint of speculators with the config that `export --drafter-kind dflash` gives Kimi."""
    recipe = DFlash.recipe_for_new(find_target_model(MODEL, (), download=False), None)
    assert recipe.draft_config
    config = {
        "speculators_model_type": DFlash.NAME,
        "speculators_config": {"verifier": {"name_or_path": MODEL}},
        "transformer_layer_config": recipe.draft_config,
        "draft_vocab_size": recipe.draft_config["vocab_size"],
        "aux_hidden_state_layer_ids": recipe.layer_ids,
        "mask_token_id": 163838,
    }
    folder.mkdir()
    files.write_json(folder / "config.json", config)
    drafter, value = DFlash.recognise(folder, config), np.array(0.01, BFLOAT16)
    assert drafter
    write_tensors(folder / SINGLE, {name: np.broadcast_to(value, shape) for name, shape in drafter.shapes().items()})


def convert(scratch: Path) -> Iterator[str]:
    _write_checkpoint(scratch / "saved")
    cost = measure(sys.executable, "-m", "pipeline.convert", scratch / "saved", "--to", scratch / "drafter")
    size = (scratch / "drafter" / SINGLE).stat().st_size
    yield f"convert of {size / 2**30:.1f} GiB: {cost.peak_mb:.0f} MB, {cost.seconds:.0f} s"


PARTS = (convert,)
