"""What SGLang needs in order to run a drafter, whatever the drafter's kind."""

DRAFT_STEPS = 3  # speculators trains a drafter that proposes one token at a time for this many steps by default
# The values of --speculative-algorithm in SGLang 0.5.23. With each, a verify pass yields at most
# --speculative-num-draft-tokens tokens. A fork's own algorithm may give that flag another meaning.
KNOWN_ALGORITHMS = ("EAGLE", "EAGLE3", "NEXTN", "FROZEN_KV_MTP", "STANDALONE", "NGRAM", "DFLASH", "DSPARK", "UNO")
# By default a drafter inherits the model's attention backend. For a model with MLA on Blackwell GPUs that backend is
# trtllm_mla, which cannot run a Llama layer. The triton backend runs every drafter on every GPU.
PORTABLE_BACKEND = "triton"
FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)


def head_size_note(head_size: int) -> str:
    """Return the note for a drafter whose attention heads have a size for which FlashInfer has no kernel."""
    return (
        f"The drafter's attention heads have the size {head_size}, and FlashInfer has kernels only for "
        f"{', '.join(map(str, FLASHINFER_HEAD_SIZES))}. The drafter is therefore served with the {PORTABLE_BACKEND} "
        "backend. A new drafter avoids that with a --draft-config that has head_dim 128."
    )
