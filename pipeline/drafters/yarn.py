"""The amplitude of YaRN, on which a drafter's training and its serving must agree.

YaRN stretches the rotary position embedding to a longer context, and multiplies it by an amplitude. Both programs
compute a default amplitude from `factor`, `mscale` and `mscale_all_dim`, but each has its own key for changing it. In
transformers, which the trainers use, `attention_factor` replaces the default. In SGLang, `attn_factor` multiplies the
default. Each program ignores the other's key.
"""

from collections.abc import Iterator, Mapping
from math import isclose, log
from typing import Any

from pipeline.drafters.config_parts import Layer

TRAINERS_KEY, SGLANGS_KEY = "attention_factor", "attn_factor"
_SAME_WITHIN = 1e-3  # people write an amplitude with a few digits, and bfloat16 keeps fewer than that


def amplitude_problems(layer: Layer) -> Iterator[str]:
    """Yield a sentence with the cure if SGLang would not use the amplitude that a trainer takes from this config."""
    rope = layer.rope
    if _is_yarn(rope) and not isclose(trained := _trained(rope), served := _served(rope), rel_tol=_SAME_WITHIN):
        multiplier = trained / _served({**rope, SGLANGS_KEY: 1})
        yield (
            f"It was trained with a YaRN amplitude of {trained:.4g}, and SGLang would use {served:.4g}. In its "
            f'config.json, put "{SGLANGS_KEY}": {multiplier:.6g} beside the YaRN "factor".'
        )


def served_amplitude_problems(layer: Layer) -> Iterator[str]:
    """Like `amplitude_problems`, for a config in SGLang's layout. If that has SGLang's own key, the key is trusted."""
    if SGLANGS_KEY not in layer.rope:
        yield from amplitude_problems(layer)


def train_as_served(layer: Layer) -> None:
    """Change the config so that a trainer uses the amplitude with which SGLang serves it."""
    rope = layer.rope
    if _is_yarn(rope) and SGLANGS_KEY in rope:
        rope[TRAINERS_KEY] = _served(rope)


def older_amplitude_notes(layer: Layer) -> Iterator[str]:
    """Yield a note if the drafter may have been made for the larger amplitude that SGLang 0.5.12 gave this config."""
    rope = layer.rope
    if not _is_yarn(rope) or rope.keys() & {TRAINERS_KEY, SGLANGS_KEY}:
        return
    older, served = _growth(rope, 1), _served(rope)
    if not isclose(older, served, rel_tol=_SAME_WITHIN):
        yield (
            f"SGLang uses a YaRN amplitude of {served:.4g} for this drafter, where SGLang 0.5.12 used {older:.4g}. The "
            f'drafter may have been trained for the older amplitude. To find out, put "{SGLANGS_KEY}": '
            f'{older / served:.6g} beside the YaRN "factor" in a copy of the drafter, and measure both.'
        )


def _is_yarn(rope: Mapping[str, Any]) -> bool:
    return rope.get("rope_type", rope.get("type")) == "yarn"


def _number(rope: Mapping[str, Any], key: str) -> float | None:
    return value if isinstance(value := rope.get(key), int | float) and value >= 0 else None


def _growth(rope: Mapping[str, Any], mscale: float) -> float:
    return 1 + 0.1 * mscale * log(max(_number(rope, "factor") or 1, 1))


def _trained(rope: Mapping[str, Any]) -> float:
    mscale, of_all = _number(rope, "mscale"), _number(rope, "mscale_all_dim")
    default = _growth(rope, mscale) / _growth(rope, of_all) if mscale and of_all else _growth(rope, 1)
    return _number(rope, TRAINERS_KEY) or default


def _served(rope: Mapping[str, Any]) -> float:
    """Return SGLang's amplitude. Unlike transformers, SGLang takes an mscale of 0 as a value and not as absent."""
    mscale, of_all = _number(rope, "mscale"), _number(rope, "mscale_all_dim")
    default = _growth(rope, 1) if mscale is None or of_all is None else _growth(rope, mscale) / _growth(rope, of_all)
    return default * (_number(rope, SGLANGS_KEY) or 1)
