"""What is asked of a server, whichever endpoint carries it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from pipeline.config import Generation
from pipeline.records import Completion, Message


@dataclass(frozen=True, slots=True)
class Request:
    messages: Sequence[Message]
    tools: str | None
    generation: Generation
    max_tokens: int
    attempt: int = 0
    seed: int | None = None
    cache_salt: str | None = None

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """Kimi and DeepSeek read `thinking`; Qwen and GLM read `enable_thinking`."""
        given: Any = self.generation.extra_body.get("chat_template_kwargs", {})
        return {**given, "thinking": self.generation.thinking, "enable_thinking": self.generation.thinking}


class Route(Protocol):
    name: str

    async def send(self, request: Request, deadline: float) -> Completion: ...
