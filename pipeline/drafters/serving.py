"""Check a drafter against its model, and work out the flags with which SGLang serves the two together."""

from pipeline.core.errors import UsageError
from pipeline.drafters.interface import CONFIG, Checkpoint
from pipeline.drafters.target import TargetModel, served_dtype

CONTEXT_LENGTH = 32768


def default_context(target: TargetModel) -> int:
    """Return the context length that `serve` gives a server by default."""
    return min(CONTEXT_LENGTH, target.context_length or CONTEXT_LENGTH)


def require_positions(drafter: Checkpoint, tokens: int, needed_for: str, other_cure: str = "") -> None:
    """Raise an error if the drafter cannot be served with a context of this many tokens."""
    if drafter.context_length < tokens:
        raise UsageError(
            f"The drafter has {drafter.context_length:,} positions, and {needed_for} {tokens:,} tokens. SGLang does "
            f"not start with a context that is longer than the drafter's.\n{other_cure}To serve longer contexts, raise "
            f"max_position_embeddings in {drafter.folder / CONFIG}. Few drafts will be accepted there unless the "
            "drafter is trained on rows of that length."
        )


def dtype_flags(drafter: Checkpoint, target: TargetModel) -> list[str]:
    """Return --dtype if SGLang would otherwise load the drafter and the model in different dtypes.

    With different dtypes the server starts, and then dies at its first request.
    """
    dtype = served_dtype(target.dtype)
    return [] if served_dtype(drafter.dtype) == dtype else ["--dtype", dtype]


def context_flags(drafter: Checkpoint, target: TargetModel) -> list[str]:
    """Return --context-length, unless the drafter is known to have as many positions as the model."""
    if target.context_length and target.context_length <= drafter.context_length:
        return []
    return ["--context-length", str(drafter.context_length)]
