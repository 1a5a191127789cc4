"""The proof, one stage after another. A finished stage leaves its result in the work folder, and is not run again.

`general` is trained from scratch on general prompts. Each `tuned-N` is `general`, fine-tuned on N% of the traffic, and
`scratch` is trained on all of the traffic alone. `round-trip` is `general` after a fine-tuning of no steps.

With the toy model, a drafter of each block kind is also trained on the traffic, and has a round trip of its own.
"""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import orjson

from lab import real
from lab.commands import convert, export, pipeline, stored_rows, train, with_trainers
from lab.processes import get_json
from lab.proof.experiment import Experiment, write_config
from pipeline.core import files
from pipeline.drafters.checkpoint import open_checkpoint

# Added to the command that `export` prints: no vLLM and no GPU kernels, and an optimizer that is cheap on a CPU.
ON_A_CPU = (
    *("--on-missing", "raise", "--draft-attn-impl", "sdpa", "--loss-implementation", "eager"),
    *("--num-workers", "0", "--optimizer", "adamw"),
    *("--hidden-states-dtype", "float32"),  # bfloat16 is five times as slow on a CPU that lacks instructions for it
)
# SGLang updates its own average acceptance only when it writes a log line, so it is told to log every pass.
MEASURED_SERVER = ("--skip-server-warmup", "--decode-log-interval", "1")
# What each block drafter's layers have beyond the config that `export` writes. Together they use every setting that a
# conversion could get wrong. DFlash2's sliding layer sees its whole block, and DSpark's is causal.
_SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 16}
_YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 1024}
BLOCK_LAYERS: dict[str, dict[str, Any]] = {
    "dflash": {
        "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "attention_factor": 1.2, "attn_factor": 1.2}
    },
    "dflash2": _SLIDING,
    "dspark": _SLIDING,
}
SMALL_BLOCKS = ("--max-anchors", "64", "--markov-rank", "16", "--selector-rank", "16", "--epochs", "4")
IN_FLIGHT = 128


