"""The table of model families: what differs from one model to the next. To support a new family, add a row.

`serve` and the probe's advice look up one model's row by the model's name. The rules and the probe use the markers of
all rows at once, because a server may give its model any name, and another tool's data may name no model.

The parser names, the think tags and the tool markup follow the source of SGLang 0.5.23.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

AUTO = "auto"  # With this parser name, SGLang chooses a parser from the model's chat template.


@dataclass(frozen=True)
class ThinkTags:
    """The text that a model writes before and after its reasoning."""

    start: str
    end: str
    answer_is_plain: bool = True  # False if the answer has markup of its own, which only SGLang's parser can remove


@dataclass(frozen=True)
class ToolMarkup:
    """The text that a model writes around a tool call."""

    call_start: str | None  # None if a call begins like any other message
    call_end: str | None  # None if a call simply ends with its arguments
    section_start: str | None = None  # Some models put one section around all the calls of a reply.
    arguments_start: str | None = None
    # A regular expression for what follows a start marker in a real call. With it, a reply may mention the marker.
    followed_by: str = ""
    empty_call: str | None = None  # a call with no name and no arguments, from which the probe learns a call's overhead
    # The id that SGLang's chat endpoint gives a call. `number` counts the calls of the whole conversation from 0.
    call_id: str = "call_{number:024}"

    @property
    def opener(self) -> str | None:
        """Return the marker that comes first in a reply's tool calls."""
        return self.section_start or self.call_start


@dataclass(frozen=True)
class TurnMarkers:
    """The text with which a chat template opens and ends the turns of a conversation."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]  # the marker that ends a turn, and then any marker that ends the whole text
    # gpt-oss writes one reply as several messages, and opens each with this marker. That does not start a new turn.
    reply_part_start: str | None = None


@dataclass(frozen=True)
class WeightNames:
    """The names of two tensors in the model's files. A trainer copies both into a new drafter."""

    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"


THINK = ThinkTags("<think>", "</think>")


@dataclass(frozen=True)
class Family:
    """One row of the table."""

    name: str
    pattern: str  # a regular expression that is searched for in the model's name, in lower case
    reasoning_parser: str  # the value of SGLang's --reasoning-parser
    tool_parser: str  # the value of SGLang's --tool-call-parser
    tool_markup: ToolMarkup | None
    turn_markers: TurnMarkers
    think_tags: ThinkTags = THINK
    reasons: bool = True  # False for a model that never writes reasoning, and so needs no reasoning parser
    thinking_switch: str = "enable_thinking"  # the chat template's variable that turns reasoning on and off
    weights: WeightNames = WeightNames()
    # True if the chat template is known to leave the reasoning out when it renders a finished answer.
    template_drops_reasoning: bool = False
    architecture: str | None = None  # as in config.json; None if the family's models differ in it
    mask_token_id: int | None = None  # what the family's public block drafters put in the place of a token to come
    # What stands in for config.json if that file cannot be read. It is empty if the family's models differ in size.
    known_config: Mapping[str, Any] = field(default_factory=dict, compare=False)


