"""The one place that says whether a conversation may be trained on.

Planning asks before a prompt is sent, the writer asks before a row becomes visible to a trainer, and `export` asks for
every conversation that it hands out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

import orjson

from pipeline.core.records import Message, Prompt
from pipeline.rules.overlap import Matcher, Overlap
from pipeline.rules.secrets import holds_secret
from pipeline.store.exclusions import Exclusion, read_exclusions
from pipeline.store.older_formats import format_2_exclusions
from pipeline.store.schema import Record


class Barred(StrEnum):
    """Why a conversation may not be trained on."""

    EXCLUDED = "excluded"
    SECRET = "secret"


@dataclass(frozen=True)
class Bar:
    reason: Barred
    source: str = ""  # the evaluation set, if the conversation is excluded
    overlap: Overlap | None = None


@dataclass(frozen=True)
class Gate:
    exclusions: Sequence[Exclusion] = ()
    keep_secrets: bool = False

    @property
    def digests(self) -> list[str]:
        return [exclusion.digest for exclusion in self.exclusions]

    def bars_rows(self, turns: Sequence[Record]) -> Bar | None:
        """Return why a stored conversation may not be trained on, or None if it may."""
        messages = [message for turn in turns for message in orjson.loads(turn["new_messages"])]
        texts = [turn[column] for turn in turns for column in ("new_messages", "reasoning", "content", "tool_calls")]
        return self._bars(turns[0]["prompt_id"], messages, [*texts, turns[0]["tools"]])

    def bars_prompt(self, prompt: Prompt) -> Bar | None:
        """Return why a prompt may not be sent, or None if it may."""
        messages = [message for exchange in prompt.exchanges for message in exchange.messages]
        messages += ({"role": "tool", "content": one.content} for each in prompt.exchanges for one in each.results)
        return self._bars(prompt.id, messages, [orjson.dumps(messages).decode(), prompt.tools])

    def _bars(self, prompt_id: str, messages: Sequence[Message], texts: Sequence[str | None]) -> Bar | None:
        for exclusion in self.exclusions:
            if prompt_id in exclusion.prompt_ids:
                return Bar(Barred.EXCLUDED, exclusion.source)
        if self.exclusions and (overlap := self._matcher.find(messages)):
            return Bar(Barred.EXCLUDED, self.exclusions[overlap.index].source, overlap)
        if not self.keep_secrets and holds_secret("\n".join(filter(None, texts))):
            return Bar(Barred.SECRET)
        return None

    @cached_property
    def _matcher(self) -> Matcher:
        return Matcher([exclusion.index for exclusion in self.exclusions])


def read_gate(out: Path) -> Gate:
    """Return the gate that follows from what OUT remembers."""
    exclusions = read_exclusions(out)
    return Gate(format_2_exclusions(out) if exclusions is None else exclusions)