class Proof:
    def __init__(self, experiment: Experiment, work: Path, base_url: str | None = None) -> None:
        self.experiment = experiment
        self.work = work.absolute()
        self.base_url = base_url

    def run(self) -> dict[str, Any]:
        settings = orjson.loads(orjson.dumps(asdict(self.experiment), default=str))
        if self._once("settings", lambda: settings) != settings:
            raise SystemExit(f"{self.work} holds a run with other settings. Name another --work.")
        self._once("generate", self._generate)
        holdouts = {job: self._holdout(job) for job in self.experiment.jobs}
        tokens = files.read_json(self.work / "traffic/all/export.json")["loss_tokens"]
        new = ("--draft-vocab-size", self.experiment.draft_vocab_size)
        warm = ("--from-drafter", self.work / "drafters/general/drafter")
        exports: dict[str, tuple[object, ...]] = {"general": (*holdouts["general"], *new)}
        for share in self.experiment.shares:
            exports[f"tuned-{share * 100:.0f}"] = (*holdouts["traffic"], *warm, "--loss-tokens", round(share * tokens))
        if self.experiment.is_toy:
            exports["round-trip"] = (*holdouts["traffic"], *warm)
        else:
            exports["scratch"] = (*holdouts["traffic"], *new, "--loss-tokens", tokens)
        drafters = {name: self._drafter(name, flags) for name, flags in exports.items()}
        result: dict[str, Any] = {
            "drafters": drafters,
            "curve": self._report([name for name in drafters if name != "round-trip"]),
        }
        if self.experiment.is_toy:
            result["kinds"] = {"eagle3": self._checks("tuned-100", drafters["tuned-100"], "general", "round-trip")}
            result["kinds"].update({kind: self._block_drafter(kind, holdouts["traffic"]) for kind in BLOCK_LAYERS})
        files.write_json(self.work / "result.json", result)
        return result

    def _once(self, name: str, stage: Callable[[], Any]) -> Any:
        path = self.work / "stages" / f"{name}.json"
        if not path.exists():
            print(f"{name} ...", file=sys.stderr, flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(path, stage())
        return files.read_json(path)

    def _generate(self) -> None:
        experiment = self.experiment
        server = real.sglang(*experiment.server_flags, model=experiment.model, fast=not experiment.is_toy)
        with nullcontext(self.base_url) if self.base_url else server as url:
            for name, job in experiment.jobs.items():
                flags = ["--config", write_config(experiment, job, self.work / name), "--out", self.work / name / "out"]
                pipeline("run", *flags, *job.flags, "--base-url", url, "--concurrency", IN_FLIGHT)

    def _holdout(self, job: str) -> tuple[object, ...]:
        """Choose the job's holdout, and return the flags with which an export of the job keeps it."""
        out, first, count = self.work / job / "out", self.work / job / "all", self.experiment.jobs[job].holdout
        if count:
            self._once(f"holdout {job}", lambda: export(first, "--out", out, "--holdout", count))
        return ("--out", out, *(("--holdout-from", first) if count else ()))

    def _drafter(self, name: str, export_flags: tuple[object, ...]) -> dict[str, Any]:
        """Export, train, convert and measure one drafter, and return the results."""
        folder = self.work / "drafters" / name
        printed = self._once(f"export {name}", lambda: export(folder / "export", *export_flags))
        self._once(f"train {name}", lambda: self._train(folder, printed))
        launch = self._once(f"convert {name}", lambda: convert(folder / "checkpoints", folder / "drafter"))
        return {"printed": printed, **self._once(f"measure {name}", lambda: self._measure(name, launch))}

    def _block_drafter(self, kind: str, holdout: tuple[object, ...]) -> dict[str, Any]:
        """Make a new drafter of this kind and its round trip, and return the results of their checks."""
        made = self._drafter(kind, (*holdout, "--drafter-kind", kind))
        self._drafter(f"{kind}-round-trip", (*holdout, "--from-drafter", self.work / "drafters" / kind / "drafter"))
        return self._checks(kind, made, kind, f"{kind}-round-trip")

    def _checks(self, name: str, made: dict[str, Any], original: str, round_trip: str) -> dict[str, Any]:
        drafts = self._once(f"predict {name}", lambda: self._predict(name))
        return {**made, "drafts": drafts, "round_trip": self._round_trip(original, round_trip)}

    def _train(self, folder: Path, printed: list[str]) -> None:
        """Train one drafter. speculators resumes by itself. The traffic's exports share their hidden states."""
        states = self.work / ("general" if folder.name == "general" else "traffic") / "hidden_states"
        flags = [*ON_A_CPU, "--hidden-states-path", str(states)]
        if self.experiment.is_toy:
            flags += ["--lr", "3e-3", "--epochs", "2"]
        elif "--from-pretrained" not in printed:
            flags += ["--epochs", "2"]
        if changes := BLOCK_LAYERS.get(folder.name):
            config = folder / "draft_config.json"
            files.write_json(config, {**files.read_json(folder / "export" / config.name), **changes})
            flags += [*SMALL_BLOCKS, "--draft-config", str(config), "--hidden-states-path", f"{states}-of-blocks"]
        log = train(printed, folder / "checkpoints", *(["--dry-run"] if folder.name.endswith("round-trip") else flags))
        (folder / "training.log").write_text(log)

    def _measure(self, name: str, launch: list[str]) -> dict[str, Any]:
        """Measure a drafter on the traffic. `general` and `tuned-100` are also measured on general prompts."""
        experiment, replies = self.experiment, self.work / "drafters" / name / "replies.jsonl"
        replies.unlink(missing_ok=True)
        with real.sglang(*experiment.server_flags, *launch, *MEASURED_SERVER, model=experiment.model) as url:
            found = {"traffic": self._measure_on("traffic", name, url, "--no-split", "--write-replies", replies)}
            (state,) = get_json(f"{url}/get_server_info")["internal_states"]
            if experiment.is_toy and not name.endswith(
                "round-trip"
            ):  # this comes last, because its second round changes the server's average
                found["parts"] = self._measure_on("traffic", name, url)["parts"]
            elif not experiment.is_toy and name in ("general", "tuned-100"):
                found["general"] = self._measure_on("general", name, url)
        return {**found, "server_accept_length": state["avg_spec_accept_length"]}

    def _measure_on(self, job: str, name: str, url: str, *flags: object) -> dict[str, Any]:
        """Measure at temperature 0, since SGLang verifies greedily on a CPU, and keep the result as JOB/NAME.json."""
        folder = self.work / job
        against = () if name == "general" else ("--against", folder / "general.json")
        where = ("--base-url", url, "--prompts", folder / "all", "--config", folder / "datasets.yaml")
        said = pipeline("measure", *where, "--temperature", 0, "--concurrency", IN_FLIGHT, "--json", *against, *flags)
        (folder / f"{name}.json").write_text(said)
        return json.loads(said)

    def _report(self, names: list[str]) -> str:
        folder = self.work / "traffic"
        measured = (folder / f"{name}.json" for name in names)
        return pipeline("report", "--out", folder / "out", "--to", self.work / "report.html", "--measured", *measured)

    def _predict(self, name: str) -> dict[str, Any]:
        """Compare a drafter's replies with speculators' prediction, and with the replies in OUT."""
        folder = self.work / "drafters" / name
        paths = (self.experiment.model, folder / "checkpoints/checkpoint_best", folder / "replies.jsonl")
        # OUT holds the greedy reply that the server gave to each held-out prompt with no drafter.
        stored = {
            row["prompt_id"]: row["input_ids"].tolist() for row in stored_rows(self.work / "traffic/out").values()
        }
        same = sum(reply["prompt_ids"] + reply["output_ids"] == stored[reply["id"]] for reply in self._replies(folder))
        return {**with_trainers("-m", "lab.proof.prediction", *paths), "same_as_without_drafter": same}

    def _round_trip(self, *names: str) -> dict[str, Any]:
        """Compare a drafter with its copy that went through --from-drafter and `convert` untrained."""
        folders = [self.work / "drafters" / name for name in names]
        before, after = (
            {name: tensor.read().tobytes() for name, tensor in open_checkpoint(folder / "drafter").tensors.items()}
            for folder in folders
        )
        same = [one == other for one, other in zip(*map(self._replies, folders), strict=True)]
        return {"same_tensors": before == after, "replies": len(same), "same_drafts": sum(same)}

    def _replies(self, folder: Path) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (folder / "replies.jsonl").read_bytes().splitlines()]
