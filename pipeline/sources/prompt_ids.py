"""The hashes that OUT depends on. They are frozen: a change here would make every stored prompt look new.

Each function spells out the fields that it covers, so adding a field to a record changes no hash.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import orjson
import xxhash

from pipeline.core.records import Exchange, Message

ID_LENGTH = 24


def exchanges_as_json(exchanges: Sequence[Exchange]) -> list[dict[str, Any]]:
    """Return exchanges in the form that the id and the plan's lines hold. The order of the keys is part of the id."""
    encoded = []
    for exchange in exchanges:
        results = [{"name": one.name, "arguments": one.arguments, "content": one.content} for one in exchange.results]
        encoded.append({"messages": exchange.messages, "results": results})
    return encoded


def prompt_id(exchanges: Sequence[Exchange], tools: str | None) -> str:
    """Return the id of a prompt. Raise TypeError if its text is not valid Unicode."""
    encoded = orjson.dumps([exchanges_as_json(exchanges), tools])
    return hashlib.blake2b(encoded, digest_size=ID_LENGTH // 2).hexdigest()


def sampling_key(seed: int, prompt_id: str) -> int:
    """Return a 63-bit key for a prompt. A dataset's sample is the prompts with the lowest keys."""
    return xxhash.xxh3_64_intdigest(f"{seed} {prompt_id}".encode()) >> 1


def turn_choice(seed: int, history: list[Message], choices: int) -> int:
    """Return the index of the assistant turn that `turns: random` generates."""
    digest = hashlib.blake2b(f"{seed} {history}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) % choices
