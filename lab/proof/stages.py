"""The proof, one stage after another. A finished stage leaves its result in the work folder, and is not run again.

`finetune` trains a `general` drafter on general prompts. SGLang then serves that drafter and logs some traffic. After
`ingest`, a second `finetune` makes `tuned` from that traffic.

With the toy model, `finetune` also trains a drafter of each block kind on the traffic, and every drafter is checked.
"""

import json
import shlex
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import openai
import orjson

from lab import real
from lab.commands import convert, export, pipeline, train, trainer_python, with_trainers
from lab.processes import get_json
from lab.proof.experiment import Experiment, write_config
from pipeline.core import files
from pipeline.drafters.checkpoint import kind_named, open_checkpoint
from pipeline.drafters.target import read_target_model
from pipeline.sources import request_log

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
SMALL_BLOCKS = ("--max-anchors", "64", "--markov-rank", "16", "--selector-rank", "16")
# A drafter that has mastered the traffic makes the same drafts in spite of a fault. So the block drafters get one epoch
# at these low rates, and the EAGLE-3 drafter that is checked is the general one.
RATES = {"dflash": "7e-4", "dflash2": "2.5e-4", "dspark": "7e-4"}
IN_FLIGHT = 48  # the most that SGLang runs at once with a drafter
MEASURING = ("--temperature", 0, "--concurrency", IN_FLIGHT)  # only greedy replies can be compared one by one


