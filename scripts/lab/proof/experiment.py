"""What the proof trains on, and at which size."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from lab import real, toy_language
from lab.proof.exchanges import read_exchanges

TOY_PROMPTS = 300


@dataclass(frozen=True)
class Experiment:
    model: Path
    server_flags: tuple[str, ...]
    generation: dict[str, Any]
    prompts: dict[str, list[dict[str, Any]]]  # input rows, by dataset
    source_answers: dict[str, dict[str, str]] | None  # by dataset and question; None renders the model's own again
    holdout: int  # of each dataset
    draft_vocab_size: int
    epochs: int
    training_flags: tuple[str, ...] = ()

    def resized(self, holdout: int | None, epochs: int | None) -> "Experiment":
        return replace(self, holdout=holdout or self.holdout, epochs=epochs or self.epochs)


def _greedy(reasoning: str, max_tokens: int) -> dict[str, Any]:
    """SGLang verifies greedily on a CPU, so the data is greedy too. A second attempt would repeat the first."""
    return {"temperature": 0, "attempts": 1, "reasoning": reasoning, "max_tokens": max_tokens}


def toy() -> Experiment:
    """Single turns of the toy's own language, with and without tools."""
    random = Random(1)
    prompts: dict[str, list[dict[str, Any]]] = {"talk": [], "tools": []}
    for _ in range(TOY_PROMPTS):
        messages, tools, _, answer = toy_language.lesson(random)
        if answer is not None:  # the others loop on purpose
            first_turn = messages[: 1 + [message["role"] for message in messages].index("user")]
            prompts["tools" if tools else "talk"].append({"messages": first_turn, "tools": tools})
    # speculators' default layers need a target of seven layers, and the toy has four. These two leave room for ids
    # that are wrong by one, which a test needs.
    layers = ("--target-layer-ids", "1", "2")
    return Experiment(real.toy_model(), real.PARSERS, _greedy("required", 64), prompts, None, 20, 256, 2, layers)


def real_model(model: str, conversations: Sequence[Path]) -> Experiment:
    """A small model that does not reason, on the questions of the user's files. Each file is a dataset."""
    answers = {path.stem: read_exchanges(path) for path in conversations}
    if len(answers) < len(conversations):
        raise SystemExit("Two of the files have the same name, which names their dataset. Rename one.")
    prompts = {name: [{"prompt": question} for question in found] for name, found in answers.items()}
    folder = Path(model).absolute() if Path(model).is_dir() else real.hub_model(model)
    return Experiment(folder, (), _greedy("none", 128), prompts, answers, 25, 4096, 4)


def write_config(experiment: Experiment, work: Path) -> Path:
    for name, rows in experiment.prompts.items():
        (work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "server": {"timeout": 7200, "silence": 7200},  # a CPU takes minutes to read a full batch of prompts
        "generation": experiment.generation,
        "datasets": {name: {"source": f"{name}.jsonl"} for name in experiment.prompts},
    }
    (work / "datasets.yaml").write_text(json.dumps(config, indent=2))
    return work / "datasets.yaml"
