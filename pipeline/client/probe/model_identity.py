"""Find out which model and chat template a server has, so that data from different models is never mixed."""

import calendar
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from pydantic import BaseModel

from pipeline.client.client import SpecialTokens
from pipeline.client.connection import Connection, parse
from pipeline.client.request import Request, Route
from pipeline.core.config import Generation
from pipeline.core.families import THINK_TAGS, TOOL_MARKUPS
from pipeline.core.identity import OTHER_TEMPLATE, Identity, differences
from pipeline.core.records import Failure, Message, Reason

DATE_TOKENS = 16  # the most tokens that a date in a prompt takes
# Each OUT stores the token ids of this conversation. If it were changed, no server would match an existing OUT.
_CONVERSATION: tuple[Message, ...] = (
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say cat."},
    {"role": "assistant", "content": "cat", "reasoning_content": "Okay."},
)


class ListedModel(BaseModel):
    id: str
    owned_by: str | None = None
    root: str | None = None
    max_model_len: int | None = None


class _Models(BaseModel):
    data: list[ListedModel]


@dataclass(frozen=True)
class Fingerprint:
    """What the info endpoints say of the model. Reading it costs no GPU time, so it is compared often."""

    is_listed: bool
    model_path: str | None
    weight_version: str | None
    parsers: tuple[str | None, str | None]

    @classmethod
    def of(cls, listed: ListedModel | None, info: dict[str, Any]) -> "Fingerprint":
        path = info.get("model_path") or (listed.root if listed and listed.owned_by == "vllm" else None)
        parsers = (info.get("reasoning_parser"), info.get("tool_call_parser"))
        return cls(listed is not None, path, info.get("weight_version"), parsers)


async def list_models(connection: Connection, named: str | None) -> dict[str, ListedModel]:
    """Return the server's models by name. `named` is the user's --model."""
    try:
        reply = await connection.get("/v1/models")
    except Failure as failure:
        if named and failure.status == 404:  # A proxy may forward only the chat endpoint.
            return {named: ListedModel(id=named)}
        raise
    try:
        models = parse(_Models, reply, "a list of models").data
    except Failure as failure:
        raise Failure(Reason.SERVER_ERROR, failure.detail, status=404) from None
    if not models:
        raise Failure(Reason.BUSY, "it lists no model yet")
    return {model.id: model for model in models}


async def read_info(connection: Connection, path: str) -> dict[str, Any]:
    """Return the reply of an info endpoint, or {} if there is no such endpoint. Routers report that with any status."""
    try:
        reply = await connection.get(path)
    except Failure as failure:
        if failure.reason in (Reason.UNREACHABLE, Reason.TIMEOUT):
            raise
        return {}
    return reply if isinstance(reply, dict) else {}


async def read_infos(connection: Connection) -> tuple[str | None, dict[str, Any], dict[str, Any]]:
    """Return the path of the model's info endpoint, that endpoint's reply, and the reply of the server's info endpoint.

    The paths that start with /get_ are tried last, because SGLang logs a warning for each use. Its routers have only
    those paths.
    """
    for prefix in ("/", "/get_"):
        if model_info := await read_info(connection, f"{prefix}model_info"):
            return f"{prefix}model_info", model_info, await read_info(connection, f"{prefix}server_info")
    return None, {}, {}


async def read_fingerprint(connection: Connection, model: str, info_path: str | None) -> Fingerprint:
    """Read the server's fingerprint again. `info_path` worked in the probe, so an error there raises a Failure."""
    listed = await list_models(connection, model)
    info = await connection.get(info_path) if info_path else {}
    return Fingerprint.of(listed.get(model), info if isinstance(info, dict) else {})


def template_request(added: str = "") -> Request:
    """Return the request whose prompt ids identify a chat template. `added` is appended to the last user message."""
    messages = [*_CONVERSATION, {"role": "user", "content": f"What is 2 plus 3?{added}"}]
    return Request(messages, None, Generation(), 1)


async def render_template(route: Route, added: str = "") -> list[int]:
    return (await route.render(template_request(added))).tolist()


async def find_special_tokens(route: Route, template: list[int], stop: int | None) -> SpecialTokens:
    """Return the ids of the model's special tokens, by trying the markers of every family."""

    async def id_of(marker: str | None) -> int | None:
        """Return the marker's id if the marker is a single token, which is so if it makes a prompt one id longer."""
        longer = await render_template(route, marker) if marker else template
        if len(longer) != len(template) + 1:
            return None
        return next((new for new, old in zip(longer, template, strict=False) if new != old), None)

    reasoning_end = None
    for tags in THINK_TAGS:
        if (reasoning_end := await id_of(tags.end)) is not None:
            break
    # A marker that counts only together with the text after it is of no use as a single id.
    for markup in (each for each in TOOL_MARKUPS if not each.followed_by):
        if (calls_begin := await id_of(markup.opener)) is not None:
            call_begin = await id_of(markup.call_start) if markup.section_start else None
            return SpecialTokens(stop, reasoning_end, calls_begin, call_begin)
    return SpecialTokens(stop, reasoning_end)


async def differences_at(route: Route, known: Identity, seen: Identity) -> list[str]:
    """Return how `seen` differs from `known`, ignoring a date in the prompt. `route` leads to the server of `seen`."""
    found = differences(known, seen)
    if OTHER_TEMPLATE in found and await _only_the_date(known.template, seen.template, route):
        found.remove(OTHER_TEMPLATE)
    return found


async def _only_the_date(old: list[int], new: list[int], route: Route) -> bool:
    """Say whether two prompts differ only in a date, as those of gpt-oss do from one day to the next.

    The server renders many dates, which shows the token ids that a date can have.
    """
    edits = [edit for edit in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if edit[0] != "equal"]
    _, old_start, _, new_start, _ = edits[0]
    _, _, old_end, _, new_end = edits[-1]
    if max(old_end - old_start, new_end - new_start) > DATE_TOKENS:
        return False
    names = [*calendar.month_name[1:], *calendar.month_abbr[1:], *calendar.day_name]
    dates = " ".join([*(f"{2020 + n}-{n % 12 + 1:02}-{n:02} {n}," for n in range(1, 32)), *names])
    of_dates = set(Counter(await render_template(route, f" {dates}")) - Counter(new))
    changed = {token for _, a, b, c, d in edits for token in (*old[a:b], *new[c:d])}
    return changed <= of_dates
