"""A request to a server, and its reply while the reply is streamed. Both are the same for every endpoint."""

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
CHECK_EVERY_CHARACTERS = 1024  # characters between two checks, on a stream whose chunks have no token ids
NO_IDS: TokenIds = np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class Request:
    """What to ask for one turn of a conversation."""

    messages: Sequence[Message]
    tools: str | None
    generation: Generation
    max_tokens: int  # the limit for the whole reply, including the tokens in `start`
    start: Unfinished | None = None  # the part of the reply that exists already
    # A random text that is new for each retry. It keeps the retry off the prefix cache, and lets a router choose
    # another worker.
    retry_key: str | None = None
    seed: int | None = None
    is_last_try: bool = False  # On the last try, a repetition that may still end by itself does not stop the reply.
    sample: int = 0  # which of its prompt's conversations the request belongs to
    earlier_replies: CopiedReplies | None = None  # the run's replies so far, which this reply must not be a copy of

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """Return the chat template's variables. Every family's thinking switch is set, and a template reads its own."""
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
    """The reply so far. A route adds each chunk of the stream, and this class checks the growing reply by the rules."""

    thinking: bool = True
    may_cut: bool = True  # False for the probe's short replies, which are judged only when they are complete
    is_last_try: bool = False  # `Client.complete` copies this field and `prompt` from the request.
    prompt: str = ""  # the text that the reply may quote
    on_tokens: Callable[[int], None] = lambda count: None
    prompt_ids: TokenIds = field(default_factory=lambda: NO_IDS)
    tokens: int = 0  # tokens that this request has generated, not counting a partial reply that it continues
    weight_version: str | None = None
    is_whole: bool = False  # True once the last token has arrived, and only the parsing is left
    # Chunks are joined only when the reply is read, so that a chunk costs the same in a long reply as in a short one.
    _texts: list[str] = field(default_factory=list)
    _ids: list[TokenIds] = field(default_factory=lambda: [NO_IDS])
    _checked_tokens: int = 0
    _checked_text: int = 0
    _unchecked_characters: int = 0  # counts only the chunks that came with no ids

    @property
    def text(self) -> str:
        self._texts = ["".join(self._texts)]
        return self._texts[0]

    @property
    def output_ids(self) -> TokenIds:
        """Return the reply's token ids so far. There are none if the stream sends its ids only at the end."""
        if len(self._ids) > 1:
            self._ids = [np.concatenate(self._ids)]
        return self._ids[0]

    def start(self, prompt_ids: TokenIds, text: str, output_ids: TokenIds) -> None:
        """Begin the reply. `text` and `output_ids` hold the partial reply that is being continued, or are empty."""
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
        # A server that has lost the reasoning shows that in its first chunk, and may do so for thousands of prompts.
        is_due |= self.thinking and not self._checked_text and checks.skips_reasoning(self.text)
        if self.may_cut and is_due and (reason := self.check()):
            raise Failure(reason, checks.MEANINGS[reason])

    def count(self, tokens: int) -> None:
        self.tokens += tokens
        self.on_tokens(tokens)

    def check(self) -> Reason | None:
        """Return the rule that the reply so far breaks, or None. A reply that breaks a rule must not be continued."""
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
    """One way to get a reply with its exact token ids from a server: through the chat endpoint or /generate."""

    @property
    def name(self) -> str: ...

    @property
    def streams(self) -> bool: ...

    @property
    def continues(self) -> bool:
        """Say whether this route can continue the partial reply in `Request.start`."""

    async def send(self, request: Request, progress: Progress) -> Completion: ...

    async def render(self, request: Request) -> TokenIds:
        """Return the token ids of the request's prompt. The server generates at most one token for this."""


def token_ids(values: Sequence[int] | None) -> TokenIds:
    """Return a server's list of ids as an array, or raise a Failure if an id does not fit in 32 bits."""
    try:
        return np.array(values or (), np.int32)
    except OverflowError:
        raise Failure(Reason.BAD_TOKEN_ID, checks.MEANINGS[Reason.BAD_TOKEN_ID]) from None
