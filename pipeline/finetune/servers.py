"""The SGLang servers of a round. Each is started as `serve` would start it, and ends with its step."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from pipeline import serve
from pipeline.core.errors import UsageError
from pipeline.drafters.serving import default_context
from pipeline.drafters.target import read_target_model
from pipeline.finetune.machine import Machine, require_sglang
from pipeline.serve import process
from pipeline.serve.for_capture import NO_PREFILL_GRAPH, require_loopback
from pipeline.serve.launch import Launch, plan_launch, sglang_python
from pipeline.serve.shown import shown_command, split_flags, values_by_flag

_NOT_FOR_USERS = {
    "drafter": "Name your present drafter with --from-drafter.",
    "model": "Name the model with --model.",
    **dict.fromkeys(("capture", "stop", "foreground"), "`finetune` starts and stops its servers itself."),
}


class Servers:
    def __init__(self, passed_on: Sequence[str], machine: Machine) -> None:
        """`passed_on` are the user's flags for `serve` and for SGLang."""
        usual_size = serve.parser().get_default("tp_size")
        is_given = not {"--tp-size", "--tp", "--tensor-parallel-size"}.isdisjoint(split_flags(passed_on))
        has_fewer = 0 < len(machine.gpus) < usual_size and not is_given
        self._words = [*(["--tp-size", str(len(machine.gpus))] if has_fewer else []), *passed_on]
        self._flags = serve.parser().parse_args(self._words)
        for name, cure in _NOT_FOR_USERS.items():
            if getattr(self._flags, name):
                raise UsageError(f"--{'model-path' if name == 'model' else name} is not a flag of `finetune`. {cure}")
        for flag in {"--base-gpu-id", "--gpu-id-step"}.intersection(split_flags(passed_on)):
            raise UsageError(f"{flag} would not move the trainer. Choose the GPUs with CUDA_VISIBLE_DEVICES.")
        require_loopback(self._flags.host)
        self.gpu_count = max(min(self._flags.tp_size, len(machine.gpus)), 1)  # The trainer uses the same GPUs.
        self.dtype = dict(pairwise(split_flags(self._flags.passed_on))).get("--dtype", "auto")

    @property
    def settings(self) -> dict[str, object]:
        """Return the flags that may change a measurement, by name. The port and any API key are left out."""
        ours = ("tp_size", "nccl_pcie", "context_length", "reasoning_parser", "tool_call_parser")
        of_sglang = {flag.removeprefix("--"): words for flag, words in values_by_flag(self._flags.passed_on).items()}
        return {name: getattr(self._flags, name) for name in ours} | of_sglang

    def launch(self, model: str, context: int, drafter: Path | None, capture: Path | None = None) -> Launch:
        """Return a server's launch. A capture server has no prefill CUDA graph, so to be fair neither server has."""
        chosen: dict[str, object] = {"model": model, "drafter": drafter, "capture": capture}
        chosen |= {"context_length": self._flags.context_length or context}
        chosen |= {"passed_on": [*self._flags.passed_on, *([] if capture else [NO_PREFILL_GRAPH])]}
        return plan_launch(Namespace(**vars(self._flags) | chosen), os.environ)

    def require_ready(self, model: str, context: int) -> None:
        require_sglang(sglang_python(self._flags.sglang_python, os.environ))
        process.require_free_port(self.launch(model, context, None))

    def command(self, model: str, context: int, drafter: Path | None) -> str:
        """Return the `serve` command with which the user serves a drafter."""
        words = ["python", "-m", "pipeline.serve", "--model", model, *(["--drafter", str(drafter)] if drafter else [])]
        if not self._flags.context_length and context != default_context(read_target_model(model)):
            words += ["--context-length", str(context)]
        return shown_command({}, [*words, *self._words])


@contextmanager
def serving(launch: Launch, log: Path) -> Iterator[None]:
    """Run a server for the length of the block, which begins when the server is ready."""
    process.require_free_port(launch)  # Otherwise another program's server could answer in its place.
    with process.running(launch, log) as server:
        process.wait_until_healthy(server, launch, log)
        yield
