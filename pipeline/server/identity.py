"""Which model and chat template a server has, so that data which must not mix never does."""

import calendar
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher

from pipeline import rules
from pipeline.config import Generation
from pipeline.records import Message
from pipeline.server.client import Client
from pipeline.server.request import Request
from pipeline.server.splitting import KIMI_CALLS

DEADLINE = 300
DATE_TOKENS = 16
# Stored identities were rendered from this conversation. Changing it would refuse every existing OUT.
_CONVERSATION: tuple[Message, ...] = (
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say cat."},
    {"role": "assistant", "content": "cat", "reasoning_content": "Okay."},
)


@dataclass(frozen=True)
class Identity:
    model: str
    model_path: str | None  # None where the server does not say
    template: list[int]


async def _render(client: Client, added: str = "") -> list[int]:
    messages = [*_CONVERSATION, {"role": "user", "content": f"What is 2 plus 3?{added}"}]
    return (await client.prompt_of(Request(messages, None, Generation(), 1), DEADLINE)).prompt_ids.tolist()


async def identify(client: Client, model_path: str | None) -> Identity:
    """Also teaches `client` the ids that end the reasoning."""
    plain = await _render(client)

    async def id_of(tag: str) -> int | None:
        tagged = await _render(client, tag)
        changed = (new for new, old in zip(tagged, plain, strict=False) if new != old)
        return next(changed, None) if len(tagged) == len(plain) + 1 else None

    for tag in rules.REASONING_ENDS:
        client.reasoning_end = await id_of(tag)
        if client.reasoning_end is not None:
            break
    client.calls_begin = await id_of(KIMI_CALLS)
    return Identity(client.model, model_path, plain)


async def differences(known: Identity, seen: Identity, client: Client) -> list[str]:
    """`client` is that of `seen`."""
    found = []
    if known.model != seen.model:
        found.append(f"the model is {seen.model}, not {known.model}")
    elif known.model_path and seen.model_path and known.model_path.rstrip("/") != seen.model_path.rstrip("/"):
        found.append(f"the weights are at {seen.model_path}, not {known.model_path}")
    if known.template != seen.template and not await _only_the_date(known.template, seen.template, client):
        found.append("the chat template or the tokenizer differs: the same conversation gives other token ids")
    return found


async def _only_the_date(old: list[int], new: list[int], client: Client) -> bool:
    """gpt-oss puts today's date in every prompt. The server shows which ids a date can have."""
    edits = [edit for edit in SequenceMatcher(None, old, new, autojunk=False).get_opcodes() if edit[0] != "equal"]
    if max(edits[-1][2] - edits[0][1], edits[-1][4] - edits[0][3]) > DATE_TOKENS:
        return False
    names = [*calendar.month_name[1:], *calendar.month_abbr[1:], *calendar.day_name]
    dates = " ".join([*(f"{2020 + n}-{n % 12 + 1:02}-{n:02} {n}," for n in range(1, 32)), *names])
    of_dates = set(Counter(await _render(client, f" {dates}")) - Counter(new))
    changed = {token for _, a, b, c, d in edits for token in (*old[a:b], *new[c:d])}
    return changed <= of_dates
