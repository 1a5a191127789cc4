"""What a job asks of its servers."""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.core.config import Generation, ServerSettings


@dataclass(frozen=True)
class Requirements:
    generations: Sequence[Generation]
    tools: bool = False
    model: str | None = None
    ids_from: str = "auto"
    tokenizer: str | None = None
    trust_remote_code: bool = False
    timeout: float | None = None
    stream: str = "auto"
    silence: float = ServerSettings().silence
    patience: float = 0  # the fewest seconds that the probe waits for a reply, however low --silence is

    @classmethod
    def of(cls, generations: Sequence[Generation], flags: Namespace, server: ServerSettings) -> "Requirements":
        """Return a job's requirements. Each thinking mode and `extra_body` is probed, as a server may refuse any."""
        distinct = {(each.reasoning, repr(each.extra_body)): each for each in generations}.values()
        return cls(
            generations=sorted(distinct, key=lambda generation: not generation.thinking),
            model=flags.model,
            ids_from=flags.ids_from,
            tokenizer=flags.tokenizer,
            trust_remote_code=flags.trust_remote_code,
            timeout=server.timeout,
            stream=flags.stream or server.stream,
            silence=flags.silence or server.silence,
        )
