"""Train speculators' own EAGLE-3 model on the CPU, on the toy model's hidden states, and score it on held-out rows.

usage: python -m lab.drafter JOB_JSON (in the trainers' environment). The last line printed is the result, as JSON.
The job has `model`, `tokens` (a speculators export), `steps`, `seeds` and optionally `messages` (a messages export of
the same conversations, which is rendered through the chat template for a second drafter).
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import datasets
import torch
import transformers
from safetensors.torch import save_file
from speculators.losses import resolve_loss_config
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.data import ArrowDataset, CollateFn
from speculators.train.vocab_mapping import build_vocab_mappings_from_distribution

LAYERS = [1, 2, 3]
PACKED, ROWS_PER_STEP = 768, 6
DRAFT_VOCABULARY = 400
HELD_OUT = 0.1


def with_hidden_states(folder: Path, target: Any) -> Any:
    """speculators' own loader, after storing what a vLLM server would have given it."""
    captured: dict[str, Any] = {}
    hook = target.model.norm.register_forward_pre_hook(lambda _, given: captured.update(last=given[0]))
    (folder / "hidden_states").mkdir(exist_ok=True)
    for index, row in enumerate(datasets.load_from_disk(folder)):
        with torch.no_grad():
            states = target(row["input_ids"][None], output_hidden_states=True).hidden_states
        stacked = torch.stack([*(states[layer][0] for layer in LAYERS), captured["last"][0]], dim=1)
        save_file(
            {"token_ids": row["input_ids"], "hidden_states": stacked}, folder / f"hidden_states/hs_{index}.safetensors"
        )
    hook.remove()
    return ArrowDataset(max_len=PACKED, datapath=str(folder), on_missing="raise", hidden_states_dtype=torch.float32)


def render_again(conversations: list[dict[str, Any]], tokenizer: Any, folder: Path) -> None:
    """What a trainer that takes text does: one row per conversation, with each assistant turn in the loss."""
    opening, end = tokenizer.convert_tokens_to_ids(["<|im_assistant|>", "<|im_end|>"])
    rows = []
    for conversation in conversations:
        text = tokenizer.apply_chat_template(
            conversation["messages"], tools=conversation["tools"] or None, tokenize=False
        )
        ids = tokenizer.encode(text)
        mask = [0] * len(ids)
        for start in (index + 3 for index, token in enumerate(ids) if token == opening):
            stop = ids.index(end, start) + 1
            mask[start:stop] = [1] * (stop - start)
        rows.append({"input_ids": ids, "loss_mask": mask, "seq_len": len(ids)})
    datasets.Dataset.from_list(rows).with_format("torch").save_to_disk(folder)


def batch_of(items: list[Any], width: int) -> dict[str, Any]:
    length = min(sum(len(item["input_ids"]) for item in items), PACKED)
    batch = CollateFn(length, width, dtype=torch.float32, preprocess=shift_batch)(items)
    return {name: value for name, value in batch.items() if torch.is_tensor(value)}


def train(job: dict[str, Any], config: Any, data: Any, count: int, seed: int) -> tuple[Any, list[float]]:
    torch.manual_seed(seed)
    frequencies = torch.load(Path(job["tokens"], "token_freq.pt"), weights_only=True)
    d2t, t2d = build_vocab_mappings_from_distribution(frequencies, DRAFT_VOCABULARY, config.vocab_size)
    drafter = Eagle3DraftModel.from_training_args(
        transformers.LlamaConfig.from_dict({**config.to_dict(), "num_hidden_layers": 1}),
        **{"t2d": t2d, "d2t": d2t, "draft_vocab_size": DRAFT_VOCABULARY, "norm_before_residual": True, "ttt_steps": 3},
        **{"verifier_name_or_path": job["model"], "target_layer_ids": LAYERS, "draft_attn_impl": "sdpa"},
    )
    optimizer = torch.optim.AdamW([weight for weight in drafter.parameters() if weight.requires_grad], lr=3e-3)
    random, losses = Random(seed), []
    for _ in range(job["steps"]):
        batch = batch_of([data[index] for index in random.sample(range(count), ROWS_PER_STEP)], config.hidden_size)
        _, loss, _ = drafter(**batch, ttt_steps=3, loss_config=resolve_loss_config("kl_div", "eager"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return drafter, losses


def guesses(drafter: Any, item: Any, width: int) -> tuple[Any, Any]:
    """For each position from 1, the drafter's guess at the next token, and the target's own first choice."""
    batch = batch_of([item], width)
    with torch.no_grad():
        (drafted,), _, _ = drafter(**batch, ttt_steps=1, loss_config=resolve_loss_config("kl_div", "eager"))
    return drafted[0] + drafter.d2t[drafted[0]], batch["verifier_last_hidden_states"][0]


def score(drafter: Any, target: Any, items: list[Any], closing: int) -> dict[str, float]:
    """The share of held-out tokens at which the drafter's first guess is the target's first choice."""
    right, total = {"reasoning": 0, "answer": 0}, {"reasoning": 0, "answer": 0}
    for item in items:
        drafted, last = guesses(drafter, item, target.config.hidden_size)
        ids, start = item["input_ids"].tolist(), int(item["loss_mask"].int().argmax())
        agrees = (drafted == target.lm_head(target.model.norm(last)).argmax(-1)).tolist()
        split = ids.index(closing, start) + 1 if closing in ids[start:] else len(ids)
        for part, span in (("reasoning", slice(start - 2, split - 2)), ("answer", slice(split - 2, len(ids) - 2))):
            right[part] += sum(agrees[span])
            total[part] += len(agrees[span])
    return {**{part: right[part] / total[part] for part in right}, **{f"{part}_tokens": total[part] for part in total}}


def results(job: dict[str, Any], scratch: Path) -> Iterator[dict[str, Any]]:
    target = transformers.LlamaForCausalLM.from_pretrained(job["model"]).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(job["model"])
    exact = with_hidden_states(Path(job["tokens"]), target)
    owners = list(datasets.load_from_disk(job["tokens"]).with_format(None)["prompt_id"])
    count = owners.index(owners[int(len(owners) * (1 - HELD_OUT))])  # at the start of a conversation
    arms = {"stored ids": (exact, count)}
    if "messages" in job:
        rows = map(json.loads, Path(job["messages"], "train.jsonl").read_bytes().splitlines())
        trained = set(owners[:count])
        conversations = [row for row in rows if row["id"].rpartition("-")[2] in trained]
        render_again(conversations, tokenizer, scratch)
        arms["rendered again"] = (with_hidden_states(scratch, target), len(conversations))
    held_out = [exact[index] for index in range(count, len(owners)) if len(exact[index]["input_ids"]) <= PACKED]
    for name, (data, rows_in_training) in arms.items():
        for seed in range(job["seeds"]):
            drafter, losses = train(job, target.config, data, rows_in_training, seed)
            scores = score(drafter.eval(), target, held_out, tokenizer.convert_tokens_to_ids("</think>"))
            yield {"data": name, "rows": rows_in_training, "held_out": len(held_out), "losses": losses, **scores}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps(list(results(json.loads(sys.argv[1]), Path(temporary)))))
