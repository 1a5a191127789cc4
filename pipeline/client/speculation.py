"""Speculative decoding on SGLang: the flags that turn it on, and the counters that come with each reply."""

import time
from contextlib import suppress
from dataclasses import dataclass, fields

from pydantic import BaseModel, Field

from pipeline.client.chat import PATH, ChatRoute, chat_body, parse_chat
from pipeline.client.client import LEAST_DEADLINE, SLOWEST
from pipeline.client.connection import Connection, parse
from pipeline.client.request import Progress, Request
from pipeline.core.records import Completion, Failure

DRAFT_STEPS = 3  # speculators trains a drafter for this many steps by default
# By default a drafter inherits the model's attention backend. For a model with MLA on Blackwell GPUs that backend is
# trtllm_mla, which cannot run a Llama layer. The triton backend runs every drafter on every GPU.
PORTABLE_BACKEND = "triton"
_SAMPLING = ("frequency_penalty", "min_p", "presence_penalty", "repetition_penalty", "top_k")


def drafter_flags(
    path: str, steps: int = DRAFT_STEPS, window: int | None = None, backend: str | None = None
) -> list[str]:
    """Return SGLang's flags for an EAGLE-3 drafter that proposes a chain of `steps` tokens for each verify pass."""
    return [
        *("--speculative-algorithm", "EAGLE3", "--speculative-draft-model-path", path),
        *("--speculative-num-steps", str(steps), "--speculative-eagle-topk", "1"),
        *("--speculative-num-draft-tokens", str(steps + 1)),
        *(("--speculative-draft-window-size", str(window)) if window else ()),
        *(("--speculative-draft-attention-backend", backend) if backend else ()),
    ]


class Drafting(BaseModel):
    """A server's settings for drafting. A field is None if the server has no drafter or does not report the field."""

    algorithm: str | None = Field(default=None, alias="speculative_algorithm")
    path: str | None = Field(default=None, alias="speculative_draft_model_path")
    steps: int | None = Field(default=None, alias="speculative_num_steps")
    topk: int | None = Field(default=None, alias="speculative_eagle_topk")
    draft_tokens: int | None = Field(default=None, alias="speculative_num_draft_tokens")
    adaptive: bool | None = Field(default=None, alias="speculative_adaptive")
    target: str | None = Field(default=None, alias="model_path")

    @property
    def ceiling(self) -> int | None:
        """Return the most tokens that one verify pass can yield, or None if the server does not say.

        The number of steps is no guide, because SGLang sets it to 1 for drafters that propose a whole block at once.
        With --speculative-adaptive, the number of draft tokens changes while the server runs.
        """
        return None if self.adaptive else self.draft_tokens


async def read_drafting(connection: Connection) -> Drafting:
    with suppress(Failure):  # a router may not forward this endpoint
        return parse(Drafting, await connection.get("/get_server_info"), "the server's settings")
    return Drafting()


class Counters(BaseModel):
    """SGLang's counts for one reply. Each verify pass yields the draft tokens that it accepts, and one more token.

    The counts are zero if the server has no drafter. They are also zero for a reply of one token, because the prefill
    yields that token. SGLang's spec_accept_length is not used, since it credits the prefill's token to a verify pass.
    """

    verify_passes: int = Field(default=0, validation_alias="spec_verify_ct")
    accepted_drafts: int = Field(default=0, validation_alias="spec_num_correct_drafts")
    # How many passes accepted 0, 1, 2... drafts. SGLang omits the zeros at the end of the list.
    histogram: list[int] = Field(default=[], validation_alias="spec_correct_drafts_histogram")


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class CountedCompletion(Completion):
    counters: Counters
    seconds: float


class Answer(Counters):
    """The counts that /generate returns for an answer that was generated a second time."""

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
    """Sends chat requests without streaming, and returns each reply with its counters."""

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
        """Generate the answer again after the reply's own reasoning, with at most as many tokens as the first time."""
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
