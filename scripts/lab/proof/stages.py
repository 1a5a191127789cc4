"""The loop, one stage after another. A finished stage leaves its result in the work folder, and is not run again.

There are up to three drafters: `ours` learns from the stored ids, `control` from text rendered through the chat
template, and `random` is `ours` before its first step.
"""

import json
import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import orjson

from lab import real
from lab.commands import in_trainers, pipeline, stored_rows, with_trainers
from lab.processes import get_json
from lab.proof.experiment import Experiment, write_config
from pipeline.core import files
from pipeline.core.records import assistant_message
from pipeline.drafter.acceptance import Tally, difference

# Added to the command that `export` prints: no vLLM and no GPU kernels, and an optimizer that is cheap on a CPU.
ON_A_CPU = (
    *("--on-missing", "raise", "--draft-attn-impl", "sdpa", "--loss-implementation", "eager"),
    *("--hidden-states-dtype", "float32", "--num-workers", "0", "--optimizer", "adamw", "--lr", "3e-3"),
)
# SGLang adds to its own total only when it logs, so it logs every pass.
MEASURED_SERVER = ("--skip-server-warmup", "--decode-log-interval", "1")
FAULTS = ("layer_ids", "norm_before_fc", "norm_output", "vocabulary")
IN_FLIGHT = 128


