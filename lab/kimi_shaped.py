"""A tiny model in Kimi-K2.5's shape: the multimodal wrapper, remote code, and MLA weights under `language_model.`.

usage: python -m lab.kimi_shaped TOY FOLDER (in SGLang's environment)

The model has the toy model's tokenizer and template. Its attention adds nothing, its MLPs add little, and its head
maps each token of REPLY to the next token. SGLang's own forward pass therefore gives that reply to every prompt.
"""

import json
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

REPLY = "<think>Let me see</think>The answer is 5.<|im_end|>"  # each token appears once, so it decides the next
# With these sizes the trainer would choose a head size of 24. Like Kimi's 112, FlashInfer has no kernel for it.
HIDDEN, LAYERS, HEADS = 96, 8, 4
CONFIGURATION = """
from transformers import PretrainedConfig


class TextConfig(PretrainedConfig):
    model_type = "deepseek_v3"

    def __init__(self, rope_theta=10000.0, rope_scaling=None, max_position_embeddings=4096, **kwargs):
        self.rope_theta, self.rope_scaling = rope_theta, rope_scaling
        self.max_position_embeddings = max_position_embeddings
        super().__init__(**kwargs)


class KimiK25Config(PretrainedConfig):
    model_type = "kimi_k25"

    def __init__(self, text_config=None, vision_config=None, **kwargs):
        self.text_config = TextConfig(**text_config) if isinstance(text_config, dict) else text_config
        self.vision_config = PretrainedConfig(**vision_config) if isinstance(vision_config, dict) else vision_config
        super().__init__(**kwargs)
"""
# A processor with just enough for SGLang to construct it. It cannot process images.
PROCESSOR = """
from types import SimpleNamespace

from transformers import AutoTokenizer
from transformers.processing_utils import ProcessorMixin


class KimiK25Processor(ProcessorMixin):
    def __init__(self, tokenizer):
        self.tokenizer, self.chat_template = tokenizer, tokenizer.chat_template
        sizes = dict(patch_size=14, merge_kernel_size=2, in_patch_limit=16384, patch_limit_on_one_side=512)
        settings = dict(sizes, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        self.media_processor = self.image_processor = SimpleNamespace(media_proc_cfg=settings)

    @classmethod
    def from_pretrained(cls, path, **kwargs):
        return cls(AutoTokenizer.from_pretrained(path, trust_remote_code=True))
"""


def config(vocab_size: int, end: int, pad: int) -> dict[str, object]:
    shared = {"eos_token_id": end, "pad_token_id": pad, "tie_word_embeddings": False, "dtype": "bfloat16"}
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "beta_fast": 32.0}
    text = {
        **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2", "vocab_size": vocab_size, **shared},
        **{"hidden_size": HIDDEN, "intermediate_size": 128, "num_hidden_layers": LAYERS, "hidden_act": "silu"},
        **{"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "q_lora_rank": 32, "kv_lora_rank": 32},
        **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "attention_bias": False},
        **{"first_k_dense_replace": LAYERS, "moe_intermediate_size": 32, "moe_layer_freq": 1, "n_group": 1},
        **{"topk_group": 1, "n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
        **{"num_nextn_predict_layers": 0, "rms_norm_eps": 1e-5, "initializer_range": 0.02},
        **{"max_position_embeddings": 4096, "rope_theta": 50000.0},
        "rope_scaling": {**yarn, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    }
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    vision = {"patch_size": 14, "merge_kernel_size": [2, 2], "mm_hidden_size": 32, "text_hidden_size": HIDDEN}
    return {
        **{"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25", **shared},
        "auto_map": {"AutoConfig": "configuration.KimiK25Config"},
        "media_placeholder_token_id": pad,
        "text_config": text,
        "vision_config": {**vision, **tower, **{f"vt_{key}": size for key, size in tower.items()}},
    }


def weights(vocab_size: int, reply: list[int]) -> dict[str, object]:
    torch.manual_seed(0)
    embedding, head = torch.randn(vocab_size, HIDDEN), 0.02 * torch.randn(vocab_size, HIDDEN)
    for token, following in pairwise(reply):
        head[following] = embedding[token]
    layer = {
        **{"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,), "mlp.gate_proj": (128, HIDDEN)},
        **{"mlp.up_proj": (128, HIDDEN), "mlp.down_proj": (HIDDEN, 128), "self_attn.q_a_proj": (32, HIDDEN)},
        **{"self_attn.q_a_layernorm": (32,), "self_attn.q_b_proj": (HEADS * 24, 32), "self_attn.kv_a_layernorm": (32,)},
        **{"self_attn.kv_a_proj_with_mqa": (40, HIDDEN), "self_attn.kv_b_proj": (HEADS * 32, 32)},
        "self_attn.o_proj": (HIDDEN, HEADS * 16),
    }
    tensors = {f"model.layers.{n}.{name}": torch.zeros(shape) for n in range(LAYERS) for name, shape in layer.items()}
    for name, tensor in tensors.items():  # so that no two layers have the same hidden states
        if ".mlp." in name:
            tensor.normal_(std=0.06)
        elif "post_attention_layernorm" in name:
            tensor.fill_(1)
    tensors |= {"model.embed_tokens": embedding, "lm_head": head, "model.norm": torch.ones(HIDDEN)}
    return {f"language_model.{name}.weight": tensor.bfloat16() for name, tensor in tensors.items()}


def main(toy: Path, folder: Path) -> None:
    for path in (*toy.glob("tokenizer*"), *toy.glob("*.jinja"), toy / "generation_config.json"):
        shutil.copy(path, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy)
    texts = {
        "config.json": json.dumps(config(len(tokenizer), tokenizer.eos_token_id, tokenizer.pad_token_id)),
        "configuration.py": CONFIGURATION,
        "preprocessor_config.json": json.dumps({"auto_map": {"AutoProcessor": "processor.KimiK25Processor"}}),
        "processor.py": PROCESSOR,
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    save_file(weights(len(tokenizer), tokenizer.encode(REPLY)), folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
