"""The config keys that tell SpecForge and TorchSpec about the model. Both trainers use the same names."""

from pipeline.core.families import WeightNames
from pipeline.drafters.target import TargetModel


def model_overrides(target: TargetModel) -> list[str]:
    """Return the `model` keys as KEY=VALUE words for the trainer's command line."""
    keys = [f"model.target_model_path={target.path}"]
    if target.needs_remote_code:
        keys.append("model.trust_remote_code=true")
    if (names := target.weight_names) != WeightNames():
        keys += [f"model.embedding_key={names.embedding}", f"model.lm_head_key={names.head}"]
    return keys
