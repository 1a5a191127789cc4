"""A speculators 0.9.0 EAGLE-3 checkpoint, as SGLang 0.5.23 loads it. The weights stay as they are; the config changes.

A wrong conversion serves without an error, so whatever SGLang would compute differently is refused.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from pipeline.core import files
from pipeline.core.errors import PipelineError, UsageError
from pipeline.drafter import checks
from pipeline.drafter.weights import SINGLE, read_tensors, weight_files
from pipeline.server.speculation import DRAFT_STEPS, drafter_flags

CONFIG = "config.json"
BEST = "checkpoint_best"  # a link that speculators keeps in its --save-path
SGLANG_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3DeepseekV2ForCausalLM")
# The targets that SGLang runs with its DeepSeek-V2 code, by the start of their architecture's name.
DEEPSEEK_LIKE = ("DeepseekV2", "DeepseekV3", "KimiK2", "Glm4MoeLite", "GlmMoeDsa", "MistralLarge3")
SHOWN_PROBLEMS = 8
Model = TypeVar("Model", bound=BaseModel)


class Verifier(BaseModel):
    name_or_path: str | None = None
    architectures: list[str] = []


class Proposal(BaseModel):
    speculative_tokens: PositiveInt = DRAFT_STEPS


class Training(BaseModel):
    verifier: Verifier = Verifier()
    proposal_methods: list[Proposal] = Field(default=[Proposal()], min_length=1)


class SpeculatorsConfig(BaseModel):
    """The defaults are those of speculators' config class, which are not those of its command line."""

    transformer_layer_config: checks.Layer
    speculators_config: Training = Training()
    draft_vocab_size: PositiveInt = 32000
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[NonNegativeInt] | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    embed_requires_grad: bool = False

    @property
    def layer_ids(self) -> list[int]:
        """Empty means the default layers, on which speculators and SGLang agree."""
        return self.eagle_aux_hidden_state_layer_ids or []

    @property
    def is_deepseek_like(self) -> bool:
        return any(name.startswith(DEEPSEEK_LIKE) for name in self.speculators_config.verifier.architectures)


class Serving(BaseModel):
    """What the launch command needs. It is kept in the converted config, where SGLang ignores it."""

    target: str | None = None
    steps: PositiveInt = DRAFT_STEPS
    window: PositiveInt | None = None


class SglangConfig(BaseModel):
    vocab_size: PositiveInt
    draft_vocab_size: PositiveInt | None = None
    eagle3_pipeline: Serving = Serving()


@dataclass(frozen=True)
class Drafter:
    """A folder that SGLang can serve."""

    folder: Path
    source: Path
    serving: Serving

    @property
    def launch_flags(self) -> list[str]:
        return drafter_flags(str(self.folder.absolute()), self.serving.steps, self.serving.window)


def convert(checkpoint: Path, to: Path | None) -> Drafter:
    """Write `to`, whole or not at all. A checkpoint that SGLang already loads is checked, and nothing is written."""
    source = _find(checkpoint)
    raw = _read_config(source)
    is_sglangs = any(raw.get("architectures") == [name] for name in SGLANG_ARCHITECTURES)
    if is_sglangs and "transformer_layer_config" not in raw:
        return _already_servable(source, _parsed(SglangConfig, raw, source))
    if raw.get("speculators_model_type") != "eagle3":
        kind = raw.get("speculators_model_type") or raw.get("architectures") or "of no known kind"
        raise UsageError(
            f"{source} is not an EAGLE-3 drafter: it is {kind!s:.80}. "
            "Name the --save-path of `speculators train --speculator-type eagle3`."
        )
    config = _parsed(SpeculatorsConfig, raw, source)
    _refuse_inexpressible(source, config)
    weights = _checked_weights(source, config)
    if to is None:
        raise UsageError(f"{source} needs converting. Name a new folder for it with --to DIR.")
    serving = _serving(config)
    _write(to, weights, {**_sglang_config(config), "eagle3_pipeline": serving.model_dump()})
    return Drafter(to, source, serving)


def _find(checkpoint: Path) -> Path:
    if checkpoint.is_file() and (checkpoint.name == CONFIG or checkpoint.suffix == ".safetensors"):
        checkpoint = checkpoint.parent
    if not checkpoint.is_dir():
        raise UsageError(f"{checkpoint} is not a folder. Name a checkpoint on this machine.")
    for folder in (checkpoint, checkpoint / BEST):
        if (folder / CONFIG).is_file():
            return folder
    inside = sorted(checkpoint.glob(f"*/{CONFIG}"), key=lambda path: path.stat().st_mtime)
    cure = f"Name one checkpoint, such as {inside[-1].parent}." if inside else "Name the trainer's --save-path."
    raise UsageError(f"{checkpoint} has no {CONFIG}. {cure}")


def _read_config(source: Path) -> dict[str, Any]:
    try:
        raw = orjson.loads((source / CONFIG).read_text("utf-8-sig"))
    except ValueError as error:
        raise UsageError(f"{source / CONFIG} is not JSON in UTF-8 ({error}). Restore the trainer's file.") from None
    if not isinstance(raw, dict):
        raise UsageError(f"{source / CONFIG} is not a JSON object. Restore the trainer's file.")
    return raw


def _parsed(model: type[Model], raw: dict[str, Any], source: Path) -> Model:
    try:
        return model.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise UsageError(f"{source / CONFIG}: {key}: {first['msg']}. Restore the trainer's file.") from None


def _already_servable(source: Path, config: SglangConfig) -> Drafter:
    if weights := weight_files(source):
        draft_size = config.draft_vocab_size or config.vocab_size
        _refuse_problems(source, [*checks.vocabulary_problems(read_tensors(weights), draft_size, config.vocab_size)])
    elif not any(source.glob("pytorch_model*.bin")):
        raise PipelineError(f"{source} has no weights. Copy the whole checkpoint.")
    return Drafter(source, source, config.eagle3_pipeline)


