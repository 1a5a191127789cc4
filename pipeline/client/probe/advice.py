"""Word the messages about an unfit server: what the probe saw, what to do, and which flags the model needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from pipeline.core.families import AUTO, KIMI_K2_5, THINK_TAGS, Family, family_of
from pipeline.core.records import Completion, Failure, Reason

PASS_TOKENIZER = (
    "If the tokenizer has code of its own, as Kimi's does, pass --trust-remote-code. Otherwise pass --tokenizer with "
    "the tokenizer and the chat template that the server has."
)
ID_FLAGS = "--return-input-ids --return-output-ids"
WASTEFUL_STREAM = (
    "repeats the whole reply with each token of a /generate stream, which for 16,000 tokens is over a gigabyte. Start "
    "SGLang, behind a router each worker, with --stream-interval 64."
)
UNKNOWN_DEFAULTS = (
    "The model's generation_config.json cannot be read here, and /generate needs its values to sample as chat does. "
    "Pass --tokenizer with the model's Hub id or a folder that has this file, or set all of top_k, min_p and "
    "repetition_penalty in extra_body (-1, 0 and 1 turn them off)."
)
CHAT_FOR_UNKNOWN_DEFAULTS = f"is used through chat, where an interrupted reply starts again. {UNKNOWN_DEFAULTS}"


class Problem(StrEnum):
    NO_SERVER = "no_server"
    WRONG_KEY = "wrong_key"
    WRONG_MODEL = "wrong_model"
    BUSY = "busy"
    REFUSED = "refused"
    BROKEN = "broken"
    NO_REASONING_PARSER = "no_reasoning_parser"
    WRONG_REASONING_PARSER = "wrong_reasoning_parser"
    THINKING_OFF = "thinking_off"
    THINKING_ON = "thinking_on"
    NO_TOKEN_IDS = "no_token_ids"
    NO_STREAM = "no_stream"
    FAILS_THE_JOB = "fails_the_job"
    NO_TOOL_PARSER = "no_tool_parser"
    OTHER_MODEL = "other_model"


@dataclass(frozen=True)
class Finding:
    """One thing that makes a server unfit."""

    problem: Problem
    seen: str  # the rest of a sentence that begins with the server's URL
    cure: str = ""
    flags: str = ""  # the flags to restart the server with


@dataclass(frozen=True)
class Facts:
    """What a server's info endpoints report. These facts help to word the advice, but only replies show a fault."""

    names: str = ""  # the model's name, path and type, with spaces between them
    engine: str = "SGLang"
    version: str | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    model_path: str | None = None
    tokenizer: str | None = None
    deterministic: bool = False
    sampling_defaults: str | None = None  # SGLang's --sampling-defaults: "model" or "openai"
    preferred_sampling: tuple[str, ...] = ()  # the keys of its --preferred-sampling-params

    @property
    def is_router(self) -> bool:
        """Say whether the server is a router, which is recognised by not reporting a version."""
        return self.engine == "SGLang" and not self.version

    @property
    def may_use_model_defaults(self) -> bool:
        """Say whether chat may take settings from generation_config.json. A router does not tell, so it may."""
        return self.sampling_defaults == "model" or (self.sampling_defaults is None and self.is_router)

    @property
    def is_known_to_reason(self) -> bool:
        return self.family is not None and self.family.reasons and self.family.reasoning_parser != AUTO

    @property
    def family(self) -> Family | None:
        return family_of(*self.names.split())

    @property
    def parsers(self) -> tuple[str, str]:
        """Return the reasoning parser and the tool parser to advise. An unknown model gets those of Kimi-K2.5."""
        family = self.family or KIMI_K2_5
        return family.reasoning_parser, family.tool_parser


def of_failure(failure: Failure) -> Finding:
    """Return the finding for a request of the probe that failed."""
    if failure.status in (401, 403):
        cure = "Set OPENAI_API_KEY to the server's --api-key."
        return Finding(Problem.WRONG_KEY, f"refuses the API key (HTTP {failure.status}).", cure)
    if failure.status in (404, 405):
        cure = "Check the port and the path in --base-url."
        return Finding(Problem.NO_SERVER, f"does not serve the OpenAI API ({failure.detail:.120}).", cure)
    if failure.reason in (Reason.UNREACHABLE, Reason.TIMEOUT):
        cure = "Start the server, or check --base-url. To wait for it, pass --wait SECONDS."
        return Finding(Problem.NO_SERVER, f"does not answer ({failure.detail}).", cure)
    if failure.reason == Reason.SILENT:
        cure = "The server hangs, or its queue is long. Read its log, and restart it. If it is slow, raise --silence."
        return Finding(Problem.NO_SERVER, f"is silent ({failure.detail}).", cure)
    if failure.reason == Reason.BUSY:
        return Finding(Problem.BUSY, f"is busy or still starting ({failure.detail}).", "Pass --wait SECONDS to wait.")
    if "bootstrap room" in failure.detail:
        seen = "is a worker of a prefill-decode (PD) deployment, and answers only requests from its router."
        return Finding(Problem.REFUSED, seen, "Pass the router's URL to --base-url.")
    if failure.reason in (Reason.BAD_REQUEST, Reason.PROMPT_TOO_LONG):
        return Finding(
            Problem.REFUSED, f"refuses a plain request ({failure.detail}).", "Check `generation:` in the config."
        )
    return Finding(
        Problem.BROKEN, f"is not well: {failure.detail} ({failure.reason}).", "Read its log, and restart it."
    )


