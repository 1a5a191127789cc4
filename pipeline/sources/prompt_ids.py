"""The hashes that OUT depends on. They are frozen: a change here would make every stored prompt look new.

Each one spells out what it covers, so adding a field to a record changes none of them.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import orjson
import xxhash

from pipeline.core.records import Exchange, Message

ID_LENGTH = 24


def exchanges_as_json(exchanges: Sequence[Exchange]) -> list[dict[str, Any]]:
    """Exchanges as the id and the plan's lines hold them. The order of the keys is part of the id."""
    return [
        {
            "messages": exchange.messages,
            "results": [
                {"name": result.name, "arguments": result.arguments, "content": result.content}
                for result in exchange.results
            ],
        }
        for exchange in exchanges
    ]


def prompt_id(exchanges: Sequence[Exchange], tools: str | None) -> str:
    """Raises TypeError for text that is not valid Unicode."""
    encoded = orjson.dumps([exchanges_as_json(exchanges), tools])
    return hashlib.blake2b(encoded, digest_size=ID_LENGTH // 2).hexdigest()


def sampling_key(seed: int, prompt_id: str) -> int:
    """63 bits. A dataset's sample is the prompts with the lowest keys."""
    return xxhash.xxh3_64_intdigest(f"{seed} {prompt_id}".encode()) >> 1


def turn_choice(seed: int, history: list[Message], choices: int) -> int:
    """Which of a conversation's assistant turns `turns: random` generates."""
    digest = hashlib.blake2b(f"{seed} {history}".encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) % choices