class Proof:
    def __init__(self, experiment: Experiment, work: Path, base_url: str | None = None) -> None:
        self.experiment = experiment
        self.work = work.absolute()
        self.base_url = base_url

    def run(self) -> dict[str, Any]:
        experiment, work = self.experiment, self.work
        settings = orjson.loads(orjson.dumps(asdict(experiment), default=str))
        if self._once("settings", lambda: settings) != settings:
            raise SystemExit(f"{work} holds a run with other settings. Name another --work.")
        self._once("generate", self._generate)
        new = ("--out", work / "prompts/out", "--drafter-kind", experiment.kind, *experiment.general_flags)
        training = (*experiment.general_training, *self._with_layers(experiment.kind, experiment.layers))
        result: dict[str, Any] = {"general": self._finetune("general", new, training)}
        self._once("serve traffic", self._serve_traffic)
        pipeline("ingest", work / "log", "--model", experiment.model, "--out", work / "traffic")
        warm = ("--out", work / "traffic", "--from-drafter", work / "general/drafter", *experiment.traffic_flags)
        result["tuned"] = self._finetune("tuned", warm, experiment.traffic_training)
        if experiment.is_toy:
            for kind, layers in BLOCK_LAYERS.items():
                new = ("--out", work / "traffic", "--drafter-kind", kind, "--epochs", 1)
                training = (*SMALL_BLOCKS, "--lr", RATES[kind], *self._with_layers(kind, layers))
                result[kind] = self._finetune(kind, new, training)
            result["kinds"] = {
                "eagle3": result["tuned"] | self._checks("general", work / "tuned/before.replies.jsonl"),
                **{kind: result[kind] | self._checks(kind, work / kind / "after.replies.jsonl") for kind in RATES},
            }
        else:
            result["cost"] = self._once("measure on general prompts", self._cost_on_general_prompts)
        files.write_json(work / "result.json", result)
        return result

    def _once(self, name: str, stage: Callable[[], Any]) -> Any:
        path = self.work / "stages" / f"{name}.json"
        if not path.exists():
            print(f"{name} ...", file=sys.stderr, flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.write_json(path, stage())
        return files.read_json(path)

    def _generate(self) -> None:
        experiment, folder = self.experiment, self.work / "prompts"
        server = real.sglang(*experiment.server_flags, model=experiment.model, fast=not experiment.is_toy)
        with nullcontext(self.base_url) if self.base_url else server as url:
            flags = ["--config", write_config(experiment, folder), "--out", folder / "out"]
            pipeline("run", *flags, "--base-url", url, "--concurrency", 128)

    def _with_layers(self, kind: str, layers: dict[str, Any]) -> tuple[str, ...]:
        """Return the trainer's flags that give a new drafter these settings for its layers."""
        if not layers:
            return ()
        usual = kind_named(kind).recipe_for_new(read_target_model(str(self.experiment.model)), None).draft_config
        files.write_json(path := self.work / f"{kind}-layers.json", {**(usual or {}), **layers})
        return ("--draft-config", str(path))

    def _finetune(self, name: str, flags: tuple[object, ...], training: tuple[str, ...]) -> dict[str, Any]:
        """Make one drafter, and return its report and its measurement."""
        folder, scripts = self.work / name, self.work / "scripts"
        on_a_cpu = ("--trainer-python", trainer_python(scripts), *real.flags_of_serve(scripts))
        flags = (*flags, f"--train-flags={shlex.join(training)}", *MEASURING, *on_a_cpu, *self.experiment.server_flags)
        self._once(f"finetune {name}", lambda: pipeline("finetune", "--to", folder, *flags))
        return {"report": (folder / "report.txt").read_text(), "measured": files.read_json(folder / "after.json")}

    @contextmanager
    def _serving(self, drafter: Path, *flags: str) -> Iterator[str]:
        drafting = open_checkpoint(drafter).speculative_flags()
        flags = (*self.experiment.server_flags, *drafting, "--skip-server-warmup", *flags)
        with real.sglang(*flags, model=self.experiment.model) as url:
            yield url

    def _serve_traffic(self) -> None:
        """Be the user's clients, while the server has the general drafter and logs its requests."""
        logging = [str(self.work / "log") if word == "FOLDER" else word for word in request_log.FLAGS.split()]
        settings = {"model": "any", "temperature": 0, "max_tokens": self.experiment.generation["max_tokens"]}
        with self._serving(self.work / "general/drafter", *logging) as url, ThreadPoolExecutor(IN_FLIGHT) as clients:
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=7200)
            list(clients.map(lambda row: client.chat.completions.create(**row, **settings), self.experiment.traffic))

    def _cost_on_general_prompts(self) -> dict[str, Any]:
        general = self.work / "general"
        with self._serving(self.work / "tuned/drafter") as url:
            return self._measure(url, general, "--no-split", "--against", general / "after.json")

    def _measure(self, url: str, round_folder: Path, *flags: object) -> dict[str, Any]:
        where = ("--base-url", url, "--prompts", round_folder / "export")
        return json.loads(pipeline("measure", *where, *MEASURING, "--json", *flags))

    def _checks(self, name: str, replies: Path) -> dict[str, Any]:
        """Check the drafter of the round `name`. `replies` are from serving it on the held-out traffic."""
        drafts = self._once(f"predict {name}", lambda: self._predict(self.work / name, replies))
        return {"drafts": drafts, "round_trip": self._once(f"copy {name}", lambda: self._round_trip(name, replies))}

    def _predict(self, folder: Path, replies: Path) -> dict[str, Any]:
        """Compare a drafter's replies with speculators' prediction, and with those of a server that had no drafter."""
        last_epoch = max(folder.glob("checkpoints/[0-9]*"), key=lambda path: int(path.name))
        predicted = with_trainers("-m", "lab.proof.prediction", self.experiment.model, last_epoch, replies)
        plain = {reply["id"]: reply["output_ids"] for reply in _lines(self.work / "dflash/before.replies.jsonl")}
        same = sum(reply["output_ids"] == plain[reply["id"]] for reply in _lines(replies))
        return {**predicted, "same_as_without_drafter": same}

    def _round_trip(self, name: str, original_replies: Path) -> dict[str, Any]:
        """Compare a drafter with its copy that went through --from-drafter and `convert` untrained.

        The copy's server also gives its own average acceptance. It updates that figure only when it writes a log line.
        """
        original, copy = self.work / name, self.work / f"{name}-copy"
        printed = export(copy / "export", "--out", self.work / "traffic", "--from-drafter", original / "drafter")
        train(printed, copy / "checkpoint", "--dry-run")
        convert(copy / "checkpoint", copy / "drafter")
        (replies := copy / "replies.jsonl").unlink(missing_ok=True)
        with self._serving(copy / "drafter", "--decode-log-interval", "1") as url:
            tuned = self.work / "tuned"
            against = ("--against", tuned / "after.json")
            measured = self._measure(url, tuned, "--no-split", "--write-replies", replies, *against)
            (state,) = get_json(f"{url}/get_server_info")["internal_states"]
            parts = self._measure(url, tuned)["parts"]
        before, after = (
            {name: tensor.read().tobytes() for name, tensor in open_checkpoint(folder / "drafter").tensors.items()}
            for folder in (original, copy)
        )
        same = [one == other for one, other in zip(_lines(original_replies), _lines(replies), strict=True)]
        found = {"same_tensors": before == after, "replies": len(same), "same_drafts": sum(same)}
        return {**found, "measured": measured, "parts": parts, "server_accept_length": state["avg_spec_accept_length"]}


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
