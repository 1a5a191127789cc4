"""Connect to the servers that `measure` compares, check that they are fit for it, and send them requests.

The requests go through the same client as those of `run`, and a failed request gets as many tries. The full probe of
`run` is not used, because `measure` stores no rows and so needs neither token ids nor a known chat template.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from pydantic import BaseModel, Field

from pipeline.client.client import Client
from pipeline.client.connection import Connection, parse
from pipeline.client.privacy import withhold_users_text
from pipeline.client.probe import advice
from pipeline.client.probe.model_identity import list_models
from pipeline.client.probe.questions import QUESTIONS, question
from pipeline.client.request import Progress, Request
from pipeline.core.config import Generation
from pipeline.core.errors import NoServerError, UsageError
from pipeline.core.records import Failure, Reason
from pipeline.drafters.checkpoint import DEFAULT_KIND
from pipeline.drafters.speculation import KNOWN_ALGORITHMS
from pipeline.measure.comparison import is_same_model
from pipeline.measure.counters import CountedCompletion, CountingRoute
from pipeline.scheduling.blame import meaning_of
from pipeline.scheduling.turn import BACK_OFF

PROBE_TOKENS = 6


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
        """Return the most tokens that one verify pass can yield, or None if that is not known.

        The number of steps is no guide, because SGLang sets it to 1 for drafters that propose a whole block at once.
        With --speculative-adaptive, the number of draft tokens changes while the server runs.
        """
        is_known = self.algorithm is None or self.algorithm.upper() in KNOWN_ALGORITHMS
        return self.draft_tokens if is_known and not self.adaptive else None

    @property
    def says_no_drafter(self) -> bool:
        """Say whether the server has reported its settings, and has no drafter by them."""
        return bool(self.model_fields_set) and not self.algorithm


@dataclass(frozen=True)
class MeasuredServer:
    route: CountingRoute
    listed_model: str  # the name that the server itself lists; SGLang also answers to any other name from --model
    drafting: Drafting
    has_drafter: bool = True

    @property
    def url(self) -> str:
        return self.route.connection.url

    async def send(self, request: Request) -> CountedCompletion:
        """Return the server's reply, whether or not it passes the rules. A request that gets no reply is sent again."""
        tries, (pause, longest_pause) = 0, BACK_OFF
        while True:
            try:
                reply = await Client(self.route, self.route.model).send(request, Progress())
                assert isinstance(reply, CountedCompletion)
                return reply
            except Failure as failure:
                tries += 1
                if tries >= (meaning_of(failure).tries or request.generation.attempts):
                    withhold_users_text(failure, request, "")
                    raise
                await asyncio.sleep(max(min(pause * 2 ** (tries - 1), longest_pause), failure.retry_after))


@asynccontextmanager
async def connect(
    url: str, model: str | None, generation: Generation, *, with_drafter: bool | None
) -> AsyncIterator[MeasuredServer]:
    """Connect to a server, and raise a NoServerError if it is unfit.

    `with_drafter` says whether the server must have a drafter or must not. With None, either is fine.
    """
    connection = Connection(url)
    try:
        try:
            listed = list(await list_models(connection, model))
            model = model or listed[0]
            listed_model = model if model in listed else listed[0]
            server = MeasuredServer(CountingRoute(connection, model), listed_model, await _read_drafting(connection))
            has_counters = await _has_counters(server, generation)
        except Failure as failure:
            raise unfit(url, failure) from None
        if with_drafter is None:  # vLLM, or a router that drops the counters, must not pass for "no drafter"
            with_drafter = has_counters or not server.drafting.says_no_drafter
        if with_drafter and not has_counters:
            raise NoServerError(_why_no_counters(server))
        if not with_drafter and (has_counters or server.drafting.algorithm):
            raise NoServerError(f"The baseline {url} has a drafter too. Restart it without the --speculative flags.")
        yield replace(server, has_drafter=with_drafter)
    finally:
        await connection.close()


def require_same_model(server: MeasuredServer, baseline: MeasuredServer) -> None:
    """Raise an error unless the baseline serves the same model as the server with the drafter."""
    names, paths = (server.listed_model, baseline.listed_model), (server.drafting.target, baseline.drafting.target)
    if not is_same_model(names, paths):
        ours, theirs = paths if all(paths) else names
        raise UsageError(
            f"The baseline {baseline.url} serves {theirs}, and the server with the drafter serves {ours}. "
            "A speed-up over another model means nothing. Start the baseline with the same model, or leave out "
            "--baseline."
        )


def unfit(url: str, failure: Failure) -> NoServerError:
    """Return the error that ends the command after this failure."""
    # The probe's advice for these reasons names --wait, a flag that `measure` does not have.
    if failure.reason in (Reason.UNREACHABLE, Reason.TIMEOUT, Reason.BUSY):
        return NoServerError(f"{url} does not answer ({failure.detail}). Check the URL, or wait until it is up.")
    finding = advice.of_failure(failure)
    return NoServerError(f"{url} {finding.seen}\n{finding.cure}")


async def _read_drafting(connection: Connection) -> Drafting:
    with suppress(Failure):  # A router may not forward this endpoint.
        return parse(Drafting, await connection.get("/get_server_info"), "the server's settings")
    return Drafting()


async def _has_counters(server: MeasuredServer, generation: Generation) -> bool:
    """Say whether the server's replies have counters. The requests also warm the server up.

    A reply of one token has no counters on any server, so the next question is tried after such a reply.
    """
    for text in QUESTIONS:
        reply = await server.send(replace(question(text, generation), max_tokens=PROBE_TOKENS))
        if reply.completion_tokens > 1:
            break
    return reply.counters.verify_passes > 0


def _why_no_counters(server: MeasuredServer) -> str:
    url = server.url
    if server.drafting.algorithm:
        return f"{url} has a drafter, but its replies have no counters. Use SGLang 0.5.23 or later, with no router."
    return (
        f"{url} has no drafter: its replies have no counters of speculative decoding.\n"
        "Start the server with `python -m pipeline.serve --drafter DIR`, which sets the flags for the drafter's kind. "
        f"For {DEFAULT_KIND.KIND} they are: {' '.join(DEFAULT_KIND.usual_flags('DIR'))}\n"
        "DIR is the folder that `python -m pipeline.convert` wrote. Give --base-url the SGLang server itself: vLLM has "
        "no such counters, and a router may drop them.\n"
        "To save the speed of an SGLang server with no drafter, for a later --against, pass --json and no other server "
        "or result."
    )
