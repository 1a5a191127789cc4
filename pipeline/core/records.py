"""The records that all packages share: prompts, replies, stored rows, and every way in which a request can fail."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from math import gcd
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

Message = dict[str, Any]  # one message in OpenAI's chat format
TokenIds = NDArray[np.int32]


class Reason(StrEnum):
    """Why a request gave no usable row."""

    UNREACHABLE = "unreachable"
    BUSY = "busy"
    SERVER_ERROR = "server_error"
    TIMEOUT = "timeout"
    ABORTED = "aborted"
    NO_TOKEN_IDS = "no_token_ids"
    TOKEN_MISMATCH = "token_mismatch"
    TOKENS_AFTER_STOP = "tokens_after_stop"
    GARBAGE = "garbage"
    UNSPLIT_REASONING = "unsplit_reasoning"
    EMPTY_REASONING = "empty_reasoning"
    UNEXPECTED_REASONING = "unexpected_reasoning"
    EMPTY_ANSWER = "empty_answer"
    UNPARSED_TOOL_CALL = "unparsed_tool_call"
    LOOP = "loop"
    TRUNCATED = "truncated"
    PROMPT_TOO_LONG = "prompt_too_long"
    BAD_REQUEST = "bad_request"
    BAD_TOKEN_ID = "bad_token_id"
    GIBBERISH = "gibberish"
    WHITESPACE_FLOOD = "whitespace_flood"
    BAD_TOOL_ARGUMENTS = "bad_tool_arguments"
    DROPPED_TOOL_CALL = "dropped_tool_call"
    REPEATED_ANSWER = "repeated_answer"
    SILENT = "silent"
    OTHER_MODEL = "other_model"
    CRASHES_SERVER = "crashes_server"
    RUNS_PAST_TURN = "runs_past_turn"
    COPIED_REPLY = "copied_reply"
    LOST_TOOL_ARGUMENTS = "lost_tool_arguments"


class Origin(StrEnum):
    """Where a row's token ids come from."""

    GENERATED = "generated"  # The server returned the ids.
    RETOKENIZED = "retokenized"  # `ingest` made the ids from another tool's text.
    LOGGED = "logged"  # `ingest` took the ids from the server's request log.


class State(StrEnum):
    """What a job is doing, as `status` reports it."""

    RUNNING = "running"
    STALLED = "stalled"  # a run is alive and has a server, but no tokens arrive
    PAUSED = "paused"  # a run is alive, and no server is fit
    STOPPED = "stopped"  # no run is alive, and work is pending
    FINISHED = "finished"


class Phase(StrEnum):
    """The state of one server during a run. scheduling/health.py has the transitions."""

    PROBING = "probing"  # The server gets no work until it has passed the probe.
    SERVING = "serving"
    CHECKING = "checking"  # The server has failed several prompts. It keeps working while it is checked.
    SILENT = "silent"  # The server has requests but sends nothing. It may hang, compile kernels or have a long queue.
    PAUSED = "paused"  # The server has failed the probe.
    EJECTED = "ejected"  # The server passes the probe, but fails a prompt that has worked before.


@dataclass(frozen=True, slots=True)
class ServerStatus:
    url: str
    phase: Phase
    in_flight: int


def conversation_id(prompt_id: str, sample: int) -> str:
    """Return the id of one conversation of a prompt. Stored rows depend on this format, so it must never change."""
    return f"{prompt_id}.{sample}" if sample else prompt_id