KIMI_CALLS = ToolMarkup(
    "<|tool_call_begin|>",
    "<|tool_call_end|>",
    section_start="<|tool_calls_section_begin|>",
    arguments_start="<|tool_call_argument_begin|>",
    empty_call=(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>"
    ),
    call_id="functions.{name}:{number}",
)
TAGGED_CALLS = ToolMarkup(
    "<tool_call>", "</tool_call>", empty_call='<tool_call>\n{"name": "", "arguments": {}}\n</tool_call>'
)
_DEEPSEEK_CALLS = ToolMarkup("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>")
# Each version of DeepSeek has its own name for the section's tag, so the row holds only the start that they share.
_DSML_CALLS = ToolMarkup("<｜DSML｜invoke", "</｜DSML｜invoke>", "<｜DSML｜")
_KIMI_WEIGHTS = WeightNames("language_model.model.embed_tokens.weight", "language_model.lm_head.weight")
# The part of Kimi-K2's config.json that a trainer needs.
_KIMI_K2_CONFIG = {
    "auto_map": {},
    **{"vocab_size": 163840, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61},
    **{"num_attention_heads": 64, "kv_lora_rank": 512, "rms_norm_eps": 1e-5},
    **{"max_position_embeddings": 262144, "rope_theta": 50000.0},
    "rope_scaling": {
        **{"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096},
        **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}

# Rows that further rows are made from.
_KIMI = Family(
    "Kimi",
    r"kimi",
    "kimi_k2",
    "kimi_k2",
    KIMI_CALLS,
    TurnMarkers(("<|im_user|>", "<|im_assistant|>", "<|im_system|>"), ("<|im_end|>", "[EOS]")),
    thinking_switch="thinking",
    template_drops_reasoning=True,
)
_KIMI_K2 = replace(
    _KIMI,
    name="Kimi-K2",
    pattern=r"kimi.?k2",
    architecture="DeepseekV3ForCausalLM",
    mask_token_id=163838,
    known_config=_KIMI_K2_CONFIG,
)
KIMI_K2_5 = replace(
    _KIMI_K2,
    name="Kimi-K2.5 and later",
    pattern=r"kimi.?k2.?[5-9]",
    weights=_KIMI_WEIGHTS,
    architecture="KimiK25ForConditionalGeneration",
)
_DEEPSEEK = Family(
    "DeepSeek-V3.1",
    r"deepseek.*v3[._]1",
    "deepseek-v3",
    "deepseekv31",
    _DEEPSEEK_CALLS,
    TurnMarkers(("<｜User｜>", "<｜Assistant｜>", "<｜begin▁of▁sentence｜>"), ("<｜end▁of▁sentence｜>",)),
    thinking_switch="thinking",
)
_QWEN3 = Family(
    "Qwen3", r"qwen", "qwen3", "qwen", TAGGED_CALLS, TurnMarkers(("<|im_start|>",), ("<|im_end|>", "<|endoftext|>"))
)
# SGLang 0.5.23 also has the name glm45 for this tool parser, but SGLang 1.0 has only glm.
_GLM = Family(
    "GLM-4.5", r"glm", "glm45", "glm", TAGGED_CALLS, TurnMarkers(("<|user|>", "<|assistant|>"), ("<|endoftext|>",))
)

# The first row whose pattern matches is the model's family, so a special case stands above the general one.
FAMILIES = (
    Family(
        "Kimi-K3",
        r"kimi.?k3",
        "kimi_k3",
        "kimi_k3",
        ToolMarkup(
            "<|open|>call",
            "<|close|>call<|sep|>",
            section_start="<|open|>tools<|sep|>",
            followed_by=r"\s*<\||\s+\w+=",
            call_id="{name}:{number}",
        ),
        TurnMarkers(("<|open|>message",), ("<|end_of_msg|>", "[EOS]")),
        ThinkTags("<|open|>think<|sep|>", "<|close|>think<|sep|>", answer_is_plain=False),
        thinking_switch="thinking",
        weights=_KIMI_WEIGHTS,
        architecture="KimiK3ForConditionalGeneration",
    ),
    KIMI_K2_5,
    replace(_KIMI_K2, name="Kimi-K2-Instruct", pattern=r"kimi.?k2.instruct", reasons=False),
    replace(
        _KIMI,
        name="Kimi-VL and Kimi-Dev",
        pattern=r"kimi.(vl|dev)",
        reasoning_parser="kimi",
        think_tags=ThinkTags("◁think▷", "◁/think▷"),
        template_drops_reasoning=False,
    ),
    _KIMI_K2,
    _KIMI,
    # This row stands above Qwen and Llama, because the models that were distilled from R1 have R1's chat template.
    replace(
        _DEEPSEEK,
        name="DeepSeek-R1",
        pattern=r"deepseek.*r1|r1.distill",
        reasoning_parser="deepseek-r1",
        tool_parser="deepseekv3",
    ),
    replace(
        _DEEPSEEK,
        name="DeepSeek-V4.1",
        pattern=r"deepseek.*v4[._]1",
        reasoning_parser="deepseek-v41",
        tool_parser="deepseekv41",
        tool_markup=replace(_DSML_CALLS, call_start="<｜DSML｜ invoke", call_end="</｜DSML｜ invoke>"),
        architecture="DeepseekV4ForCausalLM",
    ),
    replace(
        _DEEPSEEK,
        name="DeepSeek-V4",
        pattern=r"deepseek.*v4",
        reasoning_parser="deepseek-v4",
        tool_parser="deepseekv4",
        architecture="DeepseekV4ForCausalLM",
        tool_markup=_DSML_CALLS,
    ),
    replace(
        _DEEPSEEK,
        name="DeepSeek-V3.2",
        pattern=r"deepseek.*v3[._]?2",
        tool_parser="deepseekv32",
        tool_markup=_DSML_CALLS,
    ),
    _DEEPSEEK,
    replace(_DEEPSEEK, name="DeepSeek-V3", pattern=r"deepseek.*v3", tool_parser="deepseekv3", reasons=False),
    replace(
        _QWEN3,
        name="Qwen3.5 and later",
        pattern=r"qwen-?3[._][5-9](?!b)",
        tool_parser="qwen3_coder",
        weights=WeightNames(embedding="model.language_model.embed_tokens.weight"),
    ),
    replace(_QWEN3, name="Qwen3-Coder", pattern=r"qwen-?3.coder", tool_parser="qwen3_coder", reasons=False),
    # The chat templates of the next two open the reasoning themselves, so the parser must not wait for <think>.
    replace(_QWEN3, name="Qwen3-Thinking", pattern=r"qwen-?3.*thinking", reasoning_parser="qwen3-thinking"),
    replace(_QWEN3, name="QwQ", pattern=r"qwq", reasoning_parser="deepseek-r1"),
    replace(_QWEN3, name="Qwen2 and Qwen3-Instruct", pattern=r"qwen-?[12]|qwen-?3.*instruct", reasons=False),
    _QWEN3,
    replace(_GLM, name="GLM-4.7 and later", pattern=r"glm-?(4[._]7|5)", tool_parser="glm47"),
    _GLM,
    Family(
        "gpt-oss",
        r"gpt.oss",
        "gpt-oss",
        "gpt-oss",
        ToolMarkup(None, "<|call|>"),
        TurnMarkers(
            ("<|start|>user", "<|start|>system", "<|start|>developer"),
            ("<|end|>", "<|return|>"),
            reply_part_start="<|start|>assistant",
        ),
        ThinkTags("<|channel|>analysis<|message|>", "<|end|>", answer_is_plain=False),
    ),
    Family(
        "MiniMax-M2",
        r"minimax.?m2",
        "minimax",
        "minimax-m2",
        ToolMarkup("<minimax:tool_call>", "</minimax:tool_call>", followed_by=r"\s*<invoke"),
        TurnMarkers((), ()),
        architecture="MiniMaxM2ForCausalLM",
    ),
    # The names below cover many versions and fine-tunes with different chat templates, so SGLang chooses the parsers.
    Family(
        "Mistral",
        r"m(is|ix|inis|agis)tral|devstral",
        AUTO,
        AUTO,
        ToolMarkup("[TOOL_CALLS]", None, followed_by=r"\s*\[\s*\{|\w+(?:\[ARGS\]|\{)"),
        TurnMarkers(("[INST]",), ("</s>",)),
        ThinkTags("[THINK]", "[/THINK]"),
    ),
    Family("Llama 4", r"llama.?4", AUTO, AUTO, None, TurnMarkers(("<|header_start|>",), ("<|eot|>",))),
    Family(
        "Llama 3",
        r"llama.?3",
        AUTO,
        AUTO,
        ToolMarkup("<|python_tag|>", None, followed_by=r"\s*\{"),
        TurnMarkers(("<|start_header_id|>",), ("<|eot_id|>", "<|end_of_text|>")),
    ),
    Family("Gemma", r"gemma", AUTO, AUTO, None, TurnMarkers(("<start_of_turn>",), ("<end_of_turn>",))),
    Family("Phi", r"\bphi-?\d", AUTO, AUTO, None, TurnMarkers(("<|user|>", "<|assistant|>"), ("<|end|>",))),
)

# The distinct values of each column, in the order of the rows.
THINK_TAGS = tuple(dict.fromkeys(family.think_tags for family in FAMILIES))
TOOL_MARKUPS = tuple(dict.fromkeys(family.tool_markup for family in FAMILIES if family.tool_markup))
TURN_MARKERS = tuple(dict.fromkeys(family.turn_markers for family in FAMILIES))
THINKING_SWITCHES = tuple(dict.fromkeys(family.thinking_switch for family in FAMILIES))
REPLY_PART_STARTS = tuple(markers.reply_part_start for markers in TURN_MARKERS if markers.reply_part_start)

# SGLang runs these architectures with its code for DeepSeek-V2. Each entry is the start of an architecture's name.
# This goes by architecture and not by family, because the two do not line up: Kimi-K2 is a DeepseekV3ForCausalLM.
_DEEPSEEK_V2_CODE = ("DeepseekV2", "DeepseekV3", "KimiK2", "Glm4MoeLite", "GlmMoeDsa", "MistralLarge3")
# A drafter reads the model's hidden states, which SGLang's code for the model hands out through a method that is named
# set_HOOK_layers_to_capture. Most architectures have the hooks eagle3 and dflash. These have other hooks, or none.
DRAFTER_HOOKS = {
    **dict.fromkeys(("DeepseekV4ForCausalLM", "KimiLinearForCausalLM"), ("dspark",)),
    **dict.fromkeys(("KimiK3ForConditionalGeneration", "KimiK31ForConditionalGeneration"), ("dflash", "dspark")),
    **dict.fromkeys(("Glm4MoeForCausalLM", "MiniMaxM2ForCausalLM", "Llama4ForConditionalGeneration"), ("eagle3",)),
    **dict.fromkeys(("Qwen2ForCausalLM", "Qwen2MoeForCausalLM", "Qwen2_5_VLForConditionalGeneration"), ("eagle3",)),
    **dict.fromkeys(("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"), ("eagle3",)),
    **dict.fromkeys(("GemmaForCausalLM", "Gemma2ForCausalLM", "Glm4ForCausalLM", "MixtralForCausalLM"), ()),
    **dict.fromkeys(("KimiVLForConditionalGeneration", "PhiMoEForCausalLM"), ()),
}


def family_of(*names: str | None) -> Family | None:
    """Return the family of the model that has these names, Hub ids or paths, or None if no row matches.

    A path is read from its end, so /data/kimi/Qwen3-8B is a Qwen3.
    """
    parts = (part for name in names if name for part in reversed(name.lower().split("/")))
    return next((family for part in parts for family in FAMILIES if re.search(family.pattern, part)), None)


def runs_on_deepseek_v2_code(architectures: Iterable[str]) -> bool:
    """Say whether SGLang runs the model with its DeepSeek-V2 code, which has multi-head latent attention (MLA)."""
    return any(name.startswith(_DEEPSEEK_V2_CODE) for name in architectures)


def drafter_hooks(architectures: Iterable[str | None]) -> frozenset[str] | None:
    """Return the model's hooks for drafters, or None if the table does not list any of its architectures."""
    return next((frozenset(DRAFTER_HOOKS[name]) for name in architectures if name in DRAFTER_HOOKS), None)


def any_of(markers: Iterable[str | None]) -> str:
    """Return a regular expression that matches any of these markers literally. A marker that is None is left out."""
    return "|".join(re.escape(marker) for marker in dict.fromkeys(markers) if marker)
