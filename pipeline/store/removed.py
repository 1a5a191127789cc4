"""removed.json: hashes of the erased prompts, so that planning skips them if a source still holds them.

A prompt's id changes with its system message and with each added turn, so its texts are hashed too. Stored hashes
depend on `fingerprint` and `openings`, so those two functions must never change.
"""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import orjson

from pipeline.core import files
from pipeline.core.errors import PipelineError
from pipeline.core.records import Prompt
from pipeline.store.layout import REMOVED

_LABELS = ("role", "type", "id", "tool_call_id")  # keys whose values are not the user's or the model's text


@dataclass(frozen=True)
class Removed:
    prompts: dict[str, set[str]] = field(default_factory=dict)  # prompt ids, by dataset
    texts: set[str] = field(default_factory=set)  # fingerprints of texts, which apply to every dataset

    def __or__(self, other: "Removed") -> "Removed":
        names = self.prompts | other.prompts
        prompts = {name: {*self.prompts.get(name, ()), *other.prompts.get(name, ())} for name in names}
        return Removed(prompts, self.texts | other.texts)

    def bars(self, dataset: str, prompt: Prompt, is_stored: bool = False) -> bool:
        """Return whether the prompt was erased, or contains an erased text.

        For a prompt that `is_stored`, only the id is compared, because `remove` has seen that prompt and has kept it.
        """
        if prompt.id in self.prompts.get(dataset, ()):
            return True
        if is_stored or not self.texts:
            return False
        texts = texts_in([[asdict(exchange) for exchange in prompt.exchanges], prompt.tools])
        return not self.texts.isdisjoint([*map(fingerprint, texts), *openings(prompt)])


def fingerprint(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def openings(prompt: Prompt) -> Iterator[str]:
    """Yield a fingerprint of the first user message, then of the first two user messages, and so on."""
    so_far = ""
    for exchange in prompt.exchanges:
        for message in exchange.messages:
            if message["role"] == "user":
                so_far = fingerprint(f"{so_far}\0{message['content']}")
                yield so_far


def texts_in(value: Any) -> Iterator[str]:
    """Yield every text in messages, tools or calls. JSON within a text is parsed too, since escapes hide characters."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += (item for key, item in value.items() if key not in _LABELS)
        elif isinstance(value, list | tuple):
            waiting += value
        elif isinstance(value, str):
            yield value
            if value.startswith(("{", "[")):
                with suppress(ValueError):
                    waiting.append(orjson.loads(value))


def read_removed(out: Path, name: str = REMOVED) -> Removed:
    if body := files.read_checked(out / name):
        return Removed({dataset: set(ids) for dataset, ids in body["prompts"].items()}, set(body["texts"]))
    if files.exists(out / name):
        raise PipelineError(
            f"{out / name} is damaged, so it is not known which prompts must stay erased. Restore it from a copy, or "
            "delete it and repeat your `remove` commands."
        )
    return Removed()


def write_removed(out: Path, removed: Removed, name: str = REMOVED) -> None:
    """Replace the file. Call this under `write_lock`."""
    body = {
        "prompts": {dataset: sorted(ids) for dataset, ids in removed.prompts.items()},
        "texts": sorted(removed.texts),
    }
    files.write_json(out / name, files.with_checksum(body))