def _inexpressible(config: SpeculatorsConfig) -> Iterator[tuple[str, str]]:
    """What SGLang's drafter would compute differently, and the flag of `speculators train` that avoids it."""
    layer = config.transformer_layer_config
    if config.norm_before_residual:
        yield "It takes the residual after the norm, and SGLang takes it before.", "--no-norm-before-residual"
    if layer.model_type != "llama":
        yield f"Its layer is {layer.model_type}, and SGLang's is llama.", "--draft-arch llama"
    if layer.num_hidden_layers > 1:
        yield "It has several layers, and SGLang uses other norms in those after the first.", "--num-layers 1"
    if layer.hidden_act != "silu":
        yield f"Its activation is {layer.hidden_act}, and SGLang's is silu.", "--draft-hidden-act silu"
    if config.embed_requires_grad:
        yield "It has trained its own embedding, and SGLang uses the target's.", "no --embed-requires-grad"
    if config.target_hidden_size not in (None, layer.hidden_size):
        yield "Its hidden size differs from the target's.", "no --draft-config"
    if config.layer_ids != sorted(set(config.layer_ids)):
        rising = " ".join(map(str, sorted(set(config.layer_ids))))
        yield "Its target layers are not in rising order, as SGLang captures them.", f"--target-layer-ids {rising}"
    elif config.is_deepseek_like and config.layer_ids[:1] == [1]:
        yield "For this target, SGLang cannot capture layer 1 first.", "the default --target-layer-ids"


def _refuse_inexpressible(source: Path, config: SpeculatorsConfig) -> None:
    if found := list(_inexpressible(config)):
        reasons = "".join(f"\n  {reason}" for reason, _ in found)
        flags = ", ".join(flag for _, flag in found)
        raise UsageError(
            f"SGLang would not compute what {source} was trained to:{reasons}\n"
            f"Train again, into a new --save-path, with: {flags}\nNothing was written."
        )


def _checked_weights(source: Path, config: SpeculatorsConfig) -> list[Path]:
    weights = weight_files(source)
    if not weights:
        raise PipelineError(f"{source} has no {SINGLE}. Copy the whole checkpoint.")
    tensors = read_tensors(weights)
    layer = config.transformer_layer_config
    norms = {"norm_before_fc": config.norm_before_fc, "fc_norm": config.fc_norm}
    expected = checks.expected_shapes(layer, config.draft_vocab_size, len(config.layer_ids) or 3, **norms)
    problems = [
        *checks.weight_problems(tensors, expected),
        *checks.vocabulary_problems(tensors, config.draft_vocab_size, layer.vocab_size),
    ]
    _refuse_problems(source, problems)
    return weights


def _refuse_problems(source: Path, problems: list[str]) -> None:
    if problems:
        shown = "".join(f"\n  {problem}" for problem in problems[:SHOWN_PROBLEMS])
        more = f"\n  And {len(problems) - SHOWN_PROBLEMS:,} more." if len(problems) > SHOWN_PROBLEMS else ""
        raise PipelineError(
            f"The weights in {source} cannot be served:{shown}{more}\n"
            f"Use a checkpoint whose {CONFIG} and weights are as the trainer wrote them. Nothing was written."
        )


def _sglang_layer_ids(config: SpeculatorsConfig) -> list[int]:
    """speculators' id n is the input of layer n. SGLang's is the output of layer n, so it adds 1 to each id.

    Its DeepSeek-V2 code, which also runs Kimi, adds 1 only if the first id is 1, and else takes the ids as they are.
    """
    shifted = [layer_id - 1 for layer_id in config.layer_ids]
    return config.layer_ids if config.is_deepseek_like and shifted[0] != 1 else shifted


def _sglang_config(config: SpeculatorsConfig) -> dict[str, Any]:
    of_window = {"layer_types", "sliding_window", "use_sliding_window"}  # SGLang takes the window as a flag
    converted = {
        **config.transformer_layer_config.model_dump(exclude=of_window, exclude_unset=True),
        **config.model_dump(include={"draft_vocab_size", "norm_before_fc", "fc_norm", "norm_output"}),
        "architectures": ["LlamaForCausalLMEagle3"],
        "tie_word_embeddings": False,
    }
    if config.layer_ids:
        converted["eagle_config"] = {"eagle_aux_hidden_state_layer_ids": _sglang_layer_ids(config)}
    return converted


def _serving(config: SpeculatorsConfig) -> Serving:
    layer, training = config.transformer_layer_config, config.speculators_config
    return Serving(
        target=training.verifier.name_or_path,
        steps=training.proposal_methods[0].speculative_tokens,
        window=layer.sliding_window if "sliding_attention" in (layer.layer_types or ()) else None,
    )


def _write(to: Path, weights: list[Path], config: dict[str, Any]) -> None:
    if to.exists() and (not to.is_dir() or any(to.iterdir())):
        raise UsageError(f"{to} exists, and nothing is overwritten. Remove it, or pass another --to.")
    to = to.resolve()
    draft = to.with_name(f".{to.name}.{secrets.token_hex(4)}.tmp")
    draft.mkdir(parents=True)
    try:
        for path in weights:
            with path.open("rb") as original, (draft / path.name).open("wb") as copy:
                shutil.copyfileobj(original, copy)
                copy.flush()
                os.fsync(copy.fileno())
        files.write_json(draft / CONFIG, config)
        draft.rename(to)  # this fails if `to` has been filled meanwhile
        files.sync_directory(to.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
