"""What is asked of a server, and the reply while it grows, whichever endpoint carries them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from pipeline.core.config import Generation
from pipeline.core.families import THINKING_SWITCHES
from pipeline.core.records import Completion, Failure, Message, Reason, TokenIds, Unfinished
from pipeline.rules import checks
from pipeline.rules.copies import CopiedReplies

CHECK_EVERY = 256  # tokens between two checks of a growing reply
CHECK_EVERY_CHARACTERS = 1024  # the same on a stream with no ids, which does not say how many tokens a chunk holds
NO_IDS: TokenIds = np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class Request:
    messages: Sequence[Message]
    tools: str | None
    generation: Generation
    max_tokens: int  # for the whole reply, with what `start` holds
    start: Unfinished | None = None  # the part of the reply that exists already
    retry_key: str | None = None  # new for each retry; it avoids the prefix cache and a router's choice of worker
    seed: int | None = None
    is_last_try: bool = False  # a reply that is only suspected of looping is not cut, since it may end by itself
    sample: int = 0  # which of its prompt's conversations the request belongs to
    earlier_replies: CopiedReplies | None = None  # the run's replies so far, which this reply must not be a copy of

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """Return the variables for the chat template. Every family's thinking switch is set; a template reads its own."""
        given: Any = self.generation.extra_body.get("chat_template_kwargs", {})
        return {**given, **dict.fromkeys(THINKING_SWITCHES, self.generation.thinking)}

    @property
    def headers(self) -> dict[str, str]:
        return {"X-SMG-Routing-Key": self.retry_key} if self.retry_key else {}

    @property
    def tokens_done(self) -> int:
        return len(self.start.output_ids) if self.start else 0


@dataclass(eq=False)
class Progress:
    """A reply as far as it has come. The route adds to it, and it holds the growing reply to the rules."""

    thinking: bool = True
    may_cut: bool = True  # the probe's short replies are judged whole
    is_last_try: bool = False  # this and the next are the request's, and `Client.complete` sets them
    prompt: str = ""  # the text that the reply may quote
    on_tokens: Callable[[int], None] = lambda count: None
    prompt_ids: TokenIds = field(default_factory=lambda: NO_IDS)
    tokens: int = 0  # generated for this request, so without those that it continues
    weight_version: str | None = None
    is_whole: bool = False  # the last token has come, and only the parsing is left
    # Chunks are joined only when the reply is read, so that a chunk costs the same in a long reply as in a short one.
    _texts: list[str] = field(default_factory=list)
    _ids: list[TokenIds] = field(default_factory=lambda: [NO_IDS])
    _checked_tokens: int = 0
    _checked_text: int = 0
    _unchecked_characters: int = 0  # only of chunks that came with no ids

    @property
    def text(self) -> str:
        self._texts = ["".join(self._texts)]
        return self._texts[0]

    @property
    def output_ids(self) -> TokenIds:
        """Empty on a stream that gives its ids at the end."""
        if len(self._ids) > 1:
            self._ids = [np.concatenate(self._ids)]
        return self._ids[0]

    def start(self, prompt_ids: TokenIds, text: str, output_ids: TokenIds) -> None:
        """With what an earlier request has generated, if anything."""
        self.prompt_ids, self._texts, self._ids = prompt_ids, [text], [output_ids]

    def add(self, text: str, ids: TokenIds, tokens: int) -> None:
        """Add a chunk of the stream, and raise a Failure once the reply breaks a rule."""
        self._texts.append(text)
        if len(ids):
            self._ids.append(ids)
        else:
            self._unchecked_characters += len(text)
        self.count(tokens)
        has_enough_tokens = self.tokens - self._checked_tokens >= CHECK_EVERY
        is_due = has_enough_tokens or self._unchecked_characters >= CHECK_EVERY_CHARACTERS
        if self.may_cut and is_due and (reason := self.check()):
            raise Failure(reason, checks.MEANINGS[reason])

    def count(self, tokens: int) -> None:
        self.tokens += tokens
        self.on_tokens(tokens)

    def check(self) -> Reason | None:
        """Why the reply so far should be neither finished nor continued."""
        reason = checks.check_growing(
            self.text,
            self.output_ids,
            self._checked_text,
            thinking=self.thinking,
            suspect=not self.is_last_try,
            prompt=self.prompt,
        )
        if reason is None:
            self._checked_tokens, self._checked_text, self._unchecked_characters = self.tokens, len(self.text), 0
        return reason


class Route(Protocol):
    """One way to a server's exact token ids."""

    @property
    def name(self) -> str: ...

    @property
    def streams(self) -> bool: ...

    @property
    def continues(self) -> bool:
        """Whether it can go on from `Request.start`."""

    async def send(self, request: Request, progress: Progress) -> Completion: ...

    async def render(self, request: Request) -> TokenIds:
        """The prompt's ids, at the cost of one token at most."""


def token_ids(values: Sequence[int] | None) -> TokenIds:
    try:
        return np.array(values or (), np.int32)
    except OverflowError:
        raise Failure(Reason.BAD_TOKEN_ID, checks.MEANINGS[Reason.BAD_TOKEN_ID]) from None
