"""Speculative decoding on SGLang: the flags that turn it on, and the counters that come with each reply."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from pipeline.core.records import Completion, Failure, Reason
from pipeline.server.chat import chat_body, parse_chat
from pipeline.server.client import refit
from pipeline.server.connection import Connection
from pipeline.server.request import Request

MALFORMED = (AttributeError, IndexError, KeyError, TypeError, ValueError)
DRAFT_STEPS = 3  # speculators trains for this many unless told
LEAST_DEADLINE = 600  # seconds
SLOWEST = 2  # tokens per second, for one request on a full server
SERVER_FAULTS = (Reason.UNREACHABLE, Reason.BUSY, Reason.SERVER_ERROR, Reason.TIMEOUT)
_SAMPLING = ("frequency_penalty", "min_p", "presence_penalty", "repetition_penalty", "top_k")


def drafter_flags(path: str, steps: int = DRAFT_STEPS, window: int | None = None) -> list[str]:
    """A chain of `steps` drafts, which each pass verifies together with the token before them."""
    return [
        *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", path),
        *("--speculative-num-steps", str(steps), "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", str(steps + 1)),
        *(("--speculative-draft-window-size", str(window)) if window else ()),
    ]


@dataclass(frozen=True, slots=True)
class Counters:
    """Each verify pass of the target gives the drafts that it accepts, and one token of its own."""

    verify_passes: int = 0
    accepted_drafts: int = 0
    histogram: tuple[int, ...] = ()  # how many passes accepted 0, 1, 2... drafts


@dataclass(frozen=True, slots=True)
class Reply:
    completion: Completion
    counters: Counters  # zero with no drafter, and for a reply of one token, which the prefill gives
    seconds: float


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    tokens: int
    counters: Counters


@dataclass(frozen=True, slots=True)
class ServerInfo:
    model: str
    algorithm: str | None  # this and the next are None where the server has no drafter, or does not say
    steps: int | None


def _is_passing(error: BaseException) -> bool:
    """Whether the same request may succeed a moment later."""
    return isinstance(error, Failure) and error.reason in SERVER_FAULTS and error.status not in range(400, 429)


async def read_info(connection: Connection, model: str | None) -> ServerInfo:
    try:
        model = model or str((await connection.get("/v1/models"))["data"][0]["id"])
    except MALFORMED:
        raise Failure(Reason.SERVER_ERROR, "/v1/models lists no models", status=404) from None
    with suppress(Failure, *MALFORMED):  # a router need not pass this endpoint on
        info = await connection.get("/get_server_info")
        if info["speculative_algorithm"]:
            return ServerInfo(model, str(info["speculative_algorithm"]), int(info["speculative_num_steps"]))
    return ServerInfo(model, None, None)


@dataclass(frozen=True)
class CountingClient:
    """Asks for replies together with their counters."""

    connection: Connection
    info: ServerInfo

    async def complete(self, request: Request) -> Reply:
        """Lowers max_tokens where the prompt leaves less room in the context."""
        while True:
            try:
                return await self._chat(request)
            except Failure as failure:
                if failure.reason != Reason.BAD_REQUEST:
                    raise
                request = replace(request, max_tokens=refit(failure, request.max_tokens))

    @retry(retry=retry_if_exception(_is_passing), stop=stop_after_attempt(3), wait=wait_exponential(0.25), reraise=True)
    async def _chat(self, request: Request) -> Reply:
        body = {**chat_body(self.info.model, request), "return_spec_tokens_details": True}
        started = time.monotonic()
        reply = await self.connection.post("/v1/chat/completions", body, LEAST_DEADLINE + request.max_tokens / SLOWEST)
        seconds = time.monotonic() - started
        try:
            reasoning_tokens = int(reply["usage"].get("reasoning_tokens") or 0)
            completion = replace(parse_chat(reply, request), reasoning_tokens=reasoning_tokens)
            return Reply(completion, _counters((reply.get("sglext") or {}).get("spec_tokens_details") or {}), seconds)
        except MALFORMED:
            raise Failure(Reason.SERVER_ERROR, "the reply is not a chat completion") from None

    async def answer_again(self, request: Request, completion: Completion) -> Answer:
        """Generate only the answer, after the reply's own reasoning, and no longer than it was."""
        reasoning_ids = completion.output_ids[: completion.reasoning_tokens].tolist()
        room = completion.completion_tokens - len(reasoning_ids)
        generation = request.generation
        sampling = {
            **{key: generation.extra_body[key] for key in _SAMPLING if key in generation.extra_body},
            "temperature": generation.temperature,
            "top_p": generation.top_p,
            "max_new_tokens": room,
        }
        input_ids = completion.prompt_ids.tolist() + reasoning_ids
        body = {"model": self.info.model, "input_ids": input_ids, "sampling_params": sampling}
        reply = await self.connection.post("/generate", body, LEAST_DEADLINE + room / SLOWEST)
        try:
            meta = reply["meta_info"]
            return Answer(str(reply["text"]), int(meta["completion_tokens"]), _counters(meta))
        except MALFORMED:
            raise Failure(Reason.SERVER_ERROR, "the reply is not a /generate result") from None


def _counters(details: dict[str, Any]) -> Counters:
    """SGLang's own spec_accept_length is not used: it counts the prefill's token as if a verify pass had given it."""
    if not details.get("spec_verify_ct"):
        return Counters()
    histogram = tuple(map(int, details.get("spec_correct_drafts_histogram") or ()))
    return Counters(int(details["spec_verify_ct"]), int(details["spec_num_correct_drafts"]), histogram)
