"""What a job asks of its servers."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.config import Generation


@dataclass(frozen=True)
class Needs:
    generations: Sequence[Generation]
    tools: bool
    model: str | None = None
    ids_from: str = "auto"
    tokenizer: str | None = None
    trust_remote_code: bool = False
    timeout: float | None = None

    @classmethod
    def of(cls, generations: Sequence[Generation], flags: Namespace, timeout: float | None) -> "Needs":
        """The probe asks once for each thinking mode and `extra_body`, as either may be what a server refuses."""
        distinct = {(g.reasoning, repr(g.extra_body)): g for g in generations}.values()
        ordered = sorted(distinct, key=lambda generation: not generation.thinking)
        return cls(ordered, False, flags.model, flags.ids_from, flags.tokenizer, flags.trust_remote_code, timeout)