class Ending(StrEnum):
    """Why a conversation has no further turn."""

    COMPLETE = "complete"
    TRUNCATED = "truncated"
    NO_TOOL_RESULT = "no_tool_result"
    MAX_TURNS = "max_turns"
    TURN_FAILED = "turn_failed"


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What a tool returned in the source. `arguments` is the JSON of the call that got this result."""

    name: str
    arguments: str
    content: str


@dataclass(frozen=True, slots=True)
class Exchange:
    """Messages to send to the model, and the tool results that the source recorded before its next user turn."""

    messages: tuple[Message, ...]
    results: tuple[ToolResult, ...] = ()


@dataclass(frozen=True, slots=True)
class Prompt:
    """The script of one conversation. `tools` stays JSON text, so that nothing can alter a schema."""

    id: str
    exchanges: tuple[Exchange, ...]
    tools: str | None
    one_turn: bool = False  # only the first generation is wanted, even if it calls a tool


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    """One reply of the model. `thinking` and `tools` are copied from the request, because the rules need them."""

    prompt_ids: TokenIds
    output_ids: TokenIds
    prompt_tokens: int  # This and `completion_tokens` are the server's own counts.
    completion_tokens: int
    reasoning: str
    content: str
    tool_calls: str | None
    finish_reason: str
    stop_token: int | None
    thinking: bool
    tools: str | None
    reasoning_tokens: int | None = None  # counted in output_ids; None where the closing tag's id is unknown
    # The fields below are not stored.
    calls_in_ids: int = 0  # how many tokens in output_ids open a tool call
    weight_version: str | None = None  # None if the server's reply names no version
    claims_reasoning: bool = False  # True if `usage` counts reasoning tokens. Only the probe's advice uses this.


@dataclass(frozen=True, slots=True, eq=False)
class Row:
    """One reply, with its place in a conversation. Only the last row of a conversation has an `ending`."""

    dataset: str
    prompt_id: str
    turn: int
    new_messages: str  # JSON: what was added to the conversation since the turn before
    completion: Completion
    ending: str | None
    model: str
    server: str
    created_ms: int
    sample: int = 0  # which of the prompt's conversations this is
    sampling: str | None = None  # JSON from `Client.sampling`; None where it was not recorded
    origin: str = Origin.GENERATED
    revision: int = 0  # how many turns were written since the conversation was first reopened. The store sets it.
    continued_from: str | None = None  # JSON: [server, time] of each earlier part of this reply. The store sets it.

    @property
    def conversation_id(self) -> str:
        return conversation_id(self.prompt_id, self.sample)

    @property
    def id(self) -> str:
        return f"{self.dataset}-{self.conversation_id}-{self.turn}"


@dataclass(frozen=True, slots=True, eq=False)
class Unfinished:
    """A partial reply, which is kept so that it can be continued. It is never a row, and no trainer sees it."""

    conversation_id: str
    turn: int
    prompt_ids: TokenIds
    output_ids: TokenIds
    made_by: str  # digests of the model and the settings. Only the same model and settings may continue the reply.
    server: str = ""  # the server that generated the newest ids


@dataclass(frozen=True, slots=True)
class Reject:
    """A turn that has finally failed. At turn 0 the prompt is rejected. At a later turn the conversation just ends."""

    prompt_id: str
    turn: int
    reason: str
    detail: str
    last_message: str
    reasoning: str | None
    content: str | None
    finish_reason: str | None
    server: str
    created_ms: int
    sample: int = 0

    @property
    def conversation_id(self) -> str:
        return conversation_id(self.prompt_id, self.sample)


@dataclass(frozen=True, slots=True)
class Share:
    """The prompts that one of several writers takes."""

    rank: int = 0
    world_size: int = 1

    def owns(self, prompt_id: str) -> bool:
        return int(prompt_id[:12], 16) % self.world_size == self.rank

    def overlaps(self, other: "Share") -> bool:
        """Say whether any prompt belongs to both shares."""
        return (self.rank - other.rank) % gcd(self.world_size, other.world_size) == 0


class Failure(Exception):
    """One request gave no usable row.

    `summary` is in the pipeline's own words. `quote` is what a server or a library said, which may echo the request.
    `detail` joins the two for logs and events, and `Client.complete` cuts users' text out of it. `full_detail` is never
    cut, so only rejects.jsonl and code that recognises a server's message may use it.
    """

    def __init__(
        self,
        reason: Reason,
        summary: str,
        completion: Completion | None = None,
        status: int = 0,
        retry_after: float = 0,
        quote: str = "",
    ) -> None:
        self.detail = self.full_detail = f"{summary}: {quote}" if quote else summary
        super().__init__(self.detail)
        self.reason = reason
        self.summary = summary
        self.quote = quote
        self.completion = completion
        self.status = status  # the HTTP status, or 0 if there was none
        self.retry_after = retry_after  # seconds that the server asked us to wait


def last_user_message(messages: Sequence[Message]) -> str:
    """Return the text of the question that the next reply answers."""
    return next((str(message.get("content")) for message in reversed(messages) if message.get("role") == "user"), "")


def assistant_message(reasoning: str, content: str, tool_calls: str | None) -> Message:
    """Return a reply as a message for the conversation's history. Tool calls keep the ids that the server gave them."""
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if tool_calls:
        message["tool_calls"] = orjson.loads(tool_calls)
    return message
