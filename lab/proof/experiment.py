"""The models, the prompts and the sizes with which the proof can be run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import real
from lab.proof import inputs

GENERAL_PROMPTS = 225  # from each file


@dataclass(frozen=True)
class Experiment:
    model: Path
    server_flags: tuple[str, ...]
    generation: dict[str, Any]
    general: dict[str, list[inputs.Row]]  # by dataset, the prompts for the drafter that the user has
    traffic: list[inputs.Row]  # the requests of the user's own clients
    kind: str  # of the general drafter
    layers: dict[str, Any]  # what that drafter's layers have beyond the config that `export` writes
    general_flags: tuple[object, ...]  # of the `finetune` that trains the general drafter
    general_training: tuple[str, ...]  # its --train-flags
    traffic_flags: tuple[object, ...]  # of the `finetune` that follows
    traffic_training: tuple[str, ...]
    is_toy: bool  # the toy model generates greedily, so its drafts can be checked exactly


def toy(draft_vocab_size: int) -> Experiment:
    """Return the experiment on the toy model.

    The general drafter sees few of the model's vague replies, and the traffic has only such replies, so fine-tuning
    helps.
    """
    exact, vague = inputs.toy_prompts(400)
    return Experiment(
        model=real.toy_model(),
        server_flags=real.PARSERS,
        generation={"temperature": 0, "attempts": 1, "reasoning": "required", "max_tokens": 64},
        general={"exact": exact + vague[:6]},
        traffic=vague[6:],
        kind="eagle3",
        layers={},
        general_flags=("--holdout", 3, "--draft-vocab-size", draft_vocab_size, "--epochs", 2),
        general_training=("--lr", "3e-3"),
        traffic_flags=("--holdout", 50, "--epochs", 2),
        traffic_training=("--lr", "3e-3"),
        is_toy=True,
    )


def real_model(model: str, conversations: Sequence[Path]) -> Experiment:
    """Return the experiment on a small real model that does not reason. The traffic consists of coding tasks.

    Each file of `conversations` is a dataset of general prompts. The DFlash drafter is as small as a CPU needs it to
    be: it has two layers and blocks of four tokens, and an epoch predicts each loss token about once.
    """
    questions = {path.stem: inputs.questions_of(path)[:GENERAL_PROMPTS] for path in conversations}
    if len(questions) < len(conversations):
        raise SystemExit("Two of the files have the same name, which names their dataset. Rename one.")
    return Experiment(
        model=Path(model).absolute() if Path(model).is_dir() else real.hub_model(model),
        server_flags=(),
        generation={"temperature": 0.7, "top_p": 1.0, "attempts": 1, "reasoning": "none", "max_tokens": 160},
        general=questions,
        traffic=inputs.coding_tasks(200),
        kind="dflash",
        layers={"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2},
        general_flags=("--holdout", 20, "--epochs", 2, "--max-length", 384),
        general_training=("--block-size", "4", "--max-anchors", "64"),
        traffic_flags=("--holdout", 50, "--max-length", 384),
        traffic_training=("--max-anchors", "64"),
        is_toy=False,
    )


def write_config(experiment: Experiment, folder: Path) -> Path:
    """Write the general prompts and their config into `folder`, and return the config's path."""
    folder.mkdir(exist_ok=True)
    for name, rows in experiment.general.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "server": {"timeout": 7200, "silence": 7200},  # a CPU takes minutes to read a full batch of prompts
        "generation": experiment.generation,
        "datasets": {name: {"source": f"{name}.jsonl"} for name in experiment.general},
    }
    (folder / "datasets.yaml").write_text(json.dumps(config, indent=2))
    return folder / "datasets.yaml"
