"""The models, the prompts and the sizes with which the proof can be run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lab import real
from lab.proof import inputs


@dataclass(frozen=True)
class ProofJob:
    """The prompts and the flags of one `run` command."""

    prompts: dict[str, list[inputs.Row]]  # by dataset
    holdout: int  # how many prompts of each dataset are held out
    flags: tuple[object, ...] = ()


@dataclass(frozen=True)
class Experiment:
    model: Path
    server_flags: tuple[str, ...]
    generation: dict[str, Any]
    jobs: dict[str, ProofJob]  # `general` makes the drafter that the user has, and `traffic` is the user's own
    draft_vocab_size: int
    shares: tuple[float, ...]  # one drafter is fine-tuned on each of these shares of the traffic
    is_toy: bool  # the toy model generates greedily, so its drafts can be checked exactly


def toy() -> Experiment:
    """Return the experiment on the toy model.

    The general drafter sees few of the model's vague replies, and the traffic has only such replies, so fine-tuning
    helps.
    """
    exact, vague = inputs.toy_prompts(400)
    jobs = {"general": ProofJob({"exact": exact + vague[:6]}, 0), "traffic": ProofJob({"vague": vague[6:]}, 50)}
    generation = {"temperature": 0, "attempts": 1, "reasoning": "required", "max_tokens": 64}
    return Experiment(real.toy_model(), real.PARSERS, generation, jobs, 256, (1,), is_toy=True)


def real_model(model: str, conversations: Sequence[Path]) -> Experiment:
    """Return the experiment on a small real model that does not reason.

    Each file of `conversations` is a dataset of the general job, and the traffic consists of coding tasks.
    """
    questions = {path.stem: inputs.questions_of(path) for path in conversations}
    if len(questions) < len(conversations):
        raise SystemExit("Two of the files have the same name, which names their dataset. Rename one.")
    folder = Path(model).absolute() if Path(model).is_dir() else real.hub_model(model)
    jobs = {
        "general": ProofJob(questions, 25, ("--samples", 2, "--limit", 225)),
        "traffic": ProofJob({"code": inputs.coding_tasks(320)}, 100, ("--max-tokens", 160)),
    }
    generation = {"temperature": 0.7, "top_p": 1.0, "attempts": 1, "reasoning": "none", "max_tokens": 256}
    return Experiment(folder, (), generation, jobs, 8192, (0.25, 0.5, 1), is_toy=False)


def write_config(experiment: Experiment, job: ProofJob, folder: Path) -> Path:
    """Write the job's prompts and its config into `folder`, and return the config's path."""
    folder.mkdir(exist_ok=True)
    for name, rows in job.prompts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "server": {"timeout": 7200, "silence": 7200},  # a CPU takes minutes to read a full batch of prompts
        "generation": experiment.generation,
        "datasets": {name: {"source": f"{name}.jsonl"} for name in job.prompts},
    }
    (folder / "datasets.yaml").write_text(json.dumps(config, indent=2))
    return folder / "datasets.yaml"