def of_failed_replay(failure: Failure) -> Finding:
    """Return the finding for a failed control request, which repeats a prompt that has worked before."""
    seen = f"passes the probe, but fails a prompt that has worked: {failure.detail} ({failure.reason})."
    return Finding(Problem.FAILS_THE_JOB, seen, "Read its log, and restart it.")


def of_reasoning(reason: Reason, reply: Completion, facts: Facts) -> Finding:
    """Return the finding for a reply that broke `reason`, one of the rules about reasoning."""
    flags = f"--reasoning-parser {facts.parsers[0]}"
    if reason == Reason.UNEXPECTED_REASONING:
        cure = "The model or a proxy ignores the thinking switch. Set `reasoning: required`."
        return Finding(Problem.THINKING_ON, "reasons although the request turned thinking off.", cure)
    if reason == Reason.EMPTY_REASONING:
        seen = "answers without thinking, although the request asked for it in chat_template_kwargs."
        cure = (
            "If this model does not reason, pass --reasoning none, or set `reasoning: none`. If it does, suspect a "
            "proxy that drops chat_template_kwargs, or a --chat-template with no thinking switch."
        )
        lacks_parser = facts.is_known_to_reason and facts.model_path and not facts.reasoning_parser
        return Finding(Problem.THINKING_OFF, seen, cure, flags if lacks_parser else "")
    if reason == Reason.EMPTY_ANSWER:
        seen = "the reply has no answer"
    elif closing_tag := next((tags.end for tags in THINK_TAGS if tags.end in reply.content), None):
        seen = f'the reply has "{closing_tag}" in content and no reasoning_content'
    else:
        seen = "the reply has all its text in content and no reasoning_content"
    if facts.reasoning_parser or reply.claims_reasoning or reason == Reason.EMPTY_ANSWER:
        name = f" ({facts.reasoning_parser})" if facts.reasoning_parser else ""
        return Finding(Problem.WRONG_REASONING_PARSER, f"has the wrong reasoning parser{name}: {seen}.", flags=flags)
    return Finding(Problem.NO_REASONING_PARSER, f"has no reasoning parser: {seen}.", flags=flags)


def of_tools(facts: Facts) -> Finding:
    """Return the finding for a server that does not parse tool calls."""
    has = f"the wrong tool parser ({facts.tool_parser})" if facts.tool_parser else "no tool parser"
    flags = f"{'--enable-auto-tool-choice ' if facts.engine == 'vLLM' else ''}--tool-call-parser {facts.parsers[1]}"
    return Finding(Problem.NO_TOOL_PARSER, f"has {has}, and these prompts declare tools.", flags=flags)


def of_missing_ids(cure: str, facts: Facts) -> Finding:
    """Return the finding for a server whose chat endpoint gives no token ids.

    `cure` says what would let /generate be used instead. It is empty if nothing would, as for DeepSeek-V4, which has no
    chat template.
    """
    first = f"Restart each worker with {ID_FLAGS}." if facts.is_router else "Use SGLang 0.5.17 or later."
    cures = f"{first} Or, for /generate: {cure}" if cure else first
    return Finding(Problem.NO_TOKEN_IDS, "returns no token ids from its chat endpoint.", cures)


def describe(url: str, findings: Sequence[Finding], facts: Facts) -> str:
    """Return the whole message about a server, with the flags for all its findings in one line."""
    lines = [line for finding in findings for line in (f"{url} {finding.seen}", finding.cure) if line]
    if flags := " ".join(finding.flags for finding in findings if finding.flags):
        lines.append(f"Restart {facts.engine} with: {flags}")
        if not facts.family or facts.engine != "SGLang":
            whose = "SGLang's names" if facts.family else "for Kimi-K2.5"
            others = "`python -m pipeline.serve --dry-run --model NAME` prints the parsers of other models"
            lines.append(f"(Those are {whose}. {others}.)")
    return "\n".join(lines)
