"""`export --from-drafter`: any trainer's EAGLE-3 drafter as a speculators checkpoint that computes the same drafts."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core import files
from pipeline.core.errors import UsageError
from pipeline.drafter import checks, configs
from pipeline.drafter.checkpoint import CONFIG, Checkpoint, open_checkpoint
from pipeline.drafter.configs import SglangConfig, SpeculatorsConfig, Verifier
from pipeline.drafter.weights import INDEX, SINGLE, write_tensors
from pipeline.exports.target import Target
from pipeline.exports.training_set import WarmStart

NAN_IN_BFLOAT16 = np.uint16(0x7FC0)


def load_warm_start(name: str, target: Target) -> WarmStart:
    """`name` is a folder or a Hub id. The config is judged before the weights are fetched."""
    if not target.config:
        raise UsageError(
            f"No config.json of {target.path} can be read, so the drafter cannot be checked against the model. "
            "Export where that folder or the Hub can be reached."
        )
    path = Path(name).expanduser()
    is_local = path.exists()
    checkpoint = open_checkpoint(path if is_local else _download(name, [CONFIG]))
    config = _trainable_config(name, checkpoint, target)
    if not is_local:
        _download(name, ["model*.safetensors", INDEX])
    weights = _trainable_weights(name, checkpoint, config, target)
    return WarmStart(
        name=name if not is_local else path.resolve().name,  # without its folder, since the card may be published
        vocabulary=checkpoint.vocabulary,
        is_reduced="d2t" in weights,
        layer_ids=config.layer_ids,
        steps=config.steps,
        write=partial(_write, config, weights),
        warnings=partial(checks.serving_warnings, config.transformer_layer_config),
    )


def _download(name: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # no such id, no access or no network
        why = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"--from-drafter {name} is not a folder, and cannot be had from the Hub ({why:.200}). Check the name, and "
            "for a private drafter run `hf auth login`."
        ) from None


def _trainable_config(name: str, checkpoint: Checkpoint, target: Target) -> SpeculatorsConfig:
    verifier = Verifier(name_or_path=target.path, architectures=target.architectures)
    config = checkpoint.config
    if isinstance(config, SglangConfig):
        _refuse(name, list(_untranslatable(config)))
        config = configs.from_sglang(config, verifier)
    # The trainer reads the model from this path, whatever its command says.
    config.speculators_config = config.speculators_config.model_copy(update={"verifier": verifier})
    _refuse(name, [*_misfits(config, target), *(reason for reason, _ in configs.inexpressible(config))])
    return config


def _untranslatable(config: SglangConfig) -> Iterator[str]:
    if config.has_mla:
        yield "Its layer has MLA, and speculators trains only Llama and Qwen3 layers."
    has_own_ids = config.eagle_config and config.eagle_config.eagle_aux_hidden_state_layer_ids
    if (config.model_extra or {}).get(configs.LAYER_IDS) and not has_own_ids:
        yield (
            f"Its {configs.LAYER_IDS} is outside eagle_config, where vLLM reads it and SGLang does not, and the two "
            "count layers differently. Move it into eagle_config, with each id as the layer whose output is taken."
        )


def _misfits(config: SpeculatorsConfig, target: Target) -> Iterator[str]:
    layer = config.transformer_layer_config
    for key, size in (("hidden_size", layer.hidden_size), ("vocab_size", layer.vocab_size)):
        if target.config.get(key, size) != size:
            yield f"Its {key} is {size:,}, and that of {target.path} is {target.config[key]:,}."
    if target.layers and max(config.layer_ids, default=0) > target.layers:
        yield f"It reads layer {max(config.layer_ids)}, and {target.path} has {target.layers} layers."


def _refuse(name: str, reasons: Sequence[str]) -> None:
    if reasons:
        shown = "".join(f"\n  {reason}" for reason in reasons)
        raise UsageError(
            f"{name} cannot be fine-tuned for this model and served by SGLang:{shown}\n"
            "Name another drafter, or leave out --from-drafter to train a new one. Nothing was written."
        )


def _trainable_weights(
    name: str, checkpoint: Checkpoint, config: SpeculatorsConfig, target: Target
) -> dict[str, NDArray[Any]]:
    """What SGLang takes from the target is NaN here, which makes the trainer take it from there too.

    It cannot just be left out: the trainer then trains on whatever its memory held, and says nothing.
    """
    if not any(checkpoint.folder.glob("*.safetensors")):
        raise UsageError(
            f"{name} has no {SINGLE}, and pickled weights need torch. In a copy of its folder, run:\n  python -c "
            f"\"import torch, safetensors.torch as s; s.save_file(torch.load('pytorch_model.bin', 'cpu'), '{SINGLE}')\""
        )
    shared = (checks.EMBEDDING, checks.HEAD) if checkpoint.config.draft_vocab_size is None else (checks.EMBEDDING,)
    checks.refuse(checkpoint, checks.vocabulary_problems(checkpoint, target.path))
    checks.refuse(
        checkpoint, (p for p in checks.weight_problems(checkpoint.tensors, config) if not p.startswith(shared))
    )
    not_its_own = (*checks.TARGET_COPIES, "d2t", "t2d")
    weights = {key: tensor.stored for key, tensor in checkpoint.tensors.items() if key not in not_its_own}
    layer, ids = config.transformer_layer_config, checkpoint.vocabulary
    weights.update(dict.fromkeys(shared, np.broadcast_to(NAN_IN_BFLOAT16, (layer.vocab_size, layer.hidden_size))))
    if len(ids) < layer.vocab_size:
        weights.update(d2t=ids - np.arange(len(ids)), t2d=np.isin(np.arange(layer.vocab_size), ids))
    return weights


def _write(config: SpeculatorsConfig, weights: dict[str, NDArray[Any]], folder: Path) -> None:
    """A reduced vocabulary's map is also written as the two files that the trainer's flags name."""
    folder.mkdir()
    write_tensors(folder / SINGLE, weights)
    files.write_json(folder / CONFIG, configs.speculators_json(config))
    for name in weights.keys() & {"d2t", "t2d"}:
        np.save(folder / f"{name}.npy", weights[name])
