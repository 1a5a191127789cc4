"""Open OUT and the exports with the trainers' own code, in their environment, and print what they saw."""

import json
import shlex
import sys
from pathlib import Path

import datasets
import torch
import yaml
from specforge.config.schema import load_config
from specforge.data.preprocessing import generate_vocab_mapping_file
from specforge.data.prompt_builder import prepare_prompt_tasks
from speculators.train.config import TrainConfig
from speculators.train.data import ArrowDataset
from speculators.train.vocab_mapping import save_token_frequency_distribution

folder, job = Path(sys.argv[1]), json.loads(sys.argv[2])
seen = {}
for name in ("out", "speculators"):
    rows = ArrowDataset(max_len=4096, datapath=str(folder / name), on_missing="raise").data
    seen[name] = [[row["input_ids"].tolist(), row["loss_mask"].tolist()] for row in rows]
options = dict.fromkeys(("chat_template", "cache_dir", "cache_key", "num_proc"))
tasks = prepare_prompt_tasks(
    folder / "specforge/train.jsonl",
    None,
    max_length=4096,
    is_preformatted=False,
    train_only_last_turn=False,
    **options,
)
seen["specforge"] = [[list(task["payload"]["input_ids"]), list(task["payload"]["loss_mask"])] for task in tasks]
# The call with which TorchSpec opens a Parquet file.
rows = datasets.load_dataset("parquet", data_files=str(folder / "torchspec/train.parquet"), streaming=True)["train"]
assert {"input_ids", "loss_mask"} <= set(rows.column_names), "TorchSpec would render these rows again"
seen["torchspec"] = [[row["input_ids"], row["loss_mask"]] for row in rows]
seen["messages"] = len(datasets.load_dataset("json", data_files=str(folder / "messages/train.jsonl"))["train"])

exported = datasets.load_from_disk(folder / "speculators")
save_token_frequency_distribution(exported, folder / "theirs.pt")
seen["token_freq"] = torch.load(folder / "theirs.pt") == torch.load(
    folder / "speculators/token_freq.pt", weights_only=True
)
seen["mappings"] = []
for name, size in job["draft_sizes"].items():
    theirs = torch.load(generate_vocab_mapping_file(exported, job["target_size"], size, str(folder / "cache"), name))
    ours = torch.load(folder / name / "vocab_mapping.pt", weights_only=True)
    seen["mappings"] += [
        ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in ("d2t", "t2d")
    ]

seen["speculators_command"] = TrainConfig.resolve(shlex.split(job["speculators"])[2:]).model_dump_json()
(folder / "run.yaml").write_text(yaml.dump(job["run_yaml"]))
seen["specforge_command"] = load_config(str(folder / "run.yaml"), shlex.split(job["specforge"])[4:]).model_dump_json()
seen["kimi_model"] = load_config(str(folder / "run.yaml"), job["kimi_overrides"]).model.model_dump(mode="json")
print(json.dumps(seen))
