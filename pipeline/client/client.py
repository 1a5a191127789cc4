"""Get one reply from one server: fit the request to the server's context, and check the reply by the rules."""

import asyncio
import hashlib
import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pipeline.client.model_defaults import RECORDED_AS, sampling_record
from pipeline.client.privacy import withhold_users_text
from pipeline.client.request import Progress, Request, Route
from pipeline.core.config import Generation
from pipeline.core.records import Completion, Failure, Reason, TokenIds, last_user_message
from pipeline.rules import checks
from pipeline.rules.markup import Markup, check_markup

LEAST_DEADLINE = 600  # seconds that any reply gets when it is not streamed, on top of the time for its tokens
DEFAULT_SEED = 42  # what a deterministic SGLang gives a request that has no seed
SLOWEST = 2  # the fewest tokens per second that one request gets on a full server
# A prompt must leave this many tokens of the context free. SGLang keeps a few tokens for itself, and with
# --allow-auto-truncate it cuts a longer prompt to just below that.
LEAST_ROOM = 16
# Servers have no error code for a request that is too long, so these patterns recognise their messages.
_CONTEXT = re.compile(r"(?:supports at most|maximum context length (?:of|is)|max_model_len\W*)\s*(\d+)")
_PROMPT = re.compile(r"(\d+) tokens from the input|(\d+) input tokens|(\d+) in the messages")
_HOPELESS = re.compile(r"is longer than the m\w+|exceeds the maximum allowed length|prompt is too long")


@dataclass(frozen=True)
class SpecialTokens:
    """The ids of special tokens, as the probe has found them. An id is None if the model has no such single token."""

    stop: int | None = None
    reasoning_end: int | None = None
    calls_begin: int | None = None  # the first token of a reply's tool calls
    call_begin: int | None = None  # the first token of each call, if `calls_begin` opens a section of several calls


@dataclass(frozen=True)
class Client:
    """Sends requests to one server by one route. The probe fills in what it has learnt about the server."""

    route: Route
    model: str
    timeout: float | None = None
    context: int | None = None
    deterministic: bool = False
    weights: str = ""  # the path and the version of the model's weights, as far as the server reports them
    special: SpecialTokens = SpecialTokens()
    markup: Markup = field(default_factory=Markup)
    # The settings that come from the model's generation_config.json. None if the server applies an unreadable file.
    model_defaults: Mapping[str, Any] | None = field(default_factory=dict)

    def sampling(self, generation: Generation) -> str:
        """Return the JSON that a row records of how this client sampled it."""
        return sampling_record(generation, self.model_defaults)

    def signature(self, generation: Generation) -> str:
        """Return the digests that are stored as `made_by` with this client's partial replies.

        A partial reply is continued only if its stored `made_by` is a prefix of this signature. So add any new part at
        the end, and the replies that are already stored will still match.
        """
        return made_by(self.model, generation.sampling) + _digest(self.weights) + _digest(generation.reasoning)

    def adapt(self, request: Request) -> Request:
        """Return the request as this server needs it.

        A partial reply that this server may not continue is dropped. A deterministic server gets another seed for each
        retry and each sample, because it would otherwise give the same reply again.
        """
        if start := request.start:
            signature = self.signature(request.generation)
            may_continue = self.route.continues and signature.startswith(start.made_by)
            # The partial reply must leave room for one more token, even if max_tokens has been lowered since.
            start = replace(start, output_ids=start.output_ids[: request.max_tokens - 1])
            request = replace(request, start=start if may_continue else None)
        if request.retry_key and self.deterministic:
            request = replace(request, seed=secrets.randbits(31))
        elif request.sample and self.deterministic:
            seed = request.generation.extra_body.get("seed")
            request = replace(request, seed=(seed if isinstance(seed, int) else DEFAULT_SEED) + request.sample)
        return request

    async def complete(self, request: Request, progress: Progress) -> Completion:
        """Return a reply that passes the rules, or raise a Failure whose `detail` holds none of the user's text."""
        progress.is_last_try, progress.prompt = request.is_last_try, checks.prompt_text(request.messages)
        try:
            completion = self._annotated(await self.send(request, progress))
        except Failure as failure:
            withhold_users_text(failure, request, progress.text)
            raise
        if self.context and completion.prompt_tokens > self.context - LEAST_ROOM:
            detail = f"the prompt fills the context of {self.context} tokens, and the server may have cut it"
            raise Failure(Reason.PROMPT_TOO_LONG, detail)
        if reason := (
            checks.check(completion, progress.prompt)
            or check_markup(completion, self.markup, self.special.calls_begin, progress.prompt)
            or _check_copy(completion, request)
        ):
            raise Failure(reason, checks.MEANINGS[reason], completion)
        return completion

    async def send(self, request: Request, progress: Progress) -> Completion:
        """Return a reply without judging it. If the request is too long for the context, lower `max_tokens` to fit."""
        if self.context and request.max_tokens > self.context:
            request = replace(request, max_tokens=self.context)
        while True:
            try:
                return await self._send_once(request, progress)
            except Failure as failure:
                if failure.reason != Reason.BAD_REQUEST or progress.tokens:
                    raise
                request = _shortened(request, failure)

    async def _send_once(self, request: Request, progress: Progress) -> Completion:
        deadline = self.timeout
        if deadline is None and not self.route.streams:  # A stream needs no deadline: silence is detected.
            deadline = LEAST_DEADLINE + request.max_tokens / SLOWEST
        try:
            async with asyncio.timeout(deadline):
                completion = await self.route.send(request, progress)
        except TimeoutError:
            raise Failure(Reason.TIMEOUT, f"no reply in {deadline:g} s") from None
        if (uncounted := completion.completion_tokens - request.tokens_done - progress.tokens) > 0:
            progress.count(uncounted)
        return completion

    def _annotated(self, completion: Completion) -> Completion:
        """Add the facts that follow from the reply's special tokens."""
        ids, stop_token = completion.output_ids, completion.stop_token
        has_stopped = completion.finish_reason != "length"
        if stop_token is None and has_stopped and _position(ids, self.special.stop) is not None:
            stop_token = self.special.stop  # Servers do not name the stop token after a tool call.
        openers = (token for token in (self.special.calls_begin, self.special.call_begin) if token is not None)
        return replace(
            completion,
            stop_token=stop_token,
            reasoning_tokens=self._reasoning_tokens(completion),
            calls_in_ids=max((int((ids == token).sum()) for token in openers), default=0),
        )

    def _reasoning_tokens(self, completion: Completion) -> int | None:
        """Count the reasoning's tokens, including its closing tag. Kimi may end it with a tool call instead."""
        if not completion.thinking:
            return 0
        if (end := _position(completion.output_ids, self.special.reasoning_end)) is not None:
            return end + 1
        if not completion.content and not completion.tool_calls:
            return len(completion.output_ids)
        return _position(completion.output_ids, self.special.calls_begin)


