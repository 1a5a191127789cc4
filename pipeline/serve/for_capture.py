"""What `serve --capture` adds to a launch, so that the server stores an export's hidden states."""

import os
from collections.abc import Mapping
from contextlib import suppress
from ipaddress import ip_address

from pipeline.capture.needs import HOOK_FOLDER, SPARE_CONTEXT, Needs
from pipeline.core.errors import UsageError
from pipeline.core.identity import names_match
from pipeline.drafters.checkpoint import kind_named
from pipeline.drafters.interface import Checkpoint
from pipeline.drafters.target import TargetModel

NO_PREFILL_GRAPH = "--disable-prefill-cuda-graph"  # A CUDA graph runs no Python, so it would skip the hook.


def model_of(needs: Needs, named: str | None) -> str:
    """Return the model to serve, which is the export's model. `named` is the value of --model."""
    model = needs.states.model
    if named and not names_match(model, named):
        raise UsageError(f"The rows of {needs.export} are from {model}, and --model names {named}. Name that model.")
    if not named and "/" not in model:  # An export may be published, so it records no folder of this machine.
        raise UsageError(f"The rows of {needs.export} are from {model}. Name that model's folder with --model PATH.")
    return named or model


def least_context(longest_prefill: int, target: TargetModel) -> int:
    """Return the shortest context with which a server accepts a row of this many tokens as a prompt."""
    needed = longest_prefill + SPARE_CONTEXT
    if needed > (target.context_length or needed):
        raise UsageError(
            f"A row has {longest_prefill:,} tokens, and the model's context has {target.context_length:,}. SGLang "
            "cannot take so long a row as a prompt. Export with --drop-truncated, or with --long-rows cut and a lower "
            "--max-length."
        )
    return needed


def require_loopback(host: str) -> None:
    with suppress(ValueError):
        if host == "localhost" or ip_address(host).is_loopback:
            return
    raise UsageError(
        f"A capture server writes files when a request asks, so it may not listen on {host}. Leave out --host, and run "
        "`capture` on this machine."
    )


def capture_flags(needs: Needs, target: TargetModel, drafter: Checkpoint | None) -> list[str]:
    """Return SGLang's flags. A served drafter makes the model hand out its layers, and otherwise flags must ask."""
    flags = ["--forward-hooks", needs.forward_hooks, NO_PREFILL_GRAPH]
    kind, wanted = kind_named(needs.states.kind), needs.states.layer_ids
    if not drafter:
        flags += ["--enable-return-aux-hidden-states", "--speculative-algorithm", kind.ALGORITHM]
        return [*flags, "--return-aux-hidden-state-layer-ids", *map(str, kind.sglang_layer_ids(wanted, target))]
    if (read := drafter.trainable(str(drafter.folder), target).recipe.layer_ids) != wanted:
        raise UsageError(
            f"{drafter.folder} reads the layers {read}, and {needs.export} needs {wanted}. A server hands out only the "
            "layers that its drafter reads, so leave out --drafter."
        )
    return flags


def capture_variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(HOOK_FOLDER), environment.get("PYTHONPATH"))))}
