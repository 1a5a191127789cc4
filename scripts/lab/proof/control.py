"""The training set to compare with: the same prompts, with answers rendered through the chat template.

usage: python -m lab.proof.control JOB_JSON_FILE (in the trainers' environment)

The job has `model`, `export`, `answers` (row id: {"messages", "tools", "answer"}) and `control`, the folder to write.
With `matched`, each prompt's two rows are cut to the shorter one, and the export's rows go to that folder. Both sets
then have the same number of loss tokens at the same positions. The last line printed is the sizes, as JSON.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers

Example = tuple[list[int], list[int]]  # the prompt's ids, and the ids that are trained on


def rendered_answer(tokenizer: Any, turn: dict[str, Any]) -> list[int]:
    """What the template puts after the prompt, up to and with the end-of-turn token."""
    options = {"tools": turn["tools"], "tokenize": False}
    prompt = tokenizer.apply_chat_template(turn["messages"], add_generation_prompt=True, **options)
    whole = tokenizer.apply_chat_template([*turn["messages"], turn["answer"]], **options)
    if not whole.startswith(prompt):
        raise SystemExit("This chat template renders a prompt differently once it has an answer. Use another model.")
    ids = tokenizer.encode(whole.removeprefix(prompt), add_special_tokens=False)
    return ids[: ids.index(tokenizer.eos_token_id) + 1]


def write_training_set(folder: str, examples: list[Example]) -> None:
    """The files of a speculators export."""
    rows = [
        {"input_ids": prompt + reply, "loss_mask": [0] * len(prompt) + [1] * len(reply), "seq_len": len(prompt + reply)}
        for prompt, reply in examples
    ]
    datasets.Dataset.from_list(rows).with_format("torch").save_to_disk(folder)
    frequencies = Counter(token for _, reply in examples for token in reply)
    torch.save(dict(frequencies), Path(folder, "token_freq.pt"))


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_bytes())
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    ours: list[Example] = []
    control: list[Example] = []
    for row in datasets.load_from_disk(job["export"]).with_format(None):
        start = row["loss_mask"].index(1)
        prompt, reply = row["input_ids"][:start], row["input_ids"][start:]
        answer = rendered_answer(tokenizer, job["answers"][row["id"]])
        length = min(len(reply), len(answer)) if job["matched"] else None
        ours.append((prompt, reply[:length]))
        control.append((prompt, answer[:length]))
    write_training_set(job["control"], control)
    if job["matched"]:
        write_training_set(job["matched"], ours)
    sizes = {"ours": ours, "control": control}
    print(json.dumps({arm: sum(len(reply) for _, reply in examples) for arm, examples in sizes.items()}))


if __name__ == "__main__":
    main()