def _check_copy(completion: Completion, request: Request) -> Reason | None:
    earlier, question = request.earlier_replies, last_user_message(request.messages)
    return (
        Reason.COPIED_REPLY if earlier and earlier.is_copy(question, completion.reasoning, completion.content) else None
    )


def made_by(model: str, sampling: str | None) -> str:
    """Return the start of `Client.signature`: the part that a stored row shows. Format 1 recorded no sampling."""
    if sampling is None:
        return _digest(model)
    # max_tokens only says where to stop, and does not change which tokens are drawn. The model's defaults belong to the
    # model, and the signatures that are already on disk do not include them.
    settings = {key: value for key, value in json.loads(sampling).items() if key not in ("max_tokens", RECORDED_AS)}
    return _digest(model) + _digest(json.dumps(settings, sort_keys=True))


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


def _position(ids: TokenIds, token: int | None) -> int | None:
    if token is None or not len(ids):
        return None
    first = int((ids == token).argmax())
    return first if ids[first] == token else None


def _shortened(request: Request, failure: Failure) -> Request:
    """Return a shorter request to send after a refusal. Raise a Failure if no shorter request can help."""
    done = request.tokens_done
    try:
        return replace(request, max_tokens=done + refit(failure, request.max_tokens - done))
    except Failure as refusal:
        if refusal.reason != Reason.PROMPT_TOO_LONG or not request.start or not done:
            raise
        # The partial reply nearly fills the context. Drop its last tokens, so that the server has room to end it.
        earlier = request.start.output_ids[: -4 * LEAST_ROOM]
        return replace(request, start=replace(request.start, output_ids=earlier))


def refit(failure: Failure, asked: int) -> int:
    """Return a smaller `max_tokens`, read from the server's refusal. Raise a Failure if no smaller value can help."""
    message = failure.full_detail
    too_long = Failure(Reason.PROMPT_TOO_LONG, f"the prompt is too long ({failure.summary})", quote=failure.quote)
    if failure.status == 413 or _HOPELESS.search(message):
        raise too_long
    if not (context := _CONTEXT.search(message)):
        raise failure
    prompt_tokens = int(found[found.lastindex or 0]) if (found := _PROMPT.search(message)) else 0
    room = int(context[1]) - prompt_tokens
    # The numbers may be too hopeful: vLLM stops counting a long prompt, and SGLang may reserve more than it reports.
    if room >= asked or "at least" in message:
        room = min(room, asked // 2)
    if room < LEAST_ROOM:
        raise too_long
    return room
