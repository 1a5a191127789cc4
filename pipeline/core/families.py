"""The table of model families: what differs from one model to the next. To support a new family, add a row.

The parser names, the tags and the weight names follow the source of SGLang 0.5.23.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ThinkTags:
    """The text that a model writes before and after its reasoning."""

    start: str
    end: str


@dataclass(frozen=True)
class ToolMarkup:
    """The text that a model writes around a tool call."""

    call_start: str | None  # None where a call begins like any other message
    call_end: str
    section_start: str | None = None  # some models put one section around all the calls of a reply


THINK = ThinkTags("<think>", "</think>")
KIMI_CALLS = ToolMarkup("<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_calls_section_begin|>")
TAGGED_CALLS = ToolMarkup("<tool_call>", "</tool_call>")
_DEEPSEEK_CALLS = ToolMarkup("<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>", "<｜tool▁calls▁begin｜>")


def _dsml_calls(section: str, call: str = "invoke") -> ToolMarkup:
    return ToolMarkup(f"<｜DSML｜{call}", f"</｜DSML｜{call}>", f"<｜DSML｜{section}>")


@dataclass(frozen=True)
class WeightNames:
    """The names of two tensors in the model's files. A trainer copies both into a new drafter."""

    embedding: str = "model.embed_tokens.weight"
    head: str = "lm_head.weight"


_KIMI_WRAPPER = WeightNames("language_model.model.embed_tokens.weight", "language_model.lm_head.weight")


@dataclass(frozen=True)
class Family:
    name: str
    pattern: str  # a regular expression that is searched for in the model's name, in lower case
    reasoning_parser: str  # the value of SGLang's --reasoning-parser
    tool_parser: str  # the value of SGLang's --tool-call-parser
    tool_markup: ToolMarkup
    think_tags: ThinkTags = THINK
    reasons: bool = True  # False for a model that never writes reasoning, and so needs no reasoning parser
    weights: WeightNames = WeightNames()
    # True if the chat template is known to leave the reasoning out when it renders a finished answer.
    template_drops_reasoning: bool = False


_KIMI_K2 = Family("Kimi-K2", r"kimi", "kimi_k2", "kimi_k2", KIMI_CALLS, template_drops_reasoning=True)
KIMI_K2_5 = replace(_KIMI_K2, name="Kimi-K2.5 and later", pattern=r"kimi.?k2.?[5-9]", weights=_KIMI_WRAPPER)
_QWEN3 = Family("Qwen3", r"qwen", "qwen3", "qwen", TAGGED_CALLS)
_DEEPSEEK_R1 = Family("DeepSeek-R1", r"deepseek.*r1|r1.distill", "deepseek-r1", "deepseekv3", _DEEPSEEK_CALLS)

# The first row whose pattern matches is the model's family, so a special case stands above the general one.
FAMILIES = (
    Family(
        "Kimi-K3",
        r"kimi.?k3",
        "kimi_k3",
        "kimi_k3",
        ToolMarkup("<|open|>call", "<|close|>call<|sep|>", "<|open|>tools<|sep|>"),
        ThinkTags("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        weights=_KIMI_WRAPPER,
    ),
    KIMI_K2_5,
    replace(_KIMI_K2, name="Kimi-K2-Instruct", pattern=r"kimi.?k2.instruct", reasons=False),
    Family("Kimi-VL and Kimi-Dev", r"kimi.(vl|dev)", "kimi", "kimi_k2", KIMI_CALLS, ThinkTags("◁think▷", "◁/think▷")),
    _KIMI_K2,
    _DEEPSEEK_R1,  # above Qwen, because DeepSeek-R1-Distill-Qwen has R1's chat template
    Family("DeepSeek-V4.1", r"deepseek.*v4[._]1", "deepseek-v41", "deepseekv41", _dsml_calls(" calls", " invoke")),
    Family("DeepSeek-V4", r"deepseek.*v4", "deepseek-v4", "deepseekv4", _dsml_calls("tool_calls")),
    Family("DeepSeek-V3.2", r"deepseek.*v3[._]?2", "deepseek-v3", "deepseekv32", _dsml_calls("function_calls")),
    Family("DeepSeek-V3.1", r"deepseek.*v3[._]1", "deepseek-v3", "deepseekv31", _DEEPSEEK_CALLS),
    Family("DeepSeek-V3", r"deepseek.*v3", "deepseek-v3", "deepseekv3", _DEEPSEEK_CALLS, reasons=False),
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
    Family("GLM-4.7 and later", r"glm-?(4[._]7|5)", "glm45", "glm47", TAGGED_CALLS),
    Family("GLM-4.5", r"glm", "glm45", "glm", TAGGED_CALLS),  # SGLang 1.0 has no tool parser named glm45
    Family(
        "gpt-oss",
        r"gpt.oss",
        "gpt-oss",
        "gpt-oss",
        ToolMarkup(None, "<|call|>"),
        ThinkTags("<|channel|>analysis<|message|>", "<|end|>"),
    ),
)

# SGLang runs these architectures with its code for DeepSeek-V2. Each entry is the start of an architecture's name.
# This goes by architecture and not by family, because the two do not line up: Kimi-K2 is a DeepseekV3ForCausalLM.
_DEEPSEEK_V2_CODE = ("DeepseekV2", "DeepseekV3", "KimiK2", "Glm4MoeLite", "GlmMoeDsa", "MistralLarge3")


def family_of(*names: str | None) -> Family | None:
    """Return the family of the model that has these names, Hub ids or paths, or None if no row matches.

    A path is read from its end, so /data/kimi/Qwen3-8B is a Qwen3.
    """
    parts = (part for name in names if name for part in reversed(name.lower().split("/")))
    return next((family for part in parts for family in FAMILIES if re.search(family.pattern, part)), None)


def runs_on_deepseek_v2_code(architectures: Iterable[str]) -> bool:
    """Say whether SGLang runs the model with its DeepSeek-V2 code, which has multi-head latent attention (MLA)."""
    return any(name.startswith(_DEEPSEEK_V2_CODE) for name in architectures)
