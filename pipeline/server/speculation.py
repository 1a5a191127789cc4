"""Speculative decoding on SGLang: the flags that turn it on, and the counters that come with each reply."""

import time
from contextlib import suppress
from dataclasses import dataclass, fields

from pydantic import BaseModel, Field

from pipeline.core.records import Completion, Failure
from pipeline.server.chat import PATH, ChatRoute, chat_body, parse_chat
from pipeline.server.client import LEAST_DEADLINE, SLOWEST
from pipeline.server.connection import Connection, parse
from pipeline.server.request import Progress, Request

DRAFT_STEPS = 3  # speculators trains for this many unless told
# A drafter takes the target's attention backend unless told. For MLA on Blackwell that is trtllm_mla, which cannot run
# a Llama layer. This one runs on every GPU.
PORTABLE_BACKEND = "triton"
_SAMPLING = ("frequency_penalty", "min_p", "presence_penalty", "repetition_penalty", "top_k")


def drafter_flags(
    path: str, steps: int = DRAFT_STEPS, window: int | None = None, backend: str | None = None
) -> list[str]:
    """A chain of `steps` drafts, which each pass verifies together with the token before them."""
    return [
        *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", path),
        *("--speculative-num-steps", str(steps), "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", str(steps + 1)),
        *(("--speculative-draft-window-size", str(window)) if window else ()),
        *(("--speculative-draft-attention-backend", backend) if backend else ()),
    ]


class Drafting(BaseModel):
    """How a server drafts. Each is None where it has no drafter, or does not say."""

    algorithm: str | None = Field(default=None, alias="speculative_algorithm")
    path: str | None = Field(default=None, alias="speculative_draft_model_path")
    steps: int | None = Field(default=None, alias="speculative_num_steps")
    topk: int | None = Field(default=None, alias="speculative_eagle_topk")
    target: str | None = Field(default=None, alias="model_path")


async def read_drafting(connection: Connection) -> Drafting:
    with suppress(Failure):  # a router need not pass this endpoint on
        return parse(Drafting, await connection.get("/get_server_info"), "the server's settings")
    return Drafting()


class Counters(BaseModel):
    """Each verify pass of the target gives the drafts that it accepts, and one token of its own.

    They are zero with no drafter, and for a reply of one token, which the prefill gives. SGLang's own
    spec_accept_length is not used: it counts the prefill's token as if a verify pass had given it.
    """

    verify_passes: int = Field(default=0, validation_alias="spec_verify_ct")
    accepted_drafts: int = Field(default=0, validation_alias="spec_num_correct_drafts")
    # How many passes accepted 0, 1, 2... drafts. SGLang leaves off the zeros at the end.
    histogram: list[int] = Field(default=[], validation_alias="spec_correct_drafts_histogram")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class CountedCompletion(Completion):
    counters: Counters
    seconds: float


class Answer(Counters):
    """What /generate says of an answer that was generated again."""

    completion_tokens: int


class _Usage(BaseModel):
    reasoning_tokens: int | None = None


class _Extension(BaseModel):
    spec_tokens_details: Counters | None = None


class _Counted(BaseModel):
    usage: _Usage
    sglext: _Extension | None = None


class _Generated(BaseModel):
    text: str
    meta_info: Answer


class CountingRoute(ChatRoute):
    """Whole chat replies, with their counters."""

    async def send(self, request: Request, progress: Progress) -> CountedCompletion:
        started = time.monotonic()
        body = {**chat_body(self.model, request), "return_spec_tokens_details": True}
        reply = await self.connection.post(PATH, body, None)
        seconds = time.monotonic() - started
        completion, counted = parse_chat(reply, request), parse(_Counted, reply, "a chat completion")
        values = {field.name: getattr(completion, field.name) for field in fields(completion)}
        values["reasoning_tokens"] = counted.usage.reasoning_tokens or 0
        counters = (counted.sglext or _Extension()).spec_tokens_details or Counters()
        return CountedCompletion(**values, counters=counters, seconds=seconds)

    async def answer_again(self, request: Request, completion: Completion) -> tuple[str, Answer]:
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
        body = {"model": self.model, "input_ids": input_ids, "sampling_params": sampling}
        reply = await self.connection.post("/generate", body, LEAST_DEADLINE + room / SLOWEST)
        generated = parse(_Generated, reply, "a /generate result")
        return generated.text, generated.meta_info
