"""Read SGLang's counters of speculative decoding, which come with each reply."""

import time
from dataclasses import dataclass, fields

from pydantic import AliasPath, BaseModel, Field

from pipeline.client.chat import PATH, ChatRoute, chat_body, parse_chat
from pipeline.client.client import LEAST_DEADLINE, SLOWEST
from pipeline.client.connection import parse
from pipeline.client.model_defaults import CHAT_DEFAULTS
from pipeline.client.request import Progress, Request
from pipeline.core.records import Completion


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


class AnswerCounters(Counters):
    """The counts that /generate returns for an answer that was generated a second time."""

    completion_tokens: int


class _CountedChat(BaseModel):
    reasoning_tokens: int | None = Field(default=None, validation_alias=AliasPath("usage", "reasoning_tokens"))
    counters: Counters | None = Field(default=None, validation_alias=AliasPath("sglext", "spec_tokens_details"))


class _CountedGeneration(BaseModel):
    text: str
    meta_info: AnswerCounters


class CountingRoute(ChatRoute):
    """Sends chat requests without streaming, and returns each reply with its counters."""

    async def send(self, request: Request, progress: Progress) -> CountedCompletion:
        started = time.monotonic()
        body = {**chat_body(self.model, request), "return_spec_tokens_details": True}
        reply = await self.connection.post(PATH, body, None)
        seconds = time.monotonic() - started
        completion, counted = parse_chat(reply, request), parse(_CountedChat, reply, "a chat completion")
        values = {field.name: getattr(completion, field.name) for field in fields(completion)}
        values["reasoning_tokens"] = counted.reasoning_tokens or 0
        return CountedCompletion(**values, counters=counted.counters or Counters(), seconds=seconds)

    async def answer_again(self, request: Request, completion: Completion) -> tuple[str, AnswerCounters]:
        """Generate the answer again after the reply's own reasoning, with at most as many tokens as the first time."""
        reasoning_ids = completion.output_ids[: completion.reasoning_tokens].tolist()
        room = completion.completion_tokens - len(reasoning_ids)
        generation = request.generation
        sampling = {
            **{key: generation.extra_body[key] for key in CHAT_DEFAULTS if key in generation.extra_body},
            "temperature": generation.temperature,
            "top_p": generation.top_p,
            "max_new_tokens": room,
        }
        input_ids = completion.prompt_ids.tolist() + reasoning_ids
        body = {"model": self.model, "input_ids": input_ids, "sampling_params": sampling}
        reply = await self.connection.post("/generate", body, LEAST_DEADLINE + room / SLOWEST)
        generated = parse(_CountedGeneration, reply, "a /generate result")
        return generated.text, generated.meta_info
