"""Train the toy model from nothing: a four-layer Llama that thinks, answers and calls a tool in Kimi's format.

usage: python -m lab.toy_model FOLDER (in SGLang's environment)
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

import tokenizers
import torch
import transformers

from lab.toy_language import WORDS, lesson

STEPS, BATCH, CONTEXT = 700, 16, 4096
END = "<|im_end|>"
HIDDEN = ["[PAD]", END, "<|im_user|>", "<|im_assistant|>", "<|im_system|>", "<|im_middle|>"]
# These tokens are not special tokens, so they survive skip_special_tokens and SGLang's parsers see them.
VISIBLE = [
    *("<think>", "</think>", "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    *("<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"),
]


def make_tokenizer(random: Random) -> Any:
    raw = tokenizers.Tokenizer(tokenizers.models.BPE())
    raw.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    raw.decoder = tokenizers.decoders.ByteLevel()
    texts = [text or "" for _ in range(2000) for text in lesson(random)[2:]]
    texts += [
        " ".join(WORDS),
        "user",
        "assistant",
        "system",
        "tool",
        "What is plus",
        "Say",
        "Think forever",
        "Weather in Oslo Paris Lima",
    ] * 200
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    size = 576 - len(HIDDEN + VISIBLE)
    raw.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    )
    raw.add_special_tokens(HIDDEN)
    raw.add_tokens([tokenizers.AddedToken(token, special=False, normalized=False) for token in VISIBLE])
    template = Path(__file__).with_name("toy_template.jinja").read_text()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=raw, eos_token=END, pad_token="[PAD]", chat_template=template
    )


def make_batch(tokenizer: Any, random: Random) -> dict[str, Any]:
    pairs = []
    for _ in range(BATCH):
        messages, tools, reasoning, answer = lesson(random)
        thinking = answer is None or random.random() < 0.85
        prompt = tokenizer.apply_chat_template(
            messages, tools=tools, thinking=thinking, add_generation_prompt=True, tokenize=False
        )
        reply = reasoning if answer is None else f"{reasoning}</think>" * thinking + answer + END
        pairs.append((tokenizer.encode(prompt), tokenizer.encode(reply)))
    width = max(len(prompt) + len(reply) for prompt, reply in pairs)
    ids = [(prompt + reply + [tokenizer.pad_token_id] * width)[:width] for prompt, reply in pairs]
    labels = [([-100] * len(prompt) + reply + [-100] * width)[:width] for prompt, reply in pairs]
    return {"input_ids": torch.tensor(ids), "labels": torch.tensor(labels)}


def main(folder: Path) -> None:
    random = Random(0)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    tokenizer = make_tokenizer(random)
    stops = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    shape = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=CONTEXT, tie_word_embeddings=False, **shape, **stops
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(STEPS):
        model(**make_batch(tokenizer, random)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.generation_config = transformers.GenerationConfig(**stops)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    settings = folder / "tokenizer_config.json"  # Name the tokenizer's class in a way that transformers 4 also knows.
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "tokenizer_class": "PreTrainedTokenizerFast"}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