class Proof:
    def __init__(self, experiment: Experiment, work: Path, base_url: str | None = None) -> None:
        self.experiment = experiment
        self.work = work.absolute()
        self.base_url = base_url
        self.out = self.work / "out"
        self.export = self.work / "export"

    def run(self, arms: Sequence[str]) -> dict[str, Any]:
        settings = orjson.loads(orjson.dumps(asdict(self.experiment), default=str))
        if self._once("settings", lambda: settings) != settings:
            raise SystemExit(f"{self.work} holds a run with other settings. Name another --work.")
        self._once("generate", self._generate)
        command = self._once("export", self._export)
        loss_tokens = self._once("control", self._write_control) if "control" in arms or self._is_matched else {}
        drafters = {arm: self._drafter(arm, command) for arm in arms}
        result = {
            "command": command,
            "loss_tokens": loss_tokens,
            "drafters": drafters,
            "ours_minus": {arm: difference(self._tallies("ours"), self._tallies(arm)) for arm in arms if arm != "ours"},
            "drafts": self._once("predict", self._predict),
        }
        files.write_json(self.work / "result.json", result)
        return result

    @property
    def _is_matched(self) -> bool:
        return self.experiment.source_answers is not None

    def _once(self, name: str, stage: Callable[[], Any]) -> Any:
        path = self.work / "stages" / f"{name}.json"
        if not path.exists():
            print(f"{name} ...", file=sys.stderr, flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(path, stage())
        return files.read_json(path)

    def _generate(self) -> str:
        config = write_config(self.experiment, self.work)
        server = real.sglang(*self.experiment.server_flags, model=self.experiment.model)
        with nullcontext(self.base_url) if self.base_url else server as url:
            return pipeline("run", "--config", config, "--out", self.out, "--base-url", url, "--concurrency", IN_FLIGHT)

    def _export(self) -> str:
        """Returns the training command that it prints."""
        shutil.rmtree(self.export, ignore_errors=True)
        sizes = ("--holdout", self.experiment.holdout, "--draft-vocab-size", self.experiment.draft_vocab_size)
        return _line(pipeline("export", "--out", self.out, "--to", self.export, *sizes), "speculators train ")

    def _write_control(self) -> dict[str, int]:
        """Returns each arm's loss tokens."""
        job = {
            "model": str(self.experiment.model),
            "export": str(self.export),
            "answers": {row_id: self._control_turn(row) for row_id, row in stored_rows(self.out).items()},
            "control": str(self.work / "control/data"),
            "matched": str(self.work / "ours/data") if self._is_matched else None,
        }
        files.write_json(self.work / "control-job.json", job)
        return with_trainers("-m", "lab.proof.control", self.work / "control-job.json")

    def _control_turn(self, row: dict[str, Any]) -> dict[str, Any]:
        messages = json.loads(row["new_messages"])
        if self.experiment.source_answers is None:
            answer = assistant_message(row["reasoning"], row["content"], row["tool_calls"])
        else:
            answer = assistant_message("", self.experiment.source_answers[row["dataset"]][messages[0]["content"]], None)
        return {"messages": messages, "tools": json.loads(row["tools"] or "null"), "answer": answer}

    def _drafter(self, arm: str, command: str) -> dict[str, Any]:
        self._once(f"train {arm}", lambda: self._train(arm, command))
        launch = self._once(f"convert {arm}", lambda: self._convert(arm))
        return self._once(f"measure {arm}", lambda: self._measure(arm, launch))

    def _train(self, arm: str, command: str) -> list[str]:
        """Returns the flags. speculators resumes from its last epoch by itself."""
        flags = [*shlex.split(command)[2:], *ON_A_CPU, *self.experiment.training_flags]
        flags += ["--epochs", str(self.experiment.epochs)]
        flags += ["--save-path", str(self.work / arm / "checkpoints"), "--log-dir", str(self.work / arm / "logs")]
        if arm == "control" or self._is_matched:
            flags += ["--data-path", str(self.work / ("control" if arm == "control" else "ours") / "data")]
        if arm == "random":
            flags.append("--dry-run")
        (self.work / arm).mkdir(exist_ok=True)
        (self.work / arm / "training.log").write_text(in_trainers("-m", "lab.proof.training", *flags))
        return flags

    def _convert(self, arm: str) -> list[str]:
        """Returns the drafter's flags in the launch command that it prints."""
        shutil.rmtree(self.work / arm / "drafter", ignore_errors=True)
        said = pipeline("convert", self.work / arm / "checkpoints", "--to", self.work / arm / "drafter")
        launch = shlex.split(_line(said, "python -m sglang.launch_server "))
        return launch[launch.index("--speculative-algorithm") :]

    def _measure(self, arm: str, launch: list[str]) -> dict[str, Any]:
        replies = self.work / arm / "replies.jsonl"
        replies.unlink(missing_ok=True)
        with real.sglang(*self.experiment.server_flags, *launch, *MEASURED_SERVER, model=self.experiment.model) as url:
            flags = ["--base-url", url, "--prompts", self.export, "--concurrency", IN_FLIGHT, "--json"]
            flags += ["--config", self.work / "datasets.yaml"]
            measured = json.loads(pipeline("measure", *flags, "--no-split", "--write-replies", replies))
            (state,) = get_json(f"{url}/get_server_info")["internal_states"]
            if self.experiment.generation["reasoning"] == "required":  # last, since it adds to the server's total
                measured["parts"] = json.loads(pipeline("measure", *flags))["parts"]
        return {**measured, "server_accept_length": state["avg_spec_accept_length"], **self._compare_outputs(arm)}

    def _compare_outputs(self, arm: str) -> dict[str, int]:
        """OUT holds the greedy reply that the server gave to each held-out prompt with no drafter."""
        stored = {row["prompt_id"]: row["input_ids"].tolist() for row in stored_rows(self.out).values()}
        same = [reply["prompt_ids"] + reply["output_ids"] == stored[reply["id"]] for reply in self._replies(arm)]
        return {"asked": len(same), "same_as_without_drafter": sum(same)}

    def _predict(self) -> dict[str, Any]:
        ours = self.work / "ours"
        paths = (self.experiment.model, ours / "checkpoints/checkpoint_best", ours / "replies.jsonl")
        return with_trainers("-m", "lab.proof.prediction", *paths, *FAULTS)

    def _replies(self, arm: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.work / arm / "replies.jsonl").read_bytes().splitlines()]

    def _tallies(self, arm: str) -> list[Tally]:
        kept = (reply for reply in self._replies(arm) if not reply["left_out"])
        return [Tally(reply["id"], reply["verify_passes"], reply["accepted_drafts"]) for reply in kept]


def _line(said: str, start: str) -> str:
    return next(line.strip() for line in said.splitlines() if line.strip().startswith(start))
