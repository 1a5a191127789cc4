"""The flags that make SGLang serve a drafter for speculative decoding."""

DRAFT_STEPS = 3  # speculators trains a drafter for this many steps by default
# By default a drafter inherits the model's attention backend. For a model with MLA on Blackwell GPUs that backend is
# trtllm_mla, which cannot run a Llama layer. The triton backend runs every drafter on every GPU.
PORTABLE_BACKEND = "triton"


def drafter_flags(
    path: str, steps: int = DRAFT_STEPS, window: int | None = None, backend: str | None = None
) -> list[str]:
    """Return SGLang's flags for an EAGLE-3 drafter that proposes a chain of `steps` tokens for each verify pass."""
    return [
        *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", path),
        *("--speculative-num-steps", str(steps), "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", str(steps + 1)),
        *(("--speculative-draft-window-size", str(window)) if window else ()),
        *(("--speculative-draft-attention-backend", backend) if backend else ()),
    ]
