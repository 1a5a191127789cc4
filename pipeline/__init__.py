"""EAGLE-3 training data from your own model, with its reasoning and its exact tokens."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.api import PipelineError, check_reply, open

__all__ = ["PipelineError", "check_reply", "open"]
__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    """Import the names on first use, since Arrow and NumPy would slow down every --help."""
    if name not in __all__:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    from pipeline import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
