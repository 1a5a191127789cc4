"""One generation from one server: fitted to its context, counted, and held to the rules."""

import secrets
from dataclasses import dataclass, replace

from pipeline import rules
from pipeline.records import Completion, Failure, Reason
from pipeline.server import lengths
from pipeline.server.request import Request, Route

LEAST_DEADLINE = 600
SLOWEST = 2  # tokens per second, for one request on a full server


@dataclass
class Client:
    """What the probe has learnt of a server, and the way to ask it."""

    route: Route
    model: str
    timeout: float | None = None
    context: int | None = None
    deterministic: bool = False
    stop_token: int | None = None
    reasoning_end: int | None = None  # the id of the closing tag
    calls_begin: int | None = None  # the id with which Kimi may end its reasoning instead

    async def complete(self, request: Request) -> Completion:
        if request.attempt:
            # A deterministic server would repeat itself, and a poisoned prefix cache would repeat its garbage.
            seed = secrets.randbits(31) if self.deterministic else None
            request = replace(request, seed=seed, cache_salt=secrets.token_hex(8))
        completion = self._annotated(await self.send(request))
        if self.context and completion.prompt_tokens > self.context - lengths.LEAST_ROOM:
            detail = f"the prompt fills the context of {self.context} tokens, and the server may have cut it"
            raise Failure(Reason.PROMPT_TOO_LONG, detail)
        if reason := rules.check(completion):
            raise Failure(reason, rules.MEANINGS[reason], completion)
        return completion

    async def send(self, request: Request, deadline: float | None = None) -> Completion:
        if self.context and request.max_tokens > self.context:
            request = replace(request, max_tokens=self.context)
        while True:
            allowed = self.timeout or deadline or LEAST_DEADLINE + request.max_tokens / SLOWEST
            try:
                return await self.route.send(request, allowed)
            except Failure as failure:
                if failure.reason != Reason.BAD_REQUEST:
                    raise
                self.context = lengths.context_in(failure) or self.context
                request = replace(request, max_tokens=lengths.refit(failure, request.max_tokens))

    async def prompt_of(self, request: Request, deadline: float) -> Completion:
        """How the server renders `request`, at the cost of one token."""
        return await self.send(replace(request, max_tokens=1), deadline)

    def _annotated(self, c: Completion) -> Completion:
        stop_token = c.stop_token
        if stop_token is None and c.finish_reason != "length" and _position(c, self.stop_token) is not None:
            stop_token = self.stop_token  # servers name none after a tool call
        return replace(c, stop_token=stop_token, reasoning_tokens=self._reasoning_tokens(c))

    def _reasoning_tokens(self, c: Completion) -> int | None:
        """Up to and with the closing tag."""
        if not c.thinking:
            return 0
        if (end := _position(c, self.reasoning_end)) is not None:
            return end + 1
        if not c.content and not c.tool_calls:
            return len(c.output_ids)
        return _position(c, self.calls_begin)


def _position(completion: Completion, token: int | None) -> int | None:
    if token is None or not len(completion.output_ids):
        return None
    first = int((completion.output_ids == token).argmax())
    return first if completion.output_ids[first] == token else None
