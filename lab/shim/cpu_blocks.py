"""What SGLang needs on a CPU in order to run DFlash and DSpark, beyond the attention of cpu_drafting.py.

Nothing here computes anything. Each kernel of these drafters has a PyTorch path, or runs in Triton's interpreter.
"""

from collections.abc import Callable
from typing import Any


class _PassesForCuda(str):
    """The name of a device that still equals "cpu", but passes SGLang's check `device.startswith("cuda")`."""

    def startswith(self, prefix: Any, *_: Any) -> bool:
        return "cuda" in prefix


def _allow_the_cpu(hook: Any) -> None:
    """Get past the two checks with which SGLang refuses a block drafter on a CPU when it starts."""
    stock_view = hook.resolving_view

    class View:
        def __init__(self, arguments: Any) -> None:
            self._view = stock_view(arguments)

        def __getattr__(self, name: str) -> Any:
            value = getattr(self._view, name)
            return _PassesForCuda(value) if name == "device" else value

    def allowing(handle: Callable[[Any], None]) -> Callable[[Any], None]:
        def handle_on_cpu(arguments: Any) -> None:
            hook.resolving_view = View
            try:
                handle(arguments)
            finally:
                hook.resolving_view = stock_view
            hook._disable_overlap_schedule_for_cpu(arguments)

        return handle_on_cpu

    hook._handle_dflash, hook._handle_dspark = allowing(hook._handle_dflash), allowing(hook._handle_dspark)


def _offer_torch_native(choices: Any) -> None:
    choices.DRAFT_ATTENTION_BACKEND_CHOICES.append("torch_native")


def _ignore_streams(_: Any) -> None:
    """The workers note on which CUDA stream a tensor is used, and a CPU has no streams."""
    import torch

    torch.Tensor.record_stream = lambda *_: None


def _keep_the_dtype(module: Any) -> None:
    """SGLang rounds a block's embeddings to bfloat16 whatever --dtype says, and the lab mostly serves in float32."""
    stock = module.DFlashDraftModel.forward

    def forward(self: Any, input_ids: Any, positions: Any, batch: Any, input_embeds: Any = None, **more: Any) -> Any:
        return stock(self, input_ids, positions, batch, batch.input_embeds, **more)

    def without_gpu_kernel(self: Any, *arguments: Any, **more: Any) -> None:
        stock_init(self, *arguments, **more)
        self.use_table_qk_norm_rope = False  # in bfloat16, SGLang would call a Triton kernel

    stock_init = module.DFlashAttention.__init__
    module.DFlashDraftModel.forward, module.DFlashAttention.__init__ = forward, without_gpu_kernel


PATCHES = {
    "sglang.srt.arg_groups.speculative_hook": _allow_the_cpu,
    "sglang.srt.arg_groups.choices": _offer_torch_native,
    "sglang.srt.speculative.draft_worker_common": _ignore_streams,
    "sglang.srt.models.dflash": _keep_the_dtype,
}
